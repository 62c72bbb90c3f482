"""The reduction and softmax primitives."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from opharness.devices.onednn import _binding as dnnl
from opharness.devices.onednn.elementwise import binary, reduce
from opharness.devices.onednn.primitives import copy, create, fill, reshaped, run
from opharness.devices.onednn.table import EVERY, FLOATS, kernel
from opharness.devices.onednn.tensor import broadcast, constant, empty, view
from opharness.dtypes import Array

REDUCTIONS = {
    "sum": (dnnl.reduction_sum, 0, FLOATS),
    "mean": (dnnl.reduction_mean, math.nan, FLOATS),
    "prod": (dnnl.reduction_mul, 1, FLOATS),
    "max": (dnnl.reduction_max, 0, EVERY),
    "min": (dnnl.reduction_min, 0, EVERY),
}
"""The algorithm, the result for no elements (an invalid call of max and min), and the dtypes."""


def _kept(x: Array, axis: Any) -> tuple[int, ...]:
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    return tuple(1 if i in axes else n for i, n in enumerate(x.shape))


def _reduction(algorithm: int, nothing: float, x: Array, out: Array, axis: Any, **_: Any) -> None:
    if x.size:
        reduce(algorithm, x, view(out, _kept(x, axis)))
    else:
        fill(out, nothing)


for _op, (_algorithm, _nothing, _dtypes) in REDUCTIONS.items():
    kernel(_op, dtypes=_dtypes)(partial(_reduction, _algorithm, _nothing))


@kernel("sum_grad")
def sum_grad(g: Array, x: Array, out: Any, axis: Any, **_: Any) -> None:
    copy(reshaped(g, _kept(x, axis)), out[0])


@kernel("mean_grad")
def mean_grad(g: Array, x: Array, out: Any, axis: Any, **_: Any) -> None:
    copy(binary("divide", reshaped(g, _kept(x, axis)), constant(x.size // g.size)), out[0])


@kernel("prod_grad")
def prod_grad(g: Array, x: Array, out: Any, axis: Any, **_: Any) -> None:
    """The product of the other elements, with ones in the place of zeros to divide by."""
    shape = _kept(x, axis)
    zero = binary("equal", x, constant(0))
    rest = binary("add", zero, x)
    only_zero = binary("equal", zero, reduce(dnnl.reduction_sum, zero, empty(shape)))
    total = binary("multiply", reduce(dnnl.reduction_mul, rest, empty(shape)), reshaped(g, shape))
    binary("multiply", only_zero, binary("divide", broadcast(total, x.shape), rest), out[0])


def _extreme_grad(algorithm: int, g: Array, x: Array, out: Any, axis: Any, **_: Any) -> None:
    shape = _kept(x, axis)
    tied = binary("equal", x, reduce(algorithm, x, empty(shape, x.dtype)))
    share = binary("divide", reshaped(g, shape), reduce(dnnl.reduction_sum, tied, empty(shape)))
    binary("multiply", tied, share, out[0])


kernel("max_grad")(partial(_extreme_grad, dnnl.reduction_max))
kernel("min_grad")(partial(_extreme_grad, dnnl.reduction_min))


def _lanes(x: Array, axis: int) -> Array:
    """Two axes: with more, in another order, the reference code writes out of bounds."""
    return reshaped(np.moveaxis(x, axis, -1), (-1, x.shape[axis]))


@contextmanager
def _result_lanes(out: Array, axis: int) -> Iterator[Array]:
    moved = np.moveaxis(out, axis, -1)
    result = moved if moved.flags.c_contiguous else empty(moved.shape, out.dtype)
    yield _lanes(result, -1)
    if result is not moved:
        copy(result, moved)


def _softmax(algorithm: int, x: Array, out: Array, axis: int) -> None:
    x = _lanes(x, axis)
    with _result_lanes(out, axis) as y:
        run(create("softmax_forward", dnnl.forward_inference, algorithm, x, x, 1), src=x, dst=y)


def _softmax_grad(algorithm: int, g: Array, x: Array, out: Any, outputs: Any, axis: int) -> None:
    g, y = _lanes(g, axis), _lanes(outputs[0], axis)
    forward = create("softmax_forward", dnnl.forward_training, algorithm, y, y, 1)
    backward = create("softmax_backward", algorithm, y, y, y, 1, forward)
    with _result_lanes(out[0], axis) as dx:
        run(backward, dst=y, diff_dst=g, diff_src=dx)


for _op, _algorithm in {"softmax": dnnl.softmax_accurate, "log_softmax": dnnl.softmax_log}.items():
    kernel(_op)(partial(_softmax, _algorithm))
    kernel(f"{_op}_grad")(partial(_softmax_grad, _algorithm))
