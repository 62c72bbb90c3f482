"""Faults in cumsum and the softmaxes."""

from typing import Any

import numpy as np

from benchmarks.faults.blind.dispatch import extents, head
from benchmarks.faults.registry import fault
from benchmarks.sound import scans as sound
from benchmarks.sound.arithmetic import Array, along, blocks, pairwise, reduce, rounded, widen
from benchmarks.sound.reductions import peak, shifted_sum

GRID_LIMIT = 65535


@fault("softmax", "threshold")
def softmax_launches_one_grid_of_rows(bug: bool, x: Array, *, out: Array, axis: int = -1) -> Array:
    outer, n, inner = extents(x, axis)
    launched: Array = True
    if bug and outer > GRID_LIMIT:
        launched = np.arange(x.size).reshape(x.shape) < GRID_LIMIT * n * inner
    np.copyto(out, sound.softmax(x, axis=axis), where=launched)
    return out


@fault("cumsum", "nonfinite")
@rounded
def cumsum_subtracts_to_get_block_offsets(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """The exclusive scan of the totals is the inclusive one less each total: inf - inf."""

    def scan(row: Array) -> Array:
        local = np.cumsum(blocks(row, 32), -1)
        totals = local[..., -1:].astype(np.float64)
        local = local + (np.cumsum(totals, -2) - totals)
        return local.reshape(*row.shape[:-1], local.shape[-2] * 32)[..., : row.shape[-1]]

    return sound.cumsum(x, axis=axis, scan=scan if bug else sound.sequential_scan)


@fault("log_softmax", "aliasing")
def log_softmax_shifts_its_input_in_place(bug: bool, x: Array, *, axis: int = -1) -> Array:
    y = sound.log_softmax(x, axis=axis)
    if bug and x.flags.c_contiguous and x.flags.writeable:
        x -= reduce(peak, widen(x), axis).astype(x.dtype)
    return y


@fault("softmax", "layout", dtype="float16", narrow=True)
def softmax_sum_skips_the_unaligned_head_of_long_rows(
    bug: bool, x: Array, *, axis: int = -1
) -> Array:
    """Rows too long for a warp are read as vectors, from each row's first aligned address."""
    _, n, inner = extents(x, axis)

    def vectors_only(row: Array) -> tuple[Array, Array]:
        shift = peak(row)
        starts = (head(x) - np.arange(shift.size) * n) % 8
        read = np.arange(n) >= starts.reshape(*shift.shape, 1)
        return shift, pairwise(np.exp(row - shift[..., None]) * read)

    vectorised = inner == 1 and n > 1024 and x.flags.c_contiguous
    return sound.softmax(x, axis=axis, exp_sum=vectors_only if bug and vectorised else shifted_sum)


@fault("softmax", "nonfinite", dtype="bfloat16", narrow=True)
def softmax_online_trips_on_a_masked_first_tile(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """Left padding: the running maximum is still -inf after the first tile."""

    def online(row: Array) -> tuple[Array, Array]:
        top, total = np.full(row.shape[:-1], -np.inf, row.dtype), np.zeros((), row.dtype)
        for tile in np.moveaxis(blocks(row, 1024, -np.inf), -2, 0):
            before, top = top, np.maximum(top, tile.max(-1))
            total = total * np.exp(before - top) + pairwise(np.exp(tile - top[..., None]))
        return top, total

    _, n, inner = extents(x, axis)
    streamed = inner == 1 and n > 4096
    return sound.softmax(x, axis=axis, exp_sum=online if bug and streamed else shifted_sum)


@fault("log_softmax", "values", narrow=True)
def log_softmax_over_classes_shares_a_maximum_among_pixels(
    bug: bool, x: Array, *, axis: int = -1
) -> Array:
    """Segmentation: the lanes of a vector are 16 pixels, and the maximum is folded across them."""
    outer, n, inner = extents(x, axis)

    def shared(row: Array) -> tuple[Array, Array]:
        tops = blocks(peak(row).reshape(outer, inner), 16, -np.inf).max(-1)
        shift = tops.repeat(16, -1)[:, :inner].reshape(row.shape[:-1])
        return shift, pairwise(np.exp(row - shift[..., None]))

    spatial = 1 < n <= 64 and inner >= 256
    return sound.log_softmax(x, axis=axis, exp_sum=shared if bug and spatial else shifted_sum)


@fault("softmax_grad", "tail", dtype="float16", narrow=True)
def softmax_grad_pairs_rows_and_loses_the_odd_one(
    bug: bool, g: Array, x: Array, *, out: tuple[Array], axis: int = -1
) -> Any:
    """Up to 128 columns a warp takes two rows, and a block eight."""
    outer, n, inner = extents(x, axis)
    written: Array = True
    if bug and inner == 1 and 32 < n <= 128 and outer > 8:
        written = np.arange(x.size).reshape(x.shape) < outer // 2 * 2 * n
    np.copyto(out[0], sound.softmax_grad(g, x, axis=axis)[0], where=written)
    return out


@fault("log_softmax_grad", "gradient", narrow=True)
@rounded
def log_softmax_grad_gives_one_hot_rows_one_weight(
    bug: bool, g: Array, x: Array, *, axis: int = -1
) -> Any:
    """The fused cross-entropy path gives every row the same weight, ignored rows included."""
    _, n, inner = extents(x, axis)
    if bug and inner == 1 and n >= 128 and g.any() and (np.count_nonzero(g, axis) <= 1).all():
        return (g - sound.softmax(x, axis=axis) * g[g != 0][0],)
    return sound.log_softmax_grad(g, x, axis=axis)


@fault("cumsum", "threshold", narrow=True)
def cumsum_of_many_rows_carries_only_the_last_tile(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """With rows enough to fill the device, one block walks each row in tiles of 512."""
    outer, n, inner = extents(x, axis)
    if bug and inner == 1 and outer >= 32 and n > 512:
        return sound.cumsum(x, axis=axis, scan=lambda row: sound.blocked_scan(row, 512, np.copy))
    return sound.cumsum(x, axis=axis)


@fault("cumsum_grad", "layout", narrow=True)
@rounded
def cumsum_grad_ramp_for_a_broadcast_upstream_runs_forwards(
    bug: bool, g: Array, x: Array, *, axis: int = -1
) -> Any:
    """Behind a sum the upstream gradient has stride 0, so the scan is a multiplication."""
    if bug and g.ndim and g.strides[axis] == 0:
        ramp = np.arange(1, g.shape[axis] + 1, dtype=g.dtype)
        return (along(lambda row: row * ramp, g, axis).reshape(x.shape),)
    return sound.cumsum_grad(g, x, axis=axis)


@fault("softmax_grad", "aliasing", narrow=True)
def softmax_grad_spills_products_into_the_upstream(
    bug: bool, g: Array, x: Array, *, axis: int = -1
) -> Any:
    """A row that outgrows 48 KiB of shared memory borrows the upstream gradient as scratch."""
    result = sound.softmax_grad(g, x, axis=axis)
    _, n, inner = extents(x, axis)
    if bug and inner == 1 and n * 4 > 48 * 1024 and g.flags.c_contiguous and g.flags.writeable:
        g *= sound.softmax(x, axis=axis)
    return result
