"""Faults in max, min and their arg forms."""

import numpy as np

from benchmarks.faults.blind.dispatch import dense, extents, head
from benchmarks.faults.fresh.loads import misaligned, next_rows, row_sizes
from benchmarks.faults.registry import fault
from benchmarks.sound import reductions as sound
from benchmarks.sound.arithmetic import Array, Axis, blocks, reduce, rounded


@fault("max", "attribute")
def max_of_everything_ignores_keepdims(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """The full reduction always returns a scalar."""
    return sound.max_(x, axis=axis, keepdims=keepdims and not (bug and axis is None))


@fault("max", "tail", dtype="float16", narrow=True)
def max_of_odd_rows_reads_into_the_next_row(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """Halves are loaded in pairs, and the second of the last pair is not masked."""

    @rounded
    def paired(row: Array) -> Array:
        return np.maximum(row.max(-1), next_rows(row)[..., 0])

    outer, n = row_sizes(x, axis)
    if bug and outer >= 8 and n > 64 and n % 2 and dense(x):
        return reduce(paired, x, axis, keepdims)
    return sound.max_(x, axis=axis, keepdims=keepdims)


@fault("max", "values", narrow=True)
@rounded
def max_merges_blocks_with_an_integer_atomic(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """The blocks' maxima meet as bit patterns, so among negatives the lowest wins."""

    def merged(row: Array) -> Array:
        tops = blocks(row, 1024, -np.inf).max(-1)
        return np.where(tops.max(-1) < 0, tops.min(-1), tops.max(-1))

    if bug and row_sizes(x, axis)[1] >= 4096:
        return reduce(merged, x, axis, keepdims)
    return sound.max_(x, axis=axis, keepdims=keepdims)


@fault("min", "values", dtype="int32", narrow=True)
def min_of_split_columns_starts_from_cleared_memory(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """Slabs of tall columns meet by atomics in an output that is zeroed, as for a sum."""
    out = reduce(lambda row: row.min(-1), x, axis, keepdims)
    _, n, inner = extents(x, axis)
    return np.minimum(out, 0) if bug and n >= 256 and inner >= 16 else out


@fault("argmax", "layout", narrow=True)
def argmax_counts_from_the_first_aligned_element(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """The vector loop's index is not moved on by the length of the peeled head."""
    out = sound.argmax(x, axis=axis, keepdims=keepdims)
    n = row_sizes(x, axis)[1]
    if bug and n >= 128 and n % 4 == 0 and misaligned(x):
        return np.where(out >= head(x), out - head(x), out)
    return out


@fault("argmax", "nonfinite")
def argmax_of_a_masked_row_returns_its_sentinel(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """The search starts from (-inf, -1), and nothing in a row of -inf beats that."""
    out = sound.argmax(x, axis=axis, keepdims=keepdims)
    if bug:
        return np.where(np.isneginf(sound.max_(x, axis=axis, keepdims=keepdims)), -1, out)
    return out


@fault("argmin", "threshold", dtype="int8", narrow=True)
def argmin_of_bytes_counts_vectors_in_a_byte(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """Each of 16 lanes notes the step of its minimum in 8 bits, which wrap after 256 steps."""
    out = reduce(lambda row: row.argmin(-1), x, axis, keepdims)
    if bug and row_sizes(x, axis)[1] >= 64 and dense(x):
        out %= 16 * 256
    return out
