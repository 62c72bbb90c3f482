"""8-bit quantisation. A reorder has only one zero point, so the binary primitive applies them."""

from opharness import Unsupported
from opharness.devices.onednn import _binding as dnnl
from opharness.devices.onednn.elementwise import binary, eltwise
from opharness.devices.onednn.primitives import copy, create, fill, reshaped, run, widened
from opharness.devices.onednn.table import BYTES, kernel
from opharness.devices.onednn.tensor import view
from opharness.dtypes import Array


def _along(parameter: Array, x: Array, axis: int) -> Array:
    trailing = x.ndim - axis % x.ndim - 1 if parameter.ndim else 0
    return widened(view(parameter, parameter.shape + (1,) * trailing))


@kernel("quantize")
def quantize(x: Array, scale: Array, zero_point: Array, out: Array, axis: int) -> None:
    steps = binary("divide", x, _along(scale, x, axis))
    if zero_point is not None:
        steps = binary("add", eltwise("round", steps), _along(zero_point, x, axis))
    copy(steps, out)


@kernel("dequantize")
def dequantize(x: Array, scale: Array, zero_point: Array, out: Array, axis: int) -> None:
    x = widened(x) if zero_point is None else binary("subtract", x, _along(zero_point, x, axis))
    binary("multiply", x, _along(scale, x, axis), out)


@kernel("quantized_matmul", dtypes=BYTES)
def quantized_matmul(
    x: Array,
    y: Array,
    x_scale: Array,
    y_scale: Array,
    x_zero_point: Array,
    y_zero_point: Array,
    out: Array,
) -> None:
    if not x.size:
        fill(out, 0)
        return
    if y_zero_point is not None and y_zero_point.size > 1:
        raise Unsupported("oneDNN's matmul takes one zero point for all columns")
    given = {
        dnnl.ARG_ATTR_SCALES | dnnl.ARG_SRC: x_scale,
        dnnl.ARG_ATTR_SCALES | dnnl.ARG_WEIGHTS: y_scale,
        dnnl.ARG_ATTR_ZERO_POINTS | dnnl.ARG_SRC: x_zero_point,
        dnnl.ARG_ATTR_ZERO_POINTS | dnnl.ARG_WEIGHTS: y_zero_point,
    }
    factors = {arg: factor for arg, factor in given.items() if factor is not None}
    by_column = 1 << 1
    masks = {arg: by_column if factor.size > 1 else 0 for arg, factor in factors.items()}
    x, out = reshaped(x, (-1, len(y))), view(out, (-1, y.shape[1]))
    run(create("matmul", x, y, None, out, masks=masks), factors, src=x, weights=y, dst=out)
