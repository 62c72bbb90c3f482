"""Kernels to, from and on 8-bit integers."""

import numpy as np

from opharness.devices.array_kernels.table import Array, Xp, check, kernel


def _per_channel(parameter: Array, x: Array, axis: int) -> Array:
    """A scale or zero point in float32, lined up with x."""
    if parameter is None:
        return 0
    fits = parameter.ndim == 0 or parameter.shape == (x.shape[axis],)
    check(fits, "not one value for each channel")
    trailing = (1,) * (x.ndim - 1 - axis % x.ndim) if parameter.ndim else ()
    return parameter.astype(np.float32).reshape(parameter.shape + trailing)


@kernel("quantize")
def quantize(xp: Xp, x: Array, scale: Array, zero_point: Array, axis: int) -> Array:
    limits = np.iinfo(np.int8 if zero_point is None else zero_point.dtype)
    steps = xp.rint(x / _per_channel(scale, x, axis)) + _per_channel(zero_point, x, axis)
    return xp.clip(steps, limits.min, limits.max).astype(limits.dtype)


@kernel("dequantize")
def dequantize(xp: Xp, x: Array, scale: Array, zero_point: Array, axis: int) -> Array:
    return (x.astype(np.float32) - _per_channel(zero_point, x, axis)) * _per_channel(scale, x, axis)


@kernel("quantized_matmul")
def quantized_matmul(
    xp: Xp,
    x: Array,
    y: Array,
    x_scale: Array,
    y_scale: Array,
    x_zero_point: Array,
    y_zero_point: Array,
) -> Array:
    a, b = (
        t.astype(np.int32) - (0 if zero is None else zero.astype(np.int32))
        for t, zero in ((x, x_zero_point), (y, y_zero_point))
    )
    return (a @ b).astype(np.float32) * (x_scale * _per_channel(y_scale, y, -1))
