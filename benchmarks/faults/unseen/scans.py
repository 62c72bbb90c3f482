"""Faults in cumsum and the softmaxes."""

from functools import partial
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from benchmarks.faults.blind.dispatch import as_dense, extents, narrow_scan
from benchmarks.faults.registry import fault
from benchmarks.sound import scans as sound
from benchmarks.sound.arithmetic import Array, along, blocks, pairwise, rounded
from benchmarks.sound.reductions import peak, shifted_sum


def _sum_shifted_by(row: Array, shift: Array) -> tuple[Array, Array]:
    return shift, pairwise(np.exp(row - shift[..., None]))


@fault("cumsum", "threshold", narrow=True)
def batched_scan_looks_back_one_tile(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """Each tile adds the total of its neighbour, not of all the tiles before it."""
    outer, n, inner = extents(x, axis)
    if bug and outer > 1 and inner == 1 and n > 1024:
        scan = partial(sound.blocked_scan, width=1024, carry=np.copy)
        return sound.cumsum(x, axis=axis, scan=scan)
    return sound.cumsum(x, axis=axis)


@fault("cumsum", "rounding", dtype="bfloat16", narrow=True)
def outer_scan_rereads_rounded_output(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """The kernel for wide rows adds each to the row that it last stored."""
    if bug and extents(x, axis)[2] >= 32:
        return sound.cumsum(x, axis=axis, scan=partial(narrow_scan, dtype=bfloat16))
    return sound.cumsum(x, axis=axis)


@fault("cumsum", "nonfinite", narrow=True)
@rounded
def packed_rows_are_separated_by_product(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """Short rows share a warp, and the carry between them is multiplied by a zero flag."""
    outer, n, inner = extents(x, axis)
    out = sound.cumsum(x, axis=axis)
    if bug and inner == 1 and n in (2, 4, 8, 16) and outer >= 256:
        lines = out.reshape(outer, n)
        for place in range(1, 32 // n):
            later = lines[place :: 32 // n]
            later += 0 * lines[place - 1 :: 32 // n][: len(later), -1:]
    return out


@fault("cumsum_grad", "tail", narrow=True)
def reverse_scan_loses_ragged_carry(bug: bool, g: Array, x: Array, *, axis: int = -1) -> Any:
    """The short tile goes first, and its carry is read from a lane that it does not fill."""

    def scan(row: Array) -> Array:
        return np.concatenate([np.cumsum(p, -1) for p in np.split(row, [n % 512], -1)], -1)

    _, n, inner = extents(x, axis)
    if bug and inner == 1 and 512 < n <= 4096:
        return sound.cumsum_grad(g, x, axis=axis, scan=scan)
    return sound.cumsum_grad(g, x, axis=axis)


@fault("softmax", "values", dtype="float16", narrow=True)
def widened_warp_softmax_has_short_maximum(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """The register kernel was extended to 2048 columns, but not its search for the maximum."""
    _, n, inner = extents(x, axis)
    if bug and inner == 1 and 1024 < n <= 2048:
        return sound.softmax(
            x, axis=axis, exp_sum=lambda row: _sum_shifted_by(row, peak(row[..., :1024]))
        )
    return sound.softmax(x, axis=axis)


@fault("softmax", "tail", narrow=True)
@rounded
def spatial_softmax_tail_not_normalised(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """The remainder loop over positions leaves out the division."""
    outer, n, inner = extents(x, axis)
    out = sound.softmax(x, axis=axis)
    if bug and n >= 16 and inner > 64:
        tail = out.reshape(outer, n, inner)[..., inner // 16 * 16 :]
        tail /= tail.max(1, keepdims=True)
    return out


@fault("softmax", "tail", dtype="bfloat16", narrow=True)
def unaligned_row_heads_left_out_of_sum(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """Long rows of ragged width start between vectors, and the sum skips to the boundary."""

    def exp_sum(row: Array) -> tuple[Array, Array]:
        skipped = (-np.arange(outer) * n % 8).reshape(*row.shape[:-1], 1)
        terms = np.exp(row - peak(row)[..., None])
        return peak(row), pairwise(np.where(np.arange(n) < skipped, 0, terms))

    outer, n, inner = extents(x, axis)
    if bug and inner == 1 and n > 2048 and n % 8:
        return sound.softmax(x, axis=axis, exp_sum=exp_sum)
    return sound.softmax(x, axis=axis)


@fault("softmax", "layout", narrow=True)
def vector_softmax_ignores_row_pitch(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """The vector kernel asks only that the last stride be one element."""
    _, n, inner = extents(x, axis)
    vectorised = inner == 1 and n >= 64 and n % 4 == 0 and x.strides[-1] == x.itemsize
    if bug and vectorised and min(x.strides) > 0:
        x = as_dense(x)
    return sound.softmax(x, axis=axis)


@fault("log_softmax", "values", narrow=True)
@rounded
def few_classes_take_log_of_softmax(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """The thread-per-row kernel is the softmax kernel with a logarithm at the end."""
    outer, n, inner = extents(x, axis)
    if bug and inner == 1 and n <= 32 and outer >= 256:
        return np.log(sound.softmax(x, axis=axis))
    return sound.log_softmax(x, axis=axis)


@fault("log_softmax", "threshold", dtype="float16", narrow=True)
def split_vocabulary_sums_not_rescaled(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """Rows beyond shared memory are split, and sums under different shifts are added."""

    def exp_sum(row: Array) -> tuple[Array, Array]:
        return peak(row), pairwise(shifted_sum(blocks(row, 8192, -np.inf))[1])

    outer, n, inner = extents(x, axis)
    if bug and inner == 1 and outer >= 4 and n * 4 > 48 * 1024:
        return sound.log_softmax(x, axis=axis, exp_sum=exp_sum)
    return sound.log_softmax(x, axis=axis)


@fault("softmax_grad", "layout", narrow=True)
def expanded_upstream_taken_for_constant(bug: bool, g: Array, x: Array, *, axis: int = -1) -> Any:
    """The shortcut for a gradient that is constant along the axis checks the wrong stride."""
    if bug and g.ndim >= 3 and len(g) > 1 and g.strides[0] == 0:
        g = np.zeros_like(g)
    return sound.softmax_grad(g, x, axis=axis)


@fault("softmax_grad", "tail", dtype="float16", narrow=True)
def two_rows_per_warp_skip_odd_row(bug: bool, g: Array, x: Array, *, axis: int = -1) -> Any:
    """Once there are enough short rows to pair them up, the count of pairs rounds down."""
    outer, n, inner = extents(x, axis)
    (dx,) = sound.softmax_grad(g, x, axis=axis)
    if bug and inner == 1 and 32 < n <= 128 and outer > 128 and outer % 2:
        dx.reshape(outer, n)[-1] = 0
    return (dx,)


@fault("log_softmax_grad", "tail", narrow=True)
def block_sum_of_upstream_omits_tail(bug: bool, g: Array, x: Array, *, axis: int = -1) -> Any:
    """The block-per-row kernel sums the upstream gradient in whole vectors only."""

    def of_rows(row: Array) -> Array:
        return np.where(np.arange(n) < n // 4 * 4, 0, row)

    outer, n, inner = extents(x, axis)
    if bug and inner == 1 and outer >= 8 and n > 1024:
        tail = along(of_rows, g, axis)
        with np.errstate(all="ignore"):
            return (sound.log_softmax_grad(g - tail, x, axis=axis)[0] + tail,)
    return sound.log_softmax_grad(g, x, axis=axis)


@fault("softmax", "values", dtype="bfloat16")
def softmax_maximum_starts_at_zero(bug: bool, x: Array, *, axis: int = -1) -> Array:
    if bug:
        return sound.softmax(
            x, axis=axis, exp_sum=lambda row: _sum_shifted_by(row, np.maximum(peak(row), 0))
        )
    return sound.softmax(x, axis=axis)


@fault("log_softmax_grad", "nonfinite")
@rounded
def masked_logits_get_no_gradient(bug: bool, g: Array, x: Array, *, axis: int = -1) -> Any:
    """A guard against NaN zeroes the gradient wherever the probability is zero."""
    (dx,) = sound.log_softmax_grad(g, x, axis=axis)
    return (np.where(sound.softmax(x, axis=axis) == 0, 0, dx) if bug else dx,)


@fault("cumsum", "aliasing", stateful=True)
def scan_returns_its_workspace(
    bug: bool, state: dict[Any, Array], x: Array, *, axis: int = -1
) -> Array:
    """The result lives in a workspace that the next call of the same shape overwrites."""
    out = sound.cumsum(x, axis=axis)
    if not bug:
        return out
    workspace = state.setdefault((out.shape, out.dtype), out)
    workspace[...] = out
    return workspace
