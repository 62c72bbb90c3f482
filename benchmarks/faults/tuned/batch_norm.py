"""Faults on one dispatch path: batch norm."""

from typing import Any

import numpy as np

from benchmarks.faults.registry import fault
from benchmarks.faults.tuned.paths import image_sizes
from benchmarks.sound import norms
from benchmarks.sound.arithmetic import Array, rounded, two_pass


def _training(attrs: dict[str, Any]) -> bool:
    return not (attrs.get("is_test") or attrs.get("use_global_stats"))


@fault("batch_norm", "state", dtype="float32", narrow=True)
@rounded
def batch_norm_wide_matrix_path_tracks_unbiased_variance(
    bug: bool,
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    data_layout: str = "NCHW",
    **attrs: Any,
) -> tuple[Array, ...]:
    """The path without positions feeds the unbiased variance to the running one."""
    batch, channels, spatial = image_sizes(x, data_layout)
    out = norms.batch_norm(x, scale, bias, mean, variance, data_layout=data_layout, **attrs)
    if bug and _training(attrs) and spatial == 1 and channels >= 64 and 2 <= batch <= 256:
        share = 1 - attrs.get("momentum", 0.9)
        extra = share * x.reshape(batch, channels).var(0) / (batch - 1)
        return *out[:2], out[2] + extra, *out[3:]
    return out


@fault("batch_norm", "state", dtype="bfloat16", narrow=True)
@rounded
def batch_norm_persistent_nhwc_path_flips_momentum(
    bug: bool,
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    data_layout: str = "NCHW",
    **attrs: Any,
) -> tuple[Array, ...]:
    """The library behind this path weights the new statistics by the factor that it is given."""
    batch, channels, spatial = image_sizes(x, data_layout)
    if (
        bug
        and data_layout == "NHWC"
        and channels >= 32
        and channels % 4 == 0
        and batch * spatial >= 256
    ):
        attrs["momentum"] = 1 - attrs.get("momentum", 0.9)
    return norms.batch_norm(x, scale, bias, mean, variance, data_layout=data_layout, **attrs)


@fault("batch_norm", "tail", dtype="float32", narrow=True)
@rounded
def batch_norm_inference_channel_tail_skips_relu(
    bug: bool,
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    data_layout: str = "NCHW",
    **attrs: Any,
) -> tuple[Array, ...]:
    """The masked tail of the channel loop has no activation."""
    _, channels, _ = image_sizes(x, data_layout)
    out = norms.batch_norm(x, scale, bias, mean, variance, data_layout=data_layout, **attrs)
    if bug and not _training(attrs) and data_layout == "NHWC" and channels > 16 and channels % 16:
        attrs["fuse_with_relu"] = False
        bare = norms.batch_norm(x, scale, bias, mean, variance, data_layout=data_layout, **attrs)[0]
        out[0][..., -(channels % 16) :] = bare[..., -(channels % 16) :]
    return out


@fault("batch_norm", "threshold", dtype="float32", narrow=True)
@rounded
def batch_norm_block_per_plane_averages_variances(
    bug: bool,
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    data_layout: str = "NCHW",
    **attrs: Any,
) -> tuple[Array, ...]:
    """Each large plane is centred on its own mean, so the spread between images is lost."""
    batch, channels, spatial = image_sizes(x, data_layout)
    if bug and data_layout == "NCHW" and batch >= 2 and channels >= 4 and spatial >= 1024:

        def by_plane(r: Array) -> tuple[Array, Array]:
            means, m2 = two_pass(r.reshape(channels, batch, spatial))
            return means.mean(-1), m2.sum(-1)

        attrs["moments"] = by_plane
    return norms.batch_norm(x, scale, bias, mean, variance, data_layout=data_layout, **attrs)


@fault("batch_norm", "cache", dtype="float32", narrow=True, stateful=True)
def batch_norm_inference_primitive_key_omits_epsilon(
    bug: bool,
    state: dict[Any, Any],
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    data_layout: str = "NCHW",
    **attrs: Any,
) -> tuple[Array, ...]:
    """The primitive for blocked channels is looked up by shape and keeps its first epsilon."""
    _, channels, spatial = image_sizes(x, data_layout)
    if bug and not _training(attrs) and channels >= 16 and channels % 8 == 0 and spatial > 1:
        attrs["epsilon"] = state.setdefault((x.shape, data_layout), attrs.get("epsilon", 1e-5))
    return norms.batch_norm(x, scale, bias, mean, variance, data_layout=data_layout, **attrs)


@fault("batch_norm", "attribute", dtype="float16", narrow=True)
@rounded
def batch_norm_volume_path_ignores_global_stats(
    bug: bool,
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    data_layout: str = "NCHW",
    **attrs: Any,
) -> tuple[Array, ...]:
    """The path for volumes looks only at `is_test`."""
    _, channels, spatial = image_sizes(x, data_layout)
    if bug and x.ndim == 5 and channels >= 8 and spatial >= 64:
        attrs["use_global_stats"] = False
    return norms.batch_norm(x, scale, bias, mean, variance, data_layout=data_layout, **attrs)


@fault("batch_norm_grad", "gradient", dtype="float32", narrow=True)
@rounded
def batch_norm_grad_frozen_nhwc_path_omits_scale(
    bug: bool,
    g: Array,
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    data_layout: str = "NCHW",
    **attrs: Any,
) -> tuple[Array, ...]:
    """With fixed statistics, the vector kernel multiplies by the inverse deviation alone."""
    batch, channels, spatial = image_sizes(x, data_layout)
    dx, dscale, dbias = norms.batch_norm_grad(
        g, x, scale, bias, mean, variance, data_layout=data_layout, **attrs
    )
    if (
        bug
        and not _training(attrs)
        and data_layout == "NHWC"
        and channels >= 32
        and batch * spatial >= 128
    ):
        dx = np.where(scale == 0, dx, dx / scale)
    return dx, dscale, dbias


@fault("batch_norm_grad", "gradient", dtype="bfloat16", narrow=True)
@rounded
def batch_norm_grad_split_bias_sum_ignores_relu_mask(
    bug: bool,
    g: Array,
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    data_layout: str = "NCHW",
    **attrs: Any,
) -> tuple[Array, ...]:
    """The separate reduction for the bias reads the gradient from before the activation's mask."""
    batch, channels, spatial = image_sizes(x, data_layout)
    dx, dscale, dbias = norms.batch_norm_grad(
        g, x, scale, bias, mean, variance, data_layout=data_layout, **attrs
    )
    if bug and attrs.get("fuse_with_relu") and channels % 8 == 0 and batch * spatial >= 1024:
        dbias = g.sum(norms.batch_axes(g, data_layout))
    return dx, dscale, dbias
