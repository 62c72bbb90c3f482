"""Faults in gather and scatter."""

from typing import Any

import numpy as np

from benchmarks.faults.blind.dispatch import GRAIN, as_dense, extents
from benchmarks.faults.registry import fault
from benchmarks.sound import indexing as sound
from benchmarks.sound.arithmetic import Array


@fault("gather", "layout")
def gather_reads_its_index_as_dense(bug: bool, x: Array, index: Array, *, axis: int = 0) -> Array:
    if bug and index.size:
        index = as_dense(index) % x.shape[axis]
    return sound.gather(x, index, axis=axis)


@fault("scatter_add", "race")
def scatter_add_loses_duplicates_within_a_vector(
    bug: bool, x: Array, index: Array, updates: Array, *, axis: int = 0
) -> Array:
    """Sixteen lanes load, add and store with no conflict detection, so the last lane wins."""

    def vectors(x: Array, index: Array, updates: Array) -> Array:
        keys = np.arange(len(index)) // 16 * len(x) + index % max(len(x), 1)
        kept = len(index) - 1 - np.unique(keys[::-1], return_index=True)[1]
        return sound.in_order(x, index[kept], updates[kept])

    add_at = vectors if bug and len(index) >= 16 else sound.in_order
    return sound.scatter_add(x, index, updates, axis=axis, add_at=add_at)


@fault("gather", "attribute", dtype="bfloat16", narrow=True)
def gather_of_wide_rows_wraps_negatives_over_the_whole_tensor(
    bug: bool, x: Array, index: Array, *, axis: int = 0
) -> Array:
    """Rows of 128 bytes or more are copied whole, and wrapped after the batch offset is added."""
    y = sound.gather(x, index, axis=axis)
    outer, n, inner = extents(x, axis)
    if bug and inner * x.itemsize >= 128 and x.flags.c_contiguous:
        sources = np.arange(outer)[:, None] * n + index.ravel()
        return x.reshape(outer * n, inner)[sources].reshape(y.shape)
    return y


@fault("gather_grad", "race", narrow=True)
def gather_grad_sorts_indices_before_wrapping_them(
    bug: bool, g: Array, x: Array, index: Array, *, axis: int = 0
) -> Any:
    """Past 3,072 indices each run of equal ones stores its sum, and -1 and n - 1 are two runs."""

    def runs(dx: Array, index: Array, updates: Array) -> Array:
        kept = (index >= 0) | ~np.isin(index + len(dx), index)
        return sound.in_order(dx, index[kept], updates[kept])

    add_at = runs if bug and index.size > 3072 else sound.in_order
    return sound.gather_grad(g, x, index, axis=axis, add_at=add_at)


@fault("scatter_add", "race", narrow=True)
def scatter_add_threads_overwrite_a_run_that_they_share(
    bug: bool, x: Array, index: Array, updates: Array, *, axis: int = 0
) -> Array:
    """Sorted indices, as in message passing, are cut evenly among threads with no atomics."""

    def threads(x: Array, index: Array, updates: Array) -> Array:
        thread = np.arange(len(index)) * 8 // len(index)
        kept = thread == thread[np.searchsorted(index, index, side="right") - 1]
        return sound.in_order(x, index[kept], updates[kept])

    _, _, inner = extents(x, axis)
    segmented = inner >= 16 and updates.size > GRAIN and (np.diff(index) >= 0).all()
    add_at = threads if bug and segmented else sound.in_order
    return sound.scatter_add(x, index, updates, axis=axis, add_at=add_at)
