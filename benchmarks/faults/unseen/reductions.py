"""Faults in ops that reduce axes away."""

import math
from functools import partial
from typing import Any

import numpy as np

from benchmarks.faults.blind.dispatch import GRAIN, as_dense, dense, extents, head, stored
from benchmarks.faults.registry import fault
from benchmarks.faults.unseen.memory import channels_last, column_major, narrow_sum
from benchmarks.sound import reductions as sound
from benchmarks.sound.arithmetic import (
    Array,
    Axis,
    along,
    axes_of,
    blocks,
    count,
    pairwise,
    reduce,
    rounded,
    two_pass,
)


def _split(row: Array, width: int) -> list[Array]:
    return [row[..., start : start + width] for start in range(0, row.shape[-1], width)]


@fault("sum", "tail", narrow=True)
def middle_axis_unroll_drops_rows(bug: bool, x: Array, *, axis: Axis = None, **attrs: Any) -> Array:
    """The kernel for a middle axis takes four rows a step and has no remainder loop."""
    outer, n, inner = extents(x, axis)
    if bug and outer > 1 and n >= 64 and inner >= 32:
        attrs["total"] = lambda row: pairwise(row[..., : n // 4 * 4])
    return sound.sum_(x, axis=axis, **attrs)


@fault("sum", "rounding", dtype="float16", narrow=True)
def packed_column_sum_stays_in_half(
    bug: bool, x: Array, *, axis: Axis = None, **attrs: Any
) -> Array:
    """One thread per pair of columns adds with packed 16-bit instructions."""
    outer, n, inner = extents(x, axis)
    if bug and outer == 1 and 128 <= n <= 4096 and inner >= 64 and inner % 2 == 0:
        attrs["total"] = partial(narrow_sum, dtype=np.float16)
    return sound.sum_(x, axis=axis, **attrs)


@fault("mean", "threshold", narrow=True)
def threaded_mean_averages_uneven_chunks(
    bug: bool, x: Array, *, axis: Axis = None, **attrs: Any
) -> Array:
    """A large full reduction gives the short last chunk the weight of a whole one."""
    if bug and count(x, axis) == x.size > GRAIN:
        attrs["total"] = lambda row: np.mean([c.mean(-1) for c in _split(row, GRAIN)], 0) * x.size
    return sound.mean(x, axis=axis, **attrs)


@fault("mean", "layout", dtype="bfloat16", narrow=True)
def global_pool_divides_by_padded_area(
    bug: bool, x: Array, *, axis: Axis = None, **attrs: Any
) -> Array:
    """The channels-last pooling kernel counts the padding of its last pass of seven pixels."""
    n = count(x, axis)
    if bug and channels_last(x) and axes_of(x, axis) == (2, 3) and x.shape[1] >= 8 and n > 7:
        attrs["total"] = lambda row: pairwise(row) * (n / (-(-n // 7) * 7))
    return sound.mean(x, axis=axis, **attrs)


@fault("max", "tail", narrow=True)
def idle_warp_lanes_offer_zero(bug: bool, x: Array, *, axis: Axis = None, **attrs: Any) -> Array:
    """With a warp per row, masked loads give zero."""
    outer, n, inner = extents(x, axis)
    if bug and inner == 1 and outer >= 32 and 32 < n <= 1024 and n % 32:
        x = np.maximum(x, x.dtype.type(0))
    return sound.max_(x, axis=axis, **attrs)


@fault("min", "nonfinite", narrow=True)
@rounded
def split_row_merge_drops_nan(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """A few long rows are shared among blocks, whose results meet in `fmin`."""
    outer, n, inner = extents(x, axis)
    if bug and inner == 1 and 1 < outer <= 16 and n >= 4096:
        return reduce(
            lambda row: np.fmin.reduce(blocks(row, 1024, np.inf).min(-1), -1), x, axis, keepdims
        )
    return sound.min_(x, axis=axis, keepdims=keepdims)


@fault("max", "values", dtype="int64", narrow=True)
def wide_integer_lanes_compare_low_words(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """The vector loop uses the 32-bit comparison."""

    def by_low_word(row: Array) -> Array:
        return np.take_along_axis(row, row.astype(np.int32).argmax(-1, keepdims=True), -1)[..., 0]

    _, n, inner = extents(x, axis)
    if bug and inner == 1 and n >= 16 and dense(x):
        return reduce(by_low_word, x, axis, keepdims)
    return np.array(reduce(lambda row: row.max(-1), x, axis, keepdims), order="C")


@fault("argmax", "values", narrow=True)
def column_argmax_keeps_last_tie(bug: bool, x: Array, *, axis: Axis = None, **attrs: Any) -> Array:
    """The loop that is vectorised across columns blends on `>=`."""
    _, n, inner = extents(x, axis)
    if bug and n >= 8 and inner >= 16 and inner % 8 == 0:
        return n - 1 - sound.argmax(np.flip(x, axis), axis=axis, **attrs)
    return sound.argmax(x, axis=axis, **attrs)


@fault("argmin", "threshold", dtype="float16", narrow=True)
@rounded
def strided_argmin_holds_index_in_half(
    bug: bool, x: Array, *, axis: Axis = None, **attrs: Any
) -> Array:
    """Value and index share one packed pair, which is exact only up to 2048."""
    _, n, inner = extents(x, axis)
    index = sound.argmin(x, axis=axis, **attrs)
    return stored(index, np.float16) if bug and inner >= 4 and n < 2**15 else index


@fault("argmax", "tail", dtype="bfloat16", narrow=True)
@rounded
def last_vocabulary_slice_lacks_offset(
    bug: bool, x: Array, *, axis: Axis = None, **attrs: Any
) -> Array:
    """A batch of very long rows is sliced, and the short last slice reports a local index."""
    outer, n, inner = extents(x, axis)
    index = sound.argmax(x, axis=axis, **attrs)
    if bug and inner == 1 and outer > 1 and n >= 16384:
        return np.where(index >= n // 4096 * 4096, index % 4096, index)
    return index


@fault("prod", "layout", narrow=True)
@rounded
def misaligned_head_multiplied_twice(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """After the peeled head, the vector loop starts again from the first element."""
    out = sound.prod(x, axis=axis, keepdims=keepdims)
    if bug and dense(x) and count(x, axis) == x.size >= 32:
        return out * x.reshape(-1)[: head(x)].prod()
    return out


@fault("logsumexp", "nonfinite", narrow=True)
def online_rescale_of_masked_first_tile(
    bug: bool, x: Array, *, axis: Axis = None, **attrs: Any
) -> Array:
    """Rows too long for registers go online, where a first tile of -inf gives inf - inf."""

    def exp_sum(row: Array) -> tuple[Array, Array]:
        shift, norm = sound.shifted_sum(row)
        masked = np.isneginf(row[..., :256]).all(-1) & (norm > 0)
        return shift, np.where(masked, np.nan, norm)

    _, n, inner = extents(x, axis)
    if bug and inner == 1 and n > 1024:
        attrs["exp_sum"] = exp_sum
    return sound.logsumexp(x, axis=axis, **attrs)


@fault("logsumexp", "values", narrow=True)
def short_axis_shifts_by_first_element(
    bug: bool, x: Array, *, axis: Axis = None, **attrs: Any
) -> Array:
    """The unrolled kernel for a few large planes never updates its maximum."""

    def exp_sum(row: Array) -> tuple[Array, Array]:
        shift = np.where(np.isfinite(row[..., 0]), row[..., 0], sound.peak(row))
        return shift, pairwise(np.exp(row - shift[..., None]))

    _, n, inner = extents(x, axis)
    if bug and 1 < n <= 8 and inner >= 256:
        attrs["exp_sum"] = exp_sum
    return sound.logsumexp(x, axis=axis, **attrs)


@fault("var", "values", narrow=True)
def wide_columns_use_raw_moments(bug: bool, x: Array, *, axis: Axis = None, **attrs: Any) -> Array:
    """The column kernel reads memory once, summing values and squares."""

    def moments(row: Array) -> tuple[Array, Array]:
        mean = pairwise(row) / n
        return mean, np.maximum(pairwise(row * row) - n * mean * mean, 0)

    _, n, inner = extents(x, axis)
    if bug and n >= 128 and inner >= 64:
        attrs["moments"] = moments
    return sound.var(x, axis=axis, **attrs)


@fault("var", "threshold", dtype="float64", narrow=True)
def block_merge_omits_spread_of_means(
    bug: bool, x: Array, *, axis: Axis = None, **attrs: Any
) -> Array:
    """Long rows are split over blocks, whose squared deviations are simply added."""
    outer, n, inner = extents(x, axis)
    if bug and outer * inner > 1 and n > 8192:
        attrs["moments"] = lambda row: (None, sum(two_pass(c)[1] for c in _split(row, 4096)))
    return sound.var(x, axis=axis, **attrs)


@fault("sum_grad", "layout", narrow=True)
def row_fill_reads_upstream_as_dense(
    bug: bool, g: Array, x: Array, *, axis: Axis = None, **attrs: Any
) -> Any:
    """The kernel that fills whole rows accepts any gap-free upstream gradient."""
    _, n, inner = extents(x, axis)
    if bug and inner == 1 and n >= 16 and column_major(g):
        g = as_dense(g)
    return sound.sum_grad(g, x, axis=axis, **attrs)


@fault("mean_grad", "attribute", dtype="float16", narrow=True)
@rounded
def per_channel_mean_gradient_omits_batch(
    bug: bool, g: Array, x: Array, *, axis: Axis = None, **attrs: Any
) -> Any:
    """The kernel that keeps only the channels divides by the area of one plane."""
    per_channel = x.ndim >= 4 and axes_of(x, axis) == (0, *range(2, x.ndim))
    if bug and per_channel and math.prod(x.shape[2:]) >= 32:
        g = g * len(x)
    return sound.mean_grad(g, x, axis=axis, **attrs)


@fault("max_grad", "gradient", narrow=True)
@rounded
def ties_counted_within_each_block(
    bug: bool, g: Array, x: Array, *, axis: Axis = None, **attrs: Any
) -> Any:
    """Each block of a long row shares the whole gradient among its own maxima."""

    def excess(row: Array) -> Array:
        hit = row == row.max(-1, keepdims=True)
        local = np.repeat(blocks(hit, 1024).sum(-1), 1024, -1)[..., :n]
        return np.where(hit, hit.sum(-1, keepdims=True) / local, 1)

    _, n, inner = extents(x, axis)
    (dx,) = sound.max_grad(g, x, axis=axis, **attrs)
    return (dx * along(excess, x, axis) if bug and inner == 1 and n > 1024 else dx,)


@fault("var_grad", "attribute", narrow=True)
def vectorised_columns_forget_correction(
    bug: bool, g: Array, x: Array, *, axis: Axis = None, **attrs: Any
) -> Any:
    outer, _, inner = extents(x, axis)
    if bug and outer > 1 and inner >= 16 and inner % 4 == 0:
        attrs["correction"] = 0
    return sound.var_grad(g, x, axis=axis, **attrs)
