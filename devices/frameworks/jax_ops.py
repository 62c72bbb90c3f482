"""Our ops as JAX's. The primitives are those of the XLA lowering."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax, nn

from opharness.devices.frameworks.framework import Kernel
from opharness.devices.frameworks.spelling import Pairs, Shape, fixed, needs
from opharness.devices.xla import lowerings

_SAME_NAME = """abs negative ceil round reciprocal square log2 tan asin acos atan isnan fmod
    floor_divide atan2 clip mean min var argmax argmin any all squeeze"""
_NN = "relu leaky_relu elu sigmoid silu mish gelu softmax log_softmax logsumexp"


def _split(x: Array, sections: int | Shape, axis: int) -> list[Array]:
    if isinstance(sections, int):
        return list(jnp.split(x, sections, axis))
    return list(lax.split(x, sections, axis % x.ndim))


def _pad(x: Array, paddings: Pairs, mode: str, value: float) -> Array:
    return jnp.pad(x, paddings, mode, **({"constant_values": value} if mode == "constant" else {}))


def _embedding(index: Array, weight: Array, padding_idx: int | None) -> Array:
    rows = jnp.take(weight, index, axis=0)
    return rows if padding_idx is None else jnp.where((index == padding_idx)[..., None], 0, rows)


def _sort(x: Array, axis: int, descending: bool) -> tuple[Array, Array]:
    options = {"axis": axis, "descending": descending}
    return jnp.sort(x, **options), jnp.argsort(x, **options).astype("int64")


def _topk(x: Array, k: int, axis: int, largest: bool) -> tuple[Array, Array]:
    needs(largest, "the largest values")
    values, indices = lax.top_k(x, k, axis=axis)
    return values, indices.astype("int64")


def _biased(y: Array, bias: Any, after: int = 0) -> Array:
    return y if bias is None else y + bias.reshape(bias.shape + (1,) * after)


def _conv(x: Array, weight: Array, bias: Any, strides: Shape, **attrs: Any) -> Array:
    options = {"rhs_dilation": attrs["dilations"], "feature_group_count": attrs["groups"]}
    y = lax.conv_general_dilated(x, weight, strides, attrs["paddings"], **options)
    return _biased(y, bias, len(strides))


def _conv_transpose(x: Array, weight: Array, bias: Any, strides: Shape, **attrs: Any) -> Array:
    needs(attrs["groups"] == 1, "one group")
    parts = zip(weight.shape[2:], attrs["dilations"], attrs["paddings"], attrs["output_padding"])
    paddings = [(d * (k - 1) - p[0], d * (k - 1) - p[1] + extra) for k, d, p, extra in parts]
    space = "DHW"[-len(strides) :]
    layout = (f"NC{space}", f"OI{space}", f"NC{space}")
    y = lax.conv_transpose(x, weight, strides, paddings, attrs["dilations"], layout, True)
    return _biased(y, bias, len(strides))


def _windows(x: Array, start: Any, combine: Kernel, ceil_mode: bool, **window: Any) -> Array:
    needs(not ceil_mode, "a number of windows that is rounded down")
    return lax.reduce_window(
        *(x, start, combine, (1, 1, *window["kernel_size"]), (1, 1, *window["strides"])),
        ((0, 0), (0, 0), *window["paddings"]),
        window_dilation=(1, 1, *window["dilations"]) if "dilations" in window else None,
    )


def _max_pool(x: Array, **window: Any) -> Array:
    lowest = -math.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
    return _windows(x, x.dtype.type(lowest), lax.max, **window)


def _avg_pool(x: Array, exclusive: bool, **window: Any) -> Array:
    ones = jnp.ones((1, 1, *x.shape[2:]), x.dtype)
    count = (
        _windows(ones, 0.0, lax.add, **window) if exclusive else math.prod(window["kernel_size"])
    )
    return _windows(x, 0.0, lax.add, **window) / count


def _interpolate(x: Array, size: Shape, mode: str, align_corners: bool) -> Array:
    needs(mode == "linear" and not align_corners, "pixel centres at half steps")
    return jax.image.resize(x, x.shape[:2] + size, "linear", antialias=False)


def _layer_norm(x: Array, scale: Any, bias: Any, epsilon: float, begin_norm_axis: int) -> Array:
    axes = tuple(range(begin_norm_axis % x.ndim, x.ndim))
    wide = x.astype(jnp.promote_types(x.dtype, "float32"))  # its squares would overflow float16
    y = nn.standardize(wide, axes, epsilon=epsilon, algorithm="stable")
    return _biased(y if scale is None else y * scale, bias).astype(x.dtype)


def _attention(q: Array, k: Array, v: Array, mask: Any, causal: bool, scale: Any) -> Array:
    needs(v.shape == k.shape, "values as wide as the keys")
    more = {} if mask is None else {"mask" if mask.dtype == bool else "bias": mask}
    q, k, v = (t.swapaxes(1, 2) for t in (q, k, v))
    return nn.dot_product_attention(q, k, v, scale=scale, is_causal=causal, **more).swapaxes(1, 2)


def _normal(shape: Shape, dtype: str, mean: float, std: float, seed: int) -> Array:
    draw = jax.random.normal(jax.random.key(seed), shape, jnp.promote_types(dtype, "float32"))
    return (draw * std + mean).astype(dtype)


KERNELS: dict[str, Kernel] = {
    **lowerings(),
    **{name: getattr(jnp, name) for name in _SAME_NAME.split()},
    **{name: getattr(nn, name) for name in _NN.split()},
    "rsqrt": lax.rsqrt,
    "softplus": fixed(nn.softplus, beta=1),
    "hardsigmoid": fixed(nn.hard_sigmoid, slope=1 / 6, offset=0.5),
    "hardswish": nn.hard_swish,
    "cumsum": lambda x, axis: jnp.cumsum(x, axis, "int64" if x.dtype == "int32" else None),
    "assign": jnp.copy,
    "unsqueeze": jnp.expand_dims,
    "tile": lambda x, repeats: jnp.tile(x, repeats),
    "tril": lambda x, diagonal: jnp.tril(x, diagonal),
    "split": _split,
    "pad": _pad,
    "fill_constant": lambda shape, value, dtype: jnp.full(shape, value, dtype),
    "embedding": _embedding,
    "one_hot": nn.one_hot,
    "sort": _sort,
    "topk": _topk,
    "linear": lambda x, weight, bias: _biased(x @ weight, bias),
    **dict.fromkeys(("conv2d", "conv3d"), _conv),
    **dict.fromkeys(("conv2d_transpose", "conv3d_transpose"), _conv_transpose),
    **dict.fromkeys(("max_pool2d", "max_pool3d"), _max_pool),
    **dict.fromkeys(("avg_pool2d", "avg_pool3d"), _avg_pool),
    "interpolate": _interpolate,
    "layer_norm": _layer_norm,
    "attention": _attention,
    "normal": _normal,
}
