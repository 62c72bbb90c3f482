"""The larger blocks of networks: cross entropy, attention and rotary embedding."""

import math
from typing import Any

from opharness.devices.array_kernels.indexing import checked
from opharness.devices.array_kernels.products import transposed
from opharness.devices.array_kernels.reductions import log_softmax, softmax
from opharness.devices.array_kernels.table import Array, Xp, check, kernel


def _targets(
    xp: Xp,
    logits: Array,
    label: Array,
    weight: Array,
    axis: int,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
) -> tuple[Array, Array]:
    """The weight of each class's log probability, classes last, and the loss's divisor."""
    classes, counted = logits.shape[axis], label != ignore_index
    weight = xp.ones(classes, logits.dtype) if weight is None else weight.reshape(classes)
    check(reduction in ("mean", "sum", "none"), "unknown reduction")
    index = checked(label * counted, classes, 0)
    hard = xp.where(xp.arange(classes) == index[..., None], weight, 0)
    smoothed = hard * (1 - label_smoothing) + weight * (label_smoothing / classes)
    divisor = (weight[index] * counted).sum() if reduction == "mean" else 1
    return smoothed * counted[..., None], divisor


@kernel("cross_entropy")
def cross_entropy(xp: Xp, logits: Array, label: Array, weight: Array, **attrs: Any) -> Array:
    targets, divisor = _targets(xp, logits, label, weight, **attrs)
    log_p = log_softmax(xp, xp.moveaxis(logits, attrs["axis"], -1), -1)
    loss = -(xp.where(targets > 0, log_p, 0) * targets).sum(-1)
    return loss if attrs["reduction"] == "none" else loss.sum() / divisor


@kernel("cross_entropy_grad")
def cross_entropy_grad(
    xp: Xp, g: Array, logits: Array, label: Array, weight: Array, **attrs: Any
) -> Array:
    targets, divisor = _targets(xp, logits, label, weight, **attrs)
    p = softmax(xp, xp.moveaxis(logits, attrs["axis"], -1), -1)
    slopes = p * targets.sum(-1, keepdims=True) - targets
    return xp.moveaxis(slopes * (g / divisor)[..., None], -1, attrs["axis"])


def _by_group(x: Array, groups: int) -> Array:
    return x.reshape(len(x), groups, x.shape[1] // groups, *x.shape[2:])


def _shares(xp: Xp, q: Array, k: Array, mask: Array, causal: bool, scale: float) -> Array:
    """(batch, heads of k, heads of q for each, queries, keys)."""
    grouped = _by_group(q, k.shape[1]) @ transposed(k)[:, :, None] * scale
    scores = grouped.reshape(*q.shape[:3], k.shape[2])
    if mask is not None:
        mask = xp.broadcast_to(mask, scores.shape)
        scores = xp.where(mask, scores, -math.inf) if mask.dtype == bool else scores + mask
    if causal:
        earlier = xp.arange(k.shape[2]) <= xp.arange(q.shape[2])[:, None]
        scores = xp.where(earlier, scores, -math.inf)
    return softmax(xp, scores, -1).reshape(grouped.shape)


@kernel("attention")
def attention(
    xp: Xp, q: Array, k: Array, v: Array, mask: Array, causal: bool, scale: float | None
) -> Array:
    shares = _shares(xp, q, k, mask, causal, q.shape[3] ** -0.5 if scale is None else scale)
    return (shares @ v[:, :, None]).reshape(*q.shape[:3], v.shape[3])


@kernel("attention_grad")
def attention_grad(
    xp: Xp, g: Array, q: Array, k: Array, v: Array, mask: Array, causal: bool, scale: float | None
) -> tuple[Array, ...]:
    scale = q.shape[3] ** -0.5 if scale is None else scale
    p, g = _shares(xp, q, k, mask, causal, scale), _by_group(g, k.shape[1])
    dp = g @ transposed(v)[:, :, None]
    ds = p * (dp - (p * dp).sum(-1, keepdims=True)) * scale
    dk = (transposed(ds) @ _by_group(q, k.shape[1])).sum(2)
    return (ds @ k[:, :, None]).reshape(q.shape), dk, (transposed(p) @ g).sum(2)


@kernel("rotary_embedding")
def rotary_embedding(xp: Xp, x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    check(cos.shape == sin.shape, "cos and sin differ in shape")
    n = cos.shape[-1]
    one = slice(0, 2 * n, 2) if interleaved else slice(n)
    two = slice(1, 2 * n, 2) if interleaved else slice(n, 2 * n)
    out = x.copy()
    out[..., one] = x[..., one] * cos - x[..., two] * sin
    out[..., two] = x[..., one] * sin + x[..., two] * cos
    return out


@kernel("rotary_embedding_grad")
def rotary_embedding_grad(
    xp: Xp, g: Array, x: Array, cos: Array, sin: Array, interleaved: bool
) -> Array:
    return rotary_embedding(xp, g, cos, -sin, interleaved)
