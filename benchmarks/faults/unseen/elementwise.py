"""Faults in binary ops and activations."""

import math
from functools import partial
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from benchmarks.faults.blind.dispatch import GRAIN, dense, head, stored
from benchmarks.faults.registry import fault
from benchmarks.faults.unseen.memory import (
    as_channels_last,
    channels_last,
    column_major,
    narrow_sum,
)
from benchmarks.sound import elementwise as sound
from benchmarks.sound.arithmetic import Array, pairwise, rounded, unbroadcast


@fault("add", "layout", narrow=True)
def channel_bias_indexed_as_planar(bug: bool, x: Array, y: Array) -> Array:
    """The vectorised bias add finds the channel of an offset as if memory were NCHW."""
    if bug and channels_last(x) and x.shape[1] % 4 == 0:
        per_channel = (x.shape[1], 1, 1)
        if y.shape in (per_channel, (1, *per_channel)):
            y = as_channels_last(np.broadcast_to(y, x.shape))
    return sound.add(x, y)


@fault("subtract", "threshold", narrow=True)
def threaded_scalar_minuend_swapped(bug: bool, x: Array, y: Array) -> Array:
    """The threaded tensor-and-scalar loop assumes that the op commutes."""
    if bug and x.size == 1 and y.size >= GRAIN and dense(y):
        x, y = y, x
    return sound.subtract(x, y)


@fault("pow", "values", narrow=True)
@rounded
def scalar_negative_odd_power_loses_sign(bug: bool, x: Array, y: Array) -> Array:
    """The vector loop for one exponent tests oddness with C's `n % 2 == 1`."""
    if bug and y.size == 1 and x.size >= 16 and dense(x) and np.fmod(y, 2).item() == -1:
        x = np.abs(x)
    return sound.power(x, y)


@fault("maximum", "nonfinite", dtype="bfloat16", narrow=True)
@rounded
def row_broadcast_maximum_drops_nan(bug: bool, x: Array, y: Array) -> Array:
    """The loop that keeps a row in registers checks only the streamed operand for NaN."""
    if bug and x.ndim >= 2 and y.shape == x.shape[-1:] and 16 <= y.size < x.size:
        body = np.arange(y.size) < y.size // 16 * 16
        y = np.where(body & np.isnan(y), -np.inf, y)
    return sound.maximum(x, y)


@fault("remainder", "values", narrow=True)
@rounded
def vector_remainder_adjusts_exact_multiples(bug: bool, x: Array, y: Array) -> Array:
    """The unrolled loop adds the divisor when signs differ, even to a zero remainder."""
    out = sound.remainder(x, y)
    if bug and x.shape == y.shape and x.size >= 32 and dense(x, y):
        body = np.arange(x.size).reshape(x.shape) < x.size // 32 * 32
        return np.where(body & (out == 0) & (y < 0), y, out)
    return out


@fault("floor_divide", "values", dtype="int32", narrow=True)
def invariant_divisor_truncates(bug: bool, x: Array, y: Array) -> Array:
    """Division by one divisor becomes a multiply and shift, which rounds towards zero."""
    with np.errstate(all="ignore"):
        if bug and y.size == 1 and x.size >= 1024 and y.item() > 1:
            x = x - np.fmod(x, y)
        return np.array(np.floor_divide(x, y), order="C")


@fault("atan2", "layout", dtype="float64", narrow=True)
def matching_strides_write_transposed(bug: bool, x: Array, y: Array) -> Array:
    """Operands with equal strides take the flat loop, but the output is row-major."""
    out = sound.atan2(x, y)
    if bug and x.shape == y.shape and column_major(x) and column_major(y):
        return out.ravel("F").reshape(out.shape)
    return out


@fault("gelu", "attribute", narrow=True)
def channels_last_gelu_is_always_exact(bug: bool, x: Array, *, approximate: bool = False) -> Array:
    """The library primitive for images is built without the flag."""
    if bug and channels_last(x) and x.shape[1] % 8 == 0:
        approximate = False
    return sound.gelu(x, approximate=approximate)


@fault("gelu_grad", "values", dtype="float16", narrow=True)
@rounded
def packed_gelu_slope_squares_in_half(
    bug: bool, g: Array, x: Array, *, approximate: bool = False
) -> Any:
    """The packed loop squares in 16 bits, then multiplies the infinity by zero."""
    (dx,) = sound.gelu_grad(g, x, approximate=approximate)
    if bug and approximate and x.size >= 512 and x.size % 8 == 0:
        dx = dx + 0 * stored(x * x, np.float16)
    return (dx,)


@fault("elu", "attribute", narrow=True)
def peeled_elu_head_ignores_alpha(bug: bool, x: Array, *, alpha: float = 1.0) -> Array:
    """The scalar loop up to the first vector boundary uses the default."""
    out = sound.elu(x, alpha=alpha)
    if bug and dense(x) and x.size >= 64:
        out.reshape(-1)[: head(x)] = sound.elu(x.reshape(-1)[: head(x)])
    return out


@fault("hardswish_grad", "layout", dtype="float16", narrow=True)
def upstream_assumed_channels_last(bug: bool, g: Array, x: Array) -> Any:
    """The flat loop is chosen on the format of `x` alone."""
    if bug and channels_last(x) and dense(g):
        g = as_channels_last(g)
    return sound.hardswish_grad(g, x)


@fault("add_grad", "tail", narrow=True)
@rounded
def tall_bias_gradient_edge_columns_unmerged(bug: bool, g: Array, x: Array, y: Array) -> Any:
    """The second stage of a tall column sum covers only whole tiles of 32 columns."""
    dx, dy = sound.add_grad(g, x, y)
    if bug and y.shape == g.shape[-1:] and y.size > 32 and g.size >= 1024 * y.size:
        edge = y.size // 32 * 32
        dy.reshape(-1)[edge:] = g.reshape(-1, y.size)[:256, edge:].sum(0)
    return dx, dy


@fault("multiply_grad", "rounding", dtype="bfloat16", narrow=True)
@rounded
def channel_gate_gradient_sums_narrowly(bug: bool, g: Array, x: Array, y: Array) -> Any:
    """The fused kernel for one gate per feature map accumulates in the dtype."""
    gated = x.ndim == 4 and y.shape == (*x.shape[:2], 1, 1) and math.prod(x.shape[2:]) >= 256
    total = partial(narrow_sum, dtype=bfloat16) if bug and gated else pairwise
    return sound.multiply_grad(g, x, y, total=total)


@fault("divide_grad", "values", dtype="float16", narrow=True)
@rounded
def row_divisor_squared_in_half(bug: bool, g: Array, x: Array, y: Array) -> Any:
    """With one divisor per row, its square is hoisted into a 16-bit variable."""
    dx, dy = sound.divide_grad(g, x, y)
    if bug and x.ndim >= 2 and y.shape == (*x.shape[:-1], 1) and x.shape[-1] >= 32:
        dy = -unbroadcast(g * x, y, pairwise) / stored(y * y, np.float16)
    return dx, dy


@fault("minimum_grad", "gradient", narrow=True)
@rounded
def scalar_clamp_counts_ties_twice(bug: bool, g: Array, x: Array, y: Array) -> Any:
    """The clamp kernel for a scalar bound uses inclusive masks on both sides."""
    if bug and y.size == 1 and x.size >= 256:
        return sound.minimum_grad(g, x, y, share=1.0)[0], sound.minimum_grad(g, x, y, share=0.0)[1]
    return sound.minimum_grad(g, x, y)


@fault("elu", "values")
@rounded
def elu_subtracts_one_from_exp(bug: bool, x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x > 0, x, alpha * (np.exp(x) - 1)) if bug else sound.elu(x, alpha=alpha)


@fault("fmod", "values")
@rounded
def fmod_from_rounded_quotient(bug: bool, x: Array, y: Array) -> Array:
    out = sound.fmod(x, y)
    return np.where(np.isfinite(y), x - np.trunc(x / y) * y, out) if bug else out


@fault("pow_grad", "gradient")
@rounded
def base_gradient_divides_result_by_base(bug: bool, g: Array, x: Array, y: Array) -> Any:
    """Reusing the forward result gives 0 / 0 at a zero base."""
    dx, dy = sound.power_grad(g, x, y)
    if bug:
        dx = unbroadcast(g * y * (sound.power(x, y) / x), x, pairwise)
    return dx, dy


@fault("hardswish", "values", dtype="float16")
@rounded
def hardswish_product_overflows_before_division(bug: bool, x: Array) -> Array:
    return stored(x * np.clip(x + 3, 0, 6), np.float16) / 6 if bug else sound.hardswish(x)


@fault("remainder", "values", dtype="int64")
def integer_remainder_goes_through_double(bug: bool, x: Array, y: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.array(np.remainder(stored(x, np.float64) if bug else x, y), order="C")
