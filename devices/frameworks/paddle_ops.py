"""Our ops as Paddle's."""

from typing import Any

import paddle
from paddle import Tensor, _C_ops
from paddle.nn import functional as F

from opharness.devices.frameworks.framework import Kernel
from opharness.devices.frameworks.spelling import (
    LINEAR_MODES,
    PAD_MODES,
    Pairs,
    Shape,
    axes,
    channels_second,
    flat,
    needs,
    new_axes,
    pads_once,
    symmetric,
    with_axis,
)

_SAME_NAME = """abs sign floor ceil round reciprocal square sqrt rsqrt exp expm1 log log2 log1p sin
    cos tan asin acos atan sinh cosh tanh erf isnan isfinite logical_not add subtract multiply
    divide pow maximum minimum remainder floor_divide atan2 equal less_equal logical_and logical_or
    where add_n scale assign reshape expand tril cast cumsum matmul clip squeeze"""
_FUNCTIONAL = """relu leaky_relu elu sigmoid silu gelu hardsigmoid hardswish softmax log_softmax
    linear mish embedding"""
_REDUCTIONS = "sum mean prod max min any all logsumexp argmax argmin"


def _reduction(name: str) -> Kernel:
    def kernel(x: Tensor, axis: Any, keepdims: bool) -> Tensor:
        needs(name != "logsumexp" or x.ndim <= 4, "at most four axes")
        more = {"dtype": "int64"} if name == "prod" and x.dtype == paddle.int32 else {}
        return getattr(paddle, name)(x, axis=axis, keepdim=keepdims, **more)

    return kernel


def _topk(x: Tensor, k: int, axis: int, largest: bool) -> tuple[Tensor, ...]:
    needs(k, "k above 0")
    return tuple(paddle.topk(x, k, axis, largest))


def _slice(x: Tensor, axes: Shape, starts: Shape, ends: Shape, steps: Shape) -> Tensor:
    index = [slice(None)] * x.ndim
    for axis, *window in zip(axes, starts, ends, steps):
        index[axis] = slice(*window)
    return x[tuple(index)]


def _pad(x: Tensor, paddings: Pairs, mode: str, value: float) -> Tensor:
    if mode == "constant":
        return F.pad(x, flat(paddings), value=value)
    needs(x.ndim <= 3, "at most three padded axes")
    pads_once(x.shape, paddings, mode)
    return F.pad(x[None, None], flat(paddings[::-1]), PAD_MODES[mode])[0, 0]


def _gather(x: Tensor, index: Tensor, axis: int) -> Tensor:
    rows = paddle.gather(x, index if index.ndim == 1 else index.flatten(), axis)
    return rows.reshape(with_axis(x.shape, axis, index.shape))


def _conv(x: Tensor, weight: Tensor, bias: Any, paddings: Pairs, **attrs: Any) -> Tensor:
    more = {"output_padding": attrs["output_padding"]} if "output_padding" in attrs else {}
    function = getattr(F, f"conv{len(paddings)}d{'_transpose' if more else ''}")
    options = {"dilation": attrs["dilations"], "groups": attrs["groups"], **more}
    return function(x, weight, bias, attrs["strides"], flat(paddings), **options)


def _pool(x: Tensor, kernel_size: Shape, strides: Shape, paddings: Pairs, **attrs: Any) -> Tensor:
    needs(set(attrs.pop("dilations", [1])) == {1}, "a window without dilation")
    function = getattr(F, f"{'avg' if 'exclusive' in attrs else 'max'}_pool{len(strides)}d")
    return function(x, kernel_size, strides, symmetric(paddings), **attrs)


def _interpolate(x: Tensor, size: Shape, mode: str, align_corners: bool) -> Tensor:
    needs(mode == "linear" or x.ndim > 3, "two or three spatial axes")
    name = mode if mode == "nearest" else LINEAR_MODES[len(size)]
    layout = ("NCW", "NCHW", "NCDHW")[len(size) - 1]
    return F.interpolate(x, list(size), mode=name, align_corners=align_corners, data_format=layout)


def _layer_norm(x: Tensor, scale: Any, bias: Any, epsilon: float, begin_norm_axis: int) -> Tensor:
    needs(
        epsilon < 1e-3 + 1e-9 and begin_norm_axis % x.ndim, "a batch axis and epsilon up to 0.001"
    )
    scale, bias = (None if p is None else p.flatten() for p in (scale, bias))
    return F.layer_norm(x, x.shape[begin_norm_axis:], scale, bias, epsilon)


def _instance_norm(x: Tensor, scale: Any, bias: Any, epsilon: float, data_layout: str) -> Tensor:
    x, back = channels_second(x, data_layout, paddle.moveaxis)
    return back(F.instance_norm(x, weight=scale, bias=bias, eps=epsilon))


def _batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, **attrs: Any
) -> tuple[Tensor, ...]:
    """The op updates the running statistics in place, and saves none when they are given."""
    given = attrs["is_test"] or attrs["use_global_stats"]
    running = mean.clone(), variance.clone()
    options = (attrs["momentum"], attrs["epsilon"], attrs["data_layout"], given, False)
    y, *statistics = _C_ops.batch_norm(x, *running, scale, bias, attrs["is_test"], *options)[:5]
    if given:
        statistics[2:] = mean, paddle.rsqrt(variance + attrs["epsilon"])
    return F.relu(y) if attrs["fuse_with_relu"] else y, *statistics


def _cross_entropy(logits: Tensor, label: Tensor, weight: Any, axis: int, **attrs: Any) -> Tensor:
    needs(not attrs["label_smoothing"], "soft labels for smoothing")
    rows = paddle.moveaxis(logits, axis, -1).reshape([label.size, logits.shape[axis]])
    loss = F.cross_entropy(rows, label.flatten(), weight, attrs["ignore_index"], attrs["reduction"])
    return loss.reshape(label.shape) if attrs["reduction"] == "none" else loss


KERNELS: dict[str, Kernel] = {
    **{name: getattr(paddle, name) for name in _SAME_NAME.split()},
    **{name: getattr(F, name) for name in _FUNCTIONAL.split()},
    **{name: _reduction(name) for name in _REDUCTIONS.split()},
    "negative": paddle.neg,
    "less": paddle.less_than,
    # Past the default threshold of 20, x differs from softplus(x) in float64.
    "softplus": lambda x, beta: F.softplus(x, beta, 40),
    "var": lambda x, axis, keepdims, correction: paddle.var(
        x, axis, keepdim=keepdims, correction=correction
    ),
    "transpose": lambda x, perm: paddle.transpose(x, perm or list(range(x.ndim))[::-1]),
    "unsqueeze": lambda x, axis: paddle.unsqueeze(x, new_axes(axis, x.ndim)),
    "tile": lambda x, repeats: paddle.tile(x, repeats),
    "flip": lambda x, axis: paddle.flip(x, axes(axis, x.ndim)),
    "concat": lambda xs, axis: paddle.concat(xs, axis),
    "split": lambda x, sections, axis: paddle.split(x, sections, axis),
    "slice": _slice,
    "pad": _pad,
    "fill_constant": lambda shape, value, dtype: paddle.full(shape, value, dtype),
    "gather": _gather,
    "scatter_add": lambda x, index, updates, axis: paddle.index_add(x, index, axis, updates),
    "take_along_axis": lambda x, index, axis: paddle.take_along_axis(x, index, axis),
    "one_hot": lambda index, num_classes, dtype: F.one_hot(index, num_classes).astype(dtype),
    "sort": lambda x, axis, descending: tuple(_C_ops.argsort(x, axis, descending, False)),
    "topk": _topk,
    **dict.fromkeys(("conv2d", "conv3d", "conv2d_transpose", "conv3d_transpose"), _conv),
    **dict.fromkeys(("max_pool2d", "max_pool3d", "avg_pool2d", "avg_pool3d"), _pool),
    "interpolate": _interpolate,
    "layer_norm": _layer_norm,
    "group_norm": lambda x, scale, bias, groups, epsilon, data_layout: _C_ops.group_norm(
        x, scale, bias, epsilon, groups, data_layout
    ),
    "instance_norm": _instance_norm,
    "l2_normalize": lambda x, axis, epsilon: F.normalize(x, 2, axis, epsilon),
    "batch_norm": _batch_norm,
    "cross_entropy": _cross_entropy,
}
