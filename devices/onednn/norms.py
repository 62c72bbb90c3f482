"""The layer and batch normalisation primitives. Their parameters and statistics are float32."""

import math
from typing import Any

import numpy as np

from opharness.devices.onednn import _binding as dnnl
from opharness.devices.onednn.elementwise import eltwise, weighted_sum
from opharness.devices.onednn.primitives import (
    any_layout,
    copy,
    create,
    reshaped,
    run,
    widened,
    workspace,
)
from opharness.devices.onednn.table import kernel
from opharness.devices.onednn.tensor import empty
from opharness.dtypes import Array


def _flat(parameter: Array) -> Array:
    return None if parameter is None else reshaped(parameter, (-1,))


def _rows(x: Array, axis: int) -> Array:
    return reshaped(x, (-1, math.prod(x.shape[axis:])))


def _layer_flags(scale: Array, bias: Array) -> Any:
    return dnnl.use_scale * (scale is not None) | dnnl.use_shift * (bias is not None)


def _layer_forward(x: Array, scale: Array, bias: Array, y: Array, epsilon: float) -> Any:
    """Returns the primitive, and what the backward one reads."""
    saved: dict[str, Array] = {"mean": empty((len(x),)), "variance": empty((len(x),))}
    saved |= {"scale": _flat(scale), "shift": _flat(bias)}
    terms = x, x, saved["mean"], epsilon, _layer_flags(scale, bias)
    forward = create("layer_normalization_forward", dnnl.forward_training, *terms)
    run(forward, src=x, dst=y, **saved)
    return forward, saved


@kernel("layer_norm")
def layer_norm(
    x: Array, scale: Array, bias: Array, out: Array, epsilon: float, begin_norm_axis: int
) -> None:
    _layer_forward(_rows(x, begin_norm_axis), scale, bias, _rows(out, begin_norm_axis), epsilon)


@kernel("layer_norm_grad")
def layer_norm_grad(
    g: Array, x: Array, scale: Array, bias: Array, out: Any, epsilon: float, begin_norm_axis: int
) -> None:
    g, x, dx = (_rows(t, begin_norm_axis) for t in (g, x, out[0]))
    forward, saved = _layer_forward(x, scale, bias, empty(x.shape, x.dtype), epsilon)
    flags = _layer_flags(scale, bias)
    kind = dnnl.backward if flags else dnnl.backward_data
    terms = x, x, x, saved["mean"], epsilon, flags
    backward = create("layer_normalization_backward", kind, *terms, forward)
    if not backward.desc(dnnl.ARG_SHIFT).rank:  # 3.2 asks for it, and later versions do not
        del saved["shift"]
    parameters = {"diff_scale": _flat(out[1]), "diff_shift": _flat(out[2])}
    run(backward, src=x, diff_dst=g, diff_src=dx, **parameters, **saved)


def _channels_second(x: Array, data_layout: str) -> Array:
    """NHWC is the same axes to oneDNN, with other strides."""
    return np.moveaxis(x, -1, 1) if data_layout == "NHWC" else x


def _batch_forward(
    x: Array,
    parameters: tuple[Array, ...],
    y: Array,
    epsilon: float,
    is_test: bool,
    use_global_stats: bool,
    fuse_with_relu: bool,
) -> Any:
    """Returns the primitive, its flags, and what the backward one reads."""
    scale, bias, mean, variance = parameters
    flags = dnnl.use_scale | dnnl.use_shift | dnnl.fuse_norm_relu * fuse_with_relu
    if is_test or use_global_stats:
        flags |= dnnl.use_global_stats
    else:
        mean, variance = empty(mean.shape), empty(mean.shape)
    kind = dnnl.forward_inference if is_test else dnnl.forward_training
    forward = create("batch_normalization_forward", kind, x, any_layout(x), epsilon, flags)
    saved = {"scale": scale, "mean": mean, "variance": variance, "workspace": workspace(forward)}
    run(forward, src=x, shift=bias, dst=y, **saved)
    return forward, flags, saved


@kernel("batch_norm")
def batch_norm(
    x: Array, *parameters: Array, out: Any, momentum: float, data_layout: str, **mode: Any
) -> None:
    y, mean_out, variance_out, saved_mean, saved_rstd = out
    x, y = (_channels_second(t, data_layout) for t in (x, y))
    running = used = parameters[2:]
    if x.size:
        _, _, saved = _batch_forward(x, parameters, y, **mode)
        used = saved["mean"], saved["variance"]
    copy(used[0], saved_mean)
    attrs = {"scale": 1, "bias": mode["epsilon"], "bias_after_scale": True}
    eltwise("rsqrt", eltwise("scale", widened(used[1]), **attrs), saved_rstd)
    for old, new, result in zip(running, used, (mean_out, variance_out)):
        mixed = old if new is old else weighted_sum([widened(old), new], [momentum, 1 - momentum])
        if mixed is not result:  # in place, frozen statistics are there already
            copy(mixed, result)


@kernel("batch_norm_grad")
def batch_norm_grad(
    g: Array, x: Array, *parameters: Array, out: Any, momentum: float, data_layout: str, **mode: Any
) -> None:
    g, x, dx = (_channels_second(t, data_layout) for t in (g, x, out[0]))
    # Only a training primitive leaves a workspace.
    mode |= {"is_test": False, "use_global_stats": mode["is_test"] or mode["use_global_stats"]}
    forward, flags, saved = _batch_forward(x, parameters, empty(x.shape, x.dtype), **mode)
    terms = *[forward.desc(dnnl.ARG_SRC)] * 3, mode["epsilon"], flags
    backward = create("batch_normalization_backward", dnnl.backward, *terms, forward)
    run(backward, src=x, diff_dst=g, diff_src=dx, diff_scale=out[1], diff_shift=out[2], **saved)
