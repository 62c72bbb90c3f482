"""Layout tests and misplaced loads that several families of faults share."""

import numpy as np

from benchmarks.faults.blind.dispatch import VECTOR_BYTES, dense, extents, head
from benchmarks.sound.arithmetic import Array, Axis


def misaligned(x: Array) -> bool:
    """Whether `x` is dense but starts between two vector boundaries."""
    return dense(x) and head(x) > 0


def pitched(x: Array) -> bool:
    """Whether the rows of `x` are dense, with gaps between them."""
    if x.ndim < 2 or min(x.shape[-2:]) < 2:
        return False
    return bool(x.strides[-1] == x.itemsize and x.strides[-2] > x.shape[-1] * x.itemsize)


def from_boundary(x: Array) -> Array:
    """What vector loads read when they drop the low address bits; zeros stand before `x`."""
    lag = x.ctypes.data % VECTOR_BYTES // x.itemsize
    return np.concatenate([np.zeros(lag, x.dtype), x.ravel()])[: x.size].reshape(x.shape)


def row_sizes(x: Array, axis: Axis) -> tuple[int, int]:
    """The number and the length of the rows; both 0 unless the axes are the innermost."""
    outer, n, inner = extents(x, axis)
    return (outer, n) if inner == 1 else (0, 0)


def next_rows(x: Array) -> Array:
    """For each row, the one that follows it in dense memory; zeros follow the last."""
    table = x.reshape(-1, x.shape[-1])
    return np.concatenate([table[1:], np.zeros_like(table[:1])]).reshape(x.shape)
