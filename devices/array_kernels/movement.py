"""Kernels that move or convert data."""

import itertools
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

from opharness.devices.array_kernels.indexing import add_at
from opharness.devices.array_kernels.table import KERNELS, Array, Shape, Xp, check, kernel, sum_to
from opharness.dtypes import DTYPES

KERNELS.update(
    assign=lambda xp, x: x,
    reshape=lambda xp, x, shape: x.reshape(shape),
    squeeze=lambda xp, x, axis: x.squeeze(axis),
    unsqueeze=lambda xp, x, axis: xp.expand_dims(x, axis),
    transpose=lambda xp, x, perm: x.transpose(perm),
    expand=lambda xp, x, shape: xp.broadcast_to(x, shape),
    expand_grad=lambda xp, g, x, shape: sum_to(g, x),
    flip=lambda xp, x, axis: xp.flip(x, axis),
    flip_grad=lambda xp, g, x, axis: xp.flip(g, axis),
    concat=lambda xp, xs, axis: xp.concatenate(xs, axis),
    concat_grad=lambda xp, g, xs, axis: split(xp, g, tuple(x.shape[axis] for x in xs), axis),
    split_grad=lambda xp, g, x, sections, axis: xp.concatenate(g, axis),
    tril_grad=lambda xp, g, x, diagonal: tril(xp, g, diagonal),
    cast=lambda xp, x, dtype: x.astype(DTYPES[dtype]),
    fill_constant=lambda xp, shape, value, dtype: xp.full(shape, value).astype(DTYPES[dtype]),
)


@kernel("assign_grad", "reshape_grad", "squeeze_grad", "unsqueeze_grad", "cast_grad")
def same_elements_grad(xp: Xp, g: Array, x: Array, **_: Any) -> Array:
    return g.reshape(x.shape)


@kernel("transpose_grad")
def transpose_grad(xp: Xp, g: Array, x: Array, perm: Shape | None) -> Array:
    dx = xp.empty(x.shape, g.dtype)
    dx.transpose(perm)[...] = g
    return dx


@kernel("tril")
def tril(xp: Xp, x: Array, diagonal: int) -> Array:
    below = xp.arange(x.shape[-1]) <= xp.arange(x.shape[-2])[:, None] + diagonal
    return xp.where(below, x, xp.zeros((), x.dtype))


@kernel("split")
def split(xp: Xp, x: Array, sections: int | Shape, axis: int) -> list[Array]:
    n = x.shape[axis]
    sizes = (n // sections,) * sections if isinstance(sections, int) else sections
    check(sum(sizes) == n, "the sections do not add up to the axis")
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [slice_(xp, x, (axis,), (start,), (end,), (1,)) for start, end in bounds]


@kernel("slice")
def slice_(xp: Xp, x: Array, axes: Shape, starts: Shape, ends: Shape, steps: Shape) -> Array:
    key = [slice(None)] * x.ndim
    for axis, *window in zip(normalize_axis_tuple(axes, x.ndim), starts, ends, steps, strict=True):
        key[axis] = slice(*window)
    return x[tuple(key)]


@kernel("slice_grad")
def slice_grad(xp: Xp, g: Array, x: Array, **attrs: Any) -> Array:
    dx = xp.zeros(x.shape, g.dtype)
    slice_(xp, dx, **attrs)[...] = g
    return dx


def _tiled_sources(xp: Xp, shape: Shape, repeats: Shape) -> list[Array]:
    check(all(r >= 0 for r in repeats), "a repeat count is negative")
    counts = (1,) * (len(shape) - len(repeats)) + repeats
    return [xp.arange(n * r) % max(n, 1) for n, r in zip(shape, counts)]


def _padded_sources(xp: Xp, shape: Shape, paddings: tuple[Shape, ...], mode: str) -> list[Array]:
    def sources(n: int, i: Array) -> Array:
        if mode == "reflect":
            return n - 1 - xp.abs(i % max(2 * n - 2, 1) - (n - 1))
        return i % n if mode == "wrap" else xp.clip(i, 0, n - 1)

    check(mode in ("reflect", "wrap", "edge"), "unknown mode")
    return [sources(n, xp.arange(-a, n + b)) for n, (a, b) in zip(shape, paddings, strict=True)]


def _taken(x: Array, sources: list[Array]) -> Array:
    """x read at the given positions along each axis."""
    for axis, index in enumerate(sources):
        x = x.take(index, axis)
    return x


def _taken_grad(xp: Xp, g: Array, shape: Shape, sources: list[Array]) -> Array:
    for axis, index in enumerate(sources):
        sums = xp.zeros((*g.shape[:axis], shape[axis], *g.shape[axis + 1 :]), g.dtype)
        g = add_at(xp, sums, index, g, axis)
    return g


@kernel("tile")
def tile(xp: Xp, x: Array, repeats: Shape) -> Array:
    x = x.reshape((1,) * (len(repeats) - x.ndim) + x.shape)
    return _taken(x, _tiled_sources(xp, x.shape, repeats))


@kernel("tile_grad")
def tile_grad(xp: Xp, g: Array, x: Array, repeats: Shape) -> Array:
    shape = (1,) * (g.ndim - x.ndim) + x.shape
    return _taken_grad(xp, g, shape, _tiled_sources(xp, shape, repeats)).reshape(x.shape)


def _interior(x: Array, paddings: tuple[Shape, ...]) -> tuple[Any, ...]:
    return tuple(slice(a, a + n) for n, (a, _) in zip(x.shape, paddings, strict=True))


@kernel("pad")
def pad(xp: Xp, x: Array, paddings: tuple[Shape, ...], mode: str, value: float) -> Array:
    if mode != "constant":
        return _taken(x, _padded_sources(xp, x.shape, paddings, mode))
    out = xp.full([n + a + b for n, (a, b) in zip(x.shape, paddings)], value, x.dtype)
    out[_interior(x, paddings)] = x
    return out


@kernel("pad_grad")
def pad_grad(
    xp: Xp, g: Array, x: Array, paddings: tuple[Shape, ...], mode: str, value: float
) -> Array:
    if mode == "constant":
        return g[_interior(x, paddings)]
    return _taken_grad(xp, g, x.shape, _padded_sources(xp, x.shape, paddings, mode))
