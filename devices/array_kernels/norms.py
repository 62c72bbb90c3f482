"""Normalisations."""

import math
from collections.abc import Callable
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from opharness.devices.array_kernels.table import KERNELS, Array, Shape, Xp, check, kernel

Axes = tuple[int, ...]
Reduce = Callable[[Array], Array]


def _average(x: Array, axes: Axes) -> Array:
    return x.sum(axes, keepdims=True) / max(math.prod(x.shape[axis] for axis in axes), 1)


def _standardised(
    xp: Xp, x: Array, axes: Axes, epsilon: float, centre: bool = True
) -> tuple[Array, Array]:
    x = x - _average(x, axes) if centre else x
    rstd = 1 / xp.sqrt(_average(x * x, axes) + epsilon)
    return x * rstd, rstd


def _input_grad(g: Array, xhat: Array, rstd: Array, axes: Axes, centre: bool = True) -> Array:
    return (g - (_average(g, axes) if centre else 0) - xhat * _average(g * xhat, axes)) * rstd


def _affine(y: Array, scale: Array, bias: Array, shape: Shape, view: Shape) -> Array:
    fit = all(p is None or p.shape == shape for p in (scale, bias))
    check(fit, "scale or bias has the wrong shape")
    y = y if scale is None else y * scale.reshape(view)
    return y if bias is None else y + bias.reshape(view)


def _parameter_grads(
    g: Array, xhat: Array, scale: Array, bias: Array, across: Axes
) -> tuple[Array, Array]:
    return (
        None if scale is None else (g * xhat).sum(across).reshape(scale.shape),
        None if bias is None else g.sum(across).reshape(bias.shape),
    )


def _trailing(x: Array, begin: int) -> Axes:
    return tuple(range(normalize_axis_index(begin, x.ndim), x.ndim))


@kernel("layer_norm")
def layer_norm(
    xp: Xp,
    x: Array,
    scale: Array,
    bias: Array,
    epsilon: float,
    begin_norm_axis: int,
    centre: bool = True,
) -> Array:
    xhat, _ = _standardised(xp, x, _trailing(x, begin_norm_axis), epsilon, centre)
    return _affine(xhat, scale, bias, x.shape[begin_norm_axis:], x.shape[begin_norm_axis:])


@kernel("layer_norm_grad")
def layer_norm_grad(
    xp: Xp,
    g: Array,
    x: Array,
    scale: Array,
    bias: Array,
    epsilon: float,
    begin_norm_axis: int,
    centre: bool = True,
) -> tuple[Array, ...]:
    axes = _trailing(x, begin_norm_axis)
    xhat, rstd = _standardised(xp, x, axes, epsilon, centre)
    dx = _input_grad(g if scale is None else g * scale, xhat, rstd, axes, centre)
    return dx, *_parameter_grads(g, xhat, scale, bias, tuple(range(axes[0])))


KERNELS.update(
    rms_norm=lambda xp, x, scale, **attrs: layer_norm(xp, x, scale, None, centre=False, **attrs),
    rms_norm_grad=lambda xp, g, x, scale, **attrs: layer_norm_grad(
        xp, g, x, scale, None, centre=False, **attrs
    )[:2],
)


@kernel("l2_normalize")
def l2_normalize(xp: Xp, x: Array, axis: int, epsilon: float) -> Array:
    return x / xp.maximum(xp.sqrt((x * x).sum(axis, keepdims=True)), epsilon)


@kernel("l2_normalize_grad")
def l2_normalize_grad(xp: Xp, g: Array, x: Array, axis: int, epsilon: float) -> Array:
    norm = xp.sqrt((x * x).sum(axis, keepdims=True))
    y = x / xp.maximum(norm, epsilon)
    return (g - y * (g * y).sum(axis, keepdims=True) * (norm > epsilon)) / xp.maximum(norm, epsilon)


def _channels_second(xp: Xp, x: Array, data_layout: str) -> Array:
    """x as (N, C, the rest)."""
    check(data_layout in ("NCHW", "NHWC"), "unknown data_layout")
    x = x if data_layout == "NCHW" else xp.moveaxis(x, -1, 1)
    return x.reshape(*x.shape[:2], math.prod(x.shape[2:]))


def _like(xp: Xp, y: Array, x: Array, data_layout: str) -> Array:
    """The inverse of `_channels_second`: y in the shape and layout of x."""
    if data_layout == "NHWC":
        y = xp.moveaxis(y.reshape(len(x), x.shape[-1], *x.shape[1:-1]), 1, -1)
    return y.reshape(x.shape)


def _in_groups(xp: Xp, x: Array, groups: int | None, data_layout: str) -> Array:
    x = _channels_second(xp, x, data_layout)
    groups = x.shape[1] if groups is None else groups
    check(x.shape[1] % groups == 0, "groups do not divide the channels")
    return x.reshape(len(x), groups, x.shape[1] // groups, x.shape[2])


@kernel("group_norm", "instance_norm")
def group_norm(
    xp: Xp,
    x: Array,
    scale: Array,
    bias: Array,
    epsilon: float,
    data_layout: str,
    groups: int | None = None,
) -> Array:
    xhat, _ = _standardised(xp, _in_groups(xp, x, groups, data_layout), (2, 3), epsilon)
    view = (*xhat.shape[1:3], 1)
    return _like(xp, _affine(xhat, scale, bias, (math.prod(view),), view), x, data_layout)


@kernel("group_norm_grad", "instance_norm_grad")
def group_norm_grad(
    xp: Xp,
    g: Array,
    x: Array,
    scale: Array,
    bias: Array,
    epsilon: float,
    data_layout: str,
    groups: int | None = None,
) -> tuple[Array, ...]:
    g = _in_groups(xp, g, groups, data_layout)
    xhat, rstd = _standardised(xp, _in_groups(xp, x, groups, data_layout), (2, 3), epsilon)
    scaled = g if scale is None else g * scale.reshape(*g.shape[1:3], 1)
    dx = _like(xp, _input_grad(scaled, xhat, rstd, (2, 3)), x, data_layout)
    return dx, *_parameter_grads(g, xhat, scale, bias, (0, 3))


def _batch_average(xp: Xp, x: Array, all_reduce: Reduce | None) -> Array:
    """The mean of each channel of (N, C, the rest), over the shards of all ranks."""
    count = xp.full(1, len(x) * x.shape[2], x.dtype)
    sums = xp.concatenate([x.sum((0, 2)), count])
    sums = all_reduce(sums) if all_reduce else sums
    return (sums[:-1] / sums[-1])[:, None]


def _batch_standardised(
    xp: Xp, x: Array, given: tuple[Array, Array] | None, epsilon: float, all_reduce: Reduce | None
) -> tuple[Array, ...]:
    if given:
        mean, variance = (statistic[:, None] for statistic in given)
    else:
        mean = _batch_average(xp, x, all_reduce)
        variance = _batch_average(xp, xp.square(x - mean), all_reduce)
    rstd = 1 / xp.sqrt(variance + epsilon)
    return (x - mean) * rstd, mean[:, 0], variance[:, 0], rstd[:, 0]


@kernel("batch_norm", "sync_batch_norm")
def batch_norm(
    xp: Xp,
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    momentum: float,
    epsilon: float,
    data_layout: str,
    is_test: bool = False,
    use_global_stats: bool = False,
    fuse_with_relu: bool = False,
    all_reduce: Reduce | None = None,
) -> tuple[Array, ...]:
    image = _channels_second(xp, x, data_layout)
    channels = image.shape[1:2]
    check(mean.shape == variance.shape == channels, "the statistics have the wrong shape")
    given = (mean, variance) if is_test or use_global_stats else None
    xhat, centre, spread, rstd = _batch_standardised(xp, image, given, epsilon, all_reduce)
    y = _affine(xhat, scale, bias, channels, (*channels, 1))
    running = given or (
        mean * momentum + centre * (1 - momentum),
        variance * momentum + spread * (1 - momentum),
    )
    y = xp.where(y < 0, 0, y) if fuse_with_relu else y
    return _like(xp, y, x, data_layout), *running, centre, rstd


@kernel("batch_norm_grad", "sync_batch_norm_grad")
def batch_norm_grad(
    xp: Xp,
    g: Array,
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    epsilon: float,
    data_layout: str,
    is_test: bool = False,
    use_global_stats: bool = False,
    fuse_with_relu: bool = False,
    all_reduce: Reduce | None = None,
    **_: Any,
) -> tuple[Array, ...]:
    """With several ranks, the gradients of the parameters are this rank's share."""
    g, image = _channels_second(xp, g, data_layout), _channels_second(xp, x, data_layout)
    given = (mean, variance) if is_test or use_global_stats else None
    xhat, _, _, rstd = _batch_standardised(xp, image, given, epsilon, all_reduce)
    if fuse_with_relu:
        g = xp.where(xhat * scale[:, None] + bias[:, None] > 0, g, 0)
    rest = g
    if not given:
        rest = g - _batch_average(xp, g, all_reduce)
        rest = rest - xhat * _batch_average(xp, g * xhat, all_reduce)
    dx = _like(xp, rest * (scale * rstd)[:, None], x, data_layout)
    return dx, *_parameter_grads(g, xhat, scale, bias, (0, 2))
