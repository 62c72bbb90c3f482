"""ONNX's norms, attention and losses, in catalogue ops."""

from typing import Any

import numpy as np

from opharness import ops
from opharness.declare import require
from opharness.dtypes import Array
from opharness.models.compose import Rules, cast, expand, move_axis, reshape, supported

rule = Rules()


@rule("InstanceNormalization")
def _instance_norm(x: Array, scale: Array, bias: Array, epsilon: float = 1e-5) -> Array:
    return ops.instance_norm(x, scale, bias, epsilon=epsilon)


@rule("BatchNormalization")
def _batch_norm(
    x: Array, *parameters: Array, epsilon: float = 1e-5, momentum: float = 0.9,
    training_mode: int = 0,
) -> Any:  # fmt: skip
    outputs = ops.batch_norm(
        x, *parameters, momentum=momentum, epsilon=epsilon, is_test=not training_mode
    )
    return outputs[: 3 if training_mode else 1]


def _over_last_axes(parameter: Array, x: Array, axis: int) -> Array:
    if parameter is None:
        return None
    supported(parameter.ndim <= len(x.shape[axis:]), "a parameter over the leading axes")
    return expand(cast(parameter, x.dtype), x.shape[axis:])


@rule("LayerNormalization")
def _layer_norm(
    x: Array, scale: Array, bias: Array = None, *, outputs: int, axis: int = -1,
    epsilon: float = 1e-5, stash_type: int = 1,
) -> Any:  # fmt: skip
    parameters = (_over_last_axes(p, x, axis) for p in (scale, bias))
    y = ops.layer_norm(x, *parameters, epsilon=epsilon, begin_norm_axis=axis)
    if outputs == 1:
        return y
    supported(stash_type == 1, "stash_type")
    x, over = cast(x, "float32"), {"axis": tuple(range(x.ndim))[axis:], "keepdims": True}
    return y, ops.mean(x, **over), ops.rsqrt(ops.var(x, **over) + epsilon)


@rule("RMSNormalization")
def _rms_norm(
    x: Array, scale: Array, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    y = ops.rms_norm(x, _over_last_axes(scale, x, axis), epsilon=epsilon, begin_norm_axis=axis)
    return cast(y, scale.dtype)


@rule("GroupNormalization")
def _group_norm(
    x: Array, scale: Array, bias: Array, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    if scale.shape != x.shape[1:2]:  # before opset 21, one for each group
        group = np.arange(x.shape[1]) * num_groups // x.shape[1]
        scale, bias = ops.gather(scale, group), ops.gather(bias, group)
    return ops.group_norm(x, scale, bias, groups=num_groups, epsilon=epsilon)


@rule("LpNormalization")
def _lp_norm(x: Array, axis: int = -1, p: int = 2) -> Array:
    if p == 2:
        return ops.l2_normalize(x, axis=axis)
    norm = ops.sum(abs(x), axis=axis, keepdims=True)
    return x / ops.where(norm > 0, norm, 1.0)


def _by_heads(x: Array, heads: int) -> Array:
    """(batch, length, heads * width) as (batch, heads, length, width)."""
    return x if x.ndim == 4 else move_axis(reshape(x, (*x.shape[:2], heads, -1)), 2, 1)


def _like(y: Array, x: Array) -> Array:
    """The inverse of `_by_heads(x)`."""
    return y if x.ndim == 4 else reshape(move_axis(y, 1, 2), (*x.shape[:2], -1))


@rule("Attention")
def _attention(
    q: Array, k: Array, v: Array, *others: Array, outputs: int, is_causal: int = 0,
    q_num_heads: int = 0, kv_num_heads: int = 0, scale: float | None = None,
) -> Array:  # fmt: skip
    """With a mask, ONNX gives zeros for a query that sees no key, so that is left to its body."""
    supported(outputs == 1 and all(x is None for x in others) and q.dtype == v.dtype, "")
    heads = _by_heads(q, q_num_heads), _by_heads(k, kv_num_heads), _by_heads(v, kv_num_heads)
    return _like(ops.attention(*heads, causal=bool(is_causal), scale=scale), q)


@rule("RotaryEmbedding")
def _rotary(
    x: Array, cos: Array, sin: Array, positions: Array = None, *, interleaved: int = 0,
    num_heads: int = 0, rotary_embedding_dim: int = 0,
) -> Array:  # fmt: skip
    heads = _by_heads(x, num_heads)
    require(2 * cos.shape[-1] == (rotary_embedding_dim or heads.shape[-1]), "the caches do not fit")
    tables = (t if positions is None else ops.gather(t, positions) for t in (cos, sin))
    cos, sin = (ops.unsqueeze(table, axis=1) for table in tables)
    return _like(ops.rotary_embedding(heads, cos, sin, interleaved=bool(interleaved)), x)


@rule("SoftmaxCrossEntropyLoss")
def _cross_entropy(
    scores: Array, labels: Array, weights: Array = None, *, outputs: int,
    ignore_index: int = -100, reduction: str = "mean",
) -> Any:  # fmt: skip
    options = {"axis": 1, "ignore_index": ignore_index, "reduction": reduction}
    loss = ops.cross_entropy(scores, labels, weights, **options)
    return (loss, ops.log_softmax(scores, axis=1)) if outputs > 1 else loss
