"""Kernels that read or write at indices, and those that sort."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opharness.devices.array_kernels.table import KERNELS, Array, Xp, check, kernel
from opharness.dtypes import DTYPES


def checked(index: Array, n: int, lowest: int | None = None) -> Array:
    """Indices counted from the front. CuPy would wrap those that are out of range."""
    lowest = -n if lowest is None else lowest
    check(((index >= lowest) & (index < n)).all(), "an index is out of range")
    return index % max(n, 1)


def _along(x: Array, index: Array, axis: int) -> tuple[Any, ...]:
    return (*[slice(None)] * normalize_axis_index(axis, x.ndim), checked(index, x.shape[axis]))


def add_at(xp: Xp, x: Array, index: Array, updates: Array, axis: int) -> Array:
    """Add the slices of `updates` into x, in place."""
    xp.add.at(x, _along(x, index, axis), updates)
    return x


def _check_updates(x: Array, index: Array, updates: Array, axis: int) -> None:
    shape = list(x.shape)
    shape[axis] = index.size
    check(index.ndim == 1 and list(updates.shape) == shape, "updates do not fit the index")


@kernel("gather")
def gather(xp: Xp, x: Array, index: Array, axis: int) -> Array:
    return x[_along(x, index, axis)]


@kernel("scatter_add")
def scatter_add(xp: Xp, x: Array, index: Array, updates: Array, axis: int) -> Array:
    _check_updates(x, index, updates, axis)
    return add_at(xp, x.copy(), index, updates, axis)


@kernel("scatter")
def scatter(xp: Xp, x: Array, index: Array, updates: Array, axis: int) -> Array:
    _check_updates(x, index, updates, axis)
    out = x.copy()
    out[_along(x, index, axis)] = updates
    return out


@kernel("gather_grad")
def gather_grad(xp: Xp, g: Array, x: Array, index: Array, axis: int) -> Array:
    return add_at(xp, xp.zeros(x.shape, g.dtype), index, g, axis)


KERNELS.update(
    scatter_add_grad=lambda xp, g, x, index, updates, axis: (g, gather(xp, g, index, axis)),
    scatter_grad=lambda xp, g, x, index, updates, axis: (
        scatter(xp, g, index, xp.zeros_like(updates), axis),
        gather(xp, g, index, axis),
    ),
)


def _coordinates(xp: Xp, x: Array, index: Array, axis: int) -> tuple[Array, ...]:
    key = [xp.arange(n).reshape((n,) + (1,) * (x.ndim - 1 - i)) for i, n in enumerate(x.shape)]
    key[axis] = checked(index, x.shape[axis])
    return tuple(key)


@kernel("take_along_axis")
def take_along_axis(xp: Xp, x: Array, index: Array, axis: int) -> Array:
    return x[_coordinates(xp, x, index, axis)]


@kernel("take_along_axis_grad")
def take_along_axis_grad(xp: Xp, g: Array, x: Array, index: Array, axis: int) -> Array:
    dx = xp.zeros(x.shape, g.dtype)
    xp.add.at(dx, _coordinates(xp, x, index, axis), g)
    return dx


def _unless_padding(xp: Xp, rows: Array, index: Array, padding_idx: int | None) -> Array:
    return rows if padding_idx is None else xp.where((index != padding_idx)[..., None], rows, 0)


@kernel("embedding")
def embedding(xp: Xp, index: Array, weight: Array, padding_idx: int | None) -> Array:
    return _unless_padding(xp, weight[checked(index, len(weight), 0)], index, padding_idx)


@kernel("embedding_grad")
def embedding_grad(xp: Xp, g: Array, index: Array, weight: Array, padding_idx: int | None) -> Array:
    return gather_grad(xp, _unless_padding(xp, g, index, padding_idx), weight, index, 0)


@kernel("one_hot")
def one_hot(xp: Xp, index: Array, num_classes: int, dtype: str) -> Array:
    out = xp.zeros((index.size, num_classes), np.float32)
    out[xp.arange(index.size), checked(index, num_classes, 0).reshape(-1)] = 1
    return out.reshape(*index.shape, num_classes).astype(DTYPES[dtype])


@kernel("topk")
def topk(xp: Xp, x: Array, k: int, axis: int, largest: bool) -> tuple[Array, Array]:
    check(0 <= k <= x.shape[axis], "k is out of range")
    order = xp.argsort(x, axis) if x.size else xp.zeros(x.shape, np.int64)
    order = gather(xp, xp.flip(order, axis) if largest else order, xp.arange(k), axis)
    return take_along_axis(xp, x, order, axis), order


@kernel("topk_grad")
def topk_grad(xp: Xp, g: Array, x: Array, k: int, axis: int, largest: bool) -> Array:
    return take_along_axis_grad(xp, g, x, topk(xp, x, k, axis, largest)[1], axis)


@kernel("sort")
def sort(xp: Xp, x: Array, axis: int, descending: bool) -> Any:
    return topk(xp, x, x.shape[axis], axis, descending)


@kernel("sort_grad")
def sort_grad(xp: Xp, g: Array, x: Array, axis: int, descending: bool) -> Array:
    return topk_grad(xp, g, x, x.shape[axis], axis, descending)
