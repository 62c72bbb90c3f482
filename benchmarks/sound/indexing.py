"""Gather and scatter. An `add_at` returns `x` with rows of updates added along axis 0."""

import numpy as np

from benchmarks.sound.arithmetic import Array, Kernel, rounded


def in_order(x: Array, index: Array, updates: Array) -> Array:
    x = x.copy()
    np.add.at(x, index, updates)
    return x


def in_reverse(x: Array, index: Array, updates: Array) -> Array:
    return in_order(x, index[::-1], updates[::-1])


def segmented(x: Array, index: Array, updates: Array) -> Array:
    """Sort by index, sum each run of duplicates, and add it once."""
    index = np.where(index < 0, index + len(x), index)
    order = np.argsort(index, kind="stable")
    targets, starts = np.unique(index[order], return_index=True)
    return in_order(x, targets, np.add.reduceat(updates[order], starts, axis=0))


@rounded
def gather(x: Array, index: Array, *, axis: int = 0) -> Array:
    return np.take(x, index, axis=axis)


@rounded
def scatter_add(
    x: Array, index: Array, updates: Array, *, axis: int = 0, add_at: Kernel = in_order
) -> Array:
    return add_at(x.swapaxes(0, axis), index, updates.swapaxes(0, axis)).swapaxes(0, axis)


@rounded
def gather_grad(
    g: Array, x: Array, index: Array, *, axis: int = 0, add_at: Kernel = in_order
) -> tuple[Array]:
    shape = list(x.shape)
    shape[axis] = index.size
    return (
        scatter_add(np.zeros_like(x), index.ravel(), g.reshape(shape), axis=axis, add_at=add_at),
    )


@rounded
def scatter_add_grad(
    g: Array, x: Array, index: Array, updates: Array, *, axis: int = 0
) -> tuple[Array, Array]:
    return g, np.take(g, index, axis=axis)
