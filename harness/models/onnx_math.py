"""ONNX's elementwise ops and reductions, in catalogue ops."""

import math
from functools import partial, reduce
from typing import Any

import numpy as np

from opharness import ops
from opharness.declare import Function
from opharness.dtypes import FLOAT8, FORMATS, Array, is_float
from opharness.models.compose import (
    Rules,
    as_matrix,
    cast,
    divide,
    in_floats,
    known,
    move_axis,
    number,
    reshape,
    running_sum,
    widened,
)
from opharness.models.onnx_names import SAME

rule = Rules({theirs: getattr(ops, ours) for theirs, ours in SAME.items()})
rule |= {
    "Div": divide,
    "Max": lambda *xs: reduce(ops.maximum, xs),
    "Min": lambda *xs: reduce(ops.minimum, xs),
    "Mod": lambda x, y, fmod=0: (ops.fmod if fmod else ops.remainder)(x, y),
    "Pow": lambda x, y: in_floats(ops.pow, x, y),
    "Greater": lambda x, y: x > y,
    "GreaterOrEqual": lambda x, y: x >= y,
    "Xor": lambda x, y: x != y,
    "Expm1": ops.expm1,
    "Log1p": ops.log1p,
    "Acosh": lambda x: ops.log(x + ops.sqrt(x - 1.0) * ops.sqrt(x + 1.0)),
    "Atanh": lambda x: (ops.log1p(x) - ops.log1p(-x)) * 0.5,
    "IsInf": lambda x, detect_negative=1, detect_positive=1: (
        ops.equal(x, -math.inf if detect_negative else math.nan)
        | ops.equal(x, math.inf if detect_positive else math.nan)
    ),
    "Elu": lambda x, alpha=1.0: ops.elu(x, alpha=alpha),
    "Celu": lambda x, alpha=1.0: ops.elu(x / alpha) * alpha,
    "Selu": lambda x, alpha=1.6732632, gamma=1.0507010: ops.elu(x, alpha=alpha) * gamma,
    "LeakyRelu": lambda x, alpha=0.01: ops.leaky_relu(x, negative_slope=alpha),
    "PRelu": lambda x, slope: ops.where(x < 0, x * slope, x),
    "ThresholdedRelu": lambda x, alpha=1.0: ops.where(x > alpha, x, 0.0),
    "Shrink": lambda x, bias=0.0, lambd=0.5: ops.where(abs(x) > lambd, x - ops.sign(x) * bias, 0.0),
    "Softsign": lambda x: x / (abs(x) + 1.0),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: ops.hardsigmoid(x, slope=alpha, offset=beta),
    "Gelu": lambda x, approximate="none": ops.gelu(x, approximate=approximate == "tanh"),
    "Swish": lambda x, alpha=1.0: ops.silu(x) if alpha == 1 else x * ops.sigmoid(x * alpha),
    "CumSum": lambda x, axis, exclusive=0, reverse=0: running_sum(
        x, number(axis), exclusive, reverse
    ),
}


@rule("Sum")
def _sum(*xs: Array) -> Array:
    return ops.add_n(list(xs)) if len({x.shape for x in xs}) == 1 else reduce(ops.add, xs)


@rule("Mean")
def _mean(*xs: Array) -> Array:
    return _sum(*xs) / float(len(xs))


@rule("Asinh")
def _asinh(x: Array) -> Array:
    """In a form that neither cancels near zero nor overflows."""
    size = abs(x)
    inverse = ops.reciprocal(size)
    return ops.sign(x) * ops.log1p(size + size / (inverse + ops.sqrt(inverse * inverse + 1.0)))


@rule("Cast")
def _cast(x: Array, to: str, saturate: int = 1, round_mode: str = "up") -> Array:
    if to in FLOAT8 and saturate and x.dtype.name != to:
        limit = FORMATS[np.dtype(to)].largest
        x = ops.clip(x if x.dtype == np.float64 else cast(x, "float32"), min=-limit, max=limit)
    return cast(x, to)


@rule("CastLike")
def _cast_like(x: Array, like: Array, saturate: int = 1, round_mode: str = "up") -> Array:
    return _cast(x, like.dtype.name, saturate)


@rule("Clip")
def _clip(x: Array, min: Array = None, max: Array = None) -> Array:
    if all(getattr(bound, "constant", True) for bound in (min, max)):
        low, high = number(min), number(max)
        if low is None or high is None or low <= high:
            return ops.clip(x, min=low, max=high)
    x = x if min is None else ops.maximum(x, min)
    return x if max is None else ops.minimum(x, max)


def _extreme(op: Function, logical: Function, empty: float) -> Function:
    """Over no elements ONNX gives the dtype's limit, where our ops refuse."""

    def extreme(x: Array, axis: tuple[int, ...], keepdims: bool) -> Array:
        if x.dtype == np.bool_:
            return logical(x, axis=axis, keepdims=keepdims)
        if all(x.shape[a] for a in axis):
            return op(x, axis=axis, keepdims=keepdims)
        limit = empty if is_float(x) else getattr(np.iinfo(x.dtype), "min" if empty < 0 else "max")
        return np.full(x.value.sum(axis, keepdims=keepdims).shape, limit, x.dtype)

    return extreme


def _reduction(function: Function) -> Function:
    def reduced(
        x: Array, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Any:
        axis = known(axes) or (() if noop_with_empty_axes else tuple(range(x.ndim)))
        if not axis:  # each element on its own
            return reduced(ops.unsqueeze(x, axis=0), (0,), 0)
        narrow = x.dtype.kind in "iu" and x.dtype.itemsize == 1
        y = function(cast(x, "int32") if narrow else x, axis=axis, keepdims=bool(keepdims))
        return cast(y, x.dtype)

    return reduced


def _position(op: Function) -> Function:
    def position(x: Array, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        if not select_last_index:
            return op(x, axis=axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - position(ops.flip(x, axis=axis), axis, keepdims)

    return position


_REDUCTIONS: dict[str, Function] = {
    "Sum": ops.sum,
    "Prod": ops.prod,
    "Mean": partial(in_floats, ops.mean),
    "Max": _extreme(ops.max, ops.any, -math.inf),
    "Min": _extreme(ops.min, ops.all, math.inf),
    "L1": lambda x, **over: ops.sum(abs(x), **over),
    "L2": lambda x, **over: in_floats(ops.sqrt, ops.sum(ops.square(widened(x)), **over)),
    "SumSquare": lambda x, **over: ops.sum(ops.square(x), **over),
    "LogSum": lambda x, **over: ops.log(ops.sum(x, **over)),
    "LogSumExp": ops.logsumexp,
}
rule |= {f"Reduce{name}": _reduction(function) for name, function in _REDUCTIONS.items()}
rule |= {"ArgMax": _position(ops.argmax), "ArgMin": _position(ops.argmin)}


def _hardmax(x: Array, axis: int) -> Array:
    hot = ops.one_hot(ops.argmax(x, axis=axis), num_classes=x.shape[axis], dtype=x.dtype.name)
    return move_axis(hot, -1, axis)


def _lanewise(function: Function) -> Function:
    """Before opset 13, a lane is all the axes from `axis` on."""

    def lanewise(x: Array, *, opset: int, axis: int | None = None) -> Array:
        axis = (1 if opset < 13 else -1) if axis is None else axis
        if opset >= 13 or axis in (-1, x.ndim - 1):
            return function(x, axis=axis)
        return reshape(function(as_matrix(x, axis), axis=-1), x.shape)

    return lanewise


rule["Softmax"] = _lanewise(ops.softmax)
rule["LogSoftmax"] = _lanewise(ops.log_softmax)
rule["Hardmax"] = _lanewise(_hardmax)


@rule("TopK")
def _topk(x: Array, k: Any, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    return ops.topk(x, k=number(k), axis=axis, largest=bool(largest))
