"""What the normalisations share, and those of images: group and instance norm."""

import math
from typing import Any

import numpy as np

from opharness import ops
from opharness.cases.draw import ANY_SIZE, Draw, Shape, Strategy, Tensor
from opharness.cases.invalid import bad_attr, bad_shape
from opharness.cases.shapes import MOMENTS, NONFINITE
from opharness.declare import declare, require
from opharness.dtypes import Array
from opharness.ops.products import optional, parameter
from opharness.ops.reduction import count
from opharness.tracing.noise import Noisy
from opharness.tracing.sums import Axes, repeating
from opharness.tracing.symbol import cancelled, stored

EPSILONS = (1e-5, 1e-6, 1e-3, 0.1)
LAYOUTS = ("NCHW", "NHWC")
BAD_PARAMETERS = (bad_shape("scale"), bad_shape("bias"))


def moments(x: Array, axes: Axes) -> tuple[Array, Array]:
    n = np.float64(count(x, axes))
    mean = x.sum(axes, keepdims=True) / n
    return mean, np.square(x - mean).sum(axes, keepdims=True) / n


def affine(y: Array, scale: Array, bias: Array, shape: Shape, view: Shape) -> Array:
    require(
        all(p is None or p.shape == shape for p in (scale, bias)),
        f"scale and bias must have shape {shape}",
    )
    y = y if scale is None else y * scale.reshape(view)
    return y if bias is None else y + bias.reshape(view)


def statistics(x: Array, axes: Axes) -> tuple[Array, Array]:
    return ops.mean(x, axis=axes, keepdims=True), ops.var(x, axis=axes, keepdims=True)


def normalised(x: Array, mean: Array, rstd: Array, scale: Array, bias: Array) -> Array:
    # A kernel may fold all of it into `x * a + b`.
    y = (x - cancelled(stored(mean), mean)) * stored(rstd)
    y = stored(y if scale is None else y * scale)
    return y if bias is None else stored(y + bias, bias)


def backward(
    g: Array, x: Array, mean: Array, rstd: Array, scale: Array, axes: Axes | None, across: Axes
) -> tuple[Array, Array, Array]:
    """The gradients of `normalised`. The statistics are over `axes`, or None if they are given.

    The parameters are shared `across` axes. Sums over both kinds of axis come first, so that
    the rounding of a saved statistic counts once for a sum, and not once for each term.
    """
    inner = tuple(axis for axis in across if axes is None or axis in axes)
    centred, rstd = x - cancelled(mean, mean), stored(rstd)
    moment = ops.sum(g * centred, axis=inner, keepdims=True) * rstd
    offset = (abs(mean) + 2.0**-14) * rstd  # in float16 a saved mean may be subnormal
    pull = ops.sum(g, axis=inner, keepdims=True)
    slipped = stored(moment, offset * pull)
    dscale, dbias = ops.sum(slipped, axis=across), ops.sum(g, axis=across)
    if inner and inner != across:  # each sample's sum may be stored
        dbias = stored(dbias, ops.sqrt(ops.sum(pull * pull, axis=across)))
        if isinstance(x, Noisy) and x.precision.broadcast:  # or the samples may be summed first
            terms = ops.sum(abs(g * centred) * rstd, axis=across).value
            dscale = cancelled(
                dscale, repeating(x.precision, count(x, across), terms) / x.precision.u
            )
    bare = g
    g, moment = (g, moment) if scale is None else (g * scale, moment * scale)
    if axes is None:
        return g * rstd, dscale, dbias
    if scale is not None and inner == axes:  # one scale for the whole sum, as in batch norm
        level = stored(ops.mean(bare, axis=axes, keepdims=True)) * scale  # from bias_grad
    else:
        level = ops.mean(g, axis=axes, keepdims=True)
        if scale is not None and inner:  # on its way, the sum holds whole channels of one sign
            held = ops.sum(abs(pull * scale), axis=axes, keepdims=True)
            level = cancelled(level, held / (2 * math.sqrt(max(count(x, axes), 1))))
    slope = stored(
        ops.sum(moment, axis=axes, keepdims=True) / float(count(x, axes)), offset * level
    )
    return (g - level - stored(centred, mean) * (rstd * slope)) * rstd, dscale, dbias


def channel_axis(x: Array, data_layout: str) -> int:
    require(data_layout in LAYOUTS, f"data_layout must be NCHW or NHWC, not {data_layout!r}")
    require(2 <= x.ndim <= 5, "x must have rank 2 to 5")
    return 1 if data_layout == "NCHW" else x.ndim - 1


def image(d: Draw, batch: int, channels: int, spatial: int, least: int = 0) -> tuple[Shape, int]:
    """A shape of rank 2 to 5 in either layout, and its channel axis."""
    ranks = (least, least, 2) if spatial == 1 else (1, 2, 2, 2, 3)
    size = d.split("spatial", spatial, d.pick("spatial rank", ranks))
    d.attr("epsilon", EPSILONS)
    if d.attr("data_layout", LAYOUTS) == "NCHW":
        return (batch, channels, *size), 1
    return (batch, *size, channels), len(size) + 1


def over_images(build: Any, **fields: Any) -> Strategy:
    defaults = {
        "specials": NONFINITE,
        "effort": 1300,
        "backward": 0.6,
        "models": (
            (2, 64, 784),
            (4, 256, 49),
            (1, 320, 256),
            (16, 16, 256),
            (3, 3, 12544),
            (3, 12, 4096),
            (96, 512, 1),
        ),
        "often_one": {"channels": 0.4, "spatial": 1.5},
        "nonempty": ("channels", "spatial"),
        "cost": lambda batch, channels, spatial: 1.5 * batch * channels * spatial,
    }
    extents = dict.fromkeys(("batch", "channels", "spatial"), ANY_SIZE)
    return Strategy(build, extents, MOMENTS, **{**defaults, **fields})


def _groups_of(x: Array, groups: int, data_layout: str) -> tuple[Shape, Axes, Shape]:
    """The shape of x with its channels split into groups, the axes of a group's statistics,
    and the shape in which a parameter lines up.
    """
    axis = channel_axis(x, data_layout)
    require(groups > 0 and x.shape[axis] % groups == 0, "groups must divide the channels")
    split = (groups, x.shape[axis] // groups)
    axes = tuple(i for i in range(1, x.ndim + 1) if i != axis)
    return (*x.shape[:axis], *split, *x.shape[axis + 1 :]), axes, split + (1,) * (x.ndim - axis - 1)


def lined_up(view: Shape, *parameters: Array) -> list[Array]:
    return [None if p is None else ops.reshape(p, shape=view) for p in parameters]


def _group_norm(
    x: Array, scale: Array, bias: Array, groups: int, epsilon: float, data_layout: str
) -> Array:
    shape, axes, view = _groups_of(x, groups, data_layout)
    grouped = ops.reshape(x, shape=shape)
    mean, variance = statistics(grouped, axes)
    y = normalised(grouped, mean, ops.rsqrt(variance + epsilon), *lined_up(view, scale, bias))
    return ops.reshape(y, shape=x.shape)


def _group_norm_grad(
    g: Array, x: Array, scale: Array, bias: Array, groups: int, epsilon: float, data_layout: str
) -> tuple[Array, ...]:
    shape, axes, view = _groups_of(x, groups, data_layout)
    g, grouped = ops.reshape(g, shape=shape), ops.reshape(x, shape=shape)
    mean, variance = statistics(grouped, axes)
    first = len(shape) - len(view)
    across = tuple(axis for axis in range(len(shape)) if axis not in (first, first + 1))
    rstd = ops.rsqrt(variance + epsilon)
    dx, *parameters = backward(g, grouped, mean, rstd, lined_up(view, scale)[0], axes, across)
    return ops.reshape(dx, shape=x.shape), *lined_up((math.prod(view),), *parameters)


def _grouped(d: Draw, batch: int, channels: int, spatial: int) -> tuple[Tensor | None, ...]:
    divisors = [n for n in range(1, min(channels, 64) + 1) if channels % n == 0]
    some = [n for n in divisors if 1 < n < channels] or [1]
    picked = (some[i * (len(some) - 1) // 4] for i in range(5))
    groups = d.attr("groups", (1, channels, channels, *picked, 32 if 32 in some else some[-1]))
    channels = -(-channels // groups) * groups
    shape, axis = image(d, batch, channels, spatial)
    split = (*shape[:axis], groups, channels // groups, *shape[axis + 1 :])
    x = Tensor(split, tuple(i for i in range(1, len(split)) if i != axis), final_shape=shape)
    return x, optional(d, "scale", parameter(channels)), optional(d, "bias", parameter(channels))


@declare(
    over_images(_grouped),
    grad=_group_norm_grad,
    decomposition=_group_norm,
    keeps_shape=True,
    invalid=(bad_attr("groups", 0, 11), bad_attr("data_layout", "CHWN"), *BAD_PARAMETERS),
)
def group_norm(
    x: Array,
    scale: Array = None,
    bias: Array = None,
    *,
    groups: int = 1,
    epsilon: float = 1e-5,
    data_layout: str = "NCHW",
) -> Array:
    """Over each group of channels of each sample. `scale` and `bias` have shape (C,)."""
    shape, axes, view = _groups_of(x, groups, data_layout)
    mean, variance = moments(x.reshape(shape), axes)
    y = (x.reshape(shape) - mean) / np.sqrt(variance + epsilon)
    return affine(y, scale, bias, (math.prod(view),), view).reshape(x.shape)


def _instances(d: Draw, batch: int, channels: int, spatial: int) -> tuple[Tensor | None, ...]:
    shape, axis = image(d, batch, channels, spatial, least=1)
    x = Tensor(shape, tuple(i for i in range(1, len(shape)) if i != axis))
    return x, optional(d, "scale", parameter(channels)), optional(d, "bias", parameter(channels))


def _instance_norm(x: Array, scale: Array, bias: Array, **attrs: Any) -> Array:
    return ops.group_norm(
        x, scale, bias, groups=x.shape[channel_axis(x, attrs["data_layout"])], **attrs
    )


@declare(
    over_images(_instances, effort=300, models=(), cost=lambda **n: 4 * math.prod(n.values())),
    decomposition=_instance_norm,
    keeps_shape=True,
    wrt=("x", "scale", "bias"),
    invalid=BAD_PARAMETERS,
)
def instance_norm(
    x: Array,
    scale: Array = None,
    bias: Array = None,
    *,
    epsilon: float = 1e-5,
    data_layout: str = "NCHW",
) -> Array:
    """`group_norm` with one group for each channel."""
    return _instance_norm(x, scale, bias, epsilon=epsilon, data_layout=data_layout)
