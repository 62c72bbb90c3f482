"""Faults in batch_norm. `parameters` are scale, bias, mean and variance."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.faults.registry import fault
from benchmarks.faults.seen.mistakes import (
    State,
    accumulating_in,
    address,
    as_dense,
    clobber,
    one_pass,
    without_tail,
)
from benchmarks.sound import norms as sound
from benchmarks.sound.arithmetic import Array, count, pairwise, rounded, two_pass
from benchmarks.sound.elementwise import multiply


def training(attrs: dict[str, Any]) -> bool:
    return not (attrs["is_test"] or attrs["use_global_stats"])


def per_channel(x: Array, attrs: dict[str, Any]) -> int:
    return count(x, sound.batch_axes(x, attrs["data_layout"]))


@fault("batch_norm", "state")
def batch_norm_tracks_unbiased_variance(
    bug: bool, x: Array, *parameters: Array, **attrs: Any
) -> Any:
    def unbiased(t: Array) -> Any:
        mean, m2 = two_pass(t)
        return mean, m2 * t.shape[-1] / max(t.shape[-1] - 1, 1)

    y, mean, variance, *saved = sound.batch_norm(x, *parameters, **attrs)
    if bug:
        variance = sound.batch_norm(x, *parameters, moments=unbiased, **attrs)[2]
    return y, mean, variance, *saved


@fault("batch_norm", "state")
def batch_norm_reverses_momentum(
    bug: bool, x: Array, *parameters: Array, momentum: float, **attrs: Any
) -> Any:
    return sound.batch_norm(x, *parameters, momentum=1 - momentum if bug else momentum, **attrs)


@fault("batch_norm", "state", narrow=True)
def batch_norm_updates_global_statistics(
    bug: bool, x: Array, *parameters: Array, **attrs: Any
) -> Any:
    y, mean, variance, *saved = sound.batch_norm(x, *parameters, **attrs)
    if bug and not attrs["is_test"]:
        _, mean, variance, *_ = sound.batch_norm(
            x, *parameters, **attrs | {"use_global_stats": False}
        )
    return y, mean, variance, *saved


@fault("batch_norm", "state")
@rounded
def batch_norm_tracks_variance_with_epsilon(
    bug: bool, x: Array, *parameters: Array, **attrs: Any
) -> Any:
    y, mean, variance, *saved = sound.batch_norm(x, *parameters, **attrs)
    if bug and training(attrs):
        variance = variance + (1 - attrs["momentum"]) * attrs["epsilon"]
    return y, mean, variance, *saved


@fault("batch_norm", "state", narrow=True)
def batch_norm_skips_update_for_one_value_per_channel(
    bug: bool, x: Array, *parameters: Array, momentum: float, **attrs: Any
) -> Any:
    skip = bug and per_channel(x, attrs) == 1
    return sound.batch_norm(x, *parameters, momentum=1.0 if skip else momentum, **attrs)


@fault("batch_norm", "state", narrow=True)
@rounded
def batch_norm_saves_plain_variance_in_inference(
    bug: bool, x: Array, *parameters: Array, **attrs: Any
) -> Any:
    *rest, rstd = sound.batch_norm(x, *parameters, **attrs)
    return *rest, parameters[3] if bug and attrs["is_test"] else rstd


@fault("batch_norm", "attribute", narrow=True)
def batch_norm_forgets_relu_in_channels_last_inference(
    bug: bool, x: Array, *parameters: Array, **attrs: Any
) -> Any:
    if bug and attrs["data_layout"] == "NHWC" and not training(attrs):
        attrs["fuse_with_relu"] = False
    return sound.batch_norm(x, *parameters, **attrs)


@fault("batch_norm", "values", narrow=True)
def batch_norm_takes_one_pass_at_rank_two(
    bug: bool, x: Array, *parameters: Array, **attrs: Any
) -> Any:
    return sound.batch_norm(
        x, *parameters, moments=one_pass if bug and x.ndim == 2 else two_pass, **attrs
    )


@fault("batch_norm", "tail", narrow=True)
def batch_norm_omits_bias_in_last_channel_block(
    bug: bool, x: Array, scale: Array, bias: Array, *running: Array, **attrs: Any
) -> Any:
    if bug and attrs["data_layout"] == "NHWC" and bias.size > 16:
        bias = bias.copy()
        bias[bias.size // 16 * 16 :] = 0
    return sound.batch_norm(x, scale, bias, *running, **attrs)


@fault("batch_norm", "nonfinite")
@rounded
def batch_norm_relu_turns_nan_into_zero(
    bug: bool, x: Array, *parameters: Array, **attrs: Any
) -> Any:
    y, *statistics = sound.batch_norm(x, *parameters, **attrs)
    return np.fmax(y, 0) if bug and attrs["fuse_with_relu"] else y, *statistics


@fault("batch_norm", "rounding", dtype="float16")
def batch_norm_sums_in_half(bug: bool, x: Array, *parameters: Array, **attrs: Any) -> Any:
    moments = partial(two_pass, total=accumulating_in(x.dtype) if bug else pairwise)
    return sound.batch_norm(x, *parameters, moments=moments, **attrs)


@fault("batch_norm", "cache", stateful=True)
def batch_norm_folds_inference_parameters_once(
    bug: bool, state: State, x: Array, *parameters: Array, **attrs: Any
) -> Any:
    key = [(address(p), p.shape, p.dtype) for p in parameters]
    if not bug or training(attrs) or state.get("key") != key:
        state.update(key=key, folded=[p.copy() for p in parameters])
    return sound.batch_norm(x, *state["folded"], **attrs)


@fault("batch_norm", "aliasing")
def batch_norm_folds_deviation_into_callers_scale(
    bug: bool, x: Array, scale: Array, *rest: Array, **attrs: Any
) -> Any:
    results = sound.batch_norm(x, scale, *rest, **attrs)
    if bug and not training(attrs):
        clobber(scale, multiply(scale, results[4]))
    return results


@fault("batch_norm_grad", "gradient")
def batch_norm_grad_differentiates_global_statistics(
    bug: bool, g: Array, *inputs: Array, **attrs: Any
) -> Any:
    if bug:
        attrs["use_global_stats"] = False
    return sound.batch_norm_grad(g, *inputs, **attrs)


@fault("batch_norm_grad", "gradient", narrow=True)
def batch_norm_grad_sums_bias_gradient_before_relu_mask(
    bug: bool, g: Array, *inputs: Array, **attrs: Any
) -> Any:
    dx, dscale, dbias = sound.batch_norm_grad(g, *inputs, **attrs)
    if bug:
        *_, dbias = sound.batch_norm_grad(g, *inputs, **attrs | {"fuse_with_relu": False})
    return dx, dscale, dbias


@fault("batch_norm_grad", "state")
def batch_norm_grad_centres_on_running_mean(
    bug: bool, g: Array, *inputs: Array, outputs: tuple[Array, ...], **attrs: Any
) -> Any:
    if bug:
        y, mean, variance, _, rstd = outputs
        return sound.batch_norm_grad_saved(
            g, *inputs, outputs=(y, mean, variance, mean, rstd), **attrs
        )
    return sound.batch_norm_grad(g, *inputs, **attrs)


@fault("batch_norm_grad", "layout", narrow=True)
def batch_norm_grad_ignores_strides_of_channels_last_upstream(
    bug: bool, g: Array, *inputs: Array, **attrs: Any
) -> Any:
    return sound.batch_norm_grad(
        as_dense(g) if bug and attrs["data_layout"] == "NHWC" else g, *inputs, **attrs
    )


@fault("batch_norm_grad", "threshold", narrow=True)
def batch_norm_grad_two_stage_sum_drops_last_block(
    bug: bool, g: Array, x: Array, *parameters: Array, **attrs: Any
) -> Any:
    two_stage = per_channel(x, attrs) > 8192 and parameters[0].size <= 8
    total = without_tail(512) if bug and two_stage else pairwise
    return sound.batch_norm_grad(g, x, *parameters, total=total, moments=two_pass, **attrs)
