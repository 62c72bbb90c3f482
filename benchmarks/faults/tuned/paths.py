"""Tests of layout and size that pick a path, and slips that several paths share."""

import math

import numpy as np

from benchmarks.faults.blind.dispatch import dense
from benchmarks.sound.arithmetic import Array, Axis, along
from benchmarks.sound.linear import matrices
from benchmarks.sound.norms import channels_second


def transposed(x: Array) -> bool:
    """Whether the last axis is strided and an earlier one is not."""
    steps = [stride for n, stride in zip(x.shape, x.strides) if n > 1]
    return x.itemsize in steps[:-1] and steps[-1] > x.itemsize


def channels_last(x: Array) -> bool:
    return x.ndim in (4, 5) and not dense(x) and dense(np.moveaxis(x, 1, -1))


def image_sizes(x: Array, data_layout: str) -> tuple[int, int, int]:
    """The batch, the channels and the number of positions."""
    batch, channels, *spatial = channels_second(x, data_layout).shape
    return batch, channels, math.prod(spatial)


def gemm_sizes(
    x: Array, y: Array, transpose_x: bool, transpose_y: bool
) -> tuple[int, int, int, int]:
    """The batch, M, N and K."""
    a, b = matrices(x, y, transpose_x, transpose_y)
    batch = math.prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    return batch, a.shape[-2], b.shape[-1], a.shape[-1]


def filled(x: Array, axis: Axis, start: int, value: float = 0.0) -> Array:
    """A copy of `x` that holds `value` from `start` on along the axes."""

    def fill(row: Array) -> Array:
        row = row.copy()
        row[..., start:] = value
        return row

    return along(fill, x, axis)
