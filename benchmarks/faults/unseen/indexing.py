"""Faults in gather and scatter."""

from typing import Any

import numpy as np

from benchmarks.faults.blind.dispatch import GRAIN, as_dense, extents
from benchmarks.faults.registry import fault
from benchmarks.sound import indexing as sound
from benchmarks.sound.arithmetic import Array


def _wrapped(index: Array, length: int) -> Array:
    return np.where(index < 0, index + length, index)


def _add_first_of_each(x: Array, index: Array, updates: Array, keys: Array) -> Array:
    """Of the updates that share a key, only one lands."""
    _, first = np.unique(keys, return_index=True)
    return sound.in_order(x, index[first], updates[first])


@fault("gather", "attribute", narrow=True)
def row_copy_clamps_negative_index(bug: bool, x: Array, index: Array, *, axis: int = 0) -> Array:
    """The block copy for wide rows clamps indices before it wraps them."""
    if bug and extents(x, axis)[2] * x.itemsize >= 256 and x.flags.c_contiguous:
        index = np.maximum(index, 0)
    return sound.gather(x, index, axis=axis)


@fault("gather", "layout", dtype="float16", narrow=True)
def vector_gather_loads_index_densely(bug: bool, x: Array, index: Array, *, axis: int = 0) -> Array:
    """The kernel for the last axis loads its indices a vector at a time, whatever their stride."""
    _, n, inner = extents(x, axis)
    if bug and inner == 1 and index.size >= 32 and min(index.strides) > 0:
        index = as_dense(index) % n
    return sound.gather(x, index, axis=axis)


@fault("gather_grad", "threshold", narrow=True)
def sorted_segments_drop_short_last_part(
    bug: bool, g: Array, x: Array, index: Array, *, axis: int = 0
) -> Any:
    """Many indices are sorted and long runs cut in tens; the count of parts rounds down."""

    def add_at(table: Array, at: Array, updates: Array) -> Array:
        at = _wrapped(at, len(table))
        order = np.argsort(at, kind="stable")
        _, starts, runs = np.unique(at[order], return_index=True, return_counts=True)
        rank = np.arange(at.size) - np.repeat(starts, runs)
        kept = order[rank < np.repeat(np.maximum(runs // 10, 1) * 10, runs)]
        return sound.in_order(table, at[kept], updates[kept])

    sorts = index.size > 3072 and extents(x, axis)[2] >= 8
    return sound.gather_grad(
        g, x, index, axis=axis, add_at=add_at if bug and sorts else sound.in_order
    )


@fault("gather_grad", "race", dtype="bfloat16", narrow=True)
def duplicates_collide_within_warp(
    bug: bool, g: Array, x: Array, index: Array, *, axis: int = 0
) -> Any:
    """The embedding kernel for few indices elects a leader, who adds only its own row."""

    def add_at(table: Array, at: Array, updates: Array) -> Array:
        keys = np.arange(at.size) // 32 * len(table) + _wrapped(at, len(table))
        return _add_first_of_each(table, at, updates, keys)

    outer, _, inner = extents(x, axis)
    embeds = outer == 1 and inner >= 128 and 32 <= index.size <= 3072
    return sound.gather_grad(
        g, x, index, axis=axis, add_at=add_at if bug and embeds else sound.in_order
    )


@fault("scatter_add", "race", narrow=True)
def threads_in_step_lose_rows(
    bug: bool, x: Array, index: Array, updates: Array, *, axis: int = 0
) -> Array:
    """Eight threads share the indices, and those that meet on a row add without atomics."""

    def add_at(table: Array, at: Array, values: Array) -> Array:
        step = np.arange(at.size) % -(-at.size // 8)
        return _add_first_of_each(table, at, values, step * len(table) + _wrapped(at, len(table)))

    threaded = updates.size >= GRAIN and extents(x, axis)[2] >= 16
    return sound.scatter_add(
        x, index, updates, axis=axis, add_at=add_at if bug and threaded else sound.in_order
    )


@fault("scatter_add", "tail", dtype="float16", narrow=True)
def paired_atomics_skip_odd_column(
    bug: bool, x: Array, index: Array, updates: Array, *, axis: int = 0
) -> Array:
    inner = extents(x, axis)[2]
    if bug and inner > 32 and inner % 2 and index.size >= 16:
        updates = updates.copy()
        updates.reshape(-1, inner)[:, -1] = 0
    return sound.scatter_add(x, index, updates, axis=axis)


@fault("scatter_add", "values", narrow=True)
def sorted_indices_assumed_unique(
    bug: bool, x: Array, index: Array, updates: Array, *, axis: int = 0
) -> Array:
    """The test for the conflict-free kernel accepts equal neighbours."""

    def add_at(table: Array, at: Array, values: Array) -> Array:
        return _add_first_of_each(table, at, values, at)

    ordered = index.size >= 32 and index[0] < index[-1] and (index[1:] >= index[:-1]).all()
    return sound.scatter_add(
        x, index, updates, axis=axis, add_at=add_at if bug and ordered else sound.in_order
    )


@fault("scatter_add", "aliasing", dtype="float16")
def scatter_accumulates_into_its_input(
    bug: bool, x: Array, index: Array, updates: Array, *, axis: int = 0
) -> Array:
    out = sound.scatter_add(x, index, updates, axis=axis)
    if bug and x.flags.writeable:
        x[...] = out
    return out


@fault("gather_grad", "gradient")
def segments_keyed_before_wrapping(
    bug: bool, g: Array, x: Array, index: Array, *, axis: int = 0
) -> Any:
    """The two spellings of one index form two segments, and the later store wins."""
    if bug:
        shadowed = (index < 0) & np.isin(index + x.shape[axis], index)
        outer, _, inner = extents(x, axis)
        g = g.copy()
        g.reshape(outer, index.size, inner)[:, np.ravel(shadowed)] = 0
    return sound.gather_grad(g, x, index, axis=axis)
