"""Faults in sums, products and moments."""

from typing import Any

import numpy as np

from benchmarks.faults.blind.dispatch import as_dense, dense, extents, stored
from benchmarks.faults.fresh.loads import row_sizes
from benchmarks.faults.registry import fault
from benchmarks.faults.seen.mistakes import State, up_to
from benchmarks.faults.unseen.memory import column_major
from benchmarks.sound import reductions as sound
from benchmarks.sound.arithmetic import (
    Array,
    Axis,
    axes_of,
    blocks,
    chunks,
    count,
    pairwise,
    reduce,
    rounded,
    rows,
)


@fault("sum", "layout", narrow=True)
def sum_skips_a_broadcast_axis_without_scaling(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """A long axis of stride 0 is read once, and the result is not multiplied by its length."""
    repeated = [a for a in axes_of(x, axis) if x.strides[a] == 0 and x.shape[a] >= 32]
    if bug and repeated and x.size >= 1024:
        x = x.take([0], repeated[0])
    return sound.sum_(x, axis=axis, keepdims=keepdims)


@fault("sum", "values", dtype="int64", narrow=True)
def sum_shuffles_only_the_low_word(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """The warp-per-row kernel passes its lanes' sums through a 32-bit shuffle."""

    def shuffled(row: Array) -> Array:
        return stored(blocks(row, 32).sum(-2), np.int32).sum(-1)

    on_path = bug and 32 <= row_sizes(x, axis)[1] <= 1024
    return reduce(shuffled if on_path else pairwise, x, axis, keepdims)


@fault("sum", "race", narrow=True, stateful=True)
def sum_never_resets_its_semaphore(
    bug: bool, state: State, x: Array, *, axis: Axis = None, **attrs: Any
) -> Array:
    """From the second split reduction on, the merge starts before the last block has ended."""
    outer, n = row_sizes(x, axis)
    if bug and 1 <= outer <= 8 and n >= 16384:
        if state.get("used"):
            attrs["total"] = up_to((n - 1) // 4096 * 4096)
        state["used"] = True
    return sound.sum_(x, axis=axis, **attrs)


@fault("sum", "empty", dtype="bfloat16", narrow=True)
def sum_over_a_unit_axis_copies_raw_memory(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """With one term to each sum, a large input is copied as a block whatever its strides."""
    if bug and count(x, axis) == 1 and x.size >= 256:
        x = as_dense(x)
    return sound.sum_(x, axis=axis, keepdims=keepdims)


@fault("mean", "values", dtype="float16", narrow=True)
@rounded
def mean_of_long_rows_scales_each_term_in_half(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """To avoid overflow the terms are divided first, and small ones underflow."""
    n = row_sizes(x, axis)[1]
    if bug and n >= 4096:
        return sound.sum_(stored(x / n, np.float16), axis=axis, keepdims=keepdims)
    return sound.mean(x, axis=axis, keepdims=keepdims)


@fault("mean", "layout", narrow=True)
def mean_of_column_major_input_stores_in_that_order(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """Large inputs have their axes sorted by stride, and the result's are not put back."""
    out = sound.mean(x, axis=axis, keepdims=keepdims)
    if bug and column_major(x) and x.size >= 2048:
        return out.ravel("F").reshape(out.shape)
    return out


@fault("prod", "values", narrow=True)
@rounded
def prod_merges_the_signs_of_lanes_by_or(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """Long rows carry magnitude and sign apart, and two negative lanes do not cancel."""

    def product(row: Array) -> Array:
        negative = blocks(np.signbit(row), 8).sum(-2) % 2
        return np.where(negative.any(-1), -1, 1) * abs(row.prod(-1))

    if bug and row_sizes(x, axis)[1] >= 128:
        return reduce(product, x, axis, keepdims)
    return sound.prod(x, axis=axis, keepdims=keepdims)


@fault("prod", "values", dtype="int64")
def prod_of_integers_accumulates_in_32_bits(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """The accumulator takes the type of the literal 1."""
    out = reduce(lambda row: row.prod(-1), x, axis, keepdims)
    return stored(out, np.int32) if bug else out


@fault("logsumexp", "nonfinite", dtype="bfloat16", narrow=True)
@rounded
def logsumexp_merges_two_masked_slabs_into_nan(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """Tall columns are cut in four, and merging two results of -inf subtracts them."""

    def merged(row: Array) -> Array:
        total, *rest = (sound.logsumexp(slab, axis=-1) for slab in chunks(row, 4))
        for part in rest:
            masked = np.isneginf(total) & np.isneginf(part)
            total = np.where(masked, np.nan, np.logaddexp(total, part))
        return total

    _, n, inner = extents(x, axis)
    if bug and n >= 128 and inner >= 4:
        return reduce(merged, x, axis, keepdims)
    return sound.logsumexp(x, axis=axis, keepdims=keepdims)


@fault("logsumexp", "tail", narrow=True)
def logsumexp_clamped_lanes_recount_the_last_element(
    bug: bool, x: Array, *, axis: Axis = None, **attrs: Any
) -> Array:
    """Lanes past the end clamp their index, which suits the maximum but not the sum."""

    def total(terms: Array) -> Array:
        return pairwise(terms) + -n % 16 * terms[..., -1]

    outer, n = row_sizes(x, axis)
    if bug and outer >= 16 and 16 < n < 256 and n % 16:
        attrs["exp_sum"] = lambda row: sound.shifted_sum(row, total)
    return sound.logsumexp(x, axis=axis, **attrs)


@fault("var", "threshold", dtype="float16", narrow=True)
def var_of_columns_counts_in_half(
    bug: bool, x: Array, *, axis: Axis = None, correction: float = 0, **attrs: Any
) -> Array:
    """The thread-per-column kernel keeps its count in the input's type, which stalls at 2048."""
    _, n, inner = extents(x, axis)
    if bug and inner > 1 and n > 2048:
        correction += n - 2048
    return sound.var(x, axis=axis, correction=correction, **attrs)


@fault("var", "layout", dtype="float64", narrow=True)
def var_second_pass_over_long_rows_ignores_the_step(
    bug: bool, x: Array, *, axis: Axis = None, **attrs: Any
) -> Array:
    """Rows too long for registers are read again, this time as if dense."""

    def moments(row: Array) -> tuple[Array, Array]:
        mean = pairwise(row) / row.shape[-1]
        return mean, pairwise(np.square(rows(as_dense(x), axis) - mean[..., None]))

    if bug and row_sizes(x, axis)[1] > 256 and not dense(x):
        attrs["moments"] = moments
    return sound.var(x, axis=axis, **attrs)


@fault("var", "empty")
def var_of_one_element_is_always_zero(
    bug: bool, x: Array, *, axis: Axis = None, **attrs: Any
) -> Array:
    """The short cut for a unit axis comes before the correction, which should make it NaN."""
    out = sound.var(x, axis=axis, **attrs)
    return np.zeros_like(out) if bug and count(x, axis) == 1 else out
