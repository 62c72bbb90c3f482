"""Faults on single dispatch paths of reductions, scans and the softmaxes."""

from typing import Any

import numpy as np

from benchmarks.faults.blind.dispatch import extents, stored
from benchmarks.faults.registry import fault
from benchmarks.sound import elementwise, reductions, scans
from benchmarks.sound.arithmetic import (
    Array,
    axes_of,
    blocks,
    count,
    round_to,
    widen,
)


@fault("sum", "tail", narrow=True)
def sum_tall_columns_split_four_ways_drops_rest(bug: bool, x: Array, **attrs: Any) -> Array:
    before, n, after = extents(x, attrs.get("axis"))
    if bug and before == 1 and n >= 512 and 16 <= after <= 128:
        attrs["total"] = lambda row: np.ascontiguousarray(row[..., : n // 4 * 4]).sum(-1)
    return reductions.sum_(x, **attrs)


@fault("mean_grad", "attribute", narrow=True)
def mean_grad_global_pool_assumes_square_planes(bug: bool, g: Array, x: Array, **attrs: Any) -> Any:
    if (
        bug
        and x.ndim == 4
        and x.size
        and axes_of(x, attrs.get("axis")) == (2, 3)
        and x.shape[1] >= 16
    ):
        g = round_to(widen(g) * (x.shape[3] / x.shape[2]), g.dtype)
    return reductions.mean_grad(g, x, **attrs)


@fault("prod_grad", "gradient", narrow=True)
def prod_grad_outer_axis_divides_and_masks_zeros(
    bug: bool, g: Array, x: Array, **attrs: Any
) -> Any:
    (dx,) = reductions.prod_grad(g, x, **attrs)
    _, n, after = extents(x, attrs.get("axis"))
    if bug and n > 4 and after >= 16 and after % 4 == 0:
        dx[x == 0] = 0
    return (dx,)


@fault("max", "values", dtype="bfloat16", narrow=True)
def max_multi_row_warp_pads_with_zero(bug: bool, x: Array, **attrs: Any) -> Array:
    result = reductions.max_(x, **attrs)
    before, n, after = extents(x, attrs.get("axis"))
    if bug and after == 1 and before >= 32 and 16 < n < 128 and n % 16:
        return elementwise.maximum(result, np.zeros_like(result))
    return result


@fault("max_grad", "gradient", narrow=True)
def max_grad_counts_ties_within_each_block(bug: bool, g: Array, x: Array, **attrs: Any) -> Any:
    def slope(row: Array) -> Array:
        hit = blocks((row == row.max(-1, keepdims=True)).astype(row.dtype), 256)
        share = hit / np.maximum(hit.sum(-1, keepdims=True), 1)
        return share.reshape(*row.shape[:-1], -1)[..., : row.shape[-1]]

    before, n, after = extents(x, attrs.get("axis"))
    path = bug and after == 1 and before >= 2 and 512 <= n <= 8192
    return (reductions.reduction_grad(slope) if path else reductions.max_grad)(g, x, **attrs)


@fault("min", "nonfinite", narrow=True)
def min_second_stage_combines_with_fmin(bug: bool, x: Array, **attrs: Any) -> Array:
    before, n, after = extents(x, attrs.get("axis"))
    if bug and after == 1 and 2 <= before <= 16 and n >= 4096:
        staged = reductions.reduction(
            lambda row: np.fmin.reduce(blocks(row, 1024, np.inf).min(-1), -1)
        )
        return staged(x, **attrs)
    return reductions.min_(x, **attrs)


@fault("logsumexp_grad", "rounding", dtype="bfloat16", narrow=True)
def logsumexp_grad_wide_rows_reuse_rounded_output(
    bug: bool, g: Array, x: Array, **attrs: Any
) -> Any:
    def slope(row: Array) -> Array:
        return np.exp(row - stored(reductions.logsumexp(row, axis=-1, keepdims=True), x.dtype))

    before, n, after = extents(x, attrs.get("axis"))
    path = bug and after == 1 and before >= 4 and n >= 1000 and n % 8 == 0
    return (reductions.reduction_grad(slope) if path else reductions.logsumexp_grad)(g, x, **attrs)


@fault("var", "values", narrow=True)
def var_per_channel_kernel_uses_raw_moments(bug: bool, x: Array, **attrs: Any) -> Array:
    def moments(row: Array) -> tuple[Array, Array]:
        mean = row.mean(-1)
        return mean, np.maximum((row * row).sum(-1) - mean * mean * row.shape[-1], 0)

    if (
        bug
        and x.ndim == 4
        and axes_of(x, attrs.get("axis")) == (0, 2, 3)
        and count(x, (2, 3)) >= 16
        and x.size
    ):
        attrs["moments"] = moments
    return reductions.var(x, **attrs)


@fault("argmax", "attribute", dtype="float16", narrow=True)
def argmax_class_map_kernel_prefers_last_tie(bug: bool, x: Array, **attrs: Any) -> Array:
    _, n, after = extents(x, attrs.get("axis"))
    if bug and 2 < n <= 32 and after >= 256:
        return reductions.reduction(lambda row: n - 1 - row[..., ::-1].argmax(-1))(x, **attrs)
    return reductions.argmax(x, **attrs)


@fault("cumsum", "threshold", narrow=True)
def cumsum_tiled_outer_scan_carries_one_tile(bug: bool, x: Array, *, axis: int = -1) -> Array:
    before, n, after = extents(x, axis)
    if bug and before > 1 and n > 128 and after >= 32:
        return scans.cumsum(x, axis=axis, scan=lambda row: scans.blocked_scan(row, 64, np.copy))
    return scans.cumsum(x, axis=axis)


@fault("softmax", "nonfinite", dtype="float16", narrow=True)
def softmax_attention_first_tile_wholly_masked(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """Left padding makes the online rescaling compute -inf minus -inf."""
    result = scans.softmax(x, axis=axis)
    if (
        bug
        and x.ndim >= 3
        and axis in (-1, x.ndim - 1)
        and x.shape[-1] >= 128
        and x.shape[-1] % 32 == 0
    ):
        result[(x[..., :32] == -np.inf).all(-1)] = np.nan
    return result


@fault("softmax_grad", "tail", narrow=True)
def softmax_grad_two_rows_a_warp_odd_row_reuses_dot(
    bug: bool, g: Array, x: Array, *, axis: int = -1
) -> Any:
    (dx,) = scans.softmax_grad(g, x, axis=axis)
    before, n, after = extents(x, axis)
    if bug and after == 1 and 64 < n <= 128 and before > 8 and before % 2:
        y, d = widen(scans.softmax(x, axis=axis)).reshape(-1, n), widen(g).reshape(-1, n)
        with np.errstate(all="ignore"):
            dx.reshape(-1, n)[-1] = y[-1] * (d[-1] - y[-2] @ d[-2])
    return (dx,)


@fault("log_softmax", "tail", narrow=True)
def log_softmax_odd_vocabulary_omits_row_prologue(bug: bool, x: Array, *, axis: int = -1) -> Array:
    """Elements before each row's first vector boundary are left out of its normaliser."""
    before, n, after = extents(x, axis)

    def exp_sum(row: Array) -> tuple[Array, Array]:
        skipped = (-np.arange(before) * n % 4).reshape(*row.shape[:-1], 1)
        return reductions.shifted_sum(np.where(np.arange(n) < skipped, -np.inf, row))

    if bug and after == 1 and before > 1 and n > 2048 and n % 4 and x.flags.c_contiguous:
        return scans.log_softmax(x, axis=axis, exp_sum=exp_sum)
    return scans.log_softmax(x, axis=axis)


@fault("log_softmax_grad", "gradient", narrow=True)
def log_softmax_grad_one_hot_path_assumes_equal_weights(
    bug: bool, g: Array, x: Array, *, axis: int = -1
) -> Any:
    """With one target a row, the first row's weight is used for every row."""
    if (
        bug
        and x.ndim == 2
        and axis in (-1, 1)
        and len(x) > 1
        and x.shape[1] >= 10
        and (np.count_nonzero(g, axis=1) <= 1).all()
    ):
        with np.errstate(all="ignore"):
            return (round_to(g - scans.softmax(x) * g[0].sum(), x.dtype),)
    return scans.log_softmax_grad(g, x, axis=axis)
