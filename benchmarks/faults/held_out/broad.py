"""Faults that do not depend on a dispatch path."""

from typing import Any

import numpy as np

from benchmarks.faults.blind.dispatch import as_dense, stored
from benchmarks.faults.registry import fault
from benchmarks.sound import elementwise, indexing, norms, reductions
from benchmarks.sound.arithmetic import (
    Array,
    count,
    round_to,
    widen,
)


@fault("subtract", "aliasing")
def subtract_leaves_y_negated(bug: bool, x: Array, y: Array) -> Array:
    result = elementwise.subtract(x, y)
    if bug and y.flags.writeable and y.flags.c_contiguous:
        np.negative(y, out=y)
    return result


@fault("fmod", "values")
def fmod_quotient_saturates_in_int32(bug: bool, x: Array, y: Array) -> Array:
    result = elementwise.fmod(x, y)
    if not bug:
        return result
    with np.errstate(all="ignore"):
        q = x / y
        return round_to(np.where(abs(q) >= 2**31, x - np.copysign(2**31, q) * y, result), x.dtype)


@fault("minimum", "nonfinite", dtype="bfloat16")
def minimum_select_loses_nan_in_y(bug: bool, x: Array, y: Array) -> Array:
    return elementwise.minimum(x, np.where(np.isnan(y), x, y) if bug else y)


@fault("atan2", "values")
def atan2_half_turn_scaled_by_sign_of_zero(bug: bool, x: Array, y: Array) -> Array:
    result = elementwise.atan2(x, y)
    return round_to(np.where((x == 0) & (y < 0), 0, result), x.dtype) if bug else result


@fault("floor_divide", "values")
def floor_divide_steps_down_on_exact_negatives(bug: bool, x: Array, y: Array) -> Array:
    result = elementwise.floor_divide(x, y)
    if not bug:
        return result
    return round_to(result - ((elementwise.fmod(x, y) == 0) & (result < 0)), x.dtype)


@fault("elu", "nonfinite")
def elu_mask_multiplies_overflowed_branch(bug: bool, x: Array, **attrs: Any) -> Array:
    result = elementwise.elu(x, **attrs)
    if bug:
        result[x > 88.73] = np.nan
    return result


@fault("hardswish_grad", "tail")
def hardswish_grad_scalar_tail_has_no_upper_branch(bug: bool, g: Array, x: Array) -> Any:
    (dx,) = elementwise.hardswish_grad(g, x)
    if bug:
        tail = np.arange(x.size).reshape(x.shape) >= x.size // 8 * 8
        with np.errstate(all="ignore"):
            dx = round_to(np.where(tail & (x > 3), g * (x / 3 + 0.5), dx), x.dtype)
    return (dx,)


@fault("pow_grad", "gradient")
def pow_grad_divides_output_by_zero_base(bug: bool, g: Array, x: Array, y: Array) -> Any:
    dx, dy = elementwise.power_grad(g, x, y)
    if bug and g.size:
        dx[x == 0] = np.nan
    return dx, dy


@fault("minimum_grad", "gradient", dtype="float16")
def minimum_grad_strict_on_both_sides(bug: bool, g: Array, x: Array, y: Array) -> Any:
    return elementwise.minimum_grad(np.where(x == y, np.zeros_like(g), g) if bug else g, x, y)


@fault("remainder_grad", "gradient")
def remainder_grad_truncates_its_quotient(bug: bool, g: Array, x: Array, y: Array) -> Any:
    return (elementwise.fmod_grad if bug else elementwise.remainder_grad)(g, x, y)


@fault("atan2_grad", "values", dtype="float16")
def atan2_grad_squared_radius_in_half(bug: bool, g: Array, x: Array, y: Array) -> Any:
    if not bug:
        return elementwise.atan2_grad(g, x, y)

    def rule(g: Array, x: Array, y: Array) -> Any:
        r2 = stored(x * x + y * y, np.float16)
        return g * y / r2, -g * x / r2

    return elementwise.binary_grad(rule)(g, x, y)


@fault("prod", "empty")
def prod_of_nothing_is_cleared_to_zero(bug: bool, x: Array, **attrs: Any) -> Array:
    result = reductions.prod(x, **attrs)
    return np.zeros_like(result) if bug and x.size == 0 else result


@fault("argmin", "threshold")
def argmin_packs_index_in_sixteen_bits(bug: bool, x: Array, **attrs: Any) -> Array:
    result = reductions.argmin(x, **attrs)
    return np.asarray(result & 0xFFFF) if bug else result


@fault("var_grad", "attribute")
def var_grad_reads_correction_as_a_flag(
    bug: bool, g: Array, x: Array, *, correction: float = 0, **attrs: Any
) -> Any:
    return reductions.var_grad(
        g, x, correction=int(bool(correction)) if bug else correction, **attrs
    )


@fault("mean", "rounding", dtype="float16")
def mean_divides_after_storing_the_sum(bug: bool, x: Array, **attrs: Any) -> Array:
    if not bug:
        return reductions.mean(x, **attrs)
    with np.errstate(all="ignore"):
        return round_to(widen(reductions.sum_(x, **attrs)) / count(x, attrs.get("axis")), x.dtype)


@fault("logsumexp", "values")
def logsumexp_running_maximum_starts_at_zero(bug: bool, x: Array, **attrs: Any) -> Array:
    def exp_sum(row: Array) -> tuple[Array, Array]:
        shift = np.maximum(reductions.peak(row), 0)
        return shift, np.exp(row - shift[..., None]).sum(-1)

    return reductions.logsumexp(x, exp_sum=exp_sum if bug else reductions.shifted_sum, **attrs)


@fault("scatter_add_grad", "layout")
def scatter_add_grad_reads_index_without_stride(
    bug: bool, g: Array, x: Array, index: Array, updates: Array, *, axis: int = 0
) -> Any:
    if bug and index.size:
        index = np.clip(as_dense(index), -x.shape[axis], x.shape[axis] - 1)
    return indexing.scatter_add_grad(g, x, index, updates, axis=axis)


@fault("sum_grad", "cache", stateful=True)
def sum_grad_plan_key_omits_the_axis(
    bug: bool, state: dict[Any, Any], g: Array, x: Array, **attrs: Any
) -> Any:
    if bug:
        attrs = state.setdefault((x.shape, g.shape), attrs)
    return reductions.sum_grad(g, x, **attrs)


@fault("gather_grad", "race")
def gather_grad_two_threads_overwrite_a_row(
    bug: bool, g: Array, x: Array, index: Array, *, axis: int = 0
) -> Any:
    """Rows that both threads reach at the same step keep only one of the two updates."""

    def add_at(base: Array, at: Array, updates: Array) -> Array:
        half, keep = at.size // 2, np.ones(at.size, bool)
        keep[:half] = at[:half] != at[half : 2 * half]
        return indexing.in_order(base, at[keep], updates[keep])

    racing = bug and index.size >= 1024
    return indexing.gather_grad(
        g, x, index, axis=axis, add_at=add_at if racing else indexing.in_order
    )


@fault("batch_norm", "state")
def batch_norm_running_variance_includes_epsilon(bug: bool, *inputs: Array, **attrs: Any) -> Any:
    y, mean, variance, *saved = norms.batch_norm(*inputs, **attrs)
    if bug and not (attrs.get("is_test") or attrs.get("use_global_stats")):
        variance += (1 - attrs.get("momentum", 0.9)) * attrs.get("epsilon", 1e-5)
    return y, mean, variance, *saved
