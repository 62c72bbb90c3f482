"""Layout tests and narrow accumulators that several families of faults share."""

from typing import Any

import numpy as np

from benchmarks.faults.blind.dispatch import dense, narrow_scan
from benchmarks.sound.arithmetic import Array


def channels_last(x: Array) -> bool:
    """Whether `x` is an NCHW view of NHWC memory."""
    return x.ndim == 4 and not dense(x) and dense(np.moveaxis(x, 1, -1))


def column_major(x: Array) -> bool:
    return bool(x.flags.f_contiguous) and not dense(x)


def as_channels_last(x: Array) -> Array:
    """What a kernel sees that takes dense NCHW memory for NHWC."""
    n, c, h, w = x.shape
    return np.moveaxis(x.reshape(n, h, w, c), -1, 1)


def narrow_sum(x: Array, dtype: Any) -> Array:
    return narrow_scan(x, dtype)[..., -1] if x.shape[-1] else x.sum(-1)
