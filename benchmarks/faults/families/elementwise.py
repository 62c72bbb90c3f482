"""Faults in unary ops, activations, comparisons, where and add_n."""

import functools
from typing import Any

import numpy as np

from benchmarks.faults.families.base import sound
from benchmarks.faults.registry import fault
from benchmarks.faults.seen.mistakes import as_dense, chop, clobber, dense, fill
from benchmarks.sound.arithmetic import Array, rounded


@fault("round", "values")
def round_takes_halves_away_from_zero(bug: bool, x: Array) -> Array:
    y = sound.round(x)
    return np.where(np.abs(x - y) == 0.5, x + np.copysign(0.5, x), y) if bug else y


@fault("floor", "values", narrow=True)
def floor_vector_path_converts_through_int32(bug: bool, x: Array) -> Array:
    y = sound.floor(x)
    if bug and dense(x) and x.size >= 64:
        return np.where(np.isfinite(x), np.clip(y, -(2.0**31), 2.0**31), y)
    return y


@fault("sin", "values")
def sin_reduces_its_argument_in_one_step(bug: bool, x: Array) -> Array:
    if bug:
        wide = x.astype(np.float64)
        return np.sin(wide - np.rint(wide / (2 * np.pi)) * 6.28318530718).astype(x.dtype)
    return sound.sin(x)


@fault("exp", "values")
def exp_clamps_its_argument_at_88(bug: bool, x: Array) -> Array:
    return sound.exp(np.where((x > 88) & (x < 89), 88, x) if bug else x)


@fault("rsqrt", "rounding", narrow=True)
def rsqrt_skips_newton_step_in_tail(bug: bool, x: Array) -> Array:
    y = sound.rsqrt(x)
    if bug and dense(x) and x.size > 256:
        body = x.size // 8 * 8
        y.flat[body:] = chop(y.flat[body:], 14)
    return y


@fault("log1p", "values", dtype="bfloat16")
@rounded
def log1p_adds_one_in_float32(bug: bool, x: Array) -> Array:
    return np.log(1 + x) if bug else sound.log1p(x)


@fault("tanh", "nonfinite", narrow=True)
def tanh_vector_clamp_drops_nan(bug: bool, x: Array) -> Array:
    y = sound.tanh(x)
    if bug and dense(x):
        body = x.size // 32 * 32
        y.flat[:body] = np.fmax(y.flat[:body], -1)
    return y


@fault("abs_grad", "gradient")
def abs_grad_divides_by_magnitude(bug: bool, g: Array, x: Array) -> Any:
    return (g * (x / np.abs(x)),) if bug else sound.abs_grad(g, x)


@fault("leaky_relu_grad", "attribute")
def leaky_relu_grad_reads_side_from_output(
    bug: bool, g: Array, x: Array, *, negative_slope: float, outputs: tuple[Array, ...]
) -> Any:
    return sound.leaky_relu_grad(g, outputs[0] if bug else x, negative_slope=negative_slope)


@fault("softplus", "attribute")
def softplus_threshold_ignores_beta(bug: bool, x: Array, *, beta: float) -> Array:
    y = sound.softplus(x, beta=beta)
    return np.where(x > 20, x, y) if bug else y


@fault("silu_grad", "values")
@rounded
def silu_grad_divides_overflowing_exps(bug: bool, g: Array, x: Array) -> Any:
    if bug:
        e = np.exp(-x)
        return (g * (1 + x * e / (1 + e)) / (1 + e),)
    return sound.silu_grad(g, x)


@fault("clip", "attribute")
def clip_takes_zero_bound_for_absent(bug: bool, x: Array, *, min: Any, max: Any) -> Array:
    return sound.clip(x, min=min, max=(max or None) if bug else max)


@fault("scale", "attribute", narrow=True)
def scale_by_one_is_a_copy(bug: bool, x: Array, **attrs: Any) -> Array:
    return x.copy() if bug and attrs["scale"] == 1 and dense(x) else sound.scale(x, **attrs)


@fault("relu", "tail", dtype="int8", narrow=True)
def relu_tail_compares_bytes_as_unsigned(bug: bool, x: Array) -> Array:
    y = sound.relu(x)
    if bug and dense(x) and x.size > 64 and x.size % 64 > 48:
        body = x.size // 16 * 16
        y.flat[body:] = x.flat[body:]
    return y


@fault("less_equal", "nonfinite")
def less_equal_negates_greater(bug: bool, x: Array, y: Array) -> Array:
    return ~sound.less(y, x) if bug else sound.less_equal(x, y)


@fault("equal", "values", dtype="int64")
def equal_compares_int64_as_doubles(bug: bool, x: Array, y: Array) -> Array:
    return sound.equal(x.astype(np.float64), y.astype(np.float64)) if bug else sound.equal(x, y)


@fault("where", "nonfinite", narrow=True)
def where_blends_scalar_operand_arithmetically(bug: bool, mask: Array, x: Array, y: Array) -> Array:
    return x * mask + y * ~mask if bug and y.size == 1 < x.size else sound.where(mask, x, y)


@fault("where_grad", "layout", narrow=True)
def where_grad_same_shape_path_ignores_strides_of_condition(
    bug: bool, g: Array, mask: Array, x: Array, y: Array
) -> Any:
    fast = mask.shape == x.shape == y.shape and dense(g)
    return sound.where_grad(g, as_dense(mask) if bug and fast else mask, x, y)


@fault("add_n", "rounding", dtype="float16")
def add_n_rounds_each_partial_sum(bug: bool, xs: list[Array]) -> Array:
    return functools.reduce(np.add, xs[1:], xs[0].copy()) if bug else sound.add_n(xs)


@fault("add_n", "threshold", narrow=True)
def add_n_second_batch_of_eight_overwrites_first(bug: bool, xs: list[Array]) -> Array:
    return sound.add_n(xs[(len(xs) - 1) // 8 * 8 :] if bug else xs)


@fault("add_n", "aliasing", narrow=True)
def add_n_accumulates_into_first_large_input(bug: bool, xs: list[Array]) -> Array:
    y = sound.add_n(xs)
    if bug and len(xs) > 2 and dense(xs[0]) and y.size >= 16384:
        clobber(xs[0], y)
    return y


@fault("sigmoid", "threshold", dtype="float16")
def sigmoid_launches_at_most_65535_rows(bug: bool, x: Array, *, out: Any) -> Array:
    return fill(out, sound.sigmoid(x), 65535 * x.shape[-1] if bug and x.ndim > 1 else None)
