"""Ops along one axis that keep the shape: cumsum and the softmax family."""

from typing import Any

import numpy as np

from opharness import ops
from opharness.cases.invalid import bad_axis
from opharness.cases.shapes import LOGITS, NONFINITE, SUMS, along_axis
from opharness.declare import declare
from opharness.dtypes import Array
from opharness.ops.reduction import WIDE_NUMBERS, shifted
from opharness.ops.ties import Outputs
from opharness.tracing.noise import Shared, Step
from opharness.tracing.rounding import total
from opharness.tracing.sums import carried, creep, drift
from opharness.tracing.symbol import stored


def _cumsum_noise(step: Step) -> Shared:
    """Each prefix is a sum. A blocked kernel may also store the carry between its blocks."""
    (x,), u = step.inputs, step.u
    axis = step.attrs["axis"] % x.ndim
    n = x.shape[axis]
    length = np.arange(1.0, n + 1).reshape((n,) + (1,) * (x.ndim - axis - 1))
    norm = np.sqrt(np.cumsum(x.value * x.value, axis))
    size = np.maximum.accumulate(np.abs(step.out), axis) + norm
    error = size * (np.sqrt(length) * u + 1.5 * step.precision.storage.roundoff)
    if n > 64:
        magnitude = np.nansum(np.abs(x.value), axis, keepdims=True, where=np.isfinite(x.value))
        error += drift(x.value, (axis,), magnitude, u) * (length / n) + creep(size, length, u)
    if x.error is None:
        whole = np.logical_and.reduce(x.value == np.rint(x.value), axis, keepdims=True)
        error = np.where(whole & (size * u < 0.25), size * step.precision.storage.roundoff, error)
    return Shared(total(error, carried(x, lambda e: np.cumsum(e, axis))), x.size // max(n, 1))


@declare(
    along_axis(families=SUMS, specials=NONFINITE),
    grad=lambda g, x, axis: ops.flip(ops.cumsum(ops.flip(g, axis=axis), axis=axis), axis=axis),
    noise=_cumsum_noise,
    keeps_shape=True,
    dtypes=WIDE_NUMBERS,
    invalid=(bad_axis(),),
    tensor_attrs=("axis",),
)
def cumsum(x: Array, *, axis: int = -1) -> Array:
    return np.add.accumulate(x, axis, np.result_type(x, np.int64))


def _limit_at_infinity(transform: Any) -> Any:
    """In a lane that holds +inf, each element may be NaN or its limit."""

    def nearest(actual: Outputs, reference: Outputs, x: Array, axis: int) -> Outputs:
        top = x == np.inf
        limit = transform(top / top.sum(axis, keepdims=True))
        free = top.any(axis, keepdims=True) & ~np.isnan(x).any(axis, keepdims=True)
        return {"out": np.where(free & ~np.isnan(actual["out"]), limit, reference["out"])}

    return nearest


def _softmax(x: Array, axis: int) -> Array:
    e = ops.exp(shifted(x, axis)[0])
    return stored(e) / stored(ops.sum(e, axis=axis, keepdims=True))


def _log_softmax(x: Array, axis: int) -> Array:
    z = shifted(x, axis)[0]
    return z - stored(ops.log(stored(ops.sum(ops.exp(z), axis=axis, keepdims=True))))


def _softmax_grad(g: Array, x: Array, out: Array, axis: int) -> Array:
    return out * (g - stored(ops.sum(g * out, axis=axis, keepdims=True)))


def _log_softmax_grad(g: Array, x: Array, out: Array, axis: int) -> Array:
    return g - ops.exp(out) * stored(ops.sum(g, axis=axis, keepdims=True))


_LOGITS = along_axis(
    families=LOGITS, specials=(*NONFINITE, "masked", "masked"), grad_specials=("masked",)
)


@declare(
    _LOGITS,
    grad=_softmax_grad,
    decomposition=_softmax,
    keeps_shape=True,
    nearest=_limit_at_infinity(np.asarray),
    invalid=(bad_axis(),),
)
def softmax(x: Array, *, axis: int = -1) -> Array:
    """A lane that is all -inf gives NaN."""
    e = np.exp(x - np.max(x, axis, keepdims=True, initial=-np.inf))
    return e / np.sum(e, axis, keepdims=True)


@declare(
    _LOGITS,
    grad=_log_softmax_grad,
    decomposition=_log_softmax,
    keeps_shape=True,
    nearest=_limit_at_infinity(np.log),
    invalid=(bad_axis(),),
)
def log_softmax(x: Array, *, axis: int = -1) -> Array:
    z = x - np.max(x, axis, keepdims=True, initial=-np.inf)
    # The peak's 1 stays out of the sum, so that a probability near 1 keeps its logarithm.
    rest = np.sum(np.exp(z) * (z != 0), axis, keepdims=True)
    return z - np.log1p(rest + (np.sum(z == 0, axis, keepdims=True) - 1))
