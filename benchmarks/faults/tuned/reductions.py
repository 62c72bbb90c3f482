"""Faults on one dispatch path: sums, means, variances and products."""

import math

import numpy as np

from benchmarks.faults.blind.dispatch import as_dense, dense, extents, head, narrow_scan, stored
from benchmarks.faults.registry import fault
from benchmarks.faults.seen.mistakes import one_pass
from benchmarks.faults.tuned.paths import channels_last, filled
from benchmarks.sound import reductions
from benchmarks.sound.arithmetic import (
    Array,
    Axis,
    axes_of,
    reduce,
    rounded,
    two_pass,
)


@fault("sum", "tail", dtype="float32", narrow=True)
@rounded
def sum_vector_rows_recount_misaligned_head(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """The elements peeled off to reach a vector boundary are read again by the main loop."""
    outer, n, inner = extents(x, axis)
    if bug and inner == 1 and outer >= 4 and n > 128 and dense(x) and head(x):
        return reduce(lambda r: r.sum(-1) + r[..., : head(x)].sum(-1), x, axis, keepdims)
    return reductions.sum_(x, axis=axis, keepdims=keepdims)


@fault("sum", "threshold", dtype="float32", narrow=True)
@rounded
def sum_leftover_columns_stop_after_one_row_block(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """The columns beyond the last full strip of 32 take in only the first 256 rows."""
    outer, n, inner = extents(x, axis)
    out = reductions.sum_(x, axis=axis, keepdims=keepdims)
    if bug and n > 256 and inner > 64 and inner % 32:
        first = x.reshape(outer, n, inner)[:, :256].sum(1)
        out.reshape(outer, inner)[:, -(inner % 32) :] = first[:, -(inner % 32) :]
    return out


@fault("sum", "rounding", dtype="float16", narrow=True)
@rounded
def sum_middle_axis_accumulates_in_output(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """Each slice is added straight into the half-precision output."""
    outer, n, inner = extents(x, axis)
    if bug and outer > 1 and n >= 256 and inner >= 16:
        return reduce(lambda r: narrow_scan(r, np.float16)[..., -1], x, axis, keepdims)
    return reductions.sum_(x, axis=axis, keepdims=keepdims)


@fault("sum", "layout", dtype="float32", narrow=True)
@rounded
def sum_spatial_path_takes_channels_last_for_planar(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """The path that pools whole planes asks only that the memory have no gaps."""
    if (
        bug
        and channels_last(x)
        and x.shape[1] >= 16
        and axes_of(x, axis) == tuple(range(2, x.ndim))
    ):
        x = as_dense(x)
    return reductions.sum_(x, axis=axis, keepdims=keepdims)


@fault("sum", "empty", dtype="float32", narrow=True)
@rounded
def sum_column_path_leaves_empty_result_unwritten(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """The output is initialised from the first slice, and there is none."""
    outer, n, inner = extents(x, axis)
    out = reductions.sum_(x, axis=axis, keepdims=keepdims)
    if bug and n == 0 and outer > 1 and inner >= 16:
        out[...] = np.nan
    return out


@fault("sum", "race", dtype="bfloat16", narrow=True)
@rounded
def sum_few_long_rows_share_one_staging_buffer(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """Rows split over blocks stage their last partial sum in the same slot."""
    outer, n, inner = extents(x, axis)
    if bug and inner == 1 and 2 <= outer <= 16 and n >= 16384:
        table = x.reshape(outer, n).copy()
        table[:, -4096:] = table[-1, -4096:]
        x = table.reshape(x.shape)
    return reductions.sum_(x, axis=axis, keepdims=keepdims)


@fault("mean", "threshold", dtype="float32", narrow=True)
@rounded
def mean_split_rows_average_unequal_parts(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """The means of the parts are averaged, though the last part is shorter."""
    outer, n, inner = extents(x, axis)
    if bug and inner == 1 and 2 <= outer <= 32 and n > 4096 and n % 4096:

        def of_rows(r: Array) -> Array:
            return np.mean([r[..., i : i + 4096].mean(-1) for i in range(0, n, 4096)], axis=0)

        return reduce(of_rows, x, axis, keepdims)
    return reductions.mean(x, axis=axis, keepdims=keepdims)


@fault("mean", "values", dtype="float16", narrow=True)
@rounded
def mean_of_columns_stores_sum_before_dividing(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """A sum kernel writes half precision, where it can overflow, and a second one divides."""
    _, n, inner = extents(x, axis)
    if bug and n >= 1024 and inner >= 8:
        return stored(reductions.sum_(x, axis=axis, keepdims=keepdims), np.float16) / n
    return reductions.mean(x, axis=axis, keepdims=keepdims)


@fault("mean_grad", "attribute", dtype="float32", narrow=True)
@rounded
def mean_grad_per_channel_forgets_batch_in_count(
    bug: bool, g: Array, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> tuple[Array, ...]:
    """The per-channel path divides by the size of a plane."""
    (dx,) = reductions.mean_grad(g, x, axis=axis, keepdims=keepdims)
    per_channel = x.ndim >= 4 and axes_of(x, axis) == (0, *range(2, x.ndim))
    if bug and per_channel and x.shape[1] >= 8 and math.prod(x.shape[2:]) >= 16:
        dx *= x.shape[0]
    return (dx,)


@fault("sum_grad", "layout", dtype="bfloat16", narrow=True)
def sum_grad_vector_copy_ignores_upstream_strides(
    bug: bool, g: Array, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> tuple[Array, ...]:
    """The vector broadcast over a middle axis reads the upstream gradient as dense."""
    outer, _, inner = extents(x, axis)
    if bug and outer > 1 and inner >= 32 and inner % 8 == 0 and not dense(g):
        g = as_dense(g)
    return reductions.sum_grad(g, x, axis=axis, keepdims=keepdims)


@fault("var", "values", dtype="float32", narrow=True)
@rounded
def var_vector_columns_use_sum_of_squares(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False, correction: float = 0
) -> Array:
    """The path across columns keeps raw moments, which cancel under an offset."""
    _, n, inner = extents(x, axis)
    if bug and inner >= 16 and inner % 8 == 0 and 32 <= n <= 4096:
        return reductions.var(
            x, axis=axis, keepdims=keepdims, correction=correction, moments=one_pass
        )
    return reductions.var(x, axis=axis, keepdims=keepdims, correction=correction)


@fault("var", "attribute", dtype="float64", narrow=True)
@rounded
def var_thread_per_row_drops_correction(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False, correction: float = 0
) -> Array:
    """The kernel for many short rows is not handed the correction."""
    outer, n, inner = extents(x, axis)
    if bug and inner == 1 and 2 <= n <= 32 and outer >= 1024:
        correction = 0
    return reductions.var(x, axis=axis, keepdims=keepdims, correction=correction)


@fault("var", "threshold", dtype="float32", narrow=True)
@rounded
def var_block_merge_omits_spread_of_means(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False, correction: float = 0
) -> Array:
    """Merging blocks adds their squared deviations and leaves out the cross term."""
    outer, n, inner = extents(x, axis)
    if bug and inner == 1 and outer >= 4 and n >= 8192:

        def merged(r: Array) -> tuple[Array, Array]:
            return r.mean(-1), sum(two_pass(r[..., i : i + 2048])[1] for i in range(0, n, 2048))

        return reductions.var(
            x, axis=axis, keepdims=keepdims, correction=correction, moments=merged
        )
    return reductions.var(x, axis=axis, keepdims=keepdims, correction=correction)


@fault("prod", "tail", dtype="float32", narrow=True)
@rounded
def prod_unrolled_columns_skip_leftover_rows(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """The loop is unrolled by four and has no remainder."""
    _, n, inner = extents(x, axis)
    if bug and inner >= 32 and n > 8 and n % 4:
        x = filled(x, axis, n - n % 4, 1)
    return reductions.prod(x, axis=axis, keepdims=keepdims)


@fault("prod_grad", "gradient", dtype="float32", narrow=True)
@rounded
def prod_grad_wide_path_zeroes_slope_at_zero(
    bug: bool, g: Array, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> tuple[Array, ...]:
    """The product is divided by each element, and a zero is given no gradient."""
    outer, n, inner = extents(x, axis)
    (dx,) = reductions.prod_grad(g, x, axis=axis, keepdims=keepdims)
    if bug and inner == 1 and n >= 16 and outer >= 64:
        dx[x == 0] = 0
    return (dx,)
