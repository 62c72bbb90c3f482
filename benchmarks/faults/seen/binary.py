"""Faults in the binary ops."""

from typing import Any

import numpy as np

from benchmarks.faults.registry import fault
from benchmarks.faults.seen.mistakes import (
    accumulating_in,
    as_dense,
    chop,
    clobber,
    dense,
    fill,
    past_row_ends,
    through,
)
from benchmarks.sound import elementwise as sound
from benchmarks.sound.arithmetic import Array, pairwise, rounded, unbroadcast


@fault("add", "tail", narrow=True)
def add_leaves_tail_of_vector_path_unwritten(bug: bool, x: Array, y: Array, *, out: Any) -> Array:
    vectorised = x.shape == y.shape and dense(x) and dense(y) and x.size >= 64
    return fill(out, sound.add(x, y), x.size // 8 * 8 if bug and vectorised else None)


@fault("add", "layout")
def add_ignores_strides_of_second_operand(bug: bool, x: Array, y: Array) -> Array:
    return sound.add(x, as_dense(y) if bug else y)


@fault("add", "rounding", dtype="bfloat16")
@rounded
def add_truncates_to_bfloat16(bug: bool, x: Array, y: Array) -> Array:
    return chop(x + y, 8) if bug else x + y


@fault("add", "attribute", narrow=True)
def add_takes_column_for_row_of_square_matrix(bug: bool, x: Array, y: Array) -> Array:
    if bug and y.ndim == 2 and y.shape[1] == 1 and x.shape == (y.size, y.size):
        y = y.T
    return sound.add(x, y)


@fault("add_grad", "gradient")
def add_grad_averages_over_broadcast_axes(bug: bool, g: Array, x: Array, y: Array) -> Any:
    return sound.add_grad(g, x, y, total=(lambda t: pairwise(t) / t.shape[-1]) if bug else pairwise)


@fault("add_grad", "rounding", dtype="float16", narrow=True)
def add_grad_sums_bias_gradient_in_half(bug: bool, g: Array, x: Array, y: Array) -> Any:
    bias = y.ndim == 1 and x.ndim > 1
    return sound.add_grad(g, x, y, total=accumulating_in(g.dtype) if bug and bias else pairwise)


@fault("add_grad", "empty")
def add_grad_returns_early_on_empty_upstream(
    bug: bool, g: Array, x: Array, y: Array, *, out: Any
) -> Any:
    return out if bug and g.size == 0 else tuple(map(fill, out, sound.add_grad(g, x, y)))


@fault("subtract", "attribute", narrow=True)
def subtract_swaps_operands_when_first_has_lower_rank(bug: bool, x: Array, y: Array) -> Array:
    return sound.subtract(y, x) if bug and 0 < x.ndim < y.ndim else sound.subtract(x, y)


@fault("subtract", "aliasing")
def subtract_negates_second_operand_in_place(bug: bool, x: Array, y: Array) -> Array:
    result = sound.subtract(x, y)
    if bug:
        clobber(y, -y)
    return result


@fault("subtract_grad", "gradient", narrow=True)
def subtract_grad_loses_sign_for_scalar_operand(bug: bool, g: Array, x: Array, y: Array) -> Any:
    return (sound.add_grad if bug and y.size == 1 < x.size else sound.subtract_grad)(g, x, y)


@fault("multiply", "tail")
def multiply_stores_whole_last_vector(bug: bool, x: Array, y: Array, *, out: Any) -> Array:
    if bug and dense(out):
        past_row_ends(out.reshape(-1), 4)[...] = 0
    return fill(out, sound.multiply(x, y))


@fault("multiply", "nonfinite")
@rounded
def multiply_short_cuts_zero_times_anything(bug: bool, x: Array, y: Array) -> Array:
    return np.where(bug & ((x == 0) | (y == 0)), 0, x * y)


@fault("multiply", "threshold")
def multiply_launches_at_most_65535_rows(bug: bool, x: Array, y: Array, *, out: Any) -> Array:
    too_tall = out.ndim > 1 and len(out) > 65535
    return fill(out, sound.multiply(x, y), 65535 * out[0].size if bug and too_tall else None)


@fault("multiply_grad", "layout", narrow=True)
def multiply_grad_reads_broadcast_upstream_as_dense(bug: bool, g: Array, x: Array, y: Array) -> Any:
    return sound.multiply_grad(as_dense(g) if bug and 0 in g.strides else g, x, y)


@fault("divide", "rounding", narrow=True)
@rounded
def divide_skips_newton_step_for_scalar_divisor(bug: bool, x: Array, y: Array) -> Array:
    return x * chop(1 / y, 14) if bug and y.size == 1 and x.size >= 32 else x / y


@fault("divide", "values")
@rounded
def divide_guards_divisor_with_epsilon(bug: bool, x: Array, y: Array) -> Array:
    return x / (y + np.copysign(1e-12, y) if bug else y)


@fault("divide_grad", "values", dtype="float16")
def divide_grad_squares_divisor_in_half(bug: bool, g: Array, x: Array, y: Array) -> Any:
    half = g.dtype
    wrong = sound.binary_grad(lambda g, x, y: (g / y, -g * x / through(half, y * y)))
    return (wrong if bug else sound.divide_grad)(g, x, y)


@fault("pow", "values")
@rounded
def pow_loses_sign_of_negative_base(bug: bool, x: Array, y: Array) -> Array:
    return sound.power(np.where(bug & (y == np.rint(y)), abs(x), x), y)


@fault("pow", "nonfinite")
@rounded
def pow_propagates_nan_through_zero_exponent(bug: bool, x: Array, y: Array) -> Array:
    return np.where(bug & np.isnan(x), x, sound.power(x, y))


@fault("pow_grad", "gradient")
@rounded
def pow_grad_divides_output_by_base(bug: bool, g: Array, x: Array, y: Array) -> Any:
    dx, dy = sound.power_grad(g, x, y)
    return unbroadcast(g * y * (x**y / x), x, pairwise) if bug else dx, dy


@fault("maximum", "nonfinite")
@rounded
def maximum_drops_nan_in_first_operand(bug: bool, x: Array, y: Array) -> Array:
    return np.where(x > y, x, y) if bug else np.maximum(x, y)


@fault("maximum_grad", "gradient")
def maximum_grad_gives_tie_to_both(bug: bool, g: Array, x: Array, y: Array) -> Any:
    dx, _ = sound.maximum_grad(g, x, y, share=1.0)
    _, dy = sound.maximum_grad(g, x, y, share=0.0 if bug else 1.0)
    return dx, dy


@fault("minimum", "tail", narrow=True)
@rounded
def minimum_drops_nan_in_scalar_tail(bug: bool, x: Array, y: Array) -> Array:
    result = np.array(np.minimum(x, y))
    if bug and result.size > 16:
        body = result.size // 16 * 16
        result.flat[body:] = np.fmin(x, y).flat[body:]
    return result


@fault("minimum_grad", "gradient")
def minimum_grad_gives_tie_to_neither(bug: bool, g: Array, x: Array, y: Array) -> Any:
    dx, _ = sound.minimum_grad(g, x, y, share=0.0)
    _, dy = sound.minimum_grad(g, x, y, share=1.0 if bug else 0.0)
    return dx, dy


@fault("fmod", "values")
@rounded
def fmod_subtracts_rounded_multiple(bug: bool, x: Array, y: Array) -> Array:
    return np.where(bug & np.isfinite(y), x - np.trunc(x / y) * y, np.fmod(x, y))


@fault("fmod", "nonfinite")
@rounded
def fmod_by_infinity_is_nan(bug: bool, x: Array, y: Array) -> Array:
    return np.fmod(x, y) - 0 * y if bug else np.fmod(x, y)


@fault("fmod_grad", "gradient")
def fmod_grad_floors_the_quotient(bug: bool, g: Array, x: Array, y: Array) -> Any:
    return (sound.remainder_grad if bug else sound.fmod_grad)(g, x, y)


@fault("remainder", "values")
@rounded
def remainder_adds_divisor_to_exact_multiples(bug: bool, x: Array, y: Array) -> Array:
    r = np.fmod(x, y)
    return np.where((x < 0) != (y < 0), r + y, r) if bug else np.remainder(x, y)


@fault("remainder", "layout", narrow=True)
def remainder_is_fmod_on_strided_path(bug: bool, x: Array, y: Array) -> Array:
    return (sound.fmod if bug and not (dense(x) or dense(y)) else sound.remainder)(x, y)


@fault("remainder_grad", "gradient")
def remainder_grad_takes_divisor_for_constant(bug: bool, g: Array, x: Array, y: Array) -> Any:
    dx, dy = sound.remainder_grad(g, x, y)
    return dx, np.zeros_like(dy) if bug else dy


@fault("floor_divide", "values")
@rounded
def floor_divide_goes_through_int32(bug: bool, x: Array, y: Array) -> Array:
    q = np.floor_divide(x, y)
    return np.where(bug & np.isfinite(q), np.clip(q, -(2.0**31), 2.0**31), q)


@fault("floor_divide", "rounding", dtype="bfloat16")
def floor_divide_rounds_quotient_before_floor(bug: bool, x: Array, y: Array) -> Array:
    return rounded(np.floor)(sound.divide(x, y)) if bug else sound.floor_divide(x, y)


@fault("atan2", "values")
@rounded
def atan2_is_nan_at_the_origin(bug: bool, x: Array, y: Array) -> Array:
    return np.where(bug & (x == 0) & (y == 0), x / y, np.arctan2(x, y))


@fault("atan2_grad", "values")
def atan2_grad_guards_radius_with_epsilon(bug: bool, g: Array, x: Array, y: Array) -> Any:
    def guarded(g: Array, x: Array, y: Array) -> Any:
        scaled = g / (x * x + y * y + 1e-8)
        return scaled * y, -scaled * x

    return (sound.binary_grad(guarded) if bug else sound.atan2_grad)(g, x, y)
