"""Faults in the forward reductions."""

from typing import Any

import numpy as np

from benchmarks.faults.registry import fault
from benchmarks.faults.seen.mistakes import (
    State,
    accumulating_in,
    as_dense,
    dense,
    extents,
    fill,
    losing_a_block,
    one_pass,
    past_row_ends,
    through,
    without_tail,
)
from benchmarks.sound import reductions as sound
from benchmarks.sound.arithmetic import (
    Array,
    Axis,
    axes_of,
    blocks,
    chunks,
    count,
    pairwise,
    rounded,
    two_pass,
)
from benchmarks.sound.reductions import shifted_sum


@fault("sum", "rounding", dtype="bfloat16")
def sum_accumulates_in_bfloat16(bug: bool, x: Array, **attrs: Any) -> Array:
    return sound.sum_(x, total=accumulating_in(x.dtype) if bug else pairwise, **attrs)


@fault("sum", "rounding", dtype="float16", narrow=True)
def sum_accumulates_wide_columns_in_half(bug: bool, x: Array, **attrs: Any) -> Array:
    _, _, after = extents(x, attrs["axis"])
    return sound.sum_(
        x, total=accumulating_in(x.dtype) if bug and after >= 32 else pairwise, **attrs
    )


@fault("sum", "tail", narrow=True)
def sum_drops_last_rows_of_middle_axis(bug: bool, x: Array, **attrs: Any) -> Array:
    before, n, after = extents(x, attrs["axis"])
    unrolled = before > 1 and n >= 64 and after >= 16
    return sound.sum_(x, total=without_tail(4) if bug and unrolled else pairwise, **attrs)


@fault("sum", "tail", narrow=True)
def sum_reads_past_end_of_flat_array(bug: bool, x: Array, **attrs: Any) -> Array:
    if bug and x.ndim == 1 and dense(x) and x.size >= 16:
        x = past_row_ends(x, 4)
    return sound.sum_(x, **attrs)


@fault("sum", "empty")
def sum_of_nothing_leaves_output_unwritten(bug: bool, x: Array, *, out: Any, **attrs: Any) -> Array:
    return out if bug and x.size == 0 else fill(out, sound.sum_(x, **attrs))


@fault("sum", "race", narrow=True, stateful=True)
def sum_loses_a_block_of_split_reduction(bug: bool, state: State, x: Array, **attrs: Any) -> Array:
    split = count(x, attrs["axis"]) >= 8192
    return sound.sum_(x, total=losing_a_block(state, 1024) if bug and split else pairwise, **attrs)


@fault("sum", "attribute", narrow=True)
def sum_merges_axes_that_are_not_adjacent(
    bug: bool, x: Array, *, axis: Axis, keepdims: bool
) -> Array:
    y, axes = sound.sum_(x, axis=axis, keepdims=keepdims), axes_of(x, axis)
    if bug and len(axes) > 1 and axes[-1] - axes[0] >= len(axes):
        return sound.sum_(x.reshape(extents(x, axis)), axis=1).reshape(y.shape)
    return y


@fault("mean", "values", dtype="float16")
def mean_stores_sum_in_half_before_dividing(bug: bool, x: Array, **attrs: Any) -> Array:
    return sound.mean(
        x, total=(lambda t: through(x.dtype, pairwise(t))) if bug else pairwise, **attrs
    )


@fault("mean", "threshold")
@rounded
def mean_keeps_count_in_16_bits(bug: bool, x: Array, **attrs: Any) -> Array:
    n = count(x, attrs["axis"])
    return sound.sum_(x, **attrs) / (n % 2**16 if bug else n)


@fault("mean", "empty")
@rounded
def mean_of_nothing_is_zero(bug: bool, x: Array, **attrs: Any) -> Array:
    n = count(x, attrs["axis"])
    return sound.sum_(x, **attrs) / (max(n, 1) if bug else n)


@fault("mean", "tail", narrow=True)
@rounded
def mean_weighs_ragged_block_like_whole_ones(bug: bool, x: Array, **attrs: Any) -> Array:
    def mean_of_means(t: Array) -> Any:
        parts = np.split(t, range(1024, t.shape[-1], 1024), axis=-1)
        return sum(pairwise(p) / p.shape[-1] for p in parts) / len(parts)

    before, n, after = extents(x, attrs["axis"])
    split = 1024 < n <= 16384 and before * after <= 8
    return (sound.reduction(mean_of_means) if bug and split else sound.mean)(x, **attrs)


@fault("mean", "cache", stateful=True)
@rounded
def mean_caches_divisor_by_input_shape(bug: bool, state: State, x: Array, **attrs: Any) -> Array:
    n = count(x, attrs["axis"])
    return sound.sum_(x, **attrs) / (state.setdefault(x.shape, n) if bug else n)


@fault("prod", "empty")
def prod_of_nothing_is_zero(bug: bool, x: Array, **attrs: Any) -> Array:
    return (sound.sum_ if bug and x.size == 0 else sound.prod)(x, **attrs)


@fault("prod", "nonfinite")
def prod_stops_at_a_zero(bug: bool, x: Array, **attrs: Any) -> Array:
    return sound.reduction(lambda t: np.where(bug & (t == 0).any(-1), 0, t.prod(-1)))(x, **attrs)


@fault("prod", "tail", narrow=True)
def prod_pads_warp_with_zeros(bug: bool, x: Array, **attrs: Any) -> Array:
    _, n, after = extents(x, attrs["axis"])
    padding = 0 if bug and 32 < n <= 128 and after == 1 else 1
    return sound.reduction(lambda t: blocks(t, 32, padding).prod(-1).prod(-1))(x, **attrs)


@fault("max", "nonfinite")
def max_keeps_nan_only_in_first_place(bug: bool, x: Array, **attrs: Any) -> Array:
    wrong = sound.reduction(lambda t: np.maximum(t[..., 0], np.fmax.reduce(t, axis=-1)))
    return (wrong if bug else sound.max_)(x, **attrs)


@fault("max", "tail", narrow=True)
def max_pads_mid_rows_with_zeros(bug: bool, x: Array, **attrs: Any) -> Array:
    _, n, after = extents(x, attrs["axis"])
    padding = 0 if bug and 128 < n <= 1024 and after == 1 else -np.inf
    return sound.reduction(lambda t: blocks(t, 8, padding).max((-2, -1)))(x, **attrs)


@fault("max", "nonfinite")
def max_starts_from_lowest_finite_value(bug: bool, x: Array, **attrs: Any) -> Array:
    return sound.reduction(lambda t: t.max(-1, initial=np.finfo(t.dtype).min if bug else -np.inf))(
        x, **attrs
    )


@fault("min", "threshold")
def min_looks_at_first_32768_elements(bug: bool, x: Array, **attrs: Any) -> Array:
    return sound.reduction(lambda t: t[..., : 2**15 if bug else None].min(-1))(x, **attrs)


@fault("min", "layout", narrow=True)
def min_takes_column_major_for_row_major(bug: bool, x: Array, **attrs: Any) -> Array:
    return sound.min_(as_dense(x) if bug and x.flags.f_contiguous else x, **attrs)


@fault("min", "nonfinite", narrow=True)
def min_drops_nan_when_merging_blocks(bug: bool, x: Array, **attrs: Any) -> Array:
    merge = np.fmin if bug and count(x, attrs["axis"]) > 2048 else np.minimum
    return sound.reduction(lambda t: merge.reduce(blocks(t, 16, np.inf).min(-1), axis=-1))(
        x, **attrs
    )


@fault("logsumexp", "nonfinite")
def logsumexp_subtracts_infinite_maximum(bug: bool, x: Array, **attrs: Any) -> Array:
    def unguarded(t: Array) -> Any:
        top = t.max(-1, initial=-np.inf)
        return top, pairwise(np.exp(t - top[..., None]))

    return sound.logsumexp(x, exp_sum=unguarded if bug else shifted_sum, **attrs)


@fault("logsumexp", "values", narrow=True)
@rounded
def logsumexp_shifts_columns_by_global_maximum(bug: bool, x: Array, **attrs: Any) -> Array:
    def shared(t: Array) -> Any:
        top = sound.peak(t.ravel())
        return top, pairwise(np.exp(t - top))

    _, _, after = extents(x, attrs["axis"])
    return sound.logsumexp(x, exp_sum=shared if bug and after >= 8 else shifted_sum, **attrs)


@fault("var", "values")
def var_subtracts_squared_mean(bug: bool, x: Array, **attrs: Any) -> Array:
    return sound.var(x, moments=one_pass if bug else two_pass, **attrs)


@fault("var", "attribute", narrow=True)
def var_ignores_correction_over_several_axes(
    bug: bool, x: Array, *, correction: float, **attrs: Any
) -> Array:
    several = len(axes_of(x, attrs["axis"])) > 1
    return sound.var(x, correction=0 if bug and several else correction, **attrs)


@fault("var", "threshold", narrow=True)
def var_merges_halves_without_their_mean_gap(bug: bool, x: Array, **attrs: Any) -> Array:
    def merged(t: Array) -> Any:
        return two_pass(t)[0], sum(two_pass(half)[1] for half in chunks(t, 2))

    split = count(x, attrs["axis"]) > 4096
    return sound.var(x, moments=merged if bug and split else two_pass, **attrs)


@fault("argmax", "tail", narrow=True)
def argmax_breaks_ties_by_lane(bug: bool, x: Array, **attrs: Any) -> Array:
    def by_lane(t: Array) -> Any:
        lanes = blocks(t, 8, -np.inf)
        lane = lanes.max(-2).argmax(-1, keepdims=True)
        return (8 * np.take_along_axis(lanes.argmax(-2), lane, -1) + lane)[..., 0]

    vectorised = count(x, attrs["axis"]) >= 64
    return (sound.reduction(by_lane) if bug and vectorised else sound.argmax)(x, **attrs)


@fault("argmax", "threshold")
def argmax_packs_index_into_16_bits(bug: bool, x: Array, **attrs: Any) -> Array:
    index = sound.argmax(x, **attrs)
    return index.astype(np.uint16).astype(np.int64) if bug else index


@fault("argmax", "rounding", dtype="float64")
@rounded
def argmax_compares_doubles_as_floats(bug: bool, x: Array, **attrs: Any) -> Array:
    return sound.argmax(through(np.float32, x) if bug else x, **attrs)


@fault("argmin", "values")
def argmin_returns_last_tie(bug: bool, x: Array, **attrs: Any) -> Array:
    last = sound.reduction(lambda t: t.shape[-1] - 1 - t[..., ::-1].argmin(-1))
    return (last if bug else sound.argmin)(x, **attrs)


@fault("argmin", "nonfinite")
@rounded
def argmin_passes_over_nan(bug: bool, x: Array, **attrs: Any) -> Array:
    return sound.argmin(np.where(bug & np.isnan(x), np.inf, x), **attrs)


@fault("argmin", "rounding", dtype="float16")
def argmin_carries_index_in_half(bug: bool, x: Array, **attrs: Any) -> Array:
    index = sound.argmin(x, **attrs)
    return np.array(through(np.float16, np.minimum(index, 65504))) if bug else index
