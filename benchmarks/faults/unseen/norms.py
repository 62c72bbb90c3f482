"""Faults in layer, group and batch norm."""

import math
from typing import Any

import numpy as np

from benchmarks.faults.blind.dispatch import as_dense, stored
from benchmarks.faults.registry import fault
from benchmarks.sound import norms as sound
from benchmarks.sound.arithmetic import Array, pairwise, rounded, two_pass

GRID_LIMIT = 65535  # blocks along the second dimension of a launch


def _matrix(x: Array, attrs: dict[str, Any]) -> tuple[int, int]:
    """The rows and the width of a layer norm."""
    begin = attrs.get("begin_norm_axis", -1)
    return math.prod(x.shape[:begin]), math.prod(x.shape[begin:])


def _image(x: Array, attrs: dict[str, Any]) -> tuple[int, int, int]:
    """Batch, channels and spatial size."""
    n, c, *spatial = sound.channels_second(x, attrs.get("data_layout", "NCHW")).shape
    return n, c, math.prod(spatial)


def _nhwc(attrs: dict[str, Any]) -> bool:
    return attrs.get("data_layout") == "NHWC"


def _training(attrs: dict[str, Any]) -> bool:
    return not (attrs.get("is_test") or attrs.get("use_global_stats"))


@fault("layer_norm", "values", narrow=True)
def specialised_widths_use_raw_moments(bug: bool, x: Array, *affine: Array, **attrs: Any) -> Array:
    """The kernels compiled for common hidden sizes take the variance in one pass."""

    def moments(row: Array) -> tuple[Array, Array]:
        mean = pairwise(row) / width
        return mean, np.maximum(pairwise(row * row) - width * mean * mean, 0)

    width = _matrix(x, attrs)[1]
    if bug and 768 <= width <= 4096 and width % 256 == 0:
        attrs["moments"] = moments
    return sound.layer_norm(x, *affine, **attrs)


@fault("layer_norm", "attribute", dtype="float16", narrow=True)
def packed_norm_needs_scale_to_add_bias(
    bug: bool, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Array:
    """The packed kernel has one switch for both parameters."""
    width = _matrix(x, attrs)[1]
    if bug and scale is None and width >= 64 and width % 8 == 0:
        bias = None
    return sound.layer_norm(x, scale, bias, **attrs)


@fault("layer_norm", "layout", dtype="bfloat16", narrow=True)
def staged_scale_copied_without_stride(
    bug: bool, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Array:
    """With enough rows the scale is staged in shared memory, by a plain copy."""
    height, width = _matrix(x, attrs)
    if bug and scale is not None and height >= 16 and width >= 128 and min(scale.strides) > 0:
        scale = as_dense(scale)
    return sound.layer_norm(x, scale, bias, **attrs)


@fault("layer_norm_grad", "tail", narrow=True)
def tall_parameter_sums_skip_last_rows(
    bug: bool, g: Array, x: Array, *affine: Array, **attrs: Any
) -> Any:
    """The two-stage kernel for many rows visits whole tiles of 32."""
    height, width = _matrix(x, attrs)
    dx, *rest = sound.layer_norm_grad(g, x, *affine, **attrs)
    if bug and height >= 512 and width >= 32:
        kept = g.copy()
        kept.reshape(height, width)[height // 32 * 32 :] = 0
        _, *rest = sound.layer_norm_grad(kept, x, *affine, **attrs)
    return dx, *rest


@fault("layer_norm_grad", "gradient", narrow=True)
@rounded
def streamed_rows_apply_scale_last(
    bug: bool, g: Array, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Any:
    """The kernel for rows beyond shared memory leaves the scale out of its two sums."""
    dx, *rest = sound.layer_norm_grad(g, x, scale, bias, **attrs)
    if bug and scale is not None and _matrix(x, attrs)[1] > 8192:
        dx = sound.layer_norm_grad(g, x, None, None, **attrs)[0] * scale
    return dx, *rest


@fault("group_norm", "tail", narrow=True)
def channel_vector_straddles_groups(bug: bool, x: Array, *affine: Array, **attrs: Any) -> Array:
    """All four lanes of an NHWC vector get the statistics of the first lane's group."""

    def by_vector(grouped: Array, mean: Array, rstd: Array, scale: Array, bias: Array) -> Array:
        per_group = grouped.shape[2]
        owner = (np.arange(channels) // 4 * 4 // per_group).reshape(-1, per_group)
        return sound.centred(grouped, mean[:, owner, 0], rstd[:, owner, 0], scale, bias)

    _, channels, area = _image(x, attrs)
    if bug and _nhwc(attrs) and channels >= 32 and channels % 4 == 0 and area >= 16:
        attrs["affine"] = by_vector
    return sound.group_norm(x, *affine, **attrs)


@fault("group_norm", "values", dtype="float16", narrow=True)
def large_group_workspace_is_half(bug: bool, x: Array, *affine: Array, **attrs: Any) -> Array:
    """Large maps take two launches, and pass the squared deviations on in the dtype."""

    def moments(row: Array) -> tuple[Array, Array]:
        mean, m2 = two_pass(row)
        return mean, stored(m2, np.float16)

    if bug and not _nhwc(attrs) and _image(x, attrs)[2] >= 1024:
        attrs["moments"] = moments
    return sound.group_norm(x, *affine, **attrs)


@fault("group_norm_grad", "threshold", narrow=True)
def large_batch_swaps_parameter_gradients(
    bug: bool, g: Array, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Any:
    """The tiled kernel for batches over 128 is launched with its two outputs exchanged."""
    dx, dscale, dbias = sound.group_norm_grad(g, x, scale, bias, **attrs)
    if bug and len(x) > 128 and scale is not None and bias is not None:
        return dx, dbias, dscale
    return dx, dscale, dbias


@fault("batch_norm", "state", narrow=True)
@rounded
def persistent_kernel_tracks_unbiased_variance(
    bug: bool, x: Array, *parameters: Array, **attrs: Any
) -> Any:
    """The library kernel for aligned NHWC images has its own convention."""
    n, channels, area = _image(x, attrs)
    y, mean, variance, *saved = sound.batch_norm(x, *parameters, **attrs)
    library = _nhwc(attrs) and x.ndim == 4 and channels % 4 == 0 and n * area > 1
    if bug and library and _training(attrs):
        batch_variance = sound.statistics(x, (0, 1, 2))[1].ravel()
        variance = variance + (1 - attrs.get("momentum", 0.9)) * batch_variance / (n * area - 1)
    return y, mean, variance, *saved


@fault("batch_norm", "tail", narrow=True)
def inference_channel_tail_skips_relu(bug: bool, x: Array, *parameters: Array, **attrs: Any) -> Any:
    """The masked store for the last channels comes before the fused activation."""
    channels = _image(x, attrs)[1]
    y, *rest = sound.batch_norm(x, *parameters, **attrs)
    if bug and _nhwc(attrs) and attrs.get("is_test") and channels > 16:
        plain = sound.batch_norm(x, *parameters, **attrs | {"fuse_with_relu": False})[0]
        y[..., channels // 16 * 16 :] = plain[..., channels // 16 * 16 :]
    return y, *rest


@fault("batch_norm", "threshold", dtype="bfloat16", narrow=True)
def feature_statistics_stop_at_grid_limit(
    bug: bool, x: Array, *parameters: Array, **attrs: Any
) -> Any:
    """The kernel for matrices clamps its grid and has no loop over the rest of the batch."""

    def moments(row: Array) -> tuple[Array, Array]:
        mean, m2 = two_pass(row[..., :GRID_LIMIT])
        return mean * (GRID_LIMIT / len(x)), m2

    if bug and x.ndim == 2 and len(x) > GRID_LIMIT:
        attrs["moments"] = moments
    return sound.batch_norm(x, *parameters, **attrs)


@fault("batch_norm", "state", narrow=True)
def pooled_maps_reverse_momentum(bug: bool, x: Array, *parameters: Array, **attrs: Any) -> Any:
    """Maps of one pixel go to the per-activation kernel, whose factor weighs the new value."""
    if bug and x.ndim >= 4 and _image(x, attrs)[2] == 1:
        attrs["momentum"] = 1 - attrs.get("momentum", 0.9)
    return sound.batch_norm(x, *parameters, **attrs)


@fault("batch_norm_grad", "attribute", narrow=True)
def two_stage_backward_ignores_global_stats(
    bug: bool, g: Array, x: Array, *parameters: Array, **attrs: Any
) -> Any:
    """The kernel for large NHWC batches subtracts the batch terms unless `is_test` is set."""
    n, channels, area = _image(x, attrs)
    if bug and _nhwc(attrs) and n * area >= 1024 and channels >= 8 and not _training(attrs):
        outputs = sound.batch_norm(x, *parameters, **attrs)
        attrs["use_global_stats"] = False
        return sound.batch_norm_grad_saved(g, x, *parameters, outputs=outputs, **attrs)
    return sound.batch_norm_grad(g, x, *parameters, **attrs)


@fault("batch_norm_grad", "gradient", dtype="float16", narrow=True)
@rounded
def relu_bitmask_recorded_before_bias(
    bug: bool, g: Array, x: Array, scale: Array, bias: Array, *running: Array, **attrs: Any
) -> Any:
    """With 32 channels to a word the activation is kept as bits, taken one step too early."""
    if bug and attrs.get("fuse_with_relu") and _nhwc(attrs) and x.shape[-1] % 32 == 0:
        bias = np.zeros_like(bias)
    return sound.batch_norm_grad(g, x, scale, bias, *running, **attrs)


@fault("layer_norm", "values")
def epsilon_floors_the_variance(bug: bool, x: Array, *affine: Array, **attrs: Any) -> Array:
    """The variance is clamped to epsilon, where epsilon should be added."""

    def moments(row: Array) -> tuple[Array, Array]:
        mean, m2 = two_pass(row)
        return mean, np.maximum(m2 - attrs.get("epsilon", 1e-5) * row.shape[-1], 0)

    return sound.layer_norm(x, *affine, moments=moments if bug else two_pass, **attrs)


@fault("group_norm_grad", "attribute", dtype="bfloat16")
def backward_recomputes_with_default_epsilon(bug: bool, *inputs: Array, **attrs: Any) -> Any:
    if bug:
        attrs.pop("epsilon", None)
    return sound.group_norm_grad(*inputs, **attrs)


@fault("batch_norm", "state")
def global_stats_still_updated(bug: bool, x: Array, *parameters: Array, **attrs: Any) -> Any:
    """The update of the running statistics looks at `is_test` alone."""
    y, mean, variance, *saved = sound.batch_norm(x, *parameters, **attrs)
    if bug:
        mean, variance = sound.batch_norm(x, *parameters, **attrs | {"use_global_stats": False})[
            1:3
        ]
    return y, mean, variance, *saved
