"""Faults in gather and scatter."""

from typing import Any

import numpy as np

from benchmarks.faults.blind.dispatch import dense, extents
from benchmarks.faults.fresh.loads import from_boundary, misaligned, row_sizes
from benchmarks.faults.registry import fault
from benchmarks.faults.seen.mistakes import State, clobber
from benchmarks.sound import indexing as sound
from benchmarks.sound.arithmetic import Array


@fault("gather", "layout", dtype="int8", narrow=True)
def gather_picks_its_word_size_from_the_width_alone(
    bug: bool, x: Array, index: Array, *, axis: int = 0
) -> Array:
    """Rows of whole vectors are copied by aligned loads, wherever the table starts."""
    inner = extents(x, axis)[2]
    if bug and inner >= 16 and inner % 16 == 0 and misaligned(x):
        x = from_boundary(x)
    return np.asarray(np.take(x, index, axis=axis))


@fault("gather", "threshold", dtype="bfloat16", narrow=True)
def gather_permutes_short_rows_within_one_register(
    bug: bool, x: Array, index: Array, *, axis: int = 0
) -> Array:
    """Rows of up to 32 are permuted in a register, which holds only 16 once they are widened."""
    outer, n = row_sizes(x, axis)
    if bug and outer >= 8 and 16 < n <= 32 and index.size >= 8:
        index = index % n % 16
    return sound.gather(x, index, axis=axis)


@fault("gather", "attribute", dtype="float16")
def gather_by_a_scalar_keeps_the_axis(bug: bool, x: Array, index: Array, *, axis: int = 0) -> Array:
    """A 0-d index is promoted to a vector."""
    return sound.gather(x, np.atleast_1d(index) if bug else index, axis=axis)


@fault("gather_grad", "cache", dtype="float16", narrow=True, stateful=True)
def gather_grad_clears_only_the_rows_it_will_touch(
    bug: bool, state: State, g: Array, x: Array, index: Array, *, axis: int = 0
) -> Any:
    """A large table's workspace is kept, and other rows still hold the last call's sums."""
    (dx,) = sound.gather_grad(g, x, index, axis=axis)
    if bug and axis % x.ndim == 0 and len(x) >= 256 and x.size >= 4096:
        if "workspace" in state and state["workspace"].shape == dx.shape:
            untouched = np.ones(len(x), bool)
            untouched[index] = False
            dx[untouched] = state["workspace"][untouched]
        state["workspace"] = dx.copy()
    return (dx,)


@fault("scatter_add", "threshold", dtype="int32", narrow=True)
def scatter_add_private_tables_each_start_from_x(
    bug: bool, x: Array, index: Array, updates: Array, *, axis: int = 0
) -> Array:
    """Each block of 512 updates adds into its own copy of a small table; the copies are summed."""
    if bug and x.size <= 256 and index.size > 512:
        x = x * -(-index.size // 512)
    return sound.in_order(x.swapaxes(0, axis), index, updates.swapaxes(0, axis)).swapaxes(0, axis)


@fault("scatter_add", "aliasing", dtype="float64", narrow=True)
def scatter_add_sorts_the_callers_index(
    bug: bool, x: Array, index: Array, updates: Array, *, axis: int = 0
) -> Array:
    """Many updates are sorted by key, and a dense index is not copied first."""
    out = sound.scatter_add(x, index, updates, axis=axis)
    if bug and index.size >= 1024 and dense(index):
        clobber(index, np.sort(index))
    return out


@fault("scatter_add_grad", "empty")
def scatter_add_grad_of_no_updates_is_all_zeros(
    bug: bool, g: Array, x: Array, index: Array, updates: Array, *, axis: int = 0
) -> Any:
    """The early return for an empty index forgets that `x` passes straight through."""
    dx, dupdates = sound.scatter_add_grad(g, x, index, updates, axis=axis)
    return np.zeros_like(dx) if bug and index.size == 0 else dx, dupdates
