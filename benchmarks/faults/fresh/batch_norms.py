"""Faults in batch norm."""

from typing import Any

import numpy as np

from benchmarks.faults.blind.dispatch import as_dense, stored
from benchmarks.faults.registry import fault
from benchmarks.faults.seen.mistakes import clobber
from benchmarks.faults.tuned.paths import image_sizes
from benchmarks.sound import norms as sound
from benchmarks.sound.arithmetic import Array, pairwise, two_pass


def _frozen(attrs: dict[str, Any]) -> bool:
    return bool(attrs.get("is_test") or attrs.get("use_global_stats"))


def _extent(x: Array, attrs: dict[str, Any]) -> tuple[int, int, int]:
    """Batch, channels and positions."""
    return image_sizes(x, attrs.get("data_layout", "NCHW"))


@fault("batch_norm", "state")
def batch_norm_takes_zero_momentum_for_unset(
    bug: bool, *inputs: Array, momentum: float = 0.9, **attrs: Any
) -> Any:
    """A momentum of zero falls back to the default."""
    if bug and not momentum:
        momentum = 0.9
    return sound.batch_norm(*inputs, momentum=momentum, **attrs)


@fault("batch_norm", "state", dtype="bfloat16")
def batch_norm_casts_momentum_to_the_input_type(
    bug: bool, x: Array, *rest: Array, momentum: float = 0.9, **attrs: Any
) -> Any:
    """A momentum near one loses most of its complement, and 0.999 stops all updates."""
    if bug:
        momentum = float(stored(np.float64(momentum), x.dtype))
    return sound.batch_norm(x, *rest, momentum=momentum, **attrs)


@fault("batch_norm", "state", narrow=True)
def batch_norm_split_channels_update_once_for_each_block(
    bug: bool, x: Array, *rest: Array, momentum: float = 0.9, **attrs: Any
) -> Any:
    """A few long channels get two blocks each, and both apply the running update."""
    batch, channels, positions = _extent(x, attrs)
    if bug and channels <= 16 and batch * positions >= 8192:
        momentum *= momentum
    return sound.batch_norm(x, *rest, momentum=momentum, **attrs)


@fault("batch_norm", "state", narrow=True)
def batch_norm_of_one_image_uses_the_running_statistics(
    bug: bool, x: Array, *rest: Array, **attrs: Any
) -> Any:
    """The guard for one value a channel tests the batch alone, in the channels-last kernel."""
    if bug and attrs.get("data_layout") == "NHWC" and x.ndim >= 4 and len(x) == 1:
        attrs["use_global_stats"] = True
    return sound.batch_norm(x, *rest, **attrs)


@fault("batch_norm", "layout", narrow=True)
def batch_norm_folds_a_strided_variance_as_dense(
    bug: bool, x: Array, scale: Array, bias: Array, mean: Array, variance: Array, **attrs: Any
) -> Any:
    """The vector loop that folds many channels for inference checks all strides but this one."""
    y, *statistics = sound.batch_norm(x, scale, bias, mean, variance, **attrs)
    if bug and _frozen(attrs) and variance.size >= 32:
        y = sound.batch_norm(x, scale, bias, mean, as_dense(variance), **attrs)[0]
    return y, *statistics


@fault("batch_norm", "aliasing", narrow=True)
def batch_norm_of_many_channels_updates_over_the_saved_mean(
    bug: bool, x: Array, *rest: Array, **attrs: Any
) -> Any:
    """The running update is a launch of its own, which works in the buffer of the saved mean."""
    y, mean, variance, saved_mean, rstd = sound.batch_norm(x, *rest, **attrs)
    if bug and not _frozen(attrs) and mean.size > 256:
        saved_mean = mean.copy()
    return y, mean, variance, saved_mean, rstd


@fault("batch_norm", "values", dtype="float16", narrow=True)
def batch_norm_packed_inference_folds_its_shift_in_half(
    bug: bool, x: Array, *rest: Array, **attrs: Any
) -> Any:
    """Slope and shift are stored as halves, and do not cancel when the mean is far from zero."""

    def affine(v: Array, mean: Array, rstd: Array, scale: Array, bias: Array) -> Array:
        slope = rstd * scale
        return v * stored(slope, np.float16) + stored(bias - mean * slope, np.float16)

    batch, channels, positions = _extent(x, attrs)
    packed = attrs.get("data_layout") == "NHWC" and channels % 8 == 0
    if bug and packed and _frozen(attrs) and batch * positions >= 64:
        attrs["affine"] = affine
    return sound.batch_norm(x, *rest, **attrs)


@fault("batch_norm_grad", "aliasing", narrow=True)
def batch_norm_grad_masks_a_large_upstream_in_place(
    bug: bool, g: Array, *inputs: Array, **attrs: Any
) -> Any:
    """Past the size of its workspace, the fused ReLU's mask is applied to the caller's tensor."""
    grads = sound.batch_norm_grad(g, *inputs, **attrs)
    if bug and attrs.get("fuse_with_relu") and g.size > 16384:
        clobber(g, np.where(sound.batch_norm(*inputs, **attrs)[0] > 0, g, 0))
    return grads


@fault("batch_norm_grad", "attribute", dtype="float16", narrow=True)
def batch_norm_grad_of_volumes_leaves_depth_out_of_the_count(
    bug: bool, g: Array, x: Array, *rest: Array, **attrs: Any
) -> Any:
    """The channels-last kernel sums over the whole volume and divides by N * H * W."""
    dx, *parameters = sound.batch_norm_grad(g, x, *rest, **attrs)
    if bug and x.ndim == 5 and attrs.get("data_layout") == "NHWC" and x.shape[-1] >= 8:
        attrs.update(total=lambda row: pairwise(row) * x.shape[1], moments=two_pass)
        dx = sound.batch_norm_grad(g, x, *rest, **attrs)[0]
    return dx, *parameters
