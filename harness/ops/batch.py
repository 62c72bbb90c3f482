"""Batch normalisation, with Paddle's conventions."""

from typing import Any

import numpy as np

from opharness import ops
from opharness.cases.draw import Domain, Draw, Shape, Tensor
from opharness.cases.invalid import bad_attr, bad_shape
from opharness.declare import declare, require
from opharness.dtypes import Array
from opharness.ops import norm
from opharness.ops.products import parameter
from opharness.tracing.sums import Axes
from opharness.tracing.symbol import cancelled, stored


def _channels_of(x: Array, data_layout: str) -> tuple[Axes, Shape]:
    """The axes of the statistics, and the shape in which a parameter lines up."""
    axis = norm.channel_axis(x, data_layout)
    view = (x.shape[axis],) + (1,) * (x.ndim - axis - 1)
    return tuple(i for i in range(x.ndim) if i != axis), view


def _statistics(
    x: Array, mean: Array, variance: Array, given: bool, data_layout: str
) -> list[Array]:
    axes, view = _channels_of(x, data_layout)
    return norm.lined_up(view, *((mean, variance) if given else norm.statistics(x, axes)))


def _batch_norm(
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
) -> tuple[Array, ...]:
    given = is_test or use_global_stats
    centre, spread = _statistics(x, mean, variance, given, data_layout)
    rstd = ops.rsqrt(spread + epsilon)
    y = norm.normalised(x, centre, rstd, *norm.lined_up(centre.shape, scale, bias))
    centre, spread, rstd = norm.lined_up(mean.shape, centre, spread, rstd)

    def running(old: Array, new: Array) -> Array:
        if given:
            return ops.assign(old)
        # `1 - momentum` cancels, and so may `old + (1 - momentum) * (new - old)`.
        return cancelled(stored(old * momentum) + stored(new) * (1 - momentum), abs(old) + abs(new))

    y = ops.relu(y) if fuse_with_relu else y
    return y, running(mean, centre), running(variance, spread), centre, rstd


def _batch_norm_grad(
    g: Array,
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
) -> tuple[Array, ...]:
    given = is_test or use_global_stats
    centre, spread = _statistics(x, mean, variance, given, data_layout)
    rstd = ops.rsqrt(spread + epsilon)
    axes, view = _channels_of(x, data_layout)
    scale, bias = norm.lined_up(view, scale, bias)
    if fuse_with_relu:
        g = ops.where(norm.normalised(x, centre, rstd, scale, bias) > 0, g, 0.0)
    return norm.backward(g, x, centre, rstd, scale, None if given else axes, axes)


def _inputs(d: Draw, batch: int, channels: int, spatial: int) -> tuple[Tensor, ...]:
    shape, axis = norm.image(d, batch, channels, spatial)
    d.attr("momentum", (0.9, 0.1, 0.99, 0.0, 1.0))
    x = Tensor(shape, tuple(i for i in range(len(shape)) if i != axis))
    variance = Tensor((channels,), families=("positive", "small", "counts"), domain=Domain(0))
    return x, parameter(channels), parameter(channels), parameter(channels), variance


def _inputs_and_modes(d: Draw, batch: int, channels: int, spatial: int) -> tuple[Tensor, ...]:
    # An empty batch has no statistics of its own. The few long axes are there to be summed.
    modes = (False,) if d.recipe.long else (False, False, False, True)
    is_test = d.attr("is_test", modes if batch else (True,))
    given = d.attr("use_global_stats", modes) or is_test
    d.attr("fuse_with_relu", (False, False, True))
    return _inputs(d, batch if given else max(batch, 1), channels, spatial)


_SHARED: dict[str, Any] = {
    "outputs": ("y", "mean_out", "variance_out", "saved_mean", "saved_variance"),
    "float_dtypes": lambda x, scale, bias, mean, variance, **_: (x.dtype, *[mean.dtype] * 4),
    "grad": _batch_norm_grad,
    "wrt": ("x", "scale", "bias"),
    "decomposition": _batch_norm,
    "keeps_shape": True,
    "in_place": {"mean_out": "mean", "variance_out": "variance"},
    "invalid": (bad_attr("data_layout", "CHWN"), *map(bad_shape, ("scale", "bias", "variance"))),
}


# The mean of a channel that holds infinity is infinite by a sum and NaN by a running update.
@declare(norm.over_images(_inputs_and_modes, specials=("nan",)), **_SHARED)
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
) -> tuple[Array, ...]:
    """`mean_out = momentum * mean + (1 - momentum) * batch_mean`, and likewise the biased variance.
    `saved_variance` is `1 / sqrt(variance + epsilon)`. With `is_test` or `use_global_stats` the
    given statistics are used, saved in that form, and returned unchanged.
    """
    axes, view = _channels_of(x, data_layout)
    require(
        all(p.shape == view[:1] for p in (scale, bias, mean, variance)),
        f"the parameters must have shape {view[:1]}",
    )
    centre, spread = mean, variance
    if not (is_test or use_global_stats):
        centre, spread = (moment.reshape(-1) for moment in norm.moments(x, axes))
        mean = momentum * mean + (1 - momentum) * centre
        variance = momentum * variance + (1 - momentum) * spread
    rstd = 1 / np.sqrt(spread + epsilon)
    y = (x - centre.reshape(view)) * (rstd * scale).reshape(view) + bias.reshape(view)
    return np.maximum(y, 0) if fuse_with_relu else y, mean, variance, centre, rstd


@declare(
    norm.over_images(
        _inputs,
        specials=("nan",),
        effort=150,
        models=(),
        nonempty=("batch", "channels", "spatial"),
        cost=lambda batch, channels, spatial: 6 * batch * channels * spatial,
    ),
    **_SHARED,
)
def sync_batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_layout: str = "NCHW",
) -> tuple[Array, ...]:
    """`batch_norm` in training, with the statistics of the whole batch when ranks share it."""
    attrs = {"momentum": momentum, "epsilon": epsilon, "data_layout": data_layout}
    outputs: tuple[Array, ...] = batch_norm.reference(x, scale, bias, mean, variance, **attrs)
    return outputs
