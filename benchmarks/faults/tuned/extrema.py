"""Faults on one dispatch path: maxima, minima, their indices, and logsumexp."""

import numpy as np

from benchmarks.faults.blind.dispatch import dense, extents, stored
from benchmarks.faults.registry import fault
from benchmarks.sound import reductions
from benchmarks.sound.arithmetic import Array, Axis, blocks, kept_shape, pairwise, reduce, rounded


@fault("max", "nonfinite", dtype="float32", narrow=True)
@rounded
def max_column_vectors_drop_nan(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """The vector instruction returns its other operand at a NaN."""
    outer, n, inner = extents(x, axis)
    if bug and outer > 1 and n >= 8 and inner >= 32 and dense(x):
        return reduce(lambda r: np.fmax.reduce(r, axis=-1), x, axis, keepdims)
    return reductions.max_(x, axis=axis, keepdims=keepdims)


@fault("max", "values", dtype="float16", narrow=True)
@rounded
def max_warp_rows_pad_with_zero(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """Lanes past the end of a row load zero, which wins over negative values."""
    outer, n, inner = extents(x, axis)
    out = reductions.max_(x, axis=axis, keepdims=keepdims)
    if bug and inner == 1 and outer >= 64 and 32 < n <= 1024 and n % 32:
        return np.maximum(out, 0)
    return out


@fault("min", "nonfinite", dtype="bfloat16", narrow=True)
@rounded
def min_second_stage_drops_nan_partials(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """Each block keeps its NaN, but the merge of blocks passes over it."""
    outer, n, inner = extents(x, axis)
    if bug and inner == 1 and 2 <= outer <= 64 and n > 4096:
        return reduce(
            lambda r: np.fmin.reduce(blocks(r, 2048, np.inf).min(-1), axis=-1), x, axis, keepdims
        )
    return reductions.min_(x, axis=axis, keepdims=keepdims)


@fault("argmax", "values", dtype="float32", narrow=True)
@rounded
def argmax_block_rows_break_ties_by_lane(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """Of equal maxima, the one in the lowest lane wins, not the one at the lowest index."""
    outer, n, inner = extents(x, axis)
    if bug and inner == 1 and outer >= 8 and n >= 512:
        order = np.argsort(np.arange(n) % 32, kind="stable")
        return reduce(lambda r: order[r[..., order].argmax(-1)], x, axis, keepdims)
    return reductions.argmax(x, axis=axis, keepdims=keepdims)


@fault("argmin", "threshold", dtype="float16", narrow=True)
@rounded
def argmin_columns_keep_index_in_value_type(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """The index shares a buffer with the values, and is inexact past 2048."""
    _, n, inner = extents(x, axis)
    out = reductions.argmin(x, axis=axis, keepdims=keepdims)
    if bug and inner >= 4 and 2048 < n <= 32768:
        return stored(out, np.float16)
    return out


@fault("argmax", "layout", dtype="float32", narrow=True)
@rounded
def argmax_of_all_reports_memory_offset(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """The flat path walks a column-major array in memory order."""
    if bug and axis is None and x.size >= 4096 and x.flags.f_contiguous and not dense(x):
        x = x.T
    return reductions.argmax(x, axis=axis, keepdims=keepdims)


@fault("max_grad", "gradient", dtype="float32", narrow=True)
@rounded
def max_grad_column_path_pays_every_tie(
    bug: bool, g: Array, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> tuple[Array, ...]:
    """The mask of maxima is not divided by their number."""
    _, n, inner = extents(x, axis)
    if bug and n >= 32 and inner >= 16:
        hit = (x == reductions.max_(x, axis=axis, keepdims=True)) | np.isnan(x)
        return (g.reshape(kept_shape(x, axis)) * hit,)
    return reductions.max_grad(g, x, axis=axis, keepdims=keepdims)


@fault("min_grad", "tail", dtype="bfloat16", narrow=True)
@rounded
def min_grad_packed_rows_skip_last_block(
    bug: bool, g: Array, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> tuple[Array, ...]:
    """Eight short rows go to a block, and the number of blocks is rounded down."""
    outer, n, inner = extents(x, axis)
    (dx,) = reductions.min_grad(g, x, axis=axis, keepdims=keepdims)
    if bug and inner == 1 and 2 <= n <= 32 and outer > 256 and outer % 8:
        dx.reshape(outer, n)[-(outer % 8) :] = 0
    return (dx,)


@fault("logsumexp", "nonfinite", dtype="float32", narrow=True)
@rounded
def logsumexp_online_rows_rescale_masked_first_tile(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """A first tile that is all -inf makes the rescaling factor NaN."""
    outer, n, inner = extents(x, axis)
    out = reductions.logsumexp(x, axis=axis, keepdims=keepdims)
    if bug and inner == 1 and outer >= 8 and n > 512:
        masked = reduce(lambda r: np.isneginf(r[..., :128]).all(-1), x, axis, keepdims)
        return np.where(masked, np.nan, out)
    return out


@fault("logsumexp", "values", dtype="float32", narrow=True)
@rounded
def logsumexp_short_columns_share_one_shift(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """The maximum is reduced across the lanes too, so low columns underflow."""
    outer, n, inner = extents(x, axis)
    out = reductions.logsumexp(x, axis=axis, keepdims=keepdims)
    if bug and 2 <= n <= 16 and inner >= 64 and inner % 8 == 0:
        vectors = x.reshape(outer, n, inner // 8, 8)
        top = vectors.max((1, 3), keepdims=True)
        shift = np.where(np.isfinite(top), top, 0)
        return (shift + np.log(np.exp(vectors - shift).sum(1, keepdims=True))).reshape(out.shape)
    return out


@fault("logsumexp_grad", "values", dtype="bfloat16", narrow=True)
@rounded
def logsumexp_grad_fused_rows_skip_shift(
    bug: bool, g: Array, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> tuple[Array, ...]:
    """The fused path recomputes the softmax without subtracting the maximum."""
    outer, n, inner = extents(x, axis)
    if bug and inner == 1 and outer >= 16 and 128 <= n <= 1024 and n % 8 == 0:
        slope = np.exp(x) / reduce(pairwise, np.exp(x), axis)
        return (g.reshape(kept_shape(x, axis)) * slope,)
    return reductions.logsumexp_grad(g, x, axis=axis, keepdims=keepdims)
