"""The convolution, deconvolution, pooling and resampling primitives."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from opharness import Unsupported
from opharness.devices.onednn import _binding as dnnl
from opharness.devices.onednn.movement import interior, pad
from opharness.devices.onednn.primitives import (
    any_layout,
    copy,
    create,
    describe,
    run,
    slow,
    workspace,
)
from opharness.devices.onednn.table import EVERY, kernel
from opharness.devices.onednn.tensor import empty, view
from opharness.dtypes import Array

BLOCK = 16 if "avx512" in dnnl.isa() else 8
"""The channels in a block of the layout nChw16c or nChw8c: those in one vector register."""


def _images(x: Array, y: Array) -> tuple[Any, Any]:
    """The layouts in which a convolution reads x and writes y."""
    if x.flags.c_contiguous:
        if min(x.shape[1], y.shape[1]) < BLOCK // 2:
            return x, describe(y)
        tag = getattr(dnnl, f"{'aBcde'[: x.ndim]}{BLOCK}b")
        return describe(x, tag), describe(y, tag)
    channels_last = np.moveaxis(x, 1, -1).flags.c_contiguous
    return x if channels_last else any_layout(x), any_layout(y)


@dataclass(frozen=True)
class Convolution:
    kind: str
    strides: Any
    paddings: Any
    dilations: Any
    groups: int
    output_padding: Any = None
    """oneDNN reads it off the shape of the output."""

    def filters(self, weight: Array) -> Array:
        """A view as ([groups,] outputs, inputs, *kernel)."""
        weight = view(weight, (self.groups, len(weight) // self.groups, *weight.shape[1:]))
        weight = weight.swapaxes(1, 2) if self.kind == "deconvolution" else weight
        return weight if self.groups > 1 else weight[0]

    def create(self, direction: str, tensors: tuple[Array, ...], mode_or_hint: Any) -> Any:
        """For (x, weight, bias, y): a forward primitive in a mode, or a backward one for a hint."""
        x, weight, bias, y = tensors
        algorithm = getattr(dnnl, f"{self.kind}_direct")
        window = self.strides, [n - 1 for n in self.dilations], *zip(*self.paddings)
        parameters = [any_layout(weight)]
        if direction != "backward_data":
            parameters.append(bias)
        for src, dst in (_images(x, y), (any_layout(x), any_layout(y))):
            terms = [algorithm, src, *parameters, dst, *window]
            terms = [mode_or_hint, *terms] if direction == "forward" else [*terms, mode_or_hint]
            with suppress(Unsupported):
                if not slow(primitive := create(f"{self.kind}_{direction}", *terms), *tensors):
                    return primitive
        return create(f"{self.kind}_{direction}", *terms)


def _convolve(kind: str, x: Array, weight: Array, bias: Array, out: Array, **attrs: Any) -> None:
    conv = Convolution(kind, **attrs)
    weight = conv.filters(weight)
    forward = conv.create("forward", (x, weight, bias, out), dnnl.forward_inference)
    run(forward, src=x, weights=weight, bias=bias, dst=out)


def _convolve_grad(
    kind: str, g: Array, x: Array, weight: Array, bias: Array, out: Any, **attrs: Any
) -> None:
    conv = Convolution(kind, **attrs)
    weight = conv.filters(weight)
    tensors = x, weight, bias, g
    forward = conv.create("forward", tensors, dnnl.forward_training)
    run(conv.create("backward_data", tensors, forward), diff_dst=g, weights=weight, diff_src=out[0])
    gradients = {"diff_weights": conv.filters(out[1]), "diff_bias": out[2]}
    run(conv.create("backward_weights", tensors, forward), src=x, diff_dst=g, **gradients)


for _kind, _name in {"convolution": "conv{}d", "deconvolution": "conv{}d_transpose"}.items():
    for _op in map(_name.format, (2, 3)):
        kernel(_op)(partial(_convolve, _kind))
        kernel(f"{_op}_grad")(partial(_convolve_grad, _kind))


def _pool_window(
    x: Array, y: Array, kernel_size: Any, strides: Any, paddings: Any, dilations: Any = None
) -> tuple[Any, ...]:
    """As oneDNN takes it. The padding after each axis reaches the end of the last window."""
    gaps = [n - 1 for n in dilations or [1] * len(strides)]
    axes = zip(x.shape[2:], y.shape[2:], kernel_size, strides, gaps, paddings)
    after = [max(b, (m - 1) * s + k + (k - 1) * gap - n - a) for n, m, k, s, gap, (a, b) in axes]
    return strides, kernel_size, gaps, [before for before, _ in paddings], after


def _pool(algorithm: int, x: Array, out: Array, window: Any) -> None:
    forward = create(
        "pooling_forward", dnnl.forward_inference, algorithm, x, any_layout(out), *window
    )
    run(forward, src=x, dst=out)


def _pool_grad(algorithm: int, g: Array, x: Array, dx: Array, window: Any) -> None:
    forward = create("pooling_forward", dnnl.forward_training, algorithm, x, any_layout(g), *window)
    if winners := workspace(forward):
        run(forward, src=x, dst=empty(g.shape, g.dtype), workspace=winners)
    images = forward.desc(dnnl.ARG_SRC), forward.desc(dnnl.ARG_DST)
    backward = create("pooling_backward", algorithm, *images, *window, forward)
    run(backward, diff_dst=g, diff_src=dx, workspace=winners)


@kernel("max_pool2d", "max_pool3d", dtypes=EVERY)
def max_pool(x: Array, out: Array, ceil_mode: bool, **attrs: Any) -> None:
    _pool(dnnl.pooling_max, x, out, _pool_window(x, out, **attrs))


@kernel("max_pool2d_grad", "max_pool3d_grad")
def max_pool_grad(g: Array, x: Array, out: Any, ceil_mode: bool, **attrs: Any) -> None:
    _pool_grad(dnnl.pooling_max, g, x, out[0], _pool_window(x, g, **attrs))


def _averaging(
    x: Array, y: Array, paddings: Any, exclusive: bool, ceil_mode: bool, **attrs: Any
) -> tuple[int, Array, Any]:
    """The algorithm, its input and its window.

    oneDNN counts all of the padding or none. To count all but what `ceil_mode` adds, the
    padding becomes part of the input.
    """
    window = _pool_window(x, y, paddings=paddings, **attrs)
    if exclusive:
        return dnnl.pooling_avg_exclude_padding, x, window
    if window[-1] == [after for _, after in paddings]:
        return dnnl.pooling_avg_include_padding, x, window
    padded = empty((*x.shape[:2], *(n + sum(p) for n, p in zip(x.shape[2:], paddings))), x.dtype)
    pad(x, padded, ((0, 0), (0, 0), *paddings))
    return _averaging(padded, y, [(0, 0)] * len(paddings), True, ceil_mode, **attrs)


@kernel("avg_pool2d", "avg_pool3d")
def avg_pool(x: Array, out: Array, **attrs: Any) -> None:
    algorithm, padded, window = _averaging(x, out, **attrs)
    _pool(algorithm, padded, out, window)


@kernel("avg_pool2d_grad", "avg_pool3d_grad")
def avg_pool_grad(g: Array, x: Array, out: Any, **attrs: Any) -> None:
    algorithm, padded, window = _averaging(x, g, **attrs)
    _pool_grad(algorithm, g, padded, out[0] if padded is x else padded, window)
    if padded is not x:
        copy(interior(padded, ((0, 0), (0, 0), *attrs["paddings"])), out[0])


def _resampling(x: Array, y: Array, mode: str, align_corners: bool, size: Any) -> tuple[int, Any]:
    """The algorithm and the forward primitive. oneDNN samples at pixel centres only."""
    sizes = list(zip(x.shape[2:], size))
    differs = (i * n // m != (2 * i + 1) * n // (2 * m) for n, m in sizes for i in range(m))
    if mode == "nearest" and any(differs):
        raise Unsupported("oneDNN takes the pixel nearest to a centre, not to a corner")
    if align_corners and any(n not in (1, m) for n, m in sizes):
        raise Unsupported("oneDNN's resampling cannot align corners")
    algorithm = getattr(dnnl, f"resampling_{mode}")
    forward = create("resampling_forward", dnnl.forward_training, algorithm, x, any_layout(y))
    return algorithm, forward


@kernel("interpolate")
def interpolate(x: Array, out: Array, **attrs: Any) -> None:
    run(_resampling(x, out, **attrs)[1], src=x, dst=out)


@kernel("interpolate_grad")
def interpolate_grad(g: Array, x: Array, out: Any, **attrs: Any) -> None:
    algorithm, forward = _resampling(x, g, **attrs)
    run(create("resampling_backward", algorithm, out[0], g, forward), diff_dst=g, diff_src=out[0])
