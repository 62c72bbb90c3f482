"""The eltwise, binary and sum primitives, and the reduction that their gradients need."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opharness.devices.onednn import _binding as dnnl
from opharness.devices.onednn.primitives import (
    any_layout,
    copy,
    create,
    describe,
    reshaped,
    run,
    slow,
    widened,
)
from opharness.devices.onednn.table import EVERY, FLOATS, kernel
from opharness.devices.onednn.tensor import broadcast, constant, empty, of_rank, view
from opharness.dtypes import Array

MOST_AXES = 5
"""The reference eltwise primitive addresses no more."""


def _clip(min: float | None, max: float | None) -> tuple[int, float, float]:
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    return dnnl.eltwise_clip, low if low < high else high, high


def _gelu(approximate: bool) -> tuple[int, float, float]:
    return dnnl.eltwise_gelu_tanh if approximate else dnnl.eltwise_gelu_erf, 0, 0


def _scale(scale: float, bias: float, bias_after_scale: bool) -> tuple[int, float, float]:
    return dnnl.eltwise_linear, scale, bias if bias_after_scale else bias * scale


ELTWISE: dict[str, Callable[..., tuple[int, float, float]]] = {
    "abs": lambda: (dnnl.eltwise_abs, 0, 0),
    "clip": _clip,
    "elu": lambda alpha: (dnnl.eltwise_elu, alpha, 0),
    "exp": lambda: (dnnl.eltwise_exp, 0, 0),
    "gelu": _gelu,
    "hardsigmoid": lambda slope, offset: (dnnl.eltwise_hardsigmoid, slope, offset),
    "hardswish": lambda: (dnnl.eltwise_hardswish, 1 / 6, 0.5),
    "leaky_relu": lambda negative_slope: (dnnl.eltwise_relu, negative_slope, 0),
    "log": lambda: (dnnl.eltwise_log, 0, 0),
    "mish": lambda: (dnnl.eltwise_mish, 0, 0),
    "negative": lambda: (dnnl.eltwise_linear, -1, 0),
    "reciprocal": lambda: (dnnl.eltwise_pow, 1, -1),
    "relu": lambda: (dnnl.eltwise_relu, 0, 0),
    "round": lambda: (dnnl.eltwise_round, 0, 0),
    "rsqrt": lambda: (dnnl.eltwise_pow, 1, -0.5),
    "scale": _scale,
    "sigmoid": lambda: (dnnl.eltwise_logistic, 0, 0),
    "silu": lambda: (dnnl.eltwise_swish, 1, 0),
    "softplus": lambda beta: (dnnl.eltwise_soft_relu, beta, 0),
    "sqrt": lambda: (dnnl.eltwise_sqrt, 0, 0),
    "square": lambda: (dnnl.eltwise_square, 0, 0),
    "tanh": lambda: (dnnl.eltwise_tanh, 0, 0),
}
"""From an op's attributes to oneDNN's algorithm, alpha and beta."""
_DTYPES = {"round": ("float32",), "negative": (*FLOATS, "int8"), "relu": (*FLOATS, "int8")}

BINARY = {
    "add": dnnl.binary_add,
    "subtract": dnnl.binary_sub,
    "multiply": dnnl.binary_mul,
    "divide": dnnl.binary_div,
    "maximum": dnnl.binary_max,
    "minimum": dnnl.binary_min,
    "equal": dnnl.binary_eq,
    "less": dnnl.binary_lt,
    "less_equal": dnnl.binary_le,
}


def _addressable(x: Array) -> Array:
    return reshaped(x, (-1,)) if x.ndim > MOST_AXES else x


def eltwise(op: str, x: Array, out: Array = None, **attrs: Any) -> Array:
    """Here and below, a missing `out` is a new float32 tensor."""
    out = empty(x.shape) if out is None else out
    algorithm, *constants = ELTWISE[op](**attrs)
    x = _addressable(x)
    forward = create("eltwise_forward", dnnl.forward_inference, algorithm, x, x, *constants)
    run(forward, src=x, dst=view(out, x.shape))
    return out


def eltwise_grad(op: str, g: Array, x: Array, out: Any, **attrs: Any) -> None:
    algorithm, *constants = ELTWISE[op](**attrs)
    g, x = _addressable(g), _addressable(x)
    forward = create("eltwise_forward", dnnl.forward_training, algorithm, x, x, *constants)
    backward = create("eltwise_backward", algorithm, x, x, x, *constants, forward)
    run(backward, src=x, diff_dst=g, diff_src=view(out[0], x.shape))


def binary(op: str, x: Array, y: Array, out: Array = None) -> Array:
    out = empty(np.broadcast_shapes(x.shape, y.shape)) if out is None else out
    x, y = of_rank(x, out.ndim), of_rank(y, out.ndim)
    # Given a layout for dst, the generated code may still write in that of the inputs.
    primitive = create("binary", BINARY[op], x, y, any_layout(out))
    if slow(primitive, out):
        x, y = broadcast(x, out.shape), broadcast(y, out.shape)
        alike = x.dtype == y.dtype == out.dtype  # else the generated code wants float32
        dense = describe(out if alike else broadcast(constant(0), out.shape))
        primitive = create("binary", BINARY[op], dense, dense, dense)
    run(primitive, src=x, src_1=y, dst=out)
    return out


def weighted_sum(xs: Sequence[Array], weights: Sequence[float], out: Array = None) -> Array:
    out = empty(xs[0].shape) if out is None else out
    run(create("sum", out, weights, list(xs)), dict(enumerate(xs, dnnl.ARG_MULTIPLE_SRC)), dst=out)
    return out


def reduce(algorithm: int, x: Array, out: Array) -> Array:
    """Over the axes that `out` lacks or has with length 1."""
    target = of_rank(out, x.ndim)
    if target.shape == x.shape:  # oneDNN refuses to reduce nothing
        copy(x, target)
        return out
    if out.dtype not in (x.dtype, np.float32):
        return copy(reduce(algorithm, x, empty(out.shape)), out)
    primitive = create("reduction", algorithm, x, target, 0, 0)
    if slow(primitive, x):  # the generated code reduces the last axes
        order = sorted(range(x.ndim), key=lambda axis: target.shape[axis] == 1)
        x, lanes = reshaped(x.transpose(order), (out.size, -1)), empty((out.size, 1), out.dtype)
        run(create("reduction", algorithm, x, lanes, 0, 0), src=x, dst=lanes)
        copy(view(lanes, target.shape), target)
    else:
        run(primitive, src=x, dst=target)
    return out


def sum_to(x: Array, out: Array) -> None:
    """The gradient of an input that was broadcast."""
    reduce(dnnl.reduction_sum, x, out)


for _op in ELTWISE:
    kernel(_op, dtypes=_DTYPES.get(_op, FLOATS))(partial(eltwise, _op))
    if _op != "round":
        kernel(f"{_op}_grad")(partial(eltwise_grad, _op))
for _op in BINARY:
    kernel(_op, dtypes=FLOATS if _op == "divide" else EVERY)(partial(binary, _op))


@kernel("add_grad")
def add_grad(g: Array, x: Array, y: Array, out: Any) -> None:
    for gradient in out:
        sum_to(g, gradient)


@kernel("subtract_grad")
def subtract_grad(g: Array, x: Array, y: Array, out: Any) -> None:
    sum_to(g, out[0])
    sum_to(eltwise("negative", g, empty(g.shape, g.dtype)), out[1])


@kernel("multiply_grad")
def multiply_grad(g: Array, x: Array, y: Array, out: Any) -> None:
    sum_to(binary("multiply", g, y), out[0])
    sum_to(binary("multiply", g, x), out[1])


@kernel("divide_grad")
def divide_grad(g: Array, x: Array, y: Array, out: Any) -> None:
    share = binary("divide", g, y)
    sum_to(share, out[0])
    sum_to(eltwise("negative", binary("multiply", share, binary("divide", x, y))), out[1])


def _select_grad(g: Array, low: Array, high: Array, out: Any) -> None:
    """The first gradient gets g where `low <= high`, and the second one the rest."""
    first = binary("multiply", g, binary("less_equal", low, high))
    sum_to(first, out[0])
    sum_to(binary("subtract", widened(g), first), out[1])


kernel("maximum_grad")(lambda g, x, y, out: _select_grad(g, y, x, out))
kernel("minimum_grad")(lambda g, x, y, out: _select_grad(g, x, y, out))


@kernel("add_n")
def add_n(xs: list[Array], out: Array) -> None:
    weighted_sum(xs, [1] * len(xs), out)


@kernel("add_n_grad")
def add_n_grad(g: Array, xs: list[Array], out: Any) -> None:
    for gradient in out[0]:
        copy(g, gradient)
