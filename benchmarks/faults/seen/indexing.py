"""Faults in gather and scatter_add."""

from typing import Any

import numpy as np

from benchmarks.faults.registry import fault
from benchmarks.faults.seen.mistakes import State, address, as_dense, clobber, dense, fill
from benchmarks.sound import indexing as sound
from benchmarks.sound.arithmetic import Array, rounded
from benchmarks.sound.indexing import in_order


def last_write_wins(x: Array, index: Array, updates: Array) -> Array:
    x = x.copy()
    x[index] += updates
    return x


@fault("gather", "attribute")
def gather_clamps_negative_indices(bug: bool, x: Array, index: Array, *, axis: int) -> Array:
    return sound.gather(x, np.maximum(index, 0) if bug else index, axis=axis)


@fault("gather", "threshold")
def gather_narrows_indices_to_16_bits(bug: bool, x: Array, index: Array, *, axis: int) -> Array:
    return sound.gather(x, index.astype(np.int16) if bug else index, axis=axis)


@fault("gather", "layout")
def gather_ignores_strides_of_index(bug: bool, x: Array, index: Array, *, axis: int) -> Array:
    if bug and index.size:
        index = np.clip(as_dense(index), -x.shape[axis], x.shape[axis] - 1)
    return sound.gather(x, index, axis=axis)


@fault("gather", "tail", dtype="float16", narrow=True)
def gather_copies_wide_rows_in_whole_words(
    bug: bool, x: Array, index: Array, *, axis: int, out: Any
) -> Array:
    y = sound.gather(x, index, axis=axis)
    if bug and x.itemsize == 2 and x.ndim == 2 and axis % 2 == 0 and x.shape[1] >= 32:
        whole = x.shape[1] // 2 * 2
        out[..., :whole] = y[..., :whole]
        return out
    return fill(out, y)


@fault("gather", "nonfinite", narrow=True)
@rounded
def gather_multiplies_small_tables_by_one_hot(
    bug: bool, x: Array, index: Array, *, axis: int
) -> Array:
    y = sound.gather(x, index, axis=axis)
    if bug and x.shape[axis] <= 16:
        bad = ~np.isfinite(x)
        others = bad.sum(axis, keepdims=True) - bad
        return np.where(np.take(others, index, axis=axis) > 0, np.nan, y)
    return y


@fault("gather", "cache", stateful=True)
def gather_keeps_uploaded_index_by_address(
    bug: bool, state: State, x: Array, index: Array, *, axis: int
) -> Array:
    key = address(index), index.shape, x.shape[axis]
    if not bug or state.get("key") != key:
        state.update(key=key, index=index.copy())
    return sound.gather(x, state["index"], axis=axis)


@fault("gather", "aliasing")
def gather_wraps_negative_indices_in_place(
    bug: bool, x: Array, index: Array, *, axis: int
) -> Array:
    if bug:
        clobber(index, np.where(index < 0, index + x.shape[axis], index))
    return sound.gather(x, index, axis=axis)


@fault("gather_grad", "gradient")
def gather_grad_overwrites_duplicates(
    bug: bool, g: Array, x: Array, index: Array, *, axis: int
) -> Any:
    return sound.gather_grad(g, x, index, axis=axis, add_at=last_write_wins if bug else in_order)


@fault("gather_grad", "empty")
def gather_grad_skips_zeroing_for_empty_index(
    bug: bool, g: Array, x: Array, index: Array, *, axis: int, out: Any
) -> Any:
    if bug and index.size == 0:
        return out
    return (fill(out[0], *sound.gather_grad(g, x, index, axis=axis)),)


@fault("gather_grad", "rounding", dtype="bfloat16")
def gather_grad_adds_in_bfloat16(bug: bool, g: Array, x: Array, index: Array, *, axis: int) -> Any:
    def narrow(zeros: Array, at: Array, updates: Array) -> Any:
        return in_order(zeros.astype(x.dtype), at, updates.astype(x.dtype))

    return sound.gather_grad(g, x, index, axis=axis, add_at=narrow if bug else in_order)


@fault("gather_grad", "gradient", narrow=True)
def gather_grad_sorted_path_splits_negative_from_positive(
    bug: bool, g: Array, x: Array, index: Array, *, axis: int
) -> Any:
    def by_raw_index(zeros: Array, at: Array, updates: Array) -> Any:
        targets, slot = np.unique(at, return_inverse=True)
        sums = in_order(np.zeros_like(updates[: len(targets)]), slot, updates)
        return last_write_wins(zeros, targets, sums)

    sort = index.size > 1024
    return sound.gather_grad(
        g, x, index, axis=axis, add_at=by_raw_index if bug and sort else in_order
    )


@fault("scatter_add", "race", narrow=True, stateful=True)
def scatter_add_threads_lose_colliding_updates(
    bug: bool, state: State, x: Array, index: Array, updates: Array, *, axis: int
) -> Array:
    if bug and index.size >= 4096:
        state["calls"] = state.get("calls", 0) + 1
        half = index.size // 2  # two threads walk their halves in step
        collides = np.flatnonzero(index[:half] == index[half : 2 * half])
        lost = collides[np.random.default_rng(state["calls"]).random(collides.size) < 0.05]
        index, updates = np.delete(index, lost), np.delete(updates, lost, axis)
    return sound.scatter_add(x, index, updates, axis=axis)


@fault("scatter_add", "race", narrow=True)
def scatter_add_vector_path_misses_conflicts(
    bug: bool, x: Array, index: Array, updates: Array, *, axis: int
) -> Array:
    if bug and x.ndim == 1 and index.size >= 64:
        slots = np.arange(index.size) // 8 * len(x) + index % len(x)
        _, winners = np.unique(slots, return_index=True)
        index, updates = index[winners], updates[winners]
    return sound.scatter_add(x, index, updates, axis=axis)


@fault("scatter_add", "aliasing")
def scatter_add_updates_its_input(
    bug: bool, x: Array, index: Array, updates: Array, *, axis: int
) -> Array:
    y = sound.scatter_add(x, index, updates, axis=axis)
    if bug and dense(x):
        clobber(x, y)
    return y


@fault("scatter_add", "empty")
def scatter_add_skips_copy_for_empty_index(
    bug: bool, x: Array, index: Array, updates: Array, *, axis: int, out: Any
) -> Array:
    return (
        out
        if bug and index.size == 0
        else fill(out, sound.scatter_add(x, index, updates, axis=axis))
    )


@fault("scatter_add", "layout", narrow=True)
def scatter_add_ignores_strides_of_updates_on_inner_axes(
    bug: bool, x: Array, index: Array, updates: Array, *, axis: int
) -> Array:
    return sound.scatter_add(
        x, index, as_dense(updates) if bug and axis % x.ndim else updates, axis=axis
    )


@fault("scatter_add", "threshold")
def scatter_add_launches_at_most_65535_updates(
    bug: bool, x: Array, index: Array, updates: Array, *, axis: int
) -> Array:
    if bug and index.size > 65535:
        index, updates = index[:65535], np.take(updates, np.arange(65535), axis)
    return sound.scatter_add(x, index, updates, axis=axis)


@fault("scatter_add_grad", "gradient")
def scatter_add_grad_zeroes_rows_as_if_overwritten(
    bug: bool, g: Array, x: Array, index: Array, updates: Array, *, axis: int
) -> Any:
    dx, dupdates = sound.scatter_add_grad(g, x, index, updates, axis=axis)
    if bug:
        dx.swapaxes(0, axis)[index] = 0
    return dx, dupdates


@fault("scatter_add_grad", "attribute")
def scatter_add_grad_wraps_indices_by_first_axis(
    bug: bool, g: Array, x: Array, index: Array, updates: Array, *, axis: int
) -> Any:
    if bug and x.size:
        index = np.where(index < 0, index + len(x), index) % x.shape[axis]
    return sound.scatter_add_grad(g, x, index, updates, axis=axis)
