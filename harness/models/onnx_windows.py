"""ONNX's convolutions and pools, in catalogue ops."""

from typing import Any

import numpy as np

from opharness import ops
from opharness.dtypes import Array
from opharness.models.compose import (
    Rules,
    cast,
    halves,
    known,
    reshape,
    same_padding,
    supported,
    widened,
    windowed,
)

rule = Rules()


def _spatial(x: Array) -> dict[str, Any]:
    return {"axis": tuple(range(2, x.ndim)), "keepdims": True}


def _spans(kernel: Any, dilations: Any) -> list[int]:
    return [d * (k - 1) + 1 for k, d in zip(kernel, dilations, strict=True)]


def _window(
    size: Any, kernel: Any, strides: Any, dilations: Any, pads: Any, auto_pad: str = "NOTSET"
) -> dict[str, Any]:
    rank = len(kernel)
    strides, dilations = tuple(strides or (1,) * rank), tuple(dilations or (1,) * rank)
    pads = pads if pads and auto_pad != "VALID" else (0,) * (2 * rank)
    paddings = tuple(zip(pads[:rank], pads[rank:], strict=True))
    if auto_pad.startswith("SAME"):
        paddings = same_padding(size, _spans(kernel, dilations), strides, auto_pad == "SAME_UPPER")
    return {"strides": strides, "dilations": dilations, "paddings": paddings}


@rule("Conv")
def conv(
    x: Array, w: Array, b: Array = None, *, auto_pad: str = "NOTSET", dilations: Any = None,
    group: int = 1, kernel_shape: Any = None, pads: Any = None, strides: Any = None,
) -> Array:  # fmt: skip
    window = _window(x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad)
    return windowed("conv{}d", x, w, b, groups=group, **window)


@rule("ConvTranspose")
def _conv_transpose(
    x: Array, w: Array, b: Array = None, *, auto_pad: str = "NOTSET", dilations: Any = None,
    group: int = 1, kernel_shape: Any = None, pads: Any = None, strides: Any = None,
    output_padding: Any = None, output_shape: Any = None,
) -> Array:  # fmt: skip
    size = x.shape[2:]
    window = _window(size, w.shape[2:], strides, dilations, pads)
    extra = np.array(output_padding or [0] * len(size))
    if output_shape or auto_pad.startswith("SAME"):
        wanted = np.multiply(size, window["strides"])
        if output_shape:
            wanted = output_shape[-len(size) :]
        full = np.subtract(size, 1) * window["strides"] + _spans(w.shape[2:], window["dilations"])
        totals = full + extra - wanted
        window["paddings"] = tuple(halves(max(int(t), 0), auto_pad == "SAME_UPPER") for t in totals)
        extra -= np.minimum(totals, 0)
    supported((extra < window["strides"]).all(), "output_padding of a stride or more")
    return windowed(
        "conv{}d_transpose", x, w, b, groups=group, output_padding=known(extra), **window
    )


def _pool(kind: str, x: Array, kernel: Any, window: dict[str, Any], **attrs: Any) -> Array:
    spans = _spans(kernel, window["dilations"])
    supported(all(max(p) < n for p, n in zip(window["paddings"], spans)), "pads of a whole window")
    if kind == "avg":
        supported(max(window.pop("dilations")) == 1, "dilations")
    return windowed(kind + "_pool{}d", x, kernel_size=tuple(kernel), **window, **attrs)


@rule("MaxPool")
def _max_pool(
    x: Array, *, kernel_shape: Any, auto_pad: str = "NOTSET", ceil_mode: int = 0,
    dilations: Any = None, pads: Any = None, strides: Any = None, storage_order: int = 0,
) -> Array:  # fmt: skip
    window = _window(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    return _pool("max", x, kernel_shape, window, ceil_mode=bool(ceil_mode))


@rule("AveragePool")
def _average_pool(
    x: Array, *, kernel_shape: Any, auto_pad: str = "NOTSET", ceil_mode: int = 0,
    dilations: Any = None, pads: Any = None, strides: Any = None, count_include_pad: int = 0,
) -> Array:  # fmt: skip
    window = _window(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    options = {"ceil_mode": bool(ceil_mode), "exclusive": not count_include_pad}
    return _pool("avg", x, kernel_shape, window, **options)


@rule("LpPool")
def _lp_pool(
    x: Array, *, kernel_shape: Any, auto_pad: str = "NOTSET", ceil_mode: int = 0,
    dilations: Any = None, pads: Any = None, strides: Any = None, p: int = 2,
) -> Array:  # fmt: skip
    supported(not ceil_mode, "ceil_mode")
    window = _window(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    columns = ops.unfold(abs(x) ** p, kernel_size=tuple(kernel_shape), **window)
    return ops.sum(columns, axis=2) ** (1 / p)


@rule("Col2Im")
def _col2im(
    x: Array, image: Array, block: Array, dilations: Any = None, pads: Any = None,
    strides: Any = None,
) -> Array:  # fmt: skip
    size, kernel = known(image), known(block)
    window = _window(size, kernel, strides, dilations, pads)
    room = np.add(size, np.sum(window["paddings"], 1)) - _spans(kernel, window["dilations"])
    shape = (x.shape[0], -1, int(np.prod(kernel)), *known(room // window["strides"] + 1))
    return ops.fold(reshape(x, shape), size=size, kernel_size=kernel, **window)


@rule("LRN")
def _lrn(x: Array, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Array:
    squares = reshape(ops.square(widened(x)), (x.shape[0], 1, x.shape[1], -1))
    window = {"kernel_size": (size, 1), "strides": 1, "paddings": (halves(size - 1, True), (0, 0))}
    mean = reshape(ops.avg_pool2d(squares, exclusive=False, **window), x.shape)
    return cast(widened(x) / ops.scale(mean, scale=alpha, bias=bias) ** beta, x.dtype)


@rule("GlobalAveragePool")
def _global_average_pool(x: Array) -> Array:
    return ops.mean(x, **_spatial(x))


@rule("GlobalMaxPool")
def _global_max_pool(x: Array) -> Array:
    return ops.max(x, **_spatial(x))


@rule("GlobalLpPool")
def _global_lp_pool(x: Array, p: int = 2) -> Array:
    return ops.sum(abs(x) ** p, **_spatial(x)) ** (1 / p)
