"""The programs that many kernels are made of: copy, fill, map, and map then sum."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opharness.devices.xpu.cores import Cores
from opharness.devices.xpu.tensor import Tensor
from opharness.dtypes import Array, DType

Kernel = Callable[..., Any]
Formula = Callable[..., Array]
"""A function of tiles, for use inside a program."""


def like(x: Tensor, dtype: DType | None = None) -> Tensor:
    return x.device.empty(x.shape, dtype or x.dtype)


def copy(x: Tensor, y: Tensor | None = None) -> Tensor:
    """Copy x into y, converting it to that dtype. By default y is a new, contiguous tensor."""
    y = like(x) if y is None else y
    x.device.launch(lambda cores: cores.store(y, cores.load(x, raw=True), flush=False))
    return y


def fill(y: Tensor, value: float) -> Tensor:
    copy(y.device.upload(np.array(value).astype(y.dtype)).broadcast_to(y.shape), y)
    return y


def pointwise(
    function: Formula, *inputs: Tensor, dtype: DType | None = None, exact: bool = False
) -> Tensor:
    """A function of broadcast inputs. An `exact` one only selects, so nothing is flushed."""
    first = inputs[0]
    shape = np.broadcast_shapes(*(x.shape for x in inputs)) if inputs[1:] else first.shape
    y = first.device.empty(shape, dtype or first.dtype)

    def program(cores: Cores) -> None:
        tiles = function(*(cores.load(x.broadcast_to(shape)) for x in inputs))
        cores.store(y, tiles, flush=not exact)

    y.device.launch(program)
    return y


def axes_last(ndim: int, axes: Sequence[int]) -> tuple[int, ...]:
    """The order of axes in which these make up a row."""
    return (*(axis for axis in range(ndim) if axis not in axes), *axes)


def repeated_axes(shape: Sequence[int], full: Sequence[int]) -> list[int]:
    """The axes of `full` along which a tensor of this shape is broadcast."""
    padded = (1,) * (len(full) - len(shape)) + tuple(shape)
    return [axis for axis, (n, m) in enumerate(zip(padded, full)) if n != m]


def unchanged(tiles: Array) -> Array:
    return tiles


def sum_like(
    x: Tensor, function: Formula, g: Tensor, *others: Tensor, exact: bool = False
) -> Tensor:
    """The gradient of x: `function(g, *others)`, summed over the axes where x was broadcast."""
    axes = repeated_axes(x.shape, g.shape)
    if not axes:
        return pointwise(function, g, *others, dtype=x.dtype, exact=exact).reshape(x.shape)
    order, rows = axes_last(g.ndim, axes), g.ndim - len(axes)
    views = [t.broadcast_to(g.shape).transpose(order) for t in (g, *others)]
    dx, shape = like(x), views[0].shape

    def program(cores: Cores) -> None:
        terms = function(*(cores.load(view, rows) for view in views))
        cores.mask(terms, math.prod(shape[rows:]))
        cores.store(dx.reshape(shape[:rows]), cores.sum(terms))

    x.device.launch(program)
    return dx
