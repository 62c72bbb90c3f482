"""Layer, group and batch norm. An `affine` turns `x` and its statistics into the output."""

import math
from functools import partial
from typing import Any

import numpy as np

from benchmarks.sound.arithmetic import (
    Array,
    Axis,
    Kernel,
    Moments,
    Total,
    count,
    kept_shape,
    pairwise,
    reduce,
    rounded,
    rows,
    two_pass,
    unbroadcast,
)

Arrays = tuple[Array, ...]


def centred(x: Array, mean: Array, rstd: Array, scale: Array, bias: Array) -> Array:
    return (x - mean) * rstd * scale + bias


def scale_and_shift(x: Array, mean: Array, rstd: Array, scale: Array, bias: Array) -> Array:
    slope = rstd * scale
    return x * slope + (bias - mean * slope)


def fused_scale_and_shift(x: Array, mean: Array, rstd: Array, scale: Array, bias: Array) -> Array:
    slope = (rstd * scale).astype(np.float64)
    return (x * slope + (bias - mean * slope).astype(x.dtype)).astype(x.dtype)


def statistics(x: Array, axis: Axis, moments: Moments = two_pass) -> Arrays:
    """The mean and the biased variance, shaped to broadcast against `x`."""
    mean, m2 = (m.reshape(kept_shape(x, axis)) for m in moments(rows(x, axis)))
    return mean, m2 / count(x, axis)


def _normalise(
    x: Array,
    scale: Array,
    bias: Array,
    axis: Axis,
    epsilon: float,
    moments: Moments = two_pass,
    affine: Kernel = centred,
) -> Array:
    mean, variance = statistics(x, axis, moments)
    rstd = 1 / np.sqrt(variance + epsilon)
    return affine(x, mean, rstd, 1 if scale is None else scale, 0 if bias is None else bias)


def _backward(
    g: Array,
    xhat: Array,
    rstd: Array,
    scale: Array,
    bias: Array,
    axis: Axis,
    total: Total,
    frozen: bool = False,
) -> Arrays:
    """Gradients of x, scale and bias. `frozen` statistics do not depend on x."""
    d, n = g if scale is None else g * scale, count(g, axis)
    if not frozen:
        d = d - reduce(total, d, axis) / n - xhat * (reduce(total, d * xhat, axis) / n)
    dscale = None if scale is None else unbroadcast(g * xhat, scale, total)
    return d * rstd, dscale, None if bias is None else unbroadcast(g, bias, total)


def _normalise_grad(
    g: Array,
    x: Array,
    scale: Array,
    bias: Array,
    axis: Axis,
    epsilon: float,
    total: Total = pairwise,
    moments: Moments | None = None,
) -> Arrays:
    mean, variance = statistics(x, axis, moments or partial(two_pass, total=total))
    rstd = 1 / np.sqrt(variance + epsilon)
    return _backward(g, (x - mean) * rstd, rstd, scale, bias, axis, total)


def trailing_axes(x: Array, begin: int) -> tuple[int, ...]:
    return tuple(range(x.ndim)[begin:])


@rounded
def layer_norm(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = -1,
    **options: Any,
) -> Array:
    return _normalise(x, scale, bias, trailing_axes(x, begin_norm_axis), epsilon, **options)


@rounded
def layer_norm_grad(
    g: Array,
    x: Array,
    scale: Array,
    bias: Array,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = -1,
    **options: Any,
) -> Arrays:
    return _normalise_grad(g, x, scale, bias, trailing_axes(x, begin_norm_axis), epsilon, **options)


def channels_second(x: Array, data_layout: str) -> Array:
    return np.moveaxis(x, -1, 1) if data_layout == "NHWC" else x


def _grouped(x: Array, groups: int, data_layout: str) -> Array:
    """`x` as (batch, group, channel within the group, position)."""
    n, c, *spatial = channels_second(x, data_layout).shape
    return channels_second(x, data_layout).reshape(n, groups, c // groups, math.prod(spatial))


def _ungrouped(y: Array, x: Array, data_layout: str) -> Array:
    y = y.reshape(channels_second(x, data_layout).shape)
    return np.moveaxis(y, 1, -1) if data_layout == "NHWC" else y


def _per_group(groups: int, *parameters: Array) -> Arrays:
    return tuple(p if p is None else p.reshape(groups, p.size // groups, 1) for p in parameters)


@rounded
def group_norm(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    groups: int = 1,
    epsilon: float = 1e-5,
    data_layout: str = "NCHW",
    **options: Any,
) -> Array:
    scale, bias = _per_group(groups, scale, bias)
    y = _normalise(_grouped(x, groups, data_layout), scale, bias, (2, 3), epsilon, **options)
    return _ungrouped(y, x, data_layout)


@rounded
def group_norm_grad(
    g: Array,
    x: Array,
    scale: Array,
    bias: Array,
    *,
    groups: int = 1,
    epsilon: float = 1e-5,
    data_layout: str = "NCHW",
    **options: Any,
) -> Arrays:
    scale, bias = _per_group(groups, scale, bias)
    g, grouped = _grouped(g, groups, data_layout), _grouped(x, groups, data_layout)
    dx, *rest = _normalise_grad(g, grouped, scale, bias, (2, 3), epsilon, **options)
    return _ungrouped(dx, x, data_layout), *(d if d is None else d.ravel() for d in rest)


def batch_axes(x: Array, data_layout: str) -> tuple[int, ...]:
    """Every axis but that of the channels."""
    return tuple(range(x.ndim - 1)) if data_layout == "NHWC" else (0, *range(2, x.ndim))


@rounded
def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    is_test: bool = False,
    use_global_stats: bool = False,
    data_layout: str = "NCHW",
    fuse_with_relu: bool = False,
    moments: Moments = two_pass,
    affine: Kernel = centred,
) -> Arrays:
    axes = batch_axes(x, data_layout)
    used_mean, used_variance = mean, variance
    if not (is_test or use_global_stats):
        used_mean, used_variance = (s.ravel() for s in statistics(x, axes, moments))
        mean = momentum * mean + (1 - momentum) * used_mean
        variance = momentum * variance + (1 - momentum) * used_variance
    rstd = 1 / np.sqrt(used_variance + epsilon)
    y = affine(x, *(p.reshape(kept_shape(x, axes)) for p in (used_mean, rstd, scale, bias)))
    return np.maximum(y, 0) if fuse_with_relu else y, mean, variance, used_mean, rstd


@rounded
def batch_norm_grad_saved(
    g: Array,
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    outputs: Arrays,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    is_test: bool = False,
    use_global_stats: bool = False,
    data_layout: str = "NCHW",
    fuse_with_relu: bool = False,
    total: Total = pairwise,
) -> Arrays:
    axes = batch_axes(x, data_layout)
    mean, rstd, scale, bias = (p.reshape(kept_shape(x, axes)) for p in (*outputs[3:], scale, bias))
    if fuse_with_relu:
        g = np.where(outputs[0] > 0, g, 0)
    frozen = is_test or use_global_stats
    dx, dscale, dbias = _backward(g, (x - mean) * rstd, rstd, scale, bias, axes, total, frozen)
    return dx, dscale.ravel(), dbias.ravel()


@rounded
def batch_norm_grad(
    g: Array, *inputs: Array, total: Total = pairwise, moments: Moments | None = None, **attrs: Any
) -> Any:
    outputs = batch_norm(*inputs, moments=moments or partial(two_pass, total=total), **attrs)
    return batch_norm_grad_saved(g, *inputs, outputs=outputs, total=total, **attrs)
