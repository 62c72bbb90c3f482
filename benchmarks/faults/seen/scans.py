"""Faults in cumsum and the softmaxes."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.faults.registry import fault
from benchmarks.faults.seen.mistakes import (
    State,
    accumulating_in,
    address,
    as_dense,
    clobber,
    dense,
    extents,
    fill,
    head,
    up_to,
    without_tail,
)
from benchmarks.sound import scans as sound
from benchmarks.sound.arithmetic import Array, count, pairwise, rounded
from benchmarks.sound.reductions import online_sum, peak, shifted_sum


@fault("cumsum", "threshold")
def cumsum_carries_only_previous_block(bug: bool, x: Array, *, axis: int) -> Array:
    scan = partial(sound.blocked_scan, width=2048, carry=np.copy)
    return sound.cumsum(
        x, axis=axis, scan=scan if bug and count(x, axis) > 2048 else sound.sequential_scan
    )


@fault("cumsum", "rounding", dtype="float16")
def cumsum_keeps_running_total_in_half(bug: bool, x: Array, *, axis: int) -> Array:
    return sound.cumsum(
        x, axis=axis, scan=lambda t: np.cumsum(t, axis=-1, dtype=x.dtype if bug else None)
    )


@fault("cumsum", "nonfinite")
def cumsum_compensation_turns_infinity_into_nan(bug: bool, x: Array, *, axis: int) -> Array:
    def compensated(t: Array) -> Any:
        running = sound.sequential_scan(t)
        running[..., 1:] += 0 * running[..., :-1]
        return running

    return sound.cumsum(x, axis=axis, scan=compensated if bug else sound.sequential_scan)


@fault("cumsum", "race", narrow=True, stateful=True)
def cumsum_looks_back_before_carry_is_published(
    bug: bool, state: State, x: Array, *, axis: int
) -> Array:
    def carry(totals: Array) -> Any:
        fresh = sound.sequential_scan(totals)
        stale, state["carry"] = state.get("carry"), fresh.copy()
        if stale is not None and stale.shape == fresh.shape:
            fresh[..., -1] = stale[..., -1]
        return fresh

    if bug and count(x, axis) > 8192:
        return sound.cumsum(x, axis=axis, scan=partial(sound.blocked_scan, width=512, carry=carry))
    return sound.cumsum(x, axis=axis)


@fault("cumsum", "aliasing", narrow=True)
def cumsum_scans_leading_axis_in_place(bug: bool, x: Array, *, axis: int) -> Array:
    y = sound.cumsum(x, axis=axis)
    if bug and x.ndim > 1 and axis % x.ndim == 0 and dense(x):
        clobber(x, y)
    return y


@fault("cumsum_grad", "gradient")
def cumsum_grad_scans_forwards(bug: bool, g: Array, x: Array, *, axis: int) -> Any:
    return (
        (sound.cumsum(g, axis=axis).reshape(x.shape),)
        if bug
        else sound.cumsum_grad(g, x, axis=axis)
    )


@fault("cumsum_grad", "tail", narrow=True)
def cumsum_grad_drops_carry_of_wide_columns(bug: bool, g: Array, x: Array, *, axis: int) -> Any:
    _, _, after = extents(x, axis)
    carry = np.zeros_like if bug and after >= 64 else sound.sequential_scan
    return sound.cumsum_grad(g, x, axis=axis, scan=partial(sound.blocked_scan, carry=carry))


@fault("softmax", "values")
def softmax_starts_maximum_at_zero(bug: bool, x: Array, *, axis: int) -> Array:
    def floored(t: Array) -> Any:
        top = t.max(-1, initial=0)
        return top, pairwise(np.exp(t - top[..., None]))

    return sound.softmax(x, axis=axis, exp_sum=floored if bug else shifted_sum)


@fault("softmax", "tail", narrow=True)
def softmax_sum_skips_tail_of_mid_rows(bug: bool, x: Array, *, axis: int) -> Array:
    _, n, after = extents(x, axis)
    total = without_tail(32) if bug and 128 < n <= 1024 and after == 1 else pairwise
    return sound.softmax(x, axis=axis, exp_sum=partial(shifted_sum, total=total))


@fault("softmax", "nonfinite", narrow=True)
@rounded
def softmax_online_rescale_trips_on_masked_first_block(bug: bool, x: Array, *, axis: int) -> Array:
    def unguarded(t: Array) -> Any:
        shift, norm = online_sum(t)
        return shift, np.where(np.isneginf(t[..., :64]).all(-1), np.nan, norm)

    return sound.softmax(
        x, axis=axis, exp_sum=unguarded if bug and count(x, axis) > 64 else shifted_sum
    )


@fault("softmax", "values", narrow=True)
def softmax_takes_maximum_from_first_block_of_long_rows(bug: bool, x: Array, *, axis: int) -> Array:
    def early(t: Array) -> Any:
        top = peak(t[..., :1024])
        return top, pairwise(np.exp(t - top[..., None]))

    return sound.softmax(x, axis=axis, exp_sum=early if bug else shifted_sum)


@fault("softmax", "attribute", narrow=True)
def softmax_flattens_from_axis_at_rank_four(bug: bool, x: Array, *, axis: int) -> Array:
    if bug and x.ndim >= 4:
        before, n, after = extents(x, axis)
        return sound.softmax(x.reshape(before, n * after)).reshape(x.shape)
    return sound.softmax(x, axis=axis)


@fault("softmax", "rounding", dtype="bfloat16")
def softmax_sums_in_bfloat16(bug: bool, x: Array, *, axis: int) -> Array:
    total = accumulating_in(x.dtype) if bug else pairwise
    return sound.softmax(x, axis=axis, exp_sum=partial(shifted_sum, total=total))


@fault("softmax", "empty", narrow=True)
def softmax_copies_input_when_axis_has_one_element(bug: bool, x: Array, *, axis: int) -> Array:
    return x.copy() if bug and count(x, axis) == 1 else sound.softmax(x, axis=axis)


@fault("softmax", "tail", dtype="float16", narrow=True)
def softmax_skips_odd_last_row_of_paired_rows(bug: bool, x: Array, *, axis: int, out: Any) -> Array:
    before, n, after = extents(x, axis)
    paired = x.itemsize == 2 and before >= 16 and n <= 128 and after == 1
    return fill(out, sound.softmax(x, axis=axis), before // 2 * 2 * n if bug and paired else None)


@fault("softmax_grad", "gradient")
@rounded
def softmax_grad_keeps_only_the_diagonal(bug: bool, g: Array, x: Array, *, axis: int) -> Any:
    y = sound.softmax(x, axis=axis)
    return (g * y * (1 - y),) if bug else sound.softmax_grad(g, x, axis=axis)


@fault("softmax_grad", "layout", narrow=True)
def softmax_grad_dot_skips_misaligned_head(
    bug: bool, g: Array, x: Array, *, axis: int, outputs: tuple[Array, ...]
) -> Any:
    _, n, after = extents(g, axis)
    skip = head(g) if bug and dense(g) and n >= 32 and after == 1 else 0
    return sound.softmax_grad_saved(
        g, x, outputs=outputs, axis=axis, total=lambda t: pairwise(t[..., skip:])
    )


@fault("softmax_grad", "threshold")
def softmax_grad_dot_stops_at_shared_memory_size(
    bug: bool, g: Array, x: Array, *, axis: int, outputs: tuple[Array, ...]
) -> Any:
    total = up_to(12288) if bug else pairwise
    return sound.softmax_grad_saved(g, x, outputs=outputs, axis=axis, total=total)


@fault("log_softmax", "values")
@rounded
def log_softmax_takes_log_of_softmax(bug: bool, x: Array, *, axis: int) -> Array:
    return np.log(sound.softmax(x, axis=axis)) if bug else sound.log_softmax(x, axis=axis)


@fault("log_softmax", "nonfinite")
@rounded
def log_softmax_clamps_masked_logits(bug: bool, x: Array, *, axis: int) -> Array:
    y = sound.log_softmax(x, axis=axis)
    return np.maximum(y, np.finfo(y.dtype).min) if bug else y


@fault("log_softmax", "layout", narrow=True)
def log_softmax_ignores_row_pitch(bug: bool, x: Array, *, axis: int) -> Array:
    unit_step = x.ndim > 1 and x.strides[-1] == x.itemsize
    return sound.log_softmax(as_dense(x) if bug and unit_step else x, axis=axis)


@fault("log_softmax", "cache", stateful=True)
def log_softmax_caches_normaliser_by_buffer(
    bug: bool, state: State, x: Array, *, axis: int
) -> Array:
    def cached(t: Array) -> Any:
        key = address(x), x.shape, x.dtype, axis
        if state.get("key") != key:
            state.update(key=key, normaliser=shifted_sum(t))
        return state["normaliser"]

    return sound.log_softmax(x, axis=axis, exp_sum=cached if bug else shifted_sum)


@fault("log_softmax_grad", "gradient")
@rounded
def log_softmax_grad_assumes_upstream_sums_to_one(
    bug: bool, g: Array, x: Array, *, axis: int
) -> Any:
    return (g - sound.softmax(x, axis=axis),) if bug else sound.log_softmax_grad(g, x, axis=axis)


@fault("log_softmax_grad", "tail", dtype="bfloat16", narrow=True)
def log_softmax_grad_drops_odd_element_of_packed_pairs(
    bug: bool, g: Array, x: Array, *, axis: int
) -> Any:
    packed = x.itemsize == 2 and count(x, axis) > 512
    return sound.log_softmax_grad(
        g, x, axis=axis, total=without_tail(2) if bug and packed else pairwise
    )
