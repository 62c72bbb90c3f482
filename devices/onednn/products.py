"""The matmul and inner product primitives."""

import math
from typing import Any

import numpy as np

from opharness.devices.onednn import _binding as dnnl
from opharness.devices.onednn.elementwise import sum_to
from opharness.devices.onednn.primitives import (
    any_layout,
    copy,
    create,
    describe,
    fill,
    reshaped,
    run,
    slow,
)
from opharness.devices.onednn.table import kernel
from opharness.devices.onednn.tensor import broadcast, empty, of_rank, view
from opharness.dtypes import Array


def _matrices(x: Array, y: Array, transpose_x: bool, transpose_y: bool) -> tuple[Array, Array]:
    """Views of one rank, as (..., m, k) and (..., k, n)."""
    x = x[None] if x.ndim == 1 else x.mT if transpose_x else x
    y = y[:, None] if y.ndim == 1 else y.mT if transpose_y else y
    return of_rank(x, y.ndim), of_rank(y, x.ndim)


def _product_shape(x: Array, y: Array) -> tuple[int, ...]:
    return (*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1])


def _multiply(x: Array, y: Array, out: Array) -> Array:
    if not x.size:
        fill(out, 0)
        return out
    primitive = create("matmul", x, y, None, out)
    if slow(primitive, x, y, out):
        x, y = (broadcast(t, out.shape[:-2] + t.shape[-2:]) for t in (x, y))
        primitive = create("matmul", describe(x), describe(y), None, out)
    run(primitive, src=x, weights=y, dst=out)
    return out


@kernel("matmul")
def matmul(x: Array, y: Array, out: Array, **flags: bool) -> None:
    x, y = _matrices(x, y, **flags)
    _multiply(x, y, view(out, _product_shape(x, y)))


@kernel("matmul_grad")
def matmul_grad(g: Array, x: Array, y: Array, out: Any, **flags: bool) -> None:
    x, y = _matrices(x, y, **flags)
    g = reshaped(g, _product_shape(x, y))
    for (a, b), gradient in zip([(g, y.mT), (x.mT, g)], _matrices(*out, **flags)):
        shape = _product_shape(a, b)
        if shape == gradient.shape and gradient.flags.c_contiguous:
            _multiply(a, b, gradient)
        else:
            sum_to(_multiply(a, b, empty(shape)), gradient)


def _rows(x: Array) -> Array:
    return reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _inner_product(kind: int, x: Array, weight: Array, bias: Array, y: Array) -> Any:
    return create("inner_product_forward", kind, x, any_layout(weight), bias, any_layout(y))


@kernel("linear")
def linear(x: Array, weight: Array, bias: Array, out: Array) -> None:
    if x.size:
        x, out = _rows(x), _rows(out)
        forward = _inner_product(dnnl.forward_inference, x, weight.T, bias, out)
        run(forward, src=x, weights=weight.T, bias=bias, dst=out)
    elif bias is None:
        fill(out, 0)
    else:
        copy(bias, out)


@kernel("linear_grad")
def linear_grad(g: Array, x: Array, weight: Array, bias: Array, out: Any) -> None:
    g, x, weight = _rows(g), _rows(x), weight.T
    dx, dweight, dbias = _rows(out[0]), out[1].T, out[2]
    if not x.size:
        sum_to(g, dbias)
        return
    forward = _inner_product(dnnl.forward_training, x, weight, bias, g)
    data = create("inner_product_backward_data", dx, any_layout(weight), g, forward)
    run(data, diff_dst=g, weights=weight, diff_src=dx)
    weights = create("inner_product_backward_weights", x, any_layout(dweight), dbias, g, forward)
    run(weights, src=x, diff_dst=g, diff_weights=dweight, diff_bias=dbias)
