"""Attention, and the rotary embedding of its queries and keys."""

import math
from typing import Any

import numpy as np

from opharness import ops
from opharness.cases.draw import ANY_SIZE, Draw, Shape, Strategy, Tensor
from opharness.cases.invalid import bad_shape
from opharness.declare import declare, require
from opharness.dtypes import Array
from opharness.tracing.symbol import stored


def _heads(d: Draw, heads: int, queries: int, keys: int, width: int) -> tuple[Tensor | None, ...]:
    batch, shared = d.split("heads", heads, 2)
    group = d.pick("group", (1, 1, 2, 3))
    if width > 16:  # fused kernels exist for a few head sizes only
        width = d.pick("head size", (width, 1 << round(math.log2(width))))
    d.flag("causal")
    d.attr("scale", (None, None, 0.3, 1.0))
    front = d.pick("mask rank", ((), (batch, 1), (batch, shared * group)))
    shape = (*front, d.pick("mask rows", (queries, 1)), keys)
    style = d.pick("mask", (None, None, "bool", "left", "left", "additive"))

    def mask(rng: np.random.Generator, shape: Shape) -> Array:
        visible = rng.random(shape) < 0.6
        if style == "left":  # padding, as before a short prompt
            visible = np.arange(keys) >= rng.integers(keys, size=(*shape[:-1], 1))
        visible[..., -1] = True
        return (
            np.where(visible, rng.standard_normal(shape), -np.inf)
            if style == "additive"
            else visible
        )

    values = Tensor(
        (batch, shared, keys, d.pick("value width", (width, width, width + 3))),
        families=("normal", "ints", "positive"),
    )
    return (
        Tensor((batch, shared * group, queries, width), (3,)),
        Tensor((batch, shared, keys, width), families=("normal", "positive")),
        values,
        Tensor(shape, make=mask) if style else None,
    )


def _some_key_visible(d: Draw, q: Array, k: Array, v: Array, mask: Array) -> tuple[Array, ...]:
    """A query that sees no key gives NaN or zeros, by convention."""
    if mask is not None and d.attrs["causal"]:
        mask = mask.copy()
        mask[..., 0] = 1
    return q, k, v, mask


def _shares(q: Array, k: Array, mask: Array, causal: bool, scale: float | None) -> Array:
    batch, heads, queries, width = q.shape
    shared, keys = k.shape[1:3]
    folded = (batch, shared, heads // shared * queries)  # a group's heads as more queries
    scaled = stored(
        ops.reshape(q, shape=(*folded, width)) * (width**-0.5 if scale is None else scale)
    )
    scores = ops.reshape(
        stored(ops.matmul(scaled, k, transpose_y=True)), shape=(batch, heads, queries, keys)
    )
    if mask is not None:
        scores = ops.where(mask, scores, -math.inf) if mask.dtype == np.bool_ else scores + mask
    if causal:
        scores = ops.where(np.tri(queries, keys, dtype=bool), scores, -math.inf)
    return ops.reshape(stored(ops.softmax(scores)), shape=(*folded, keys))


def _attention(q: Array, k: Array, v: Array, mask: Array, **attrs: Any) -> Array:
    return ops.reshape(_shares(q, k, mask, **attrs) @ v, shape=(*q.shape[:3], v.shape[-1]))


def _attention_grad(
    g: Array, q: Array, k: Array, v: Array, mask: Array, causal: bool, scale: float | None
) -> tuple[Array, Array, Array]:
    """A fused kernel takes the sum in softmax's gradient from the stored output."""
    shares = _shares(q, k, mask, causal, scale)
    g, rows = (ops.reshape(t, shape=(*shares.shape[:3], t.shape[3])) for t in (g, q))
    pulls = stored(ops.matmul(g, v, transpose_y=True))
    level = ops.sum(shares * pulls, axis=-1, keepdims=True)
    reach = ops.sum(abs(g * (shares @ v)), axis=-1, keepdims=True)
    factor = q.shape[3] ** -0.5 if scale is None else scale
    slopes = stored(shares * (pulls - stored(level, reach))) * factor
    dq = stored(stored(slopes @ k), reach * (shares @ k) * factor)  # a row shares its level's error
    # With grouped heads, each head's part may be stored.
    dk, dv = (stored(ops.matmul(a, b, transpose_x=True)) for a, b in ((slopes, rows), (shares, g)))
    return ops.reshape(dq, shape=q.shape), dk, dv


@declare(
    Strategy(
        _heads,
        {"heads": 64, "queries": ANY_SIZE, "keys": ANY_SIZE, "width": 256},
        ("normal", "ints", "small", "positive"),
        cost=lambda heads, queries, keys, width: (
            3 * heads * (3 * queries * keys + (queries + keys) * width)
        ),
        effort=500,
        models=(
            (4, 128, 128, 64),
            (8, 1, 512, 128),
            (3, 197, 197, 64),
            (2, 77, 77, 64),
            (2, 49, 49, 32),
            (2, 50, 50, 64),
            (2, 64, 77, 32),
            (2, 1, 333, 128),
        ),
        nonempty=("heads", "keys", "width"),
        mend=_some_key_visible,
    ),
    grad=_attention_grad,
    decomposition=_attention,
    wrt=("q", "k", "v"),
    invalid=(bad_shape("k"), bad_shape("v", -2), bad_shape("mask")),
)
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Array:
    """`softmax(q @ k.T * scale + mask) @ v`, on (batch, heads, length, width). Each head of `k` and
    `v` serves a run of heads of `q`. A boolean mask is true where a key is seen. With `causal`,
    query i sees keys 0 to i. `scale` defaults to `1 / sqrt(width)`.
    """
    require(
        q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3],
        "q, k and v must be 4-d, and k fit v",
    )
    require(q.shape[1] % k.shape[1] == 0, "the heads of k must divide those of q")
    k, v = (np.repeat(t, q.shape[1] // t.shape[1], axis=1) for t in (k, v))
    scores = q @ k.swapaxes(2, 3) * (1 / math.sqrt(q.shape[3]) if scale is None else scale)
    if mask is not None:
        scores += np.where(mask, 0, -np.inf) if mask.dtype == np.bool_ else mask
    if causal:
        scores[..., np.arange(q.shape[2])[:, None] < np.arange(k.shape[2])] = -np.inf
    return ops.softmax(scores) @ v


def _rotations(d: Draw, heads: int, length: int, pairs: int) -> tuple[Tensor, ...]:
    d.flag("interleaved")
    front = d.split("heads", heads, 2)
    table = (*d.pick("table", ((), (front[0], 1))), length, pairs)
    angles = [Tensor(table, make=lambda rng, shape: np.cos(rng.uniform(0, 7, shape)))] * 2
    return Tensor((*front, length, 2 * pairs + d.pick("unrotated", (0, 0, 2, 16)))), *angles


def _rotary(x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    n = cos.shape[-1]

    def part(start: int, end: int, step: int = 1) -> Array:
        return ops.slice(x, axes=(-1,), starts=(start,), ends=(end,), steps=(step,))

    a, b = (part(0, 2 * n, 2), part(1, 2 * n, 2)) if interleaved else (part(0, n), part(n, 2 * n))
    turned = [stored(a * cos) - stored(b * sin), stored(b * cos) + stored(a * sin)]
    if interleaved:
        pairs = ops.concat([ops.unsqueeze(half, axis=-1) for half in turned], axis=-1)
        turned = [ops.reshape(pairs, shape=(*x.shape[:-1], 2 * n))]
    return ops.concat([*turned, part(2 * n, x.shape[-1])], axis=-1)


def _rotary_grad(g: Array, x: Array, cos: Array, sin: Array, interleaved: bool) -> Any:
    return ops.rotary_embedding(g, cos, -sin, interleaved=interleaved)


@declare(
    Strategy(
        _rotations,
        {"heads": 256, "length": ANY_SIZE, "pairs": 256},
        ("normal", "ints", "large"),
        cost=lambda heads, length, pairs: 8 * heads * length * (pairs + 2),
        effort=250,
        nonempty=("pairs",),
    ),
    grad=_rotary_grad,
    wrt=("x",),
    decomposition=_rotary,
    invalid=(bad_shape("sin"),),
)
def rotary_embedding(x: Array, cos: Array, sin: Array, *, interleaved: bool = False) -> Array:
    """Turns the first `n = cos.shape[-1]` pairs of the last axis: elements (i, i + n) or, if
    interleaved, (2i, 2i + 1). `cos` and `sin` broadcast over the other axes.
    """
    n = cos.shape[-1]
    require(cos.shape == sin.shape and 2 * n <= x.shape[-1], "cos and sin do not fit x")
    first = np.arange(n) * (2 if interleaved else 1)
    second = first + (1 if interleaved else n)
    turned = (x[..., first] + 1j * x[..., second]) * (cos + 1j * sin)
    out = x.copy()
    out[..., first], out[..., second] = turned.real, turned.imag
    return out
