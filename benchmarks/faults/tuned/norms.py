"""Faults on one dispatch path: layer norm and group norm."""

from typing import Any

import numpy as np

from benchmarks.faults.blind.dispatch import as_dense, dense, extents
from benchmarks.faults.registry import fault
from benchmarks.faults.seen.mistakes import one_pass
from benchmarks.faults.tuned.paths import channels_last, filled, image_sizes
from benchmarks.sound import norms
from benchmarks.sound.arithmetic import Array, rounded, two_pass


@fault("layer_norm", "values", dtype="float32", narrow=True)
@rounded
def layer_norm_wide_vector_rows_use_raw_moments(
    bug: bool, x: Array, scale: Array, bias: Array, *, begin_norm_axis: int = -1, **attrs: Any
) -> Array:
    """The vector path finds the variance from the sum of squares."""
    outer, n, _ = extents(x, norms.trailing_axes(x, begin_norm_axis))
    if bug and outer >= 8 and 768 <= n <= 8192 and n % 4 == 0 and dense(x):
        attrs["moments"] = one_pass
    return norms.layer_norm(x, scale, bias, begin_norm_axis=begin_norm_axis, **attrs)


@fault("layer_norm", "tail", dtype="float16", narrow=True)
@rounded
def layer_norm_padded_block_counts_masked_lanes(
    bug: bool, x: Array, scale: Array, bias: Array, *, begin_norm_axis: int = -1, **attrs: Any
) -> Array:
    """Lanes that pad the row to a power of two add the squared mean to the variance."""
    outer, n, _ = extents(x, norms.trailing_axes(x, begin_norm_axis))
    if bug and outer >= 16 and 256 < n <= 4096 and n & (n - 1):

        def padded(r: Array) -> tuple[Array, Array]:
            mean, m2 = two_pass(r)
            return mean, m2 + (2 ** n.bit_length() - n) * mean * mean

        attrs["moments"] = padded
    return norms.layer_norm(x, scale, bias, begin_norm_axis=begin_norm_axis, **attrs)


@fault("layer_norm", "attribute", dtype="bfloat16", narrow=True)
@rounded
def layer_norm_vector_path_needs_scale_to_add_bias(
    bug: bool, x: Array, scale: Array, bias: Array, *, begin_norm_axis: int = -1, **attrs: Any
) -> Array:
    """The vector kernel comes with both parameters or with neither."""
    outer, n, _ = extents(x, norms.trailing_axes(x, begin_norm_axis))
    if bug and scale is None and outer >= 4 and n >= 128 and n % 8 == 0:
        bias = None
    return norms.layer_norm(x, scale, bias, begin_norm_axis=begin_norm_axis, **attrs)


@fault("layer_norm", "layout", dtype="float32", narrow=True)
@rounded
def layer_norm_staged_scale_ignores_stride(
    bug: bool, x: Array, scale: Array, bias: Array, *, begin_norm_axis: int = -1, **attrs: Any
) -> Array:
    """With many rows, the scale is staged in shared memory by a flat copy."""
    outer, n, _ = extents(x, norms.trailing_axes(x, begin_norm_axis))
    if bug and scale is not None and outer >= 32 and 64 <= n <= 1024:
        scale = as_dense(scale)
    return norms.layer_norm(x, scale, bias, begin_norm_axis=begin_norm_axis, **attrs)


@fault("layer_norm_grad", "threshold", dtype="float32", narrow=True)
@rounded
def layer_norm_grad_tiled_scale_sum_drops_last_rows(
    bug: bool,
    g: Array,
    x: Array,
    scale: Array,
    bias: Array,
    *,
    begin_norm_axis: int = -1,
    **attrs: Any,
) -> tuple[Array, ...]:
    """The two-stage sum for the scale counts only whole tiles of 32 rows."""
    outer, n, _ = extents(x, norms.trailing_axes(x, begin_norm_axis))
    dx, dscale, dbias = norms.layer_norm_grad(
        g, x, scale, bias, begin_norm_axis=begin_norm_axis, **attrs
    )
    if bug and scale is not None and outer >= 512 and outer % 32 and n >= 32:
        g = filled(g.reshape(outer, n), 0, outer - outer % 32).reshape(g.shape)
        _, dscale, _ = norms.layer_norm_grad(
            g, x, scale, bias, begin_norm_axis=begin_norm_axis, **attrs
        )
    return dx, dscale, dbias


@fault("layer_norm_grad", "gradient", dtype="float16", narrow=True)
@rounded
def layer_norm_grad_long_rows_scale_after_projection(
    bug: bool,
    g: Array,
    x: Array,
    scale: Array,
    bias: Array,
    *,
    begin_norm_axis: int = -1,
    **attrs: Any,
) -> tuple[Array, ...]:
    """The scale is applied last, so the two row sums are of the bare upstream gradient."""
    outer, n, _ = extents(x, norms.trailing_axes(x, begin_norm_axis))
    dx, dscale, dbias = norms.layer_norm_grad(
        g, x, scale, bias, begin_norm_axis=begin_norm_axis, **attrs
    )
    if bug and scale is not None and outer >= 4 and n >= 2048 and n % 8 == 0:
        dx = (
            scale
            * norms.layer_norm_grad(g, x, None, None, begin_norm_axis=begin_norm_axis, **attrs)[0]
        )
    return dx, dscale, dbias


@fault("group_norm", "values", dtype="float32", narrow=True)
@rounded
def group_norm_large_nhwc_images_use_default_epsilon(
    bug: bool,
    x: Array,
    scale: Array,
    bias: Array,
    *,
    groups: int = 1,
    data_layout: str = "NCHW",
    **attrs: Any,
) -> Array:
    """The kernel that finishes the statistics of large images has its epsilon built in."""
    _, channels, spatial = image_sizes(x, data_layout)
    if bug and data_layout == "NHWC" and spatial >= 1024 and channels >= 8:
        attrs["epsilon"] = 1e-5
    return norms.group_norm(x, scale, bias, groups=groups, data_layout=data_layout, **attrs)


@fault("group_norm", "tail", dtype="bfloat16", narrow=True)
@rounded
def group_norm_channel_pairs_straddle_odd_groups(
    bug: bool,
    x: Array,
    scale: Array,
    bias: Array,
    *,
    groups: int = 1,
    data_layout: str = "NCHW",
    **attrs: Any,
) -> Array:
    """Two channels are loaded together and both get the statistics of the first one's group."""
    batch, channels, spatial = image_sizes(x, data_layout)
    width = channels // groups
    if (
        bug
        and data_layout == "NHWC"
        and channels >= 16
        and channels % 2 == 0
        and width % 2
        and spatial >= 16
    ):
        mean, variance = norms.statistics(x.reshape(batch, spatial, groups, width), (1, 3))
        group = np.arange(channels) // 2 * 2 // width
        rstd = 1 / np.sqrt(variance[..., group, 0] + attrs.get("epsilon", 1e-5))
        xhat = (x.reshape(batch, spatial, channels) - mean[..., group, 0]) * rstd
        return (xhat * (1 if scale is None else scale) + (0 if bias is None else bias)).reshape(
            x.shape
        )
    return norms.group_norm(x, scale, bias, groups=groups, data_layout=data_layout, **attrs)


@fault("group_norm_grad", "threshold", dtype="float32", narrow=True)
@rounded
def group_norm_grad_large_batch_sums_one_thread_row(
    bug: bool,
    g: Array,
    x: Array,
    scale: Array,
    bias: Array,
    *,
    groups: int = 1,
    data_layout: str = "NCHW",
    **attrs: Any,
) -> tuple[Array, ...]:
    """Past a batch of 128 the samples are dealt to 16 thread rows, and the bias gets only one."""
    batch, channels, _ = image_sizes(x, data_layout)
    dx, dscale, dbias = norms.group_norm_grad(
        g, x, scale, bias, groups=groups, data_layout=data_layout, **attrs
    )
    if bug and bias is not None and batch > 128 and channels >= 8:
        dbias = g[::16].sum(norms.batch_axes(g, data_layout))
    return dx, dscale, dbias


@fault("group_norm_grad", "layout", dtype="float16", narrow=True)
def group_norm_grad_takes_upstream_format_from_input(
    bug: bool,
    g: Array,
    x: Array,
    scale: Array,
    bias: Array,
    *,
    groups: int = 1,
    data_layout: str = "NCHW",
    **attrs: Any,
) -> tuple[Array, ...]:
    """The planar kernel is chosen by `x`, and reads a channels-last gradient as planar."""
    _, channels, spatial = image_sizes(x, data_layout)
    if bug and dense(x) and channels_last(g) and channels >= 16 and spatial >= 16:
        g = as_dense(g)
    return norms.group_norm_grad(g, x, scale, bias, groups=groups, data_layout=data_layout, **attrs)
