"""Our ops as PyTorch's."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from opharness.devices.frameworks.framework import Kernel
from opharness.devices.frameworks.spelling import (
    LINEAR_MODES,
    PAD_MODES,
    Pairs,
    Shape,
    at,
    axes,
    channels_second,
    fixed,
    flat,
    needs,
    new_axes,
    pads_once,
    symmetric,
    with_axis,
)

_SAME_NAME = """abs negative sign floor ceil round reciprocal square sqrt rsqrt exp expm1 log log2
    log1p sin cos tan asin acos atan sinh cosh tanh erf isnan isfinite logical_not relu sigmoid
    add subtract multiply divide pow maximum minimum fmod remainder floor_divide atan2 less
    less_equal logical_and logical_or where reshape tril"""
_FUNCTIONAL = "leaky_relu elu silu mish hardswish"


def _reduction(function: Kernel) -> Kernel:
    return lambda x, axis, keepdims, **more: function(
        x, axes(axis, x.ndim), keepdim=keepdims, **more
    )


def _prod(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    """`torch.prod` takes one axis."""
    if len(dims) == 1:
        return torch.prod(x, dims[0], keepdim)
    kept = x.ndim - len(dims)
    y = torch.prod(x.movedim(dims, list(range(kept, x.ndim))).flatten(kept) if dims else x, -1)
    return y.reshape([1 if i in dims else n for i, n in enumerate(x.shape)]) if keepdim else y


def _unsqueeze(x: Tensor, axis: int | Shape) -> Tensor:
    for i in new_axes(axis, x.ndim):
        x = x.unsqueeze(i)
    return x


def _split(x: Tensor, sections: int | Shape, axis: int) -> list[Tensor]:
    return list(
        (torch.tensor_split if isinstance(sections, int) else torch.split)(x, sections, axis)
    )


def _slice(x: Tensor, axes: Shape, starts: Shape, ends: Shape, steps: Shape) -> Tensor:
    for axis, start, end, step in zip(axes, starts, ends, steps):
        if step < 0:  # PyTorch has no negative strides
            x, start, end, step = x.flip(axis), ~start, ~end, -step
        x = x[at(axis, x.ndim, slice(start, end, step))]
    return x


def _pad(x: Tensor, paddings: Pairs, mode: str, value: float) -> Tensor:
    if mode == "constant":
        return F.pad(x, flat(paddings[::-1]), value=value)
    needs(x.ndim <= 4 and not any(flat(paddings[:-3])), "at most three padded axes")
    needs(x.numel() or mode == "wrap", "a tensor that is not empty")
    pads_once(x.shape, paddings, mode)
    return F.pad(x[None], flat(paddings[::-1][:3]), PAD_MODES[mode])[0]


def _from_start(index: Tensor, n: int) -> Tensor:
    """Most of PyTorch's ops refuse a negative index. Any other keeps its layout."""
    if torch.compiler.is_compiling() or (index < 0).any():
        return torch.where(index < 0, index + n, index)
    return index


def _gather(x: Tensor, index: Tensor, axis: int) -> Tensor:
    rows = torch.index_select(x, axis, _from_start(index, x.shape[axis]).reshape(-1))
    return rows.reshape(with_axis(x.shape, axis, index.shape))


def _scattering(function: Kernel) -> Kernel:
    return lambda x, index, updates, axis: function(
        x, axis, _from_start(index, x.shape[axis]), updates
    )


def _embedding(index: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
    """PyTorch reads the padding row as it is stored."""
    rows = F.embedding(index, weight, padding_idx)
    return rows if padding_idx is None else rows.masked_fill((index == padding_idx)[..., None], 0)


def _matmul(x: Tensor, y: Tensor, transpose_x: bool, transpose_y: bool) -> Tensor:
    return (x.mT if transpose_x and x.ndim > 1 else x) @ (y.mT if transpose_y and y.ndim > 1 else y)


def _conv(
    x: Tensor, weight: Tensor, bias: Any, strides: Shape, paddings: Pairs, **attrs: Any
) -> Tensor:
    padding = [before for before, _ in paddings]
    if padding != [after for _, after in paddings]:  # the op pads both sides alike
        x, padding = F.pad(x, flat(paddings[::-1])), [0] * len(paddings)
    function = getattr(F, f"conv{len(strides)}d")
    return function(x, weight, bias, strides, padding, attrs["dilations"], attrs["groups"])


def _conv_transpose(x: Tensor, weight: Tensor, bias: Any, paddings: Pairs, **attrs: Any) -> Tensor:
    rest = [attrs[name] for name in ("output_padding", "groups", "dilations")]
    function = getattr(F, f"conv_transpose{len(paddings)}d")
    return function(x, weight, bias, attrs["strides"], symmetric(paddings), *rest)


def _pool_padding(kernel_size: Shape, paddings: Pairs) -> list[int]:
    padding = symmetric(paddings)
    needs(all(2 * p <= k for p, k in zip(padding, kernel_size)), "padding of at most half a window")
    return padding


def _max_pool(x: Tensor, kernel_size: Shape, strides: Shape, paddings: Pairs, **attrs: Any) -> Any:
    function = getattr(F, f"max_pool{len(strides)}d")
    padding = _pool_padding(kernel_size, paddings)
    return function(x, kernel_size, strides, padding, attrs["dilations"], attrs["ceil_mode"])


def _avg_pool(x: Tensor, kernel_size: Shape, strides: Shape, paddings: Pairs, **attrs: Any) -> Any:
    needs(all(map(int.__le__, kernel_size, x.shape[2:])) or x.ndim == 4, "the window to fit in x")
    function = getattr(F, f"avg_pool{len(strides)}d")
    padding = _pool_padding(kernel_size, paddings)
    return function(x, kernel_size, strides, padding, attrs["ceil_mode"], not attrs["exclusive"])


def _positions(size: Shape, kernel_size: Shape, strides: Shape, dilations: Shape) -> list[int]:
    parts = zip(size, kernel_size, strides, dilations)
    return [(n - d * (k - 1) - 1) // s + 1 for n, k, s, d in parts]


def _unfold(x: Tensor, paddings: Pairs, value: float, **window: Shape) -> Tensor:
    needs(len(paddings) == 2 and x.shape[1], "images with two axes and a channel")
    x = F.pad(x, flat(paddings[::-1]), value=value)
    columns = F.unfold(x, window["kernel_size"], window["dilations"], 0, window["strides"])
    taps = math.prod(window["kernel_size"])
    return columns.reshape(*x.shape[:2], taps, *_positions(x.shape[2:], **window))


def _fold(x: Tensor, size: Shape, paddings: Pairs, **window: Shape) -> Tensor:
    needs(len(paddings) == 2 and x.shape[1], "images with two axes and a channel")
    columns, padding = x.flatten(3).flatten(1, 2), symmetric(paddings)
    return F.fold(
        columns, size, window["kernel_size"], window["dilations"], padding, window["strides"]
    )


def _interpolate(x: Tensor, size: Shape, mode: str, align_corners: bool) -> Tensor:
    if mode == "nearest":
        return F.interpolate(x, size)
    return F.interpolate(x, size, mode=LINEAR_MODES[len(size)], align_corners=align_corners)


def _group_norm(
    x: Tensor, scale: Any, bias: Any, groups: int, epsilon: float, data_layout: str
) -> Tensor:
    x, back = channels_second(x, data_layout, torch.movedim)
    return back(torch.group_norm(x, groups, scale, bias, epsilon))


def _instance_norm(x: Tensor, scale: Any, bias: Any, epsilon: float, data_layout: str) -> Tensor:
    x, back = channels_second(x, data_layout, torch.movedim)
    needs(math.prod(x.shape[2:]) > 1, "more than one element in an instance")
    return back(F.instance_norm(x, weight=scale, bias=bias, eps=epsilon))


def _wide(x: Tensor) -> Tensor:
    return x.detach().to(torch.promote_types(x.dtype, torch.float32))


def _batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, **attrs: Any
) -> tuple[Tensor, ...]:
    """PyTorch's momentum is 1 less ours, its running variance unbiased, and at test time it saves
    no statistics. Those outputs are filled in from its other ops.
    """
    x, back = channels_second(x, attrs["data_layout"], torch.movedim)
    training = not (attrs["is_test"] or attrs["use_global_stats"])
    needs(not training or x.numel() > len(mean), "more than one value for each channel")
    share, epsilon, mean_out = 1 - attrs["momentum"], attrs["epsilon"], mean.clone()
    y, centre, rstd = torch.native_batch_norm(
        x, scale, bias, mean_out, variance.clone(), training, share, epsilon
    )
    if training:
        spread = torch.var(_wide(x), [0, *range(2, x.ndim)], correction=0)
        variance = torch.lerp(_wide(variance), spread, share)
    else:
        centre, rstd = mean, torch.rsqrt(_wide(variance) + epsilon)
    statistics = (t.to(mean.dtype) for t in (mean_out, variance, centre, rstd))
    return back(F.relu(y) if attrs["fuse_with_relu"] else y), *statistics


def _cross_entropy(logits: Tensor, label: Tensor, weight: Any, axis: int, **attrs: Any) -> Tensor:
    return F.cross_entropy(logits.movedim(axis, min(logits.ndim - 1, 1)), label, weight, **attrs)


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool, scale: Any) -> Tensor:
    if causal and mask is not None:  # it takes one or the other
        seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
        mask = mask & seen if mask.dtype == torch.bool else torch.where(seen, mask, -math.inf)
    return F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal and mask is None, scale=scale, enable_gqa=True
    )


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """The global generator, which is put back afterwards."""
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type):
        (torch.get_device_module(device) if devices else torch.default_generator).manual_seed(seed)
        yield


def _dropout(x: Tensor, p: float, seed: int, training: bool) -> Any:
    with _seeded(seed, x.device):
        return torch.native_dropout(x, p, training)


def _sampler(device: torch.device, method: Kernel, *parameters: str) -> Kernel:
    def kernel(shape: Shape, dtype: str, seed: int, **attrs: float) -> Tensor:
        out = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
        with _seeded(seed, device):
            return method(out, *(attrs[name] for name in parameters))

    return kernel


def kernels(device: torch.device) -> dict[str, Kernel]:
    reductions = {name: getattr(torch, name) for name in ("sum", "mean", "var", "any", "all")}
    reductions |= {"max": torch.amax, "min": torch.amin, "prod": _prod}
    return {
        **{name: getattr(torch, name) for name in _SAME_NAME.split()},
        **{name: getattr(F, name) for name in _FUNCTIONAL.split()},
        **{name: _reduction(function) for name, function in reductions.items()},
        "equal": torch.eq,
        "gelu": lambda x, approximate: F.gelu(x, approximate="tanh" if approximate else "none"),
        # Past the default threshold of 20, x differs from softplus(x) in float64.
        "softplus": partial(F.softplus, threshold=40),
        "hardsigmoid": fixed(F.hardsigmoid, slope=1 / 6, offset=0.5),
        "clip": lambda x, min, max: x.clone() if min is max is None else x.clip(min, max),
        "logsumexp": lambda x, axis, keepdims: torch.logsumexp(
            x, axes(axis, x.ndim) or 0, keepdims
        ),
        "argmax": lambda x, axis, keepdims: torch.argmax(x, axis, keepdims),
        "argmin": lambda x, axis, keepdims: torch.argmin(x, axis, keepdims),
        "cumsum": lambda x, axis: torch.cumsum(x, axis),
        "softmax": lambda x, axis: torch.softmax(x, axis),
        "log_softmax": lambda x, axis: torch.log_softmax(x, axis),
        "assign": torch.clone,
        "transpose": lambda x, perm: x.permute(perm or tuple(range(x.ndim))[::-1]),
        "squeeze": lambda x, axis: x.squeeze() if axis is None else x.squeeze(axis),
        "unsqueeze": _unsqueeze,
        "expand": lambda x, shape: x.expand(shape),
        "tile": lambda x, repeats: x.tile(repeats),
        "flip": lambda x, axis: x.flip(axes(axis, x.ndim)),
        "concat": lambda xs, axis: torch.cat(xs, axis),
        "split": _split,
        "slice": _slice,
        "pad": _pad,
        "cast": lambda x, dtype: x.to(getattr(torch, dtype)),
        "fill_constant": lambda shape, value, dtype: torch.full(
            shape, value, dtype=getattr(torch, dtype), device=device
        ),
        "gather": _gather,
        "scatter": _scattering(torch.index_copy),
        "scatter_add": _scattering(torch.index_add),
        "take_along_axis": lambda x, index, axis: x.take_along_dim(
            _from_start(index, x.shape[axis]), axis
        ),
        "embedding": _embedding,
        "one_hot": lambda index, num_classes, dtype: F.one_hot(index, num_classes).to(
            getattr(torch, dtype)
        ),
        "sort": lambda x, axis, descending: tuple(torch.sort(x, axis, descending)),
        "topk": lambda x, k, axis, largest: tuple(torch.topk(x, k, axis, largest)),
        "matmul": _matmul,
        "linear": lambda x, weight, bias: F.linear(x, weight.T, bias),
        "unfold": _unfold,
        "fold": _fold,
        **dict.fromkeys(("conv2d", "conv3d"), _conv),
        **dict.fromkeys(("conv2d_transpose", "conv3d_transpose"), _conv_transpose),
        **dict.fromkeys(("max_pool2d", "max_pool3d"), _max_pool),
        **dict.fromkeys(("avg_pool2d", "avg_pool3d"), _avg_pool),
        "interpolate": _interpolate,
        "layer_norm": lambda x, scale, bias, epsilon, begin_norm_axis: F.layer_norm(
            x, x.shape[begin_norm_axis:], scale, bias, epsilon
        ),
        "rms_norm": lambda x, scale, epsilon, begin_norm_axis: F.rms_norm(
            x, x.shape[begin_norm_axis:], scale, epsilon
        ),
        "l2_normalize": lambda x, axis, epsilon: F.normalize(x, 2, axis, epsilon),
        "group_norm": _group_norm,
        "instance_norm": _instance_norm,
        "batch_norm": _batch_norm,
        "cross_entropy": _cross_entropy,
        "attention": _attention,
        "dropout": _dropout,
        "uniform": _sampler(device, Tensor.uniform_, "low", "high"),
        "normal": _sampler(device, Tensor.normal_, "mean", "std"),
    }
