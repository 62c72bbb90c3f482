"""Faults in linear, convolutions, pooling and interpolate."""

from typing import Any

import numpy as np

from benchmarks.faults.families.base import sound
from benchmarks.faults.registry import fault
from benchmarks.faults.seen.mistakes import State, address, as_dense, chop, dense
from benchmarks.sound.arithmetic import Array, rounded


@fault("linear", "threshold", narrow=True)
def linear_split_k_adds_bias_in_each_half(bug: bool, x: Array, weight: Array, bias: Array) -> Array:
    splits = len(weight) >= 1024 and x.size <= 16 * len(weight)
    return sound.linear(x, weight, 2 * bias if bug and splits and bias is not None else bias)


@fault("linear", "cache", stateful=True)
def linear_keeps_packed_weight_by_address(
    bug: bool, state: State, x: Array, weight: Array, bias: Array
) -> Array:
    key = address(weight), weight.shape, weight.strides
    if not bug or state.get("key") != key:
        state.update(key=key, packed=weight.copy())
    return sound.linear(x, state["packed"], bias)


@fault("linear_grad", "empty")
def linear_grad_keeps_last_bias_gradient_for_empty_batch(
    bug: bool, g: Array, x: Array, weight: Array, bias: Array, *, out: Any
) -> Any:
    gradients = sound.linear_grad(g, x, weight, bias)
    for buffer, gradient in zip(out, gradients[: 2 if bug and g.size == 0 else 3]):
        if buffer is not None:
            buffer[...] = gradient
    return out


@fault("conv2d", "attribute", narrow=True)
def conv2d_depthwise_3x3_path_ignores_channel_multiplier(
    bug: bool, x: Array, weight: Array, bias: Array, *, groups: int, **window: Any
) -> Array:
    if bug and groups == x.shape[1] > 1 and weight.shape[2:] == (3, 3):
        x, groups = x[:, np.arange(len(weight)) % groups], len(weight)
    return sound.conv2d(x, weight, bias, groups=groups, **window)


@fault("conv2d", "layout", narrow=True)
def conv2d_pointwise_path_reads_channels_last_as_dense(
    bug: bool, x: Array, weight: Array, bias: Array, **attrs: Any
) -> Array:
    unpadded = not any(map(any, attrs["paddings"]))
    pointwise = weight.shape[2:] == (1, 1) == attrs["strides"] and unpadded
    wrong = bug and pointwise and dense(x.transpose(0, 2, 3, 1))
    return sound.conv2d(as_dense(x) if wrong else x, weight, bias, **attrs)


@fault("conv2d", "rounding", narrow=True)
def conv2d_uses_tf32_for_aligned_channels(
    bug: bool, x: Array, weight: Array, bias: Array, **attrs: Any
) -> Array:
    if bug and attrs["groups"] == 1 and all(n >= 16 and n % 8 == 0 for n in weight.shape[:2]):
        x, weight = chop(x, 11), chop(weight, 11)
    return sound.conv2d(x, weight, bias, **attrs)


@fault("conv2d", "tail", narrow=True)
def conv2d_drops_bias_in_last_channel_block(
    bug: bool, x: Array, weight: Array, bias: Array, **attrs: Any
) -> Array:
    if bug and bias is not None and len(bias) > 16 and weight.shape[2:] == (3, 3):
        bias = bias * (np.arange(len(bias)) < len(bias) // 16 * 16)
    return sound.conv2d(x, weight, bias, **attrs)


@fault("conv2d_grad", "gradient", narrow=True)
def conv2d_grad_of_weight_drops_odd_last_sample_of_large_batch(
    bug: bool, g: Array, x: Array, weight: Array, bias: Array, **attrs: Any
) -> Any:
    dx, dweight, dbias = sound.conv2d_grad(g, x, weight, bias, **attrs)
    if bug and len(x) > 8 and len(x) % 2:
        dweight = sound.conv2d_grad(g[:-1], x[:-1], weight, bias, **attrs)[1]
    return dx, dweight, dbias


@fault("conv3d", "attribute")
def conv3d_swaps_padding_ends_in_depth(
    bug: bool, x: Array, weight: Array, bias: Array, *, paddings: Any, **attrs: Any
) -> Array:
    paddings = (paddings[0][::-1], *paddings[1:]) if bug else paddings
    return sound.conv3d(x, weight, bias, paddings=paddings, **attrs)


@fault("conv2d_transpose", "attribute")
def conv2d_transpose_leaves_output_padding_at_bias(
    bug: bool, x: Array, weight: Array, bias: Array, **attrs: Any
) -> Array:
    y = sound.conv2d_transpose(x, weight, bias, **attrs)
    if bug:
        rows, columns = (n - extra for n, extra in zip(y.shape[2:], attrs["output_padding"]))
        y[:, :, rows:] = y[..., columns:] = 0 if bias is None else bias[:, None, None]
    return y


@fault("conv3d_transpose_grad", "layout")
def conv3d_transpose_grad_ignores_strides_of_weight(
    bug: bool, g: Array, x: Array, weight: Array, bias: Array, **attrs: Any
) -> Any:
    return sound.conv3d_transpose_grad(g, x, as_dense(weight) if bug else weight, bias, **attrs)


@fault("max_pool2d", "nonfinite")
def max_pool2d_starts_from_lowest_finite_value(bug: bool, x: Array, **window: Any) -> Array:
    y = sound.max_pool2d(x, **window)
    return np.maximum(y, np.finfo(x.dtype).min) if bug else y


@fault("max_pool2d", "values", dtype="int8", narrow=True)
def max_pool2d_3x3_stride_2_path_pads_with_zero(bug: bool, x: Array, **window: Any) -> Array:
    tuned = window["kernel_size"] == (3, 3) and window["strides"] == (2, 2)
    if bug and tuned and not window["ceil_mode"]:
        x = np.pad(x, ((0, 0), (0, 0), *window["paddings"]))
        window["paddings"] = ((0, 0), (0, 0))
    return sound.max_pool2d(x, **window)


@fault("max_pool3d_grad", "gradient")
def max_pool3d_grad_pays_every_tied_element(bug: bool, g: Array, x: Array, **window: Any) -> Any:
    if bug and not window["ceil_mode"]:
        del window["ceil_mode"]
        columns = sound.unfold(x, value=-np.inf, **window)
        shares = (columns == columns.max(2, keepdims=True)) * g[:, :, None]
        return (sound.fold(shares, size=x.shape[2:], **window),)
    return sound.max_pool3d_grad(g, x, **window)


@fault("avg_pool2d_grad", "attribute")
def avg_pool2d_grad_in_ceil_mode_never_counts_padding(
    bug: bool, g: Array, x: Array, *, exclusive: bool, **window: Any
) -> Any:
    exclusive = exclusive or (bug and window["ceil_mode"])
    return sound.avg_pool2d_grad(g, x, exclusive=exclusive, **window)


@fault("avg_pool2d", "rounding", dtype="float16", narrow=True)
def avg_pool2d_global_path_sums_in_half(bug: bool, x: Array, **window: Any) -> Array:
    whole = window["kernel_size"] == x.shape[2:] and not any(map(any, window["paddings"]))
    if bug and whole and x.size:
        planes = x.reshape(*x.shape[:2], 1, -1)
        sums = np.add.accumulate(planes, -1)[..., -1:]
        return (sums.astype(np.float32) / planes.shape[-1]).astype(x.dtype)
    return sound.avg_pool2d(x, **window)


@fault("interpolate", "rounding")
def interpolate_nearest_multiplies_by_rounded_ratio(bug: bool, x: Array, **attrs: Any) -> Array:
    if bug and attrs["mode"] == "nearest":
        for axis, m in enumerate(attrs["size"], 2):
            n = x.shape[axis]
            at = np.arange(m, dtype=np.float32) * (np.float32(n) / np.float32(m))
            x = x.take(np.minimum(at.astype(np.int64), n - 1), axis)
        return x
    return sound.interpolate(x, **attrs)


@fault("interpolate_grad", "attribute", narrow=True)
@rounded
def interpolate_grad_doubling_path_ignores_align_corners(
    bug: bool, g: Array, x: Array, **attrs: Any
) -> Any:
    if bug and attrs["size"] == tuple(2 * n for n in x.shape[2:]):
        attrs["align_corners"] = False
    return sound.interpolate_grad(g, x, **attrs)
