"""ONNX's quantised ops, in catalogue ops."""

from typing import Any

import numpy as np

from opharness import ops
from opharness.dtypes import Array
from opharness.models.compose import Rules, cast, lined_up, reshape, supported
from opharness.models.onnx_windows import conv

rule = Rules()
_BYTES = ("int8", "uint8")


def _squeezed(parameter: Array) -> Array:
    """A parameter of one element is per tensor."""
    return reshape(parameter, ()) if parameter is not None and parameter.size == 1 else parameter


@rule("QuantizeLinear")
def _quantize(
    x: Array, scale: Array, zero_point: Array = None, *, axis: int = 1, saturate: int = 1,
    block_size: int = 0, output_dtype: str | None = None,
) -> Array:  # fmt: skip
    if zero_point is None:
        zero_point = np.zeros(scale.shape, output_dtype or "uint8")
    supported(not block_size, "blocks")
    supported(zero_point.dtype.name in _BYTES, f"to {zero_point.dtype}")
    x = cast(x, "float32") if x.dtype.kind == "i" else x
    return ops.quantize(x, cast(_squeezed(scale), "float32"), _squeezed(zero_point), axis=axis)


def _centred(x: Array, zero_point: Array, axis: int, dtype: Any) -> Array:
    x = cast(x, dtype)
    return x if zero_point is None else x - lined_up(_squeezed(cast(zero_point, dtype)), x, axis)


@rule("DequantizeLinear")
def _dequantize(
    x: Array, scale: Array, zero_point: Array = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: str | None = None,
) -> Array:  # fmt: skip
    supported(not block_size, "blocks")
    scale = cast(_squeezed(scale), output_dtype or scale.dtype)
    if x.dtype.name in _BYTES:
        return ops.dequantize(x, scale, _squeezed(zero_point), axis=axis)
    y = _centred(x, zero_point, axis, "float32") * lined_up(cast(scale, "float32"), x, axis)
    return cast(y, scale.dtype)


def _product(
    a: Array, b: Array, a_scale: Array, b_scale: Array, a_zero: Array, b_zero: Array
) -> Array:
    """`quantized_matmul`, whose right factor is int8."""
    per_tensor = all(p is None or p.size == 1 for p in (a_scale, a_zero))
    per_column = b_zero is None or b_zero.ndim < 2
    supported(per_tensor and per_column, "a scale or zero point for each row")
    if b.dtype == np.uint8:
        b_zero = b.program.constant(0, "uint8") if b_zero is None else b_zero
        b, b_zero = (cast(cast(t, "int32") - 128, "int8") for t in (b, b_zero))
    return ops.quantized_matmul(a, b, *map(_squeezed, (a_scale, b_scale, a_zero, b_zero)))


@rule("MatMulInteger")
def _matmul_integer(a: Array, b: Array, a_zero: Array = None, b_zero: Array = None) -> Array:
    one = np.ones((), "float32")
    return cast(_product(a, b, one, one, a_zero, b_zero), "int32")


@rule("ConvInteger")
def _conv_integer(
    x: Array, w: Array, x_zero: Array = None, w_zero: Array = None, **attrs: Any
) -> Array:
    """In float64, which holds these sums exactly."""
    y = conv(_centred(x, x_zero, 1, "float64"), _centred(w, w_zero, 0, "float64"), **attrs)
    return cast(y, "int32")


@rule("QLinearConv")
def _quantised_conv(
    x: Array, x_scale: Array, x_zero: Array, w: Array, w_scale: Array, w_zero: Array,
    y_scale: Array, y_zero: Array, bias: Array = None, **attrs: Any,
) -> Array:  # fmt: skip
    x, w = _dequantize(x, x_scale, x_zero), _dequantize(w, w_scale, w_zero, axis=0)
    bias = None if bias is None else _dequantize(bias, x_scale * w_scale, axis=0)
    return _quantize(conv(x, w, bias, **attrs), y_scale, y_zero)


@rule("QLinearMatMul")
def _quantised_matmul(
    a: Array, a_scale: Array, a_zero: Array, b: Array, b_scale: Array, b_zero: Array, *y: Array
) -> Array:
    scales = cast(a_scale, "float32"), cast(b_scale, "float32")
    return _quantize(_product(a, b, *scales, a_zero, b_zero), *y)
