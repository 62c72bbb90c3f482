"""Reductions over an axis, a tuple of axes, or all of them."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from opharness import ops
from opharness.cases.draw import Draw, Strategy
from opharness.cases.invalid import bad_axis, empty_input
from opharness.cases.shapes import LOGITS, MOMENTS, NONFINITE, ORDER, SUMS, reducing
from opharness.declare import Function, declare
from opharness.dtypes import FLOATS, NUMBERS, Array
from opharness.ops.ties import Outputs, among_ties
from opharness.tracing import rounding
from opharness.tracing.noise import Noisy, Step
from opharness.tracing.rounding import total
from opharness.tracing.sums import Axes, summed
from opharness.tracing.symbol import cancelled, stored

Axis = int | tuple[int, ...] | None
WIDE_NUMBERS = (*FLOATS, "int64", "int32")


def axes_of(x: Array, axis: Axis) -> Axes:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def count(x: Array, axis: Axis) -> int:
    return math.prod(x.shape[i] for i in axes_of(x, axis))


def kept(reduced: Array, x: Array, axis: Axis) -> Array:
    """A reduction of x, with the reduced axes as axes of length 1."""
    axes = axes_of(x, axis)
    return ops.reshape(reduced, shape=tuple(1 if i in axes else n for i, n in enumerate(x.shape)))


def reduction(name: str, function: Function, cases: Strategy, **fields: Any) -> None:
    """Declare `name(x, *, axis=None, keepdims=False)`."""

    def reference(x: Array, *, axis: Axis = None, keepdims: bool = False) -> Array:
        axes_of(x, axis)  # NumPy lets a 0-d array have the axes 0 and -1
        return function(x, axis=axis, keepdims=keepdims)

    declare(cases, name=name, **{"invalid": (bad_axis(),), **fields})(reference)


def _reduced(step: Step) -> tuple[Noisy, Axes]:
    return step.inputs[0], axes_of(step.inputs[0], step.attrs["axis"])


def _sum_noise(step: Step) -> Array:
    error = summed(*_reduced(step), integers_exact=True)
    return None if error is None else error.reshape(step.out.shape)


def _mean_error(x: Noisy, axes: Axes) -> Array:
    """Integers are not exact here: a kernel may divide each term, or keep a running mean."""
    error = summed(x, axes, integers_exact=False)
    if error is None:
        return 0.0
    # Welford's merge of a short run with a long one rounds at the size of the short run's mean.
    peak = np.abs(x.value).max(axes, keepdims=True, initial=0) if count(x, axes) > 1 else 0
    return error / count(x, axes) + peak * (x.precision.u / 16)


def _mean_noise(step: Step) -> Array:
    x, axes = _reduced(step)
    return (_mean_error(x, axes) + np.abs(kept(step.out, x, axes)) * step.u).reshape(step.out.shape)


def _mean(x: Array, axis: Axis, keepdims: bool) -> Array:
    return x.sum(axis, keepdims=keepdims) / np.float64(count(x, axis))


def _mean_of_sum(x: Array, axis: Axis, keepdims: bool) -> Array:
    mean = ops.sum(x, axis=axis) / float(count(x, axis))
    return kept(mean, x, axis) if keepdims else mean


reduction(
    "sum",
    np.sum,
    reducing(families=SUMS, specials=NONFINITE, effort=1700, backward=0.5),
    grad=lambda g, x, axis, **_: ops.expand(kept(g, x, axis), shape=x.shape),
    noise=_sum_noise,
    dtypes=WIDE_NUMBERS,
    tensor_attrs=("axis",),
)
reduction(
    "mean",
    _mean,
    reducing(families=SUMS, specials=NONFINITE),
    grad=lambda g, x, axis, **_: ops.expand(
        kept(g, x, axis) / float(count(x, axis)), shape=x.shape
    ),
    noise=_mean_noise,
    decomposition=_mean_of_sum,
    tensor_attrs=("axis",),
)


def _prod_noise(step: Step) -> Array:
    x, axes = _reduced(step)
    n = count(x, axes)
    alike = n / (4 if step.precision.given else 16)  # equal factors round alike in every block
    relative = np.float64((2 * math.sqrt(n) + alike) * step.u)
    if x.error is not None:
        relative += np.nan_to_num(x.error / np.abs(x.value)).sum(axes).reshape(step.out.shape)
    return np.abs(step.out) * relative


def _prod_grad(g: Array, x: Array, axis: Axis, **_: Any) -> Array:
    """The product of the other elements, which no division by a zero can give."""
    is_zero = ops.equal(x, 0.0)
    zero, rest = ops.where(is_zero, 1.0, 0.0), ops.where(is_zero, 1.0, x)
    others_zero = ops.sum(zero, axis=axis, keepdims=True) - zero
    product = stored(ops.prod(rest, axis=axis, keepdims=True))
    share = kept(g, x, axis) * product / rest
    # Zero in value, but the second derivative runs through the one other zero of a lane.
    zeros = ops.where(is_zero, x, 0.0)
    through = share * (ops.sum(zeros, axis=axis, keepdims=True) - zeros)
    return ops.where(others_zero < 0.5, share, ops.where(others_zero < 1.5, through, 0.0))


def _in_range(d: Draw, x: Array) -> tuple[Array]:
    """A lane whose product must overflow, as when one factor is repeated, keeps only its signs."""
    logs = np.nan_to_num(np.log2(np.abs(x.astype(np.float64))), posinf=0, neginf=0)
    return (np.where(np.abs(logs.sum(d.attrs["axis"], keepdims=True)) > 40, np.sign(x), x),)


reduction(
    "prod",
    np.prod,
    reducing(
        families=("product", "factors", "few_zeros"), specials=NONFINITE, mend=_in_range, effort=700
    ),
    grad=_prod_grad,
    noise=_prod_noise,
    dtypes=WIDE_NUMBERS,
)


def _extreme_grad(g: Array, x: Array, out: Array, axis: Axis, **_: Any) -> Array:
    tied = ops.equal(x, kept(out, x, axis))
    ties = ops.sum(ops.where(tied, 1.0, 0.0), axis=axis, keepdims=True)
    share = kept(g, x, axis) / ties
    if isinstance(share, Noisy) and share.precision.own:  # no `nearest` settles a user's ties
        share = cancelled(share, ops.where(ties > 1, share * ties / (2 * share.precision.u), 0.0))
    return ops.where(tied, share, 0.0)


def _extreme_noise(step: Step) -> Array:
    x, axes = _reduced(step)
    if x.error is None:
        return None
    contends = np.abs(x.value - kept(step.out, x, axes)) <= 8 * x.error
    return np.where(contends, x.error, 0.0).max(axes).reshape(step.out.shape)


def _any_tie(
    actual: Outputs, reference: Outputs, g: Array, x: Array, axis: Axis, **_: Any
) -> Outputs:
    due = reference["x_grad"]
    outer = [1 if i in axes_of(x, axis) else n for i, n in enumerate(x.shape)]
    lane = np.arange(math.prod(outer)).reshape(outer)
    return {"x_grad": among_ties(actual["x_grad"], due, np.where(due != 0, lane, -1))}


_ORDERED: dict[str, Any] = {
    "families": ORDER,
    "specials": (*NONFINITE, "masked"),
    "nonempty": ("along",),
}
_SELECTING: dict[str, Any] = {
    "exact": True,
    "dtypes": NUMBERS,
    "invalid": (bad_axis(), empty_input),
}
for _name in ("max", "min"):
    reduction(
        _name,
        getattr(np, _name),
        reducing(**_ORDERED),
        grad=_extreme_grad,
        noise=_extreme_noise,
        nearest_grad=_any_tie,
        **_SELECTING,
    )
    reduction(
        f"arg{_name}",
        getattr(np, f"arg{_name}"),
        reducing(tuples=False, **_ORDERED),
        noise=rounding.exact,
        **_SELECTING,
    )

for _name in ("any", "all"):
    reduction(
        _name,
        getattr(np, _name),
        reducing(effort=300),
        noise=rounding.exact,
        exact=True,
        dtypes=("bool",),
    )


def shifted(x: Array, axis: Axis) -> tuple[Array, Array]:
    """x less the maximum of each lane where that is finite, and that shift."""
    if x.size == 0:
        return x, 0.0
    peak = ops.max(x, axis=axis, keepdims=True)
    peak = ops.where(ops.isfinite(peak), peak, 0.0)
    return stored(x - peak), peak


def _logsumexp(x: Array, axis: Axis, keepdims: bool) -> Array:
    z, peak = shifted(x, axis)
    y = stored(ops.log(stored(ops.sum(ops.exp(z), axis=axis, keepdims=True)))) + peak
    return y if keepdims else ops.squeeze(y, axis=axes_of(x, axis))


def _logsumexp_reference(x: Array, axis: Axis, keepdims: bool) -> Array:
    peak = np.max(x, axis=axis, keepdims=True, initial=-np.inf)
    rest = np.log(np.sum(np.exp(x - peak), axis=axis, keepdims=True))
    y = np.where(np.isfinite(peak), peak + rest, peak)
    return y if keepdims else y.squeeze(axis)


reduction(
    "logsumexp",
    _logsumexp_reference,
    reducing(families=LOGITS, specials=(*NONFINITE, "masked"), grad_specials=("masked",)),
    grad=lambda g, x, out, axis, **_: (
        kept(g, x, axis) * stored(ops.exp(stored(x - kept(out, x, axis))))
    ),
    decomposition=_logsumexp,
)


def _var_noise(step: Step) -> Array:
    """Two passes, or Welford's update. An error in the mean enters squared, or averages out."""
    x, axes = _reduced(step)
    n = np.float64(count(x, axes))
    centred = x.value - _mean(x.value, axes, True)
    squares = centred * centred
    terms = Noisy(squares, x.precision, rounding.scaled(x, 2 * centred))
    whole = squares.sum(axes, keepdims=True)
    slip = _mean_error(x if x.error is None else Noisy(x.value, x.precision), axes)
    error = total(summed(terms, axes, integers_exact=False), 4 * step.u * whole)
    error = error + 2 * slip * np.sqrt(whole) + 2 * n * slip * slip
    return (error / max(n - step.attrs["correction"], 0)).reshape(step.out.shape)


def _freedom(x: Array, axis: Axis, correction: float) -> float:
    return float(max(count(x, axis) - correction, 0))


def _var(x: Array, axis: Axis, keepdims: bool, correction: float) -> Array:
    squares = ops.square(x - ops.mean(x, axis=axis, keepdims=True))
    return ops.sum(squares, axis=axis, keepdims=keepdims) / _freedom(x, axis, correction)


def _var_grad(g: Array, x: Array, axis: Axis, correction: float, **_: Any) -> Array:
    centred = x - stored(ops.mean(x, axis=axis, keepdims=True))
    return centred * (kept(g, x, axis) * 2.0 / _freedom(x, axis, correction))


def _correction(d: Draw, n: int) -> None:
    """With no degree of freedom left, the variance is NaN and its gradient anyone's guess."""
    d.attr("correction", (0, 1, 1, 2) if n > 3 else (0,) if d.gradient and n < 2 else (0, 1))


@declare(
    reducing(_correction, families=MOMENTS, specials=NONFINITE),
    grad=_var_grad,
    noise=_var_noise,
    decomposition=_var,
    invalid=(bad_axis(),),
)
def var(x: Array, *, axis: Axis = None, keepdims: bool = False, correction: float = 0) -> Array:
    """The sum of squared deviations, over `n - correction`."""
    squares = ((x - _mean(x, axis, True)) ** 2).sum(axis, keepdims=keepdims)
    return squares / np.float64(max(count(x, axis) - correction, 0))
