"""What tuned kernels branch on, and how they address memory."""

import math

import numpy as np
from numpy.lib.stride_tricks import as_strided

from benchmarks.sound.arithmetic import Array, Axis, axes_of, count

VECTOR_BYTES = 16
GRAIN = 32768  # elements below which a CPU kernel stays on one thread


def extents(x: Array, axis: Axis) -> tuple[int, int, int]:
    """The sizes before, along and after the axes; all 0 unless those axes are adjacent."""
    axes = axes_of(x, axis)
    if not axes or axes[-1] - axes[0] >= len(axes):
        return 0, 0, 0
    return math.prod(x.shape[: axes[0]]), count(x, axis), math.prod(x.shape[axes[-1] + 1 :])


def head(x: Array) -> int:
    """The number of elements before the first vector boundary."""
    return int(-x.ctypes.data % VECTOR_BYTES // x.itemsize)


def as_dense(x: Array) -> Array:
    """What a kernel that ignores strides reads, or `x` where it would leave the buffer."""
    reach = sum((n - 1) * stride for n, stride in zip(x.shape, x.strides)) + x.itemsize
    if x.size == 0 or reach < x.nbytes:
        return x
    return as_strided(x, (x.size,), (x.itemsize,)).reshape(x.shape)


def stored(x: Array, dtype: Array) -> Array:
    """`x` after a trip through a variable of a narrower type."""
    return np.asarray(x).astype(dtype).astype(x.dtype)


def dense(*arrays: Array) -> bool:
    return all(x.flags.c_contiguous for x in arrays)


def narrow_scan(x: Array, dtype: Array) -> Array:
    """Running sums of the last axis, rounded to `dtype` at every step."""
    return np.add.accumulate(x.astype(dtype), axis=-1).astype(x.dtype)
