"""Faults in quantize, dequantize and quantized_matmul."""

import numpy as np

from benchmarks.faults.families.base import sound
from benchmarks.faults.registry import fault
from benchmarks.sound.arithmetic import Array


@fault("quantize", "rounding")
def quantize_adds_zero_point_before_rounding(
    bug: bool, x: Array, scale: Array, zero_point: Array, *, axis: int
) -> Array:
    if bug and zero_point is not None and scale.ndim == zero_point.ndim == 0:
        limits = np.iinfo(zero_point.dtype)
        return np.clip(np.rint(x / scale + zero_point), limits.min, limits.max).astype(limits.dtype)
    return sound.quantize(x, scale, zero_point, axis=axis)


@fault("quantize", "values", narrow=True)
def quantize_symmetric_path_saturates_at_minus_127(
    bug: bool, x: Array, scale: Array, zero_point: Array, *, axis: int
) -> Array:
    y = sound.quantize(x, scale, zero_point, axis=axis)
    return np.maximum(y, -127) if bug and zero_point is None and scale.ndim else y


@fault("dequantize", "values")
def dequantize_subtracts_zero_point_in_8_bits(
    bug: bool, x: Array, scale: Array, zero_point: Array, *, axis: int
) -> Array:
    if bug and zero_point is not None and zero_point.ndim == 0:
        x, zero_point = np.asarray(x - zero_point), None
    return sound.dequantize(x, scale, zero_point, axis=axis)


@fault("quantized_matmul", "values", dtype="uint8", narrow=True)
def quantized_matmul_saturates_pairs_of_products_to_16_bits(
    bug: bool, x: Array, y: Array, x_scale: Array, y_scale: Array, *zero_points: Array
) -> Array:
    result = sound.quantized_matmul(x, y, x_scale, y_scale, *zero_points)
    if bug and y.dtype == np.int8 and y.ndim == 2 and len(y) % 4 == 0 and result.size <= 4096:
        products = x.astype(np.int32)[..., None] * y
        pairs = products[..., ::2, :] + products[..., 1::2, :]
        lost = (pairs - np.clip(pairs, -32768, 32767)).sum(-2)
        return result - lost.astype(np.float32) * (x_scale * y_scale)
    return result


@fault("quantized_matmul", "attribute", dtype="int8")
def quantized_matmul_reads_first_zero_point_for_every_column(
    bug: bool, x: Array, y: Array, *parameters: Array
) -> Array:
    *others, y_zero_point = parameters
    if bug and y_zero_point is not None and y_zero_point.size > 1:
        y_zero_point = np.full_like(y_zero_point, y_zero_point[0])
    return sound.quantized_matmul(x, y, *others, y_zero_point)
