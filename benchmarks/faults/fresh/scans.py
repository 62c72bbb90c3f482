"""Faults in cumsum and the softmaxes."""

import math
from functools import partial
from typing import Any

import numpy as np

from benchmarks.faults.blind.dispatch import as_dense, head, narrow_scan, stored
from benchmarks.faults.fresh.loads import misaligned, pitched, row_sizes
from benchmarks.faults.registry import fault
from benchmarks.faults.seen.mistakes import State
from benchmarks.faults.unseen.memory import column_major
from benchmarks.sound import scans as sound
from benchmarks.sound.arithmetic import Array, along, pairwise, reduce, rounded
from benchmarks.sound.reductions import peak, shifted_sum

LOG2_E = math.log2(math.e)


@fault("cumsum", "values", dtype="int64", narrow=True)
def cumsum_status_word_loses_the_sign_of_the_carry(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """A tile publishes its total under two flag bits, and the reader does not extend the sign."""
    scan: Any = sound.sequential_scan
    if bug and row_sizes(x, axis)[1] > 2048:
        scan = partial(sound.blocked_scan, width=2048, carry=lambda t: t.cumsum(-1) % 2**62)
    return along(scan, np.atleast_1d(x), axis)


@fault("cumsum", "layout", narrow=True)
def cumsum_vector_body_starts_without_the_head(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """The total of the elements peeled for alignment is not carried into the vector loop."""

    def scan(row: Array) -> Array:
        return np.concatenate([part.cumsum(-1) for part in np.split(row, [head(x)], -1)], -1)

    if bug and row_sizes(x, axis)[1] >= 256 and misaligned(x):
        return sound.cumsum(x, axis=axis, scan=scan)
    return sound.cumsum(x, axis=axis)


@fault("cumsum", "tail", narrow=True)
def cumsum_doubling_rounds_its_steps_down(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """The shared-memory scan takes floor(log2(n)) steps, so late sums miss the first terms."""

    def scan(row: Array) -> Array:
        reach, sums = 1 << (n.bit_length() - 1), row.cumsum(-1)
        sums[..., reach:] -= sums[..., : n - reach].copy()
        return sums

    outer, n = row_sizes(x, axis)
    on_path = bug and outer >= 32 and 32 < n < 512
    return sound.cumsum(x, axis=axis, scan=scan if on_path else sound.sequential_scan)


@fault("cumsum", "rounding", dtype="bfloat16", narrow=True)
def cumsum_by_triangular_products_carries_in_bfloat16(
    bug: bool, x: Array, *, axis: int = -1
) -> Array:
    """Tiles of 16 are scanned on the matrix unit, and the carry is one of its 16-bit operands."""
    n = row_sizes(x, axis)[1]
    if bug and n >= 512 and n % 16 == 0:
        scan = partial(sound.blocked_scan, width=16, carry=partial(narrow_scan, dtype=x.dtype))
        return sound.cumsum(x, axis=axis, scan=scan)
    return sound.cumsum(x, axis=axis)


@fault("cumsum_grad", "values")
@rounded
def cumsum_grad_subtracts_prefixes_from_the_total(
    bug: bool, g: Array, x: Array, *, axis: int = -1
) -> Any:
    """Saving the two flips costs every small suffix that follows a large term."""
    if bug:
        prefixes = sound.cumsum(g, axis=axis)
        return ((reduce(pairwise, g, axis) - prefixes + g).reshape(x.shape),)
    return sound.cumsum_grad(g, x, axis=axis)


@fault("softmax", "values", dtype="float16")
@rounded
def softmax_clamps_logits_instead_of_shifting(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """Finite logits are held within 60 of zero, to save the pass that finds the maximum."""
    if bug:
        x = np.where(np.isfinite(x), np.clip(x, -60, 60), x)
    return sound.softmax(x, axis=axis)


@fault("softmax", "layout", narrow=True)
def softmax_of_column_major_input_keeps_the_old_axis(
    bug: bool, x: Array, *, axis: int = -1
) -> Array:
    """A large input is viewed with its axes reversed to save a copy, and `axis` is not mirrored."""
    if bug and column_major(x) and min(x.shape) >= 8 and x.size >= 1024:
        axis = -1 - axis
    return sound.softmax(x, axis=axis)


@fault("softmax", "values", dtype="float16", narrow=True)
@rounded
def softmax_packed_rows_change_base_before_shifting(
    bug: bool, x: Array, *, axis: int = -1
) -> Array:
    """Logits are scaled for `exp2` in half precision, while they are still large."""
    n = row_sizes(x, axis)[1]
    if bug and 64 <= n <= 2048 and n % 8 == 0:
        x = stored(x * LOG2_E, np.float16) / LOG2_E
    return sound.softmax(x, axis=axis)


@fault("softmax", "race", narrow=True, stateful=True)
@rounded
def softmax_reuses_shared_memory_without_a_barrier(
    bug: bool, state: State, x: Array, *, axis: int = -1
) -> Array:
    """On one launch in three, a late warp finds a partial sum where the maximum was."""
    outer, n = row_sizes(x, axis)
    if bug and outer >= 4 and 1024 < n <= 8192:
        state["launches"] = launches = state.get("launches", 0) + 1
        if launches % 3 == 0:
            x = x.copy()
            row = x.reshape(outer, n)[launches % outer]
            row[-32:] += peak(row) - np.exp(row[:32] - peak(row)).sum()
    return sound.softmax(x, axis=axis)


@fault("softmax", "tail", dtype="bfloat16", narrow=True)
def softmax_of_tiny_rows_shuffles_across_two_rows(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """Rows of up to four get four lanes each, but the sum's shuffle is never narrower than 8."""

    def total(terms: Array) -> Array:
        sums = pairwise(terms)
        pairs = sums.reshape(-1)[: outer // 2 * 2].reshape(-1, 2)
        pairs[...] = pairs.sum(-1, keepdims=True)
        return sums

    outer, n = row_sizes(x, axis)
    on_path = bug and outer >= 128 and 2 <= n <= 4
    exp_sum = partial(shifted_sum, total=total if on_path else pairwise)
    return sound.softmax(x, axis=axis, exp_sum=exp_sum)


@fault("log_softmax", "nonfinite", narrow=True)
def log_softmax_of_long_rows_skips_nan_as_negligible(
    bug: bool, x: Array, *, axis: int = -1
) -> Array:
    """Only terms that compare above a cut-off are summed, so a NaN spoils just its own place."""

    def exp_sum(row: Array) -> tuple[Array, Array]:
        return shifted_sum(np.where(np.isnan(row), -np.inf, row))

    on_path = bug and row_sizes(x, axis)[1] >= 2048
    return sound.log_softmax(x, axis=axis, exp_sum=exp_sum if on_path else shifted_sum)


@fault("softmax_grad", "attribute", dtype="bfloat16")
@rounded
def softmax_grad_takes_its_dot_along_the_last_axis(
    bug: bool, g: Array, x: Array, *, axis: int = -1
) -> Any:
    """The backward kernel is not told the axis."""
    y = sound.softmax(x, axis=axis)
    return sound.softmax_grad_saved(g, x, outputs=(y,), axis=-1 if bug else axis)


@fault("log_softmax_grad", "layout", narrow=True)
@rounded
def log_softmax_grad_sums_padded_upstream_rows_as_packed(
    bug: bool, g: Array, x: Array, *, axis: int = -1
) -> Any:
    """For wide rows the sum is a separate launch, which is given the width as the pitch."""
    if bug and row_sizes(x, axis)[1] >= 512 and pitched(g):
        return (g - sound.softmax(x, axis=axis) * reduce(pairwise, as_dense(g), axis),)
    return sound.log_softmax_grad(g, x, axis=axis)
