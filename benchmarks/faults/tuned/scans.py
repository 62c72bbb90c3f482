"""Faults on one dispatch path: cumulative sums and the softmaxes."""

from functools import partial

import numpy as np

from benchmarks.faults.blind.dispatch import as_dense, extents, narrow_scan, stored
from benchmarks.faults.registry import fault
from benchmarks.faults.tuned.paths import filled, transposed
from benchmarks.sound import elementwise, reductions, scans
from benchmarks.sound.arithmetic import Array, along, blocks, pairwise, reduce, rounded


@fault("cumsum", "threshold", dtype="float32", narrow=True)
@rounded
def cumsum_batched_tiles_carry_only_previous_total(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """The carry is set to the total of a tile, where it should be added to."""
    outer, n, inner = extents(x, axis)
    if bug and inner == 1 and outer >= 8 and n > 1024:
        return scans.cumsum(
            x, axis=axis, scan=partial(scans.blocked_scan, width=512, carry=np.copy)
        )
    return scans.cumsum(x, axis=axis)


@fault("cumsum", "rounding", dtype="float16", narrow=True)
@rounded
def cumsum_outer_axis_rereads_rounded_output(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """Each slice is added to the previous slice of the output."""
    _, n, inner = extents(x, axis)
    if bug and inner >= 32 and n >= 256:
        return along(partial(narrow_scan, dtype=np.float16), x, axis)
    return scans.cumsum(x, axis=axis)


@fault("cumsum", "layout", dtype="float32", narrow=True)
@rounded
def cumsum_row_kernel_assumes_packed_rows(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """A unit stride along the row is taken to mean that rows follow without a gap."""
    outer, n, inner = extents(x, axis)
    if bug and inner == 1 and outer >= 16 and n >= 64 and x.strides[-1] == x.itemsize:
        x = as_dense(x)
    return scans.cumsum(x, axis=axis)


@fault("cumsum_grad", "tail", dtype="float32", narrow=True)
@rounded
def cumsum_grad_partial_tile_passes_no_carry(
    bug: bool, g: Array, x: Array, *, axis: int = -1
) -> tuple[Array, ...]:
    """The reverse scan starts with the partial tile and forgets its total."""
    outer, n, inner = extents(x, axis)
    (dx,) = scans.cumsum_grad(g, x, axis=axis)
    if bug and inner == 1 and outer >= 32 and n > 256 and n % 256:
        whole = n - n % 256
        table = dx.reshape(outer, n)
        table[:, :whole] -= table[:, whole, None].copy()
    return (dx,)


@fault("cumsum", "nonfinite", dtype="float64", narrow=True)
@rounded
def cumsum_warp_prefix_by_subtraction(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """A thread finds its exclusive prefix by taking its own value off the inclusive one."""
    outer, n, inner = extents(x, axis)
    out = scans.cumsum(x, axis=axis)
    if bug and inner == 1 and outer >= 32 and 32 <= n <= 512:
        return np.where(np.isinf(x), np.nan, out)
    return out


@fault("softmax", "tail", dtype="float32", narrow=True)
@rounded
def softmax_widest_warp_kernel_pads_with_zero(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """The lanes that fill a row up to 1024 hold zero and not -inf."""
    outer, n, inner = extents(x, axis)
    if bug and inner == 1 and outer >= 4 and 512 < n < 1024:
        return along(
            lambda r: reductions.softmax_rows(blocks(r, 1024)[..., 0, :])[..., :n], x, axis
        )
    return scans.softmax(x, axis=axis)


@fault("softmax", "tail", dtype="float16", narrow=True)
@rounded
def softmax_block_rows_leave_peeled_head_out_of_sum(
    bug: bool, x: Array, *, axis: int = -1
) -> Array:
    """Rows that start off a vector boundary do not add their first elements to the sum."""
    outer, n, inner = extents(x, axis)
    out = scans.softmax(x, axis=axis)
    if bug and inner == 1 and outer > 1 and n > 1024 and n % 8:
        table = out.reshape(outer, n)
        counted = np.arange(n) >= (-np.arange(outer) * n % 8)[:, None]
        table /= (table * counted).sum(-1, keepdims=True)
    return out


@fault("softmax", "values", dtype="float32", narrow=True)
@rounded
def softmax_spatial_maximum_from_one_thread_row(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """The maximum is not reduced across the threads that share the axis."""
    _, n, inner = extents(x, axis)
    if bug and 8 <= inner <= 64 and n >= 64:

        def of_rows(r: Array) -> Array:
            e = np.exp(r - reductions.peak(r[..., ::4])[..., None])
            return e / e.sum(-1, keepdims=True)

        return along(of_rows, x, axis)
    return scans.softmax(x, axis=axis)


@fault("softmax", "threshold", dtype="bfloat16", narrow=True)
@rounded
def softmax_two_rows_per_warp_skip_odd_last_row(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """A warp with only one row left returns early."""
    outer, n, inner = extents(x, axis)
    out = scans.softmax(x, axis=axis)
    if bug and inner == 1 and 16 < n <= 128 and outer > 128 and outer % 2:
        out.reshape(outer, n)[-1] = 0
    return out


@fault("softmax", "nonfinite", dtype="float32", narrow=True)
@rounded
def softmax_attention_path_clamps_to_mask_value(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """The fused path for attention scores holds masked entries at -10000."""
    _, n, inner = extents(x, axis)
    if bug and x.ndim == 4 and inner == 1 and 32 <= n <= 4096 and n % 4 == 0:
        x = np.maximum(x, -10000)
    return scans.softmax(x, axis=axis)


@fault("log_softmax", "values", dtype="float32", narrow=True)
@rounded
def log_softmax_spatial_takes_log_of_softmax(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """The path over channels goes through probabilities, which underflow."""
    outer, n, inner = extents(x, axis)
    if bug and outer > 1 and n >= 16 and inner >= 64:
        return np.log(scans.softmax(x, axis=axis))
    return scans.log_softmax(x, axis=axis)


@fault("log_softmax", "rounding", dtype="float16", narrow=True)
@rounded
def log_softmax_cached_rows_round_the_logsumexp(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """The maximum and the log of the sum are added in half precision before they are subtracted."""
    outer, n, inner = extents(x, axis)
    if bug and inner == 1 and outer >= 4 and 2048 <= n <= 16384 and n % 8 == 0:
        return x - stored(reductions.logsumexp(x, axis=axis, keepdims=True), np.float16)
    return scans.log_softmax(x, axis=axis)


@fault("softmax_grad", "layout", dtype="float32", narrow=True)
@rounded
def softmax_grad_warp_path_ignores_transposed_upstream(
    bug: bool, g: Array, x: Array, *, axis: int = -1
) -> tuple[Array, ...]:
    """Only the forward output is made contiguous."""
    outer, n, inner = extents(x, axis)
    if bug and inner == 1 and outer >= 16 and 64 <= n <= 1024 and transposed(g):
        g = as_dense(g)
    return scans.softmax_grad(g, x, axis=axis)


@fault("softmax_grad", "threshold", dtype="float16", narrow=True)
@rounded
def softmax_grad_register_path_sums_first_pass_only(
    bug: bool, g: Array, x: Array, *, axis: int = -1
) -> tuple[Array, ...]:
    """Rows of up to 4096 are let in, but the dot product covers 1024 elements."""
    outer, n, inner = extents(x, axis)
    if bug and inner == 1 and outer >= 8 and 1024 < n <= 4096:
        y = scans.softmax(x, axis=axis)
        return (y * (g - reduce(pairwise, filled(g * y, axis, 1024), axis)),)
    return scans.softmax_grad(g, x, axis=axis)


@fault("log_softmax_grad", "gradient", dtype="float32", narrow=True)
@rounded
def log_softmax_grad_skips_vectors_of_zero_upstream(
    bug: bool, g: Array, x: Array, *, axis: int = -1
) -> tuple[Array, ...]:
    """A shortcut for sparse gradients writes zeros wherever a whole vector of them is zero."""
    outer, n, inner = extents(x, axis)
    (dx,) = scans.log_softmax_grad(g, x, axis=axis)
    if bug and inner == 1 and outer >= 8 and n >= 256 and n % 8 == 0:
        dx.reshape(-1, 8)[~g.reshape(-1, 8).any(-1)] = 0
    return (dx,)


@fault("log_softmax_grad", "layout", dtype="bfloat16", narrow=True)
def log_softmax_grad_counts_broadcast_upstream_once(
    bug: bool, g: Array, x: Array, *, axis: int = -1
) -> tuple[Array, ...]:
    """An axis of stride zero is coalesced away before the sum over it."""
    outer, n, inner = extents(x, axis)
    (dx,) = scans.log_softmax_grad(g, x, axis=axis)
    if bug and inner == 1 and outer >= 4 and n >= 32 and g.strides[axis] == 0:
        return (elementwise.subtract(g, elementwise.multiply(g, scans.softmax(x, axis=axis))),)
    return (dx,)
