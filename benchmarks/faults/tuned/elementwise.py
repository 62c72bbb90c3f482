"""Faults on one dispatch path: binary ops and activations."""

import math

import numpy as np

from benchmarks.faults.blind.dispatch import GRAIN, dense, head, stored
from benchmarks.faults.registry import fault
from benchmarks.faults.tuned.paths import channels_last
from benchmarks.sound import elementwise
from benchmarks.sound.arithmetic import (
    Array,
    pairwise,
    rounded,
    unbroadcast,
)


@fault("add", "layout", dtype="float32", narrow=True)
@rounded
def add_flat_loop_mixes_memory_formats(bug: bool, x: Array, y: Array) -> Array:
    """Both operands are free of gaps, so they are walked together in memory order."""
    if bug and x.shape == y.shape and channels_last(x) and dense(y) and x.shape[1] % 8 == 0:
        y = np.moveaxis(y.reshape(np.moveaxis(x, 1, -1).shape), -1, 1)
    return elementwise.add(x, y)


@fault("add", "tail", dtype="float16", narrow=True)
@rounded
def add_bias_vector_straddles_rows(bug: bool, x: Array, y: Array) -> Array:
    """The bias is indexed once for each vector, and does not wrap inside one."""
    n = y.size
    if bug and y.ndim == 1 and x.shape[-1:] == y.shape and n >= 64 and n % 8 and x.size >= 32 * n:
        at = np.arange(x.size)
        y = y[np.minimum((at - at % 8) % n + at % 8, n - 1)].reshape(x.shape)
    return elementwise.add(x, y)


@fault("subtract", "attribute", dtype="float32", narrow=True)
@rounded
def subtract_swaps_operands_for_left_column(bug: bool, x: Array, y: Array) -> Array:
    """The larger operand is put first for a broadcast along rows, and the sign is not put back."""
    column = y.ndim >= 2 and x.shape == (*y.shape[:-1], 1)
    if bug and column and y.shape[-1] >= 128 and x.size >= 16:
        x, y = y, x
    return elementwise.subtract(x, y)


@fault("multiply", "aliasing", dtype="float32", narrow=True)
def multiply_large_scaling_runs_in_place(bug: bool, x: Array, y: Array) -> Array:
    """Scaling a large dense tensor by one number reuses the input as scratch space."""
    out = elementwise.multiply(x, y)
    if bug and y.size == 1 and x.size >= 2 * GRAIN and dense(x) and x.flags.writeable:
        x[...] = out.reshape(x.shape)
    return out


@fault("remainder", "values", dtype="float32", narrow=True)
@rounded
def remainder_by_scalar_keeps_sign_of_dividend(bug: bool, x: Array, y: Array) -> Array:
    """The vector path for one divisor leaves out the step that corrects the sign."""
    if bug and y.size == 1 and x.size >= 1024 and dense(x):
        return elementwise.fmod(x, y)
    return elementwise.remainder(x, y)


@fault("pow", "values", dtype="float32", narrow=True)
@rounded
def pow_scalar_exponent_goes_through_log(bug: bool, x: Array, y: Array) -> Array:
    """Exponents without a kernel of their own use exp and log, which fail on a negative base."""
    if bug and y.size == 1 and x.size >= 4096 and y.item() not in (-2, -1, -0.5, 0, 0.5, 1, 2, 3):
        return np.where(x < 0, np.nan, elementwise.power(x, y))
    return elementwise.power(x, y)


@fault("maximum", "nonfinite", dtype="bfloat16", narrow=True)
@rounded
def maximum_row_broadcast_checks_nan_on_one_side(bug: bool, x: Array, y: Array) -> Array:
    """The operand that is kept in registers is not checked for NaN."""
    if (
        bug
        and y.ndim == 1
        and x.shape[-1:] == y.shape
        and y.size % 16 == 0
        and x.size >= max(1024, 2 * y.size)
    ):
        y = np.where(np.isnan(y), -np.inf, y)
    return elementwise.maximum(x, y)


@fault("minimum", "values", dtype="int64", narrow=True)
def minimum_vector_body_compares_low_words(bug: bool, x: Array, y: Array) -> Array:
    """The vector path compares 64-bit lanes with a 32-bit instruction."""
    if bug and x.shape == y.shape and x.size >= 256 and dense(x) and dense(y):
        return np.where(x.astype(np.int32) < y.astype(np.int32), x, y)
    return np.asarray(np.minimum(x, y))


@fault("floor_divide", "values", dtype="float32", narrow=True)
@rounded
def floor_divide_outer_broadcast_truncates(bug: bool, x: Array, y: Array) -> Array:
    """The kernel for two broadcast operands rounds towards zero."""
    out = elementwise.floor_divide(x, y)
    if bug and out.size >= 1024 and x.size < out.size and y.size < out.size:
        return np.where((out < 0) & (np.fmod(x, y) != 0), out + 1, out)
    return out


@fault("add_grad", "threshold", dtype="float32", narrow=True)
@rounded
def add_grad_bias_reduction_drops_last_row_tile(
    bug: bool, g: Array, x: Array, y: Array
) -> tuple[Array, ...]:
    """The two-stage sum for a bias counts only whole tiles of 128 rows."""
    dx, dy = elementwise.add_grad(g, x, y)
    if bug and y.ndim == 1 and g.shape[-1:] == y.shape and y.size >= 32 and g.size >= 512 * y.size:
        table = g.reshape(-1, y.size)
        dy = table[: len(table) // 128 * 128].sum(0) if len(table) % 128 else dy
    return dx, dy


@fault("multiply_grad", "gradient", dtype="bfloat16", narrow=True)
@rounded
def multiply_grad_channel_gate_sums_over_batch(
    bug: bool, g: Array, x: Array, y: Array
) -> tuple[Array, ...]:
    """A gate of shape (N, C, 1, 1) is sent to the kernel for a scale per channel."""
    dx, dy = elementwise.multiply_grad(g, x, y)
    gate = x.ndim == 4 and y.shape == (*x.shape[:2], 1, 1)
    if bug and gate and x.shape[1] >= 8 and math.prod(x.shape[2:]) >= 16:
        dy = np.broadcast_to(dy.sum(0), y.shape)
    return dx, dy


@fault("maximum_grad", "gradient", dtype="float32", narrow=True)
@rounded
def maximum_grad_fused_broadcast_pays_ties_twice(
    bug: bool, g: Array, x: Array, y: Array
) -> tuple[Array, ...]:
    """The fused kernel tests both operands for equality with the output."""
    if bug and x.shape == g.shape and 1 < y.size < g.size and g.size >= 4096:
        return g * (x >= y), unbroadcast(g * (y >= x), y, pairwise)
    return elementwise.maximum_grad(g, x, y)


@fault("divide_grad", "values", dtype="float16", narrow=True)
@rounded
def divide_grad_paired_lanes_square_divisor_in_half(
    bug: bool, g: Array, x: Array, y: Array
) -> tuple[Array, ...]:
    """The square of the divisor overflows or underflows in half precision."""
    dx, dy = elementwise.divide_grad(g, x, y)
    if bug and x.shape == y.shape and x.size >= 8192 and x.size % 8 == 0:
        dy = -g * x / stored(y * y, np.float16)
    return dx, dy


@fault("gelu", "attribute", dtype="float32", narrow=True)
@rounded
def gelu_threaded_strided_loop_ignores_approximate(
    bug: bool, x: Array, *, approximate: bool = False
) -> Array:
    """The threaded fallback for strided input always uses erf."""
    if bug and x.size > GRAIN and not dense(x):
        approximate = False
    return elementwise.gelu(x, approximate=approximate)


@fault("elu_grad", "attribute", dtype="float32", narrow=True)
@rounded
def elu_grad_blocked_channels_drop_alpha(
    bug: bool, g: Array, x: Array, *, alpha: float = 1.0
) -> tuple[Array, ...]:
    """The primitive for blocked channels is built with the default alpha."""
    if bug and channels_last(x) and x.shape[1] % 16 == 0:
        alpha = 1.0
    return elementwise.elu_grad(g, x, alpha=alpha)


@fault("hardswish", "tail", dtype="float16", narrow=True)
def hardswish_misaligned_head_is_only_copied(bug: bool, x: Array) -> Array:
    """The elements before the first vector boundary go through unchanged."""
    out = elementwise.hardswish(x)
    if bug and x.size >= 1024 and dense(x) and head(x):
        out.flat[: head(x)] = x.flat[: head(x)]
    return out
