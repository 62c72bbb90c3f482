"""Interpolation, one axis at a time."""

from typing import Any

from opharness.devices.array_kernels.indexing import add_at
from opharness.devices.array_kernels.table import Array, Shape, Xp, check, kernel


def _neighbours(
    xp: Xp, x: Array, axis: int, m: int, mode: str, align_corners: bool
) -> list[tuple[Array, Array]]:
    """For an axis that is resized to m, the indices that each output reads, with their weights."""
    check(mode in ("nearest", "linear"), "unknown mode")
    n, i = x.shape[axis], xp.arange(m)
    if mode == "nearest":
        return [(i * n // m, 1)]
    if align_corners:  # output i lies at the input's position top / bottom
        top, bottom = i * (n - 1), max(m - 1, 1)
    else:
        top, bottom = xp.maximum((2 * i + 1) * n - m, 0), 2 * m
    share = (top % bottom / bottom).astype(x.dtype).reshape(m, *(1,) * (x.ndim - axis - 1))
    return [(top // bottom, 1 - share), (xp.minimum(top // bottom + 1, n - 1), share)]


@kernel("interpolate")
def interpolate(xp: Xp, x: Array, size: Shape, **attrs: Any) -> Array:
    for axis, m in zip(range(2, x.ndim), size, strict=True):
        neighbours = _neighbours(xp, x, axis, m, **attrs)
        x = sum(x.take(index, axis) * weight for index, weight in neighbours)
    return x


@kernel("interpolate_grad")
def interpolate_grad(xp: Xp, g: Array, x: Array, size: Shape, **attrs: Any) -> Array:
    for axis, m in enumerate(size, 2):
        dx = xp.zeros((*x.shape[: axis + 1], *g.shape[axis + 1 :]), g.dtype)
        for index, weight in _neighbours(xp, x, axis, m, **attrs):
            add_at(xp, dx, index, g * weight, axis)
        g = dx
    return g
