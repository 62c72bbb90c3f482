"""Convolutions and their transposes, channels second, in two and three dimensions."""

import math
from functools import partial
from typing import Any

import numpy as np

from opharness import ops
from opharness.cases.draw import ANY_SIZE, Draw, Shape, Strategy, Tensor
from opharness.cases.invalid import bad_attr, bad_shape
from opharness.cases.shapes import NONFINITE
from opharness.declare import Function, declare, require
from opharness.dtypes import Array
from opharness.ops.products import contracted, optional, parameter
from opharness.ops.windows import BAD_WINDOWS, Window, draw_window, spelled_out
from opharness.tracing import sums
from opharness.tracing.noise import Step


def _grouped(x: Array, groups: int) -> Array:
    """(N, C, ..., *positions) as (N, groups, the rest of a group, positions)."""
    return x.reshape(len(x), groups, x.shape[1] // groups, math.prod(x.shape[2:]))


def _with_bias(y: Array, bias: Array) -> Array:
    if bias is None:
        return y
    require(bias.shape == y.shape[1:2], "one bias for each output channel")
    return y + bias.reshape(-1, *(1,) * (y.ndim - 2))


def _filters(x: Array, weight: Array, groups: int, rank: int) -> Array:
    require(x.ndim == weight.ndim == rank + 2, f"x and weight must have rank {rank + 2}")
    require(groups > 0 and len(weight) % groups == 0, "groups must divide the channels")
    return weight.reshape(groups, len(weight) // groups, math.prod(weight.shape[1:]))


def _conv(
    x: Array,
    weight: Array,
    bias: Array = None,
    *,
    strides: Any = 1,
    paddings: Any = 0,
    dilations: Any = 1,
    groups: int = 1,
) -> Array:
    """Cross-correlation. `weight` is (output channels, input channels / groups, *kernel)."""
    filters = _filters(x, weight, groups, len(strides))
    require(x.shape[1] == weight.shape[1] * groups, "weight does not fit the channels of x")
    columns = Window(weight.shape[2:], strides, paddings, dilations).unfold(x)
    positions = columns.shape[3:]
    y = filters @ columns.reshape(len(x), groups, filters.shape[2], math.prod(positions))
    return _with_bias(y.reshape(len(x), len(weight), *positions), bias)


def _conv_transpose(
    x: Array,
    weight: Array,
    bias: Array = None,
    *,
    strides: Any = 1,
    paddings: Any = 0,
    dilations: Any = 1,
    groups: int = 1,
    output_padding: Any = 0,
) -> Array:
    """The adjoint. `weight` is (input channels, output channels / groups, *kernel)."""
    filters = _filters(x, weight, groups, len(strides))
    require(x.shape[1] == len(weight), "weight does not fit the channels of x")
    window = Window(weight.shape[2:], strides, paddings, dilations)
    require(
        all(0 <= e < s for e, s in zip(output_padding, strides)),
        "output_padding must be below the stride",
    )
    size = window.covered(x.shape[2:], output_padding)
    require(min(size) > 0, "the padding leaves no output")
    columns = filters.swapaxes(1, 2) @ _grouped(x, groups)
    shape = (len(x), weight.shape[1] * groups, math.prod(weight.shape[2:]), *x.shape[2:])
    return _with_bias(window.fold(columns.reshape(shape), size), bias)


def _weight_grad(image: Array, response: Array, weight: Array, groups: int, **window: Any) -> Array:
    columns = ops.unfold(image, kernel_size=weight.shape[2:], **window)
    shape = (image.shape[0], groups, math.prod(weight.shape[1:]), math.prod(response.shape[2:]))
    rows = ops.reshape(response, shape=(*shape[:2], weight.shape[0] // groups, shape[3]))
    return ops.reshape(
        contracted(rows, ops.reshape(columns, shape=shape), (groups,)), shape=weight.shape
    )


def _bias_grad(g: Array) -> Array:
    return ops.sum(g, axis=(0, *range(2, g.ndim)))


def _conv_grad(
    g: Array, x: Array, weight: Array, bias: Array, groups: int, **attrs: Any
) -> tuple[Array, ...]:
    window = Window(weight.shape[2:], **attrs)
    extra = tuple(room % s for room, s in zip(window.room(x.shape[2:]), window.strides))
    transpose = getattr(ops, f"conv{x.ndim - 2}d_transpose")
    dx = transpose(g, weight, groups=groups, output_padding=extra, **attrs)
    return dx, _weight_grad(x, g, weight, groups, **attrs), _bias_grad(g)


def _transpose_grad(
    g: Array, x: Array, weight: Array, bias: Array, output_padding: Shape, **attrs: Any
) -> tuple[Array, ...]:
    dx = getattr(ops, f"conv{x.ndim - 2}d")(g, weight, **attrs)
    return dx, _weight_grad(g, x, weight, **attrs), _bias_grad(g)


def _noise(step: Step) -> Array:
    x, weight, bias = step.inputs
    n = x.shape[1] // step.attrs["groups"] * math.prod(weight.shape[2:])
    shift = 0.0 if bias is None else bias.value.reshape(-1, *(1,) * (x.ndim - 2))
    bare = step.out - shift
    error = sums.products(
        step, partial(step.op.reference, **step.attrs), n, bare, integers_exact=bias is None
    )
    if bias is None:
        return error
    # The accumulator may start from the bias, or be stored before the bias is added.
    error = (
        error + np.abs(shift) * (2 * math.sqrt(n) * step.u) + bias.spread.reshape(np.shape(shift))
    )
    return error + np.abs(bare) * (step.precision.storage.roundoff / 2)


def _cases(rank: int, transposed: bool) -> Strategy:
    def build(d: Draw, batch: int, channels: int, filters: int, positions: int) -> tuple[Any, ...]:
        window, size = draw_window(
            d, rank, positions, heavy=cost(batch, channels, filters, positions) > 8000
        )
        groups = d.attr("groups", (1, 1, 1, 2, 3, channels))
        if groups == channels:  # depthwise
            filters = groups * d.pick("multiplier", (1, 1, 2))
        each_in, each_out = -(-channels // groups), -(-filters // groups)
        weight = Tensor(
            (groups * each_out, each_in, *window.kernel_size),
            families=("normal", "ints", "positive"),
        )
        shape, outputs = (batch, groups * each_in, *size), groups * each_out
        if transposed:
            d.attr(
                "output_padding", [tuple(r % s for r, s in zip(window.room(size), window.strides))]
            )
            shape, outputs = (batch, outputs, *window.positions(size)), shape[1]
        return Tensor(shape, (rank + 1,)), weight, optional(d, "bias", parameter(outputs))

    def cost(batch: int, channels: int, filters: int, positions: int) -> float:
        taps = 2 * rank**2
        return (
            batch * positions * (taps * channels + 2 * filters + taps * channels * filters / 100)
            + taps * channels * filters
        )

    return Strategy(
        build,
        {"batch": 64, "channels": 1024, "filters": 1024, "positions": ANY_SIZE},
        ("normal", "ints", "positive", "sparse", "small"),
        NONFINITE,
        cost=cost,
        effort=(900 if rank == 2 and not transposed else 300),
        models=((1, 3, 64, 3136), (2, 64, 64, 196), (1, 256, 64, 49)) if rank == 2 else (),
        often_one={"batch": 2},
        nonempty=("channels", "filters", "positions"),
    )


def _declare(name: str, rank: int, reference: Function, grad: Function) -> None:
    declare(
        _cases(rank, reference is _conv_transpose),
        name=name,
        grad=grad,
        noise=_noise,
        canonical=partial(spelled_out, rank=rank),
        invalid=(*BAD_WINDOWS, bad_attr("groups", 0, 11), bad_shape("x", 1), bad_shape("bias")),
    )(reference)


for _rank in (2, 3):
    _declare(f"conv{_rank}d", _rank, _conv, _conv_grad)
    _declare(f"conv{_rank}d_transpose", _rank, _conv_transpose, _transpose_grad)
