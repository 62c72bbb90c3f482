"""Faults in layer_norm and group_norm."""

import math
from functools import partial
from typing import Any

import numpy as np

from benchmarks.faults.registry import fault
from benchmarks.faults.seen.mistakes import (
    State,
    accumulating_in,
    as_dense,
    dense,
    fill,
    losing_a_block,
    one_pass,
    through,
    up_to,
    without_tail,
)
from benchmarks.sound import norms as sound
from benchmarks.sound.arithmetic import Array, pairwise, rounded, two_pass
from benchmarks.sound.norms import channels_second


def width(x: Array, attrs: dict[str, Any]) -> int:
    """The length of a layer_norm row."""
    return math.prod(x.shape[attrs["begin_norm_axis"] :])


@fault("layer_norm", "values", narrow=True)
def layer_norm_takes_one_pass_over_long_rows(
    bug: bool, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Array:
    moments = one_pass if bug and width(x, attrs) > 1024 else two_pass
    return sound.layer_norm(x, scale, bias, moments=moments, **attrs)


@fault("layer_norm", "values")
def layer_norm_adds_epsilon_outside_the_root(
    bug: bool, x: Array, scale: Array, bias: Array, *, epsilon: float, **attrs: Any
) -> Array:
    def outside(t: Array, mean: Array, rstd: Array, w: Array, b: Array) -> Any:
        return (t - mean) / (1 / rstd + epsilon) * w + b

    if bug:
        return sound.layer_norm(x, scale, bias, epsilon=0.0, affine=outside, **attrs)
    return sound.layer_norm(x, scale, bias, epsilon=epsilon, **attrs)


@fault("layer_norm", "attribute", narrow=True)
def layer_norm_drops_bias_without_scale(
    bug: bool, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Array:
    return sound.layer_norm(x, scale, None if bug and scale is None else bias, **attrs)


@fault("layer_norm", "attribute")
def layer_norm_normalises_last_axis_only(
    bug: bool, x: Array, scale: Array, bias: Array, *, begin_norm_axis: int, **attrs: Any
) -> Array:
    return sound.layer_norm(x, scale, bias, begin_norm_axis=-1 if bug else begin_norm_axis, **attrs)


@fault("layer_norm", "tail", narrow=True)
def layer_norm_counts_padding_in_variance(
    bug: bool, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Array:
    def padded(t: Array) -> Any:
        mean, m2 = two_pass(t)
        return mean, m2 + -t.shape[-1] % 32 * mean * mean

    moments = padded if bug and 64 < width(x, attrs) <= 512 else two_pass
    return sound.layer_norm(x, scale, bias, moments=moments, **attrs)


@fault("layer_norm", "layout")
def layer_norm_ignores_strides_of_scale(
    bug: bool, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Array:
    return sound.layer_norm(x, as_dense(scale) if bug else scale, bias, **attrs)


@fault("layer_norm", "values", dtype="float16")
def layer_norm_squares_in_half(
    bug: bool, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Array:
    moments = partial(two_pass, total=lambda t: pairwise(through(x.dtype, t) if bug else t))
    return sound.layer_norm(x, scale, bias, moments=moments, **attrs)


@fault("layer_norm", "cache", stateful=True)
def layer_norm_compiles_epsilon_into_cached_kernel(
    bug: bool, state: State, x: Array, scale: Array, bias: Array, *, epsilon: float, **attrs: Any
) -> Array:
    if bug:
        epsilon = state.setdefault((x.shape, attrs["begin_norm_axis"]), epsilon)
    return sound.layer_norm(x, scale, bias, epsilon=epsilon, **attrs)


@fault("layer_norm_grad", "gradient")
@rounded
def layer_norm_grad_applies_scale_after_projection(
    bug: bool, g: Array, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Any:
    dx, dscale, dbias = sound.layer_norm_grad(g, x, scale, bias, **attrs)
    if bug and scale is not None:
        dx = scale * sound.layer_norm_grad(g, x, None, None, **attrs)[0]
    return dx, dscale, dbias


@fault("layer_norm_grad", "tail", narrow=True)
def layer_norm_grad_parameter_sums_drop_last_rows(
    bug: bool, g: Array, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Any:
    dx, *parameters = sound.layer_norm_grad(g, x, scale, bias, **attrs)
    n = width(x, attrs)
    if bug and n >= 16 and x.size >= 128 * n:
        g = g.copy()
        g.flat[x.size // n // 32 * 32 * n :] = 0
        _, *parameters = sound.layer_norm_grad(g, x, scale, bias, **attrs)
    return dx, *parameters


@fault("layer_norm_grad", "attribute")
def layer_norm_grad_uses_default_epsilon(
    bug: bool, g: Array, x: Array, scale: Array, bias: Array, *, epsilon: float, **attrs: Any
) -> Any:
    return sound.layer_norm_grad(g, x, scale, bias, epsilon=1e-5 if bug else epsilon, **attrs)


@fault("layer_norm_grad", "empty")
def layer_norm_grad_returns_early_on_empty_batch(
    bug: bool, g: Array, x: Array, scale: Array, bias: Array, *, out: Any, **attrs: Any
) -> Any:
    if bug and x.size == 0:
        return out
    grads = sound.layer_norm_grad(g, x, scale, bias, **attrs)
    return tuple(None if d is None else fill(buffer, d) for buffer, d in zip(out, grads))


@fault("layer_norm_grad", "rounding", dtype="bfloat16", narrow=True)
def layer_norm_grad_adds_bias_gradient_of_narrow_rows_in_bfloat16(
    bug: bool, g: Array, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Any:
    dx, dscale, dbias = sound.layer_norm_grad(g, x, scale, bias, **attrs)
    if bug and width(x, attrs) <= 64:
        *_, dbias = sound.layer_norm_grad(
            g, x, scale, bias, total=accumulating_in(g.dtype), **attrs
        )
    return dx, dscale, dbias


@fault("group_norm", "attribute", narrow=True)
def group_norm_reads_rank_three_as_channels_second(
    bug: bool, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Array:
    if bug and x.ndim == 3 and attrs["data_layout"] == "NHWC":
        x = x.reshape(x.mT.shape).mT
    return sound.group_norm(x, scale, bias, **attrs)


@fault("group_norm", "attribute")
def group_norm_indexes_scale_by_group(
    bug: bool, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Array:
    if bug and scale is not None and scale.size:
        scale = np.repeat(scale[: attrs["groups"]], scale.size // attrs["groups"])
    return sound.group_norm(x, scale, bias, **attrs)


@fault("group_norm", "values", narrow=True)
def group_norm_takes_one_pass_when_channels_are_last(
    bug: bool, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Array:
    moments = one_pass if bug and attrs["data_layout"] == "NHWC" else two_pass
    return sound.group_norm(x, scale, bias, moments=moments, **attrs)


@fault("group_norm", "layout", narrow=True)
def group_norm_takes_channels_last_memory_for_dense(
    bug: bool, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Array:
    channels_last = x.ndim == 4 and dense(np.moveaxis(x, 1, -1))
    return sound.group_norm(as_dense(x) if bug and channels_last else x, scale, bias, **attrs)


@fault("group_norm", "threshold")
def group_norm_statistics_stop_at_65536_elements(
    bug: bool, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Array:
    moments = partial(two_pass, total=up_to(2**16) if bug else pairwise)
    return sound.group_norm(x, scale, bias, moments=moments, **attrs)


@fault("group_norm", "nonfinite")
def group_norm_clamp_hides_nan_statistics(
    bug: bool, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Array:
    def sanitised(t: Array) -> Any:
        mean, m2 = two_pass(t)
        return mean, np.fmax(m2, 0)

    return sound.group_norm(x, scale, bias, moments=sanitised if bug else two_pass, **attrs)


@fault("group_norm_grad", "gradient", narrow=True)
def group_norm_grad_omits_scale_with_one_channel_per_group(
    bug: bool, g: Array, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Any:
    if bug and scale is not None and scale.size == attrs["groups"]:
        scale = np.ones_like(scale)
    return sound.group_norm_grad(g, x, scale, bias, **attrs)


@fault("group_norm_grad", "tail", narrow=True)
def group_norm_grad_drops_tail_of_large_images(
    bug: bool, g: Array, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Any:
    large = attrs["data_layout"] == "NCHW" and math.prod(x.shape[2:]) >= 256
    total = without_tail(4) if bug and large else pairwise
    return sound.group_norm_grad(g, x, scale, bias, total=total, moments=two_pass, **attrs)


@fault("group_norm_grad", "race", narrow=True, stateful=True)
def group_norm_grad_samples_race_on_bias_gradient(
    bug: bool, state: State, g: Array, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Any:
    dx, dscale, dbias = sound.group_norm_grad(g, x, scale, bias, **attrs)
    if bug and len(x) >= 16:
        total = losing_a_block(
            state, max(1, math.prod(channels_second(x, attrs["data_layout"]).shape[2:]))
        )
        *_, dbias = sound.group_norm_grad(g, x, scale, bias, total=total, **attrs)
    return dx, dscale, dbias
