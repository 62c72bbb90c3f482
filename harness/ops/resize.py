"""Interpolation, channels second."""

import math

import numpy as np

from opharness import ops
from opharness.cases.draw import ANY_SIZE, Draw, Shape, Strategy, Tensor
from opharness.cases.invalid import bad_attr
from opharness.declare import declare, require
from opharness.dtypes import Array
from opharness.tracing.symbol import cancelled, stored
from opharness.tracing.tape import pullback


def _coordinates(n: int, size: int, mode: str, align_corners: bool) -> Array:
    """Where in an axis of length n each of `size` outputs lies."""
    steps = np.arange(size)
    if mode == "nearest":
        return steps * n // size
    if align_corners:
        return steps * (n - 1) / max(size - 1, 1)
    return np.clip((steps + 0.5) * n / size - 0.5, 0, n - 1)


def _resampled(x: Array, size: Shape, mode: str, align_corners: bool) -> Array:
    for axis, length in enumerate(size, 2):
        spots = _coordinates(x.shape[axis], length, mode, align_corners)
        below = spots.astype(np.int64)
        low = ops.gather(x, below, axis=axis)
        if mode == "linear":
            high = ops.gather(x, np.minimum(below + 1, x.shape[axis] - 1), axis=axis)
            share = (spots - below).reshape(-1, *(1,) * (x.ndim - axis - 1))
            low = stored(low * (1 - share)) + stored(high * share)
        x = low
    return x


def _slipped(result: Array, source: Array, factor: float, mode: str) -> Array:
    """A kernel rounds its coordinates, which shifts the weights of all the neighbours."""
    if mode == "nearest" or not source.size:
        return result
    peak = ops.max(abs(source), axis=tuple(range(2, source.ndim)), keepdims=True)
    return cancelled(result, peak * factor)


def _interpolate(x: Array, size: Shape, mode: str, align_corners: bool) -> Array:
    return _slipped(_resampled(x, size, mode, align_corners), x, float(sum(x.shape[2:])), mode)


def _interpolate_grad(g: Array, x: Array, size: Shape, mode: str, align_corners: bool) -> Array:
    (dx,) = pullback(lambda x: _resampled(x, size, mode, align_corners), [x], g)
    gathered = math.prod(max(m / n, 1) for m, n in zip(size, x.shape[2:]))
    return _slipped(dx, g, sum(x.shape[2:]) * gathered, mode)


def _unambiguous(n: int, size: int) -> int:
    """The first length from `size` on at which a scale kept in float32 finds the same pixels."""
    steps, old, new = np.arange(size, dtype=np.float32), np.float32(n), np.float32(size)
    exact = _coordinates(n, size, "nearest", align_corners=False)
    rounded = (steps * (old / new), steps / (new / old))
    agree = all((spots.astype(np.int64) == exact).all() for spots in rounded)
    return size if agree else _unambiguous(n, size + 1)


def _images(d: Draw, planes: int, pixels: int) -> tuple[Tensor]:
    rank = len(d.attrs["size"]) if "size" in d.attrs else d.pick("rank", (2, 2, 1, 3))
    size = d.split("pixels", pixels, rank)
    same = d.pick("one factor", (True, False, False))
    factors = [
        d.pick(f"factor {i * (not same)}", (2, 2, 0.5, 1, 1.5, 0.3, 2.6)) for i in range(rank)
    ]
    d.attr("size", [tuple(math.ceil(n * factor) for n, factor in zip(size, factors))])
    if d.attr("mode", ("nearest", "linear", "linear")) == "linear":
        d.flag("align_corners")
    elif "size" not in d.recipe.pinned:
        d.attrs["size"] = tuple(map(_unambiguous, size, d.attrs["size"]))
    return (Tensor(d.split("planes", planes, 2) + size),)


@declare(
    Strategy(
        _images,
        {"planes": ANY_SIZE, "pixels": 4096},
        cost=lambda planes, pixels: 12 * planes * pixels,
        effort=200,
        nonempty=("planes", "pixels"),
    ),
    grad=_interpolate_grad,
    decomposition=_interpolate,
    tensor_attrs=("size",),
    invalid=(bad_attr("size", (2,) * 5), bad_attr("mode", "sinc")),
)
def interpolate(
    x: Array, *, size: Shape, mode: str = "nearest", align_corners: bool = False
) -> Array:
    """Resizes each spatial axis. `nearest` takes `floor(i * old / new)`; `linear` has pixel
    centres at half steps or, with `align_corners`, the first and last in place.
    """
    require(mode in ("nearest", "linear"), f"unknown mode {mode!r}")
    require(len(size) == x.ndim - 2 and min(size, default=0) > 0, "one size for each spatial axis")
    require(mode == "linear" or not align_corners, "align_corners is for linear only")
    for axis, length in enumerate(size, 2):
        spots = _coordinates(x.shape[axis], length, mode, align_corners)
        if mode == "nearest":
            x = x.take(spots, axis)
        else:
            low, high = (x.take(side(spots).astype(np.int64), axis) for side in (np.floor, np.ceil))
            x = low + (high - low) * (spots % 1).reshape(-1, *(1,) * (x.ndim - axis - 1))
    return x
