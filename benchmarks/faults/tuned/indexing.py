"""Faults on one dispatch path: gather and scatter."""

import numpy as np
from ml_dtypes import bfloat16

from benchmarks.faults.blind.dispatch import GRAIN, as_dense, dense, extents, stored
from benchmarks.faults.registry import fault
from benchmarks.faults.tuned.paths import filled
from benchmarks.sound import indexing
from benchmarks.sound.arithmetic import Array, rounded


@fault("gather", "values", dtype="float32", narrow=True)
@rounded
def gather_row_copy_clamps_negative_indices(
    bug: bool, x: Array, index: Array, *, axis: int = 0
) -> Array:
    """The path that copies whole rows clamps an index where it should wrap it."""
    outer, _, inner = extents(x, axis)
    if bug and outer == 1 and inner >= 64 and index.size > 16:
        index = np.maximum(index, 0)
    return indexing.gather(x, index, axis=axis)


@fault("gather", "tail", dtype="float16", narrow=True)
@rounded
def gather_wide_rows_copy_whole_vectors_only(
    bug: bool, x: Array, index: Array, *, axis: int = 0
) -> Array:
    """The number of vectors in a row is rounded down."""
    _, _, inner = extents(x, axis)
    out = indexing.gather(x, index, axis=axis)
    if bug and inner > 128 and inner % 8 and index.size >= 8:
        out.reshape(-1, inner)[:, -(inner % 8) :] = 0
    return out


@fault("gather", "threshold", dtype="int32", narrow=True)
def gather_batched_lookup_packs_indices_in_16_bits(
    bug: bool, x: Array, index: Array, *, axis: int = 0
) -> Array:
    """Indices shared by many rows are staged as signed 16-bit numbers."""
    outer, n, inner = extents(x, axis)
    if bug and inner == 1 and outer > 1 and 32768 < n <= 65536 and index.size >= 32:
        index = stored(index, np.int16)
    return np.asarray(np.take(x, index, axis=axis))


@fault("gather", "layout", dtype="float32", narrow=True)
@rounded
def gather_vector_index_load_ignores_stride(
    bug: bool, x: Array, index: Array, *, axis: int = 0
) -> Array:
    """The hardware gather along the last axis loads its indices as one dense run."""
    outer, n, inner = extents(x, axis)
    if bug and inner == 1 and outer >= 4 and index.size >= 64 and not dense(index):
        index = np.clip(as_dense(index), -n, n - 1)
    return indexing.gather(x, index, axis=axis)


@fault("gather_grad", "race", dtype="float32", narrow=True)
@rounded
def gather_grad_sorted_path_overwrites_partial_segments(
    bug: bool, g: Array, x: Array, index: Array, *, axis: int = 0
) -> tuple[Array, ...]:
    """Runs of one index are summed ten at a time, and the partial sums overwrite each other."""
    outer, n, inner = extents(x, axis)
    if bug and outer == 1 and inner >= 8 and index.size > 3072:
        flat = index.ravel() % n
        order = np.argsort(flat, kind="stable")
        rank = np.arange(flat.size) - np.searchsorted(flat[order], flat[order])
        table = g.reshape(flat.size, inner).copy()
        table[order[rank >= 10]] = 0
        g = table.reshape(g.shape)
    return indexing.gather_grad(g, x, index, axis=axis)


@fault("gather_grad", "rounding", dtype="bfloat16", narrow=True)
@rounded
def gather_grad_unsorted_path_adds_in_storage_type(
    bug: bool, g: Array, x: Array, index: Array, *, axis: int = 0
) -> tuple[Array, ...]:
    """Below the size at which it sorts, the kernel adds straight into the 16-bit table."""
    outer, n, inner = extents(x, axis)
    if bug and outer == 1 and inner >= 32 and 256 <= index.size <= 3072:
        table = np.zeros((n, inner), bfloat16)
        np.add.at(table, index.ravel(), g.reshape(-1, inner).astype(bfloat16))
        return (table.reshape(x.shape),)
    return indexing.gather_grad(g, x, index, axis=axis)


@fault("scatter_add", "race", dtype="float32", narrow=True)
@rounded
def scatter_add_vector_lanes_conflict(
    bug: bool, x: Array, index: Array, updates: Array, *, axis: int = 0
) -> Array:
    """Sixteen lanes gather, add and scatter, so only the last duplicate in a vector counts."""
    outer, n, inner = extents(x, axis)
    if bug and inner == 1 and outer >= 4 and n >= 64 and index.size >= 128:
        keys = np.arange(index.size) // 16 * n + index % n
        kept = index.size - 1 - np.unique(keys[::-1], return_index=True)[1]
        index, updates = index[kept], np.take(updates, kept, axis=axis)
    return indexing.scatter_add(x, index, updates, axis=axis)


@fault("scatter_add", "tail", dtype="float16", narrow=True)
@rounded
def scatter_add_paired_atomics_skip_odd_column(
    bug: bool, x: Array, index: Array, updates: Array, *, axis: int = 0
) -> Array:
    """Updates are added two at a time, and an odd row has one left over."""
    _, _, inner = extents(x, axis)
    if bug and inner > 32 and inner % 2 and index.size > 16:
        updates = filled(updates.reshape(-1, inner), -1, inner - 1).reshape(updates.shape)
    return indexing.scatter_add(x, index, updates, axis=axis)


@fault("scatter_add", "aliasing", dtype="float32", narrow=True)
def scatter_add_sparse_update_skips_copy_of_table(
    bug: bool, x: Array, index: Array, updates: Array, *, axis: int = 0
) -> Array:
    """A few rows of a large table are updated where they lie."""
    outer, _, _ = extents(x, axis)
    out = indexing.scatter_add(x, index, updates, axis=axis)
    if (
        bug
        and outer == 1
        and x.size > GRAIN
        and index.size <= 16
        and dense(x)
        and x.flags.writeable
    ):
        x[...] = out
    return out


@fault("scatter_add_grad", "values", dtype="float64", narrow=True)
@rounded
def scatter_add_grad_takes_sorted_indices_for_a_range(
    bug: bool, g: Array, x: Array, index: Array, updates: Array, *, axis: int = 0
) -> tuple[Array, ...]:
    """Ascending indices are copied as one slice, without a check for gaps or duplicates."""
    _, n, inner = extents(x, axis)
    if bug and inner >= 16 and index.size >= 8 and index[0] >= 0 and (np.diff(index) >= 0).all():
        index = np.minimum(index[0] + np.arange(index.size), n - 1)
    return indexing.scatter_add_grad(g, x, index, updates, axis=axis)
