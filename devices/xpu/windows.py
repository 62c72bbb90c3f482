"""Convolution and pooling. A strided view of the padded image lays each window out as a row."""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from opharness.devices.xpu.cores import FLOAT32, Cores
from opharness.devices.xpu.patterns import Kernel, copy, fill, like, pointwise, sum_like, unchanged
from opharness.devices.xpu.products import contract
from opharness.devices.xpu.reductions import neutral, shared_by_ties
from opharness.devices.xpu.tensor import Shape, Tensor
from opharness.dtypes import Array, DType


@dataclass(frozen=True)
class Sweep:
    """How a window moves along one axis."""

    length: int
    taps: int
    stride: int
    before: int
    after: int
    dilation: int
    ceil_mode: bool

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def stops(self) -> int:
        steps, rest = divmod(self.before + self.length + self.after - self.span, self.stride)
        partial = self.ceil_mode and rest and (steps + 1) * self.stride < self.before + self.length
        return steps + 1 + bool(partial)

    @property
    def padded(self) -> int:
        return max((self.stops - 1) * self.stride + self.span, self.before + self.length)

    def counts(self, exclusive: bool) -> Array:
        """The taps of each window that an average counts."""
        spots = np.arange(self.stops)[:, None] * self.stride + np.arange(self.taps) - self.before
        low, high = (0, self.length) if exclusive else (-self.before, self.length + self.after)
        return ((low <= spots) & (spots < high)).sum(1, dtype=FLOAT32)


class Windows:
    """The windows over an image of shape (N, C, *size)."""

    def __init__(
        self,
        x: Tensor,
        kernel_size: Shape,
        strides: Shape,
        paddings: Any,
        dilations: Shape | None = None,
        ceil_mode: bool = False,
    ) -> None:
        self.x, self.rank = x, len(kernel_size)
        axes = zip(x.shape[2:], kernel_size, strides, paddings, dilations or (1,) * self.rank)
        self.sweeps = [Sweep(n, k, s, a, b, d, ceil_mode) for n, k, s, (a, b), d in axes]
        self.shape = (*x.shape[:2], *(sweep.stops for sweep in self.sweeps))
        self.padded = (*x.shape[:2], *(sweep.padded for sweep in self.sweeps))
        self.inside = (..., *(slice(s.before, s.before + s.length) for s in self.sweeps))

    def _canvas(self, dtype: DType, value: float) -> Tensor:
        return fill(self.x.device.empty(self.padded, dtype), value)

    def _over(self, canvas: Tensor) -> Tensor:
        """A view of shape (N, C, *stops, *taps)."""
        steps = list(zip(canvas.strides[2:], self.sweeps))
        return canvas.view(
            (*self.shape, *(sweep.taps for sweep in self.sweeps)),
            (
                *canvas.strides[:2],
                *(step * sweep.stride for step, sweep in steps),
                *(step * sweep.dilation for step, sweep in steps),
            ),
        )

    def of_image(self, padding: float = 0) -> Tensor:
        if self.padded == self.x.shape:
            return self._over(self.x)
        canvas = self._canvas(self.x.dtype, padding)
        copy(self.x, canvas[self.inside])
        return self._over(canvas)

    def image_of(self, windows: Tensor) -> Tensor:
        """Add up what the windows hold for each element of the image."""
        canvas = self._canvas(FLOAT32, 0)
        self.x.device.launch(
            lambda cores: cores.atomic_add(self._over(canvas), cores.load(windows))
        )
        return pointwise(unchanged, canvas[self.inside], dtype=self.x.dtype)


def _grouped(x: Tensor, axis: int, groups: int) -> Tensor:
    return x.reshape((*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]))


def _axes(rank: int) -> tuple[range, range]:
    """Where the stops and the taps are in grouped windows: (N, groups, channels, *stops, *taps)."""
    return range(3, 3 + rank), range(3 + rank, 3 + 2 * rank)


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, **attrs: Any) -> Tensor:
    windows = Windows(x, weight.shape[2:], **attrs)
    stops, taps = _axes(windows.rank)
    y = x.device.empty((x.shape[0], weight.shape[0], *windows.shape[2:]), x.dtype)
    patches = _grouped(windows.of_image(), 1, groups).transpose((0, 1, *stops, 2, *taps))
    shift = None if bias is None else _grouped(bias, 0, groups)[None]
    filters = _grouped(weight, 0, groups)[None]
    contract(_grouped(y, 1, groups), filters, patches, 2, windows.rank + 1, shift)
    return y


def conv_grad(
    g: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, **attrs: Any
) -> tuple[Tensor | None, ...]:
    windows = Windows(x, weight.shape[2:], **attrs)
    stops, taps = _axes(windows.rank)
    responses, dweight = _grouped(g, 1, groups), like(weight)
    contract(
        _grouped(dweight, 0, groups),
        responses.transpose((1, 2, 0, *stops)),
        _grouped(windows.of_image(), 1, groups).transpose((1, 2, *taps, 0, *stops)),
        1,
        windows.rank + 1,
    )
    shares = x.device.empty((*windows.shape, *weight.shape[2:]), FLOAT32)
    contract(
        _grouped(shares, 1, groups).transpose((0, 1, *stops, 2, *taps)),
        responses.transpose((0, 1, *stops, 2)),
        _grouped(weight, 0, groups).transpose((0, *range(2, weight.ndim + 1), 1))[None],
        2,
    )
    dbias = None
    if bias is not None:
        lined_up = bias[(..., *(None,) * windows.rank)]
        dbias = sum_like(lined_up, unchanged, g, exact=True).reshape(bias.shape)
    return windows.image_of(shares), dweight, dbias


def max_pool(x: Tensor, **attrs: Any) -> Tensor:
    windows, lowest = Windows(x, **attrs), neutral(x.dtype, -math.inf)
    y, rows = x.device.empty(windows.shape, x.dtype), windows.of_image(lowest)
    x.device.launch(
        lambda cores: cores.store(y, cores.max(cores.load(rows, x.ndim, lowest)), flush=False)
    )
    return y


def max_pool_grad(g: Tensor, x: Tensor, **attrs: Any) -> tuple[Tensor]:
    windows = Windows(x, **attrs)
    rows = windows.of_image(-math.inf)
    shares = like(rows, FLOAT32)

    def program(cores: Cores) -> None:
        tiles, n = cores.load(rows, x.ndim, -math.inf), math.prod(rows.shape[x.ndim :])
        cores.store(shares, shared_by_ties(cores, cores.scalars(g), tiles, n, cores.max(tiles)))

    x.device.launch(program)
    return (windows.image_of(shares),)


def _divisors(windows: Windows, exclusive: bool) -> Tensor:
    counts = reduce(np.multiply.outer, (sweep.counts(exclusive) for sweep in windows.sweeps))
    return windows.x.device.upload(counts)


def avg_pool(x: Tensor, exclusive: bool, **attrs: Any) -> Tensor:
    windows = Windows(x, **attrs)
    y, rows = x.device.empty(windows.shape, x.dtype), windows.of_image()
    divisors = _divisors(windows, exclusive)
    x.device.launch(
        lambda cores: cores.store(y, cores.sum(cores.load(rows, x.ndim)) / cores.scalars(divisors))
    )
    return y


def avg_pool_grad(g: Tensor, x: Tensor, exclusive: bool, **attrs: Any) -> tuple[Tensor]:
    windows = Windows(x, **attrs)
    shares = pointwise(np.divide, g, _divisors(windows, exclusive), dtype=FLOAT32)
    each_tap = shares[(..., *(None,) * windows.rank)]
    return (windows.image_of(each_tap.broadcast_to((*g.shape, *attrs["kernel_size"]))),)


KERNELS: dict[str, Kernel] = {}
for _rank in ("2d", "3d"):
    KERNELS |= {
        f"conv{_rank}": conv,
        f"conv{_rank}_grad": conv_grad,
        f"max_pool{_rank}": max_pool,
        f"max_pool{_rank}_grad": max_pool_grad,
        f"avg_pool{_rank}": avg_pool,
        f"avg_pool{_rank}_grad": avg_pool_grad,
    }
