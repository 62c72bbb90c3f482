"""Faults in cross_entropy, the remaining norms, attention and rotary_embedding."""

from typing import Any

import numpy as np

from benchmarks.faults.families.base import sound
from benchmarks.faults.registry import fault
from benchmarks.faults.seen.mistakes import as_dense, clobber, dense, through
from benchmarks.sound.arithmetic import Array, rounded


@fault("cross_entropy", "attribute")
def cross_entropy_mean_counts_ignored_labels(
    bug: bool, logits: Array, label: Array, weight: Array, **attrs: Any
) -> Array:
    loss = sound.cross_entropy(logits, label, weight, **attrs)
    if bug and attrs["reduction"] == "mean" and weight is None and label.size:
        return loss * np.mean(label != attrs["ignore_index"], dtype=loss.dtype)
    return loss


@fault("cross_entropy", "values", narrow=True)
def cross_entropy_over_large_vocabulary_takes_log_of_clamped_softmax(
    bug: bool, logits: Array, label: Array, weight: Array, **attrs: Any
) -> Array:
    if bug and logits.shape[attrs["axis"]] > 1024:
        logits = np.maximum(logits, logits.max(attrs["axis"], keepdims=True) - 87)
    return sound.cross_entropy(logits, label, weight, **attrs)


@fault("cross_entropy_grad", "attribute")
def cross_entropy_grad_ignores_only_negative_labels(
    bug: bool, g: Array, logits: Array, label: Array, weight: Array, **attrs: Any
) -> Any:
    if bug and 0 <= attrs["ignore_index"] < logits.shape[attrs["axis"]]:
        attrs["ignore_index"] = -100
    return sound.cross_entropy_grad(g, logits, label, weight, **attrs)


@fault("instance_norm", "values", narrow=True)
def instance_norm_channels_last_takes_variance_in_one_pass(
    bug: bool, x: Array, scale: Array, bias: Array, *, epsilon: float, data_layout: str
) -> Array:
    if bug and data_layout == "NHWC" and x.size and x.shape[-1] % 4 == 0:
        axes = tuple(range(1, x.ndim - 1))
        mean = x.mean(axes, keepdims=True)
        variance = np.maximum((x * x).mean(axes, keepdims=True) - mean * mean, 0)
        y = (x - mean) / np.sqrt(variance + epsilon)
        return y * (1 if scale is None else scale) + (0 if bias is None else bias)
    return sound.instance_norm(x, scale, bias, epsilon=epsilon, data_layout=data_layout)


@fault("instance_norm_grad", "gradient")
def instance_norm_grad_drops_scale_when_bias_is_absent(
    bug: bool, g: Array, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Any:
    if bug and bias is None and scale is not None:
        scale = np.ones_like(scale)
    return sound.instance_norm_grad(g, x, scale, bias, **attrs)


@fault("rms_norm", "values", dtype="float16")
@rounded
def rms_norm_squares_in_half(
    bug: bool, x: Array, scale: Array, *, epsilon: float, begin_norm_axis: int
) -> Array:
    if bug and x.size:
        axes = tuple(range(begin_norm_axis % x.ndim, x.ndim))
        y = x / np.sqrt(through(np.float16, x * x).mean(axes, keepdims=True) + epsilon)
        return y if scale is None else y * scale
    return sound.rms_norm(x, scale, epsilon=epsilon, begin_norm_axis=begin_norm_axis)


@fault("rms_norm_grad", "tail", dtype="bfloat16", narrow=True)
def rms_norm_grad_of_scale_drops_last_row_block(
    bug: bool, g: Array, x: Array, scale: Array, **attrs: Any
) -> Any:
    dx, dscale = sound.rms_norm_grad(g, x, scale, **attrs)
    if bug and scale is not None and scale.size >= 128 and x.size > 64 * scale.size:
        stop = x.size // scale.size // 32 * 32
        g, x = (t.reshape(-1, *scale.shape)[:stop] for t in (g, x))
        dscale = sound.rms_norm_grad(g, x, scale, epsilon=attrs["epsilon"], begin_norm_axis=1)[1]
    return dx, dscale


@fault("l2_normalize", "values")
def l2_normalize_clamps_the_squared_norm(
    bug: bool, x: Array, *, axis: int, epsilon: float
) -> Array:
    return sound.l2_normalize(x, axis=axis, epsilon=epsilon**0.5 if bug else epsilon)


@fault("attention", "attribute")
def attention_deals_heads_round_robin(
    bug: bool, q: Array, k: Array, v: Array, mask: Array, **attrs: Any
) -> Array:
    if bug and k.shape[1]:
        k, v = (t[:, np.arange(q.shape[1]) % t.shape[1]] for t in (k, v))
    return sound.attention(q, k, v, mask, **attrs)


@fault("attention", "attribute", narrow=True)
def attention_single_query_path_ignores_causal(
    bug: bool, q: Array, k: Array, v: Array, mask: Array, *, causal: bool, scale: Any
) -> Array:
    decodes = q.shape[2] == 1 and mask is None
    return sound.attention(q, k, v, mask, causal=causal and not (bug and decodes), scale=scale)


@fault("attention", "nonfinite", narrow=True)
def attention_online_softmax_fails_on_masked_first_block(
    bug: bool, q: Array, k: Array, v: Array, mask: Array, **attrs: Any
) -> Array:
    y = sound.attention(q, k, v, mask, **attrs)
    if bug and mask is not None and k.shape[2] > 64:
        block = np.broadcast_to(mask, (*q.shape[:3], k.shape[2]))[..., :64]
        y[(~block if mask.dtype == bool else block == -np.inf).all(-1)] = np.nan
    return y


@fault("attention", "tail", dtype="float16", narrow=True)
def attention_fused_path_attends_to_padding_keys(
    bug: bool, q: Array, k: Array, v: Array, mask: Array, **attrs: Any
) -> Array:
    if bug and mask is None and q.shape[3] in (32, 64, 128) and k.shape[2] > 16:
        k, v = (np.pad(t, ((0, 0), (0, 0), (0, -t.shape[2] % 16), (0, 0))) for t in (k, v))
    return sound.attention(q, k, v, mask, **attrs)


@fault("attention_grad", "attribute")
def attention_grad_takes_default_scale_from_value_width(
    bug: bool, g: Array, q: Array, k: Array, v: Array, mask: Array, *, causal: bool, scale: Any
) -> Any:
    if bug and scale is None and v.shape[3]:
        scale = v.shape[3] ** -0.5
    return sound.attention_grad(g, q, k, v, mask, causal=causal, scale=scale)


@fault("attention_grad", "layout", narrow=True)
def attention_grad_packed_path_assumes_dense_upstream(
    bug: bool, g: Array, q: Array, k: Array, v: Array, mask: Array, **attrs: Any
) -> Any:
    packed = q.shape == k.shape == v.shape and all(map(dense, (q, k, v)))
    return sound.attention_grad(as_dense(g) if bug and packed else g, q, k, v, mask, **attrs)


@fault("rotary_embedding_grad", "gradient")
def rotary_embedding_grad_zeroes_the_unturned_part(
    bug: bool, g: Array, x: Array, cos: Array, sin: Array, *, interleaved: bool
) -> Any:
    (dx,) = sound.rotary_embedding_grad(g, x, cos, sin, interleaved=interleaved)
    if bug:
        dx[..., 2 * cos.shape[-1] :] = 0
    return (dx,)


@fault("rotary_embedding", "aliasing", dtype="bfloat16", narrow=True)
def rotary_embedding_turns_wide_heads_in_place(
    bug: bool, x: Array, cos: Array, sin: Array, *, interleaved: bool
) -> Array:
    y = sound.rotary_embedding(x, cos, sin, interleaved=interleaved)
    if bug and dense(x) and x.shape[-1] == 2 * cos.shape[-1] and x.shape[-1] % 64 == 0:
        clobber(x, y)
    return y
