"""Normalisations of rows: layer, RMS and L2."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opharness import ops
from opharness.cases.draw import Draw, Shape, Strategy, Tensor
from opharness.cases.invalid import bad_axis, bad_shape
from opharness.cases.shapes import MOMENTS, NONFINITE, PLANE, along_axis
from opharness.declare import declare
from opharness.dtypes import Array
from opharness.ops.norm import (
    BAD_PARAMETERS,
    EPSILONS,
    affine,
    backward,
    moments,
    normalised,
    statistics,
)
from opharness.ops.products import optional, parameter
from opharness.ops.reduction import count
from opharness.tracing.sums import Axes
from opharness.tracing.symbol import stored


def _rows(d: Draw, rows: int, columns: int) -> tuple[Tensor, Tensor | None]:
    """x, normalised over its last axes, and a scale."""
    pinned = d.attrs.get("begin_norm_axis")
    from_front = pinned is not None and pinned >= 0
    front = d.split("rows", rows, pinned or 0) if from_front else d.dims("rows", rows)
    rank = -pinned if pinned and pinned < 0 else d.pick("rank", (1, 1, 1, 2, 3))
    back = d.split("columns", columns, rank)
    d.axis("begin_norm_axis", len(front), len(front + back))
    d.attr("epsilon", EPSILONS)
    x = Tensor(front + back, tuple(range(len(front), len(front + back))))
    return x, optional(d, "scale", parameter(*back))


def _rows_and_bias(d: Draw, rows: int, columns: int) -> tuple[Tensor | None, ...]:
    x, scale = _rows(d, rows, columns)
    return x, scale, optional(d, "bias", parameter(*x.shape[x.axes[0] :]))


def _over_rows(build: Any, effort: int) -> Strategy:
    models = ((128, 768), (64, 1024), (16, 4096), (197, 384), (8, 5120), (512, 96), (4, 12288),
              (1031, 128), (5, 4096), (6, 2048))  # fmt: skip
    return Strategy(
        build, PLANE, MOMENTS, NONFINITE, effort=effort, models=models, nonempty=("columns",)
    )


def _last_axes(x: Array, begin: int) -> Axes:
    return tuple(range(normalize_axis_index(begin, x.ndim), x.ndim))


def _layer_norm(x: Array, scale: Array, bias: Array, epsilon: float, begin_norm_axis: int) -> Array:
    mean, variance = statistics(x, _last_axes(x, begin_norm_axis))
    return normalised(x, mean, ops.rsqrt(variance + epsilon), scale, bias)


def _layer_norm_grad(
    g: Array, x: Array, scale: Array, bias: Array, epsilon: float, begin_norm_axis: int
) -> tuple[Array, ...]:
    axes = _last_axes(x, begin_norm_axis)
    mean, variance = statistics(x, axes)
    return backward(g, x, mean, ops.rsqrt(variance + epsilon), scale, axes, tuple(range(axes[0])))


@declare(
    _over_rows(_rows_and_bias, 900),
    grad=_layer_norm_grad,
    decomposition=_layer_norm,
    keeps_shape=True,
    invalid=(bad_axis("begin_norm_axis"), *BAD_PARAMETERS),
)
def layer_norm(
    x: Array,
    scale: Array = None,
    bias: Array = None,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = -1,
) -> Array:
    """Over `x.shape[begin_norm_axis:]`, which is the shape of `scale` and `bias`."""
    mean, variance = moments(x, _last_axes(x, begin_norm_axis))
    shape = x.shape[begin_norm_axis:]
    return affine((x - mean) / np.sqrt(variance + epsilon), scale, bias, shape, shape)


def _rms_norm(x: Array, scale: Array, epsilon: float, begin_norm_axis: int) -> Array:
    power = ops.mean(x * x, axis=_last_axes(x, begin_norm_axis), keepdims=True)
    y = x * stored(ops.rsqrt(power + epsilon))
    return y if scale is None else stored(y) * scale


@declare(
    _over_rows(_rows, 300),
    decomposition=_rms_norm,
    keeps_shape=True,
    wrt=("x", "scale"),
    invalid=(bad_axis("begin_norm_axis"), bad_shape("scale")),
)
def rms_norm(
    x: Array, scale: Array = None, *, epsilon: float = 1e-6, begin_norm_axis: int = -1
) -> Array:
    """`x / sqrt(mean(x * x) + epsilon) * scale`, over `x.shape[begin_norm_axis:]`."""
    axes, shape = _last_axes(x, begin_norm_axis), x.shape[begin_norm_axis:]
    power = np.square(x).sum(axes, keepdims=True) / np.float64(count(x, axes))
    return affine(x / np.sqrt(power + epsilon), scale, None, shape, shape)


def _vectors(d: Draw, shape: Shape, axis: int) -> tuple[Tensor]:
    d.attr("epsilon", (1e-12, 1e-6, 0.3))
    return (Tensor(shape, (axis,)),)


def _l2_normalize(x: Array, axis: int, epsilon: float) -> Array:
    return x / stored(ops.sqrt(ops.maximum(ops.sum(x * x, axis=axis, keepdims=True), epsilon**2)))


@declare(
    along_axis(
        _vectors,
        families=("normal", "ints", "small", "large", "spike", "zeros"),
        specials=("nan",),
        effort=300,
        models=(),
        cost=lambda **n: 3 * math.prod(n.values()),
    ),
    decomposition=_l2_normalize,
    keeps_shape=True,
    wrt=("x",),
    invalid=(bad_axis(),),
)
def l2_normalize(x: Array, *, axis: int = -1, epsilon: float = 1e-12) -> Array:
    """`x / max(norm(x), epsilon)`."""
    return x / np.maximum(np.linalg.norm(x, axis=axis, keepdims=True), epsilon)
