"""Kernels over sliding windows, one tap at a time: convolution and pooling."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from opharness.devices.array_kernels.table import Array, Shape, Xp, check, kernel


class Slide:
    """Where each tap of a kernel lies in the padded image, at every position."""

    def __init__(
        self,
        size: Shape,
        kernel_size: Shape,
        strides: Shape,
        paddings: Any,
        dilations: Shape | None = None,
        ceil_mode: bool = False,
    ) -> None:
        self.size, self.kernel_size, self.strides = size, kernel_size, strides
        self.dilations = dilations or (1,) * len(size)
        self.starts = [before for before, _ in paddings]
        self.positions, self.padded = [], []
        axes = zip(size, kernel_size, strides, paddings, self.dilations, strict=True)
        for n, k, s, (a, b), d in axes:
            room = n + a + b - d * (k - 1) - 1
            check(s > 0 and room >= 0, "the window does not fit")
            count = room // s + 1
            if ceil_mode and room % s and count * s < n + a:
                count += 1
            self.positions.append(count)
            self.padded.append(n + a + b + s)

    def canvas(self, xp: Xp, like: Array, value: float = 0) -> Array:
        return xp.full((*like.shape[:2], *self.padded), value, like.dtype)

    def inner(self, canvas: Array) -> Array:
        return canvas[(..., *(slice(a, a + n) for a, n in zip(self.starts, self.size)))]

    def taps(self, canvas: Array) -> Iterator[Array]:
        for tap in itertools.product(*map(range, self.kernel_size)):
            steps = zip(tap, self.dilations, self.positions, self.strides)
            yield canvas[(..., *(slice(t * d, t * d + n * s, s) for t, d, n, s in steps))]

    def gathered(self, xp: Xp, x: Array, value: float = 0) -> Array:
        """(N, C, taps, *positions)."""
        canvas = self.canvas(xp, x, value)
        self.inner(canvas)[...] = x
        return xp.stack(list(self.taps(canvas)), 2)

    def scattered(self, xp: Xp, columns: Array) -> Array:
        """The adjoint of `gathered`."""
        taps = math.prod(self.kernel_size)
        check(columns.shape[2:] == (taps, *self.positions), "the columns do not fit")
        canvas = self.canvas(xp, columns)
        for i, tap in enumerate(self.taps(canvas)):
            tap += columns[:, :, i]
        return self.inner(canvas)


@kernel("unfold")
def unfold(xp: Xp, x: Array, value: float, **window: Any) -> Array:
    return Slide(x.shape[2:], **window).gathered(xp, x, value)


@kernel("unfold_grad")
def unfold_grad(xp: Xp, g: Array, x: Array, value: float, **window: Any) -> Array:
    return Slide(x.shape[2:], **window).scattered(xp, g)


@kernel("fold")
def fold(xp: Xp, x: Array, **window: Any) -> Array:
    return Slide(**window).scattered(xp, x)


@kernel("fold_grad")
def fold_grad(xp: Xp, g: Array, x: Array, **window: Any) -> Array:
    return Slide(**window).gathered(xp, g)


def _matrices(x: Array, groups: int, rank: int) -> Array:
    """(N, ..., *positions) as (N, groups, rows, positions)."""
    check(groups > 0 and x.shape[1] % groups == 0, "groups do not divide the channels")
    rows, positions = math.prod(x.shape[1:-rank]) // groups, math.prod(x.shape[-rank:])
    return x.reshape(len(x), groups, rows, positions)


def _biased(y: Array, bias: Array) -> Array:
    return y if bias is None else y + bias.reshape(y.shape[1], *(1,) * (y.ndim - 2))


def _correlate(xp: Xp, slide: Slide, x: Array, weight: Array, groups: int) -> Array:
    columns = _matrices(slide.gathered(xp, x), groups, x.ndim - 2)
    y = weight.reshape(groups, len(weight) // groups, -1) @ columns
    return y.reshape(len(x), len(weight), *slide.positions)


def _spread(xp: Xp, slide: Slide, y: Array, weight: Array, groups: int) -> Array:
    rows = _matrices(y, groups, y.ndim - 2)
    columns = weight.reshape(groups, len(weight) // groups, -1).swapaxes(1, 2) @ rows
    shape = (len(y), groups * weight.shape[1], math.prod(weight.shape[2:]), *y.shape[2:])
    return slide.scattered(xp, columns.reshape(shape))


def _weight_grad(xp: Xp, slide: Slide, x: Array, y: Array, weight: Array, groups: int) -> Array:
    columns, rows = (_matrices(t, groups, x.ndim - 2) for t in (slide.gathered(xp, x), y))
    return (rows @ columns.swapaxes(2, 3)).sum(0).reshape(weight.shape)


def _bias_grad(g: Array, bias: Array) -> Array:
    return None if bias is None else g.sum((0, *range(2, g.ndim)))


@kernel("conv2d", "conv3d")
def conv(xp: Xp, x: Array, weight: Array, bias: Array, groups: int, **window: Any) -> Array:
    slide = Slide(x.shape[2:], weight.shape[2:], **window)
    return _biased(_correlate(xp, slide, x, weight, groups), bias)


@kernel("conv2d_grad", "conv3d_grad")
def conv_grad(
    xp: Xp, g: Array, x: Array, weight: Array, bias: Array, groups: int, **window: Any
) -> tuple[Array, ...]:
    slide = Slide(x.shape[2:], weight.shape[2:], **window)
    return (
        _spread(xp, slide, g, weight, groups),
        _weight_grad(xp, slide, x, g, weight, groups),
        _bias_grad(g, bias),
    )


@kernel("conv2d_transpose", "conv3d_transpose")
def conv_transpose(
    xp: Xp,
    x: Array,
    weight: Array,
    bias: Array,
    groups: int,
    output_padding: Shape,
    strides: Shape,
    paddings: Any,
    dilations: Shape,
) -> Array:
    axes = zip(
        x.shape[2:], weight.shape[2:], strides, paddings, dilations, output_padding, strict=True
    )
    size = tuple(
        (n - 1) * s + d * (k - 1) + 1 - a - b + extra for n, k, s, (a, b), d, extra in axes
    )
    check(min(size) > 0, "the padding leaves no output")
    slide = Slide(size, weight.shape[2:], strides, paddings, dilations)
    return _biased(_spread(xp, slide, x, weight, groups), bias)


@kernel("conv2d_transpose_grad", "conv3d_transpose_grad")
def conv_transpose_grad(
    xp: Xp,
    g: Array,
    x: Array,
    weight: Array,
    bias: Array,
    groups: int,
    output_padding: Shape,
    **window: Any,
) -> tuple[Array, ...]:
    slide = Slide(g.shape[2:], weight.shape[2:], **window)
    return (
        _correlate(xp, slide, g, weight, groups),
        _weight_grad(xp, slide, g, x, weight, groups),
        _bias_grad(g, bias),
    )


@kernel("max_pool2d", "max_pool3d")
def max_pool(xp: Xp, x: Array, **window: Any) -> Array:
    lowest = -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    return Slide(x.shape[2:], **window).gathered(xp, x, lowest).max(2)


@kernel("max_pool2d_grad", "max_pool3d_grad")
def max_pool_grad(xp: Xp, g: Array, x: Array, **window: Any) -> Array:
    slide = Slide(x.shape[2:], **window)
    columns = slide.gathered(xp, x, -math.inf)
    taps = xp.arange(columns.shape[2]).reshape(-1, *(1,) * (x.ndim - 2))
    return slide.scattered(xp, xp.where(taps == columns.argmax(2)[:, :, None], g[:, :, None], 0))


def _divisors(xp: Xp, slide: Slide, x: Array, paddings: Any, exclusive: bool) -> Array:
    """How many counted elements each window has: a product over the axes."""
    counts = xp.ones((), x.dtype)
    axes = zip(slide.size, slide.kernel_size, slide.strides, paddings, slide.positions)
    for n, k, s, (a, b), m in axes:
        low, high = (a, a + n) if exclusive else (0, a + n + b)
        first = xp.arange(m) * s
        inside = xp.minimum(first + k, high) - xp.maximum(first, low)
        counts = counts[..., None] * inside.astype(x.dtype)
    return counts


@kernel("avg_pool2d", "avg_pool3d")
def avg_pool(xp: Xp, x: Array, exclusive: bool, **window: Any) -> Array:
    slide = Slide(x.shape[2:], **window)
    return slide.gathered(xp, x).sum(2) / _divisors(xp, slide, x, window["paddings"], exclusive)


@kernel("avg_pool2d_grad", "avg_pool3d_grad")
def avg_pool_grad(xp: Xp, g: Array, x: Array, exclusive: bool, **window: Any) -> Array:
    slide = Slide(x.shape[2:], **window)
    share = (g / _divisors(xp, slide, x, window["paddings"], exclusive))[:, :, None]
    shape = (*g.shape[:2], math.prod(slide.kernel_size), *g.shape[2:])
    return slide.scattered(xp, xp.broadcast_to(share, shape))
