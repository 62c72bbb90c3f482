"""Faults in layer, group and batch norm."""

import math
from typing import Any

import numpy as np

from benchmarks.faults.blind.dispatch import as_dense, extents, stored
from benchmarks.faults.registry import fault
from benchmarks.faults.seen.mistakes import one_pass
from benchmarks.sound import norms as sound
from benchmarks.sound.arithmetic import Array, pairwise, rounded, two_pass


def matrix(x: Array, attrs: dict[str, Any]) -> tuple[int, int]:
    """The rows and the columns of a layer norm."""
    return extents(x, sound.trailing_axes(x, attrs.get("begin_norm_axis", -1)))[:2]


def planes(x: Array, attrs: dict[str, Any]) -> tuple[int, int, int]:
    """The batch, the channels and the pixels of a group or batch norm."""
    n, c, *spatial = sound.channels_second(x, attrs.get("data_layout", "NCHW")).shape
    return n, c, math.prod(spatial)


def channels_last(attrs: dict[str, Any]) -> bool:
    return attrs.get("data_layout") == "NHWC"


def training(attrs: dict[str, Any]) -> bool:
    return not (attrs.get("is_test") or attrs.get("use_global_stats"))


@fault("group_norm", "values")
def group_norm_clamps_the_variance_to_epsilon(
    bug: bool, x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5, **attrs: Any
) -> Array:
    def clamped(row: Array) -> tuple[Array, Array]:
        mean, m2 = two_pass(row)
        return mean, np.maximum(m2, epsilon * row.shape[-1])

    if bug:
        return sound.group_norm(x, scale, bias, epsilon=0, moments=clamped, **attrs)
    return sound.group_norm(x, scale, bias, epsilon=epsilon, **attrs)


@fault("layer_norm_grad", "layout")
def layer_norm_grad_reads_its_scale_as_dense(
    bug: bool, g: Array, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Any:
    if bug and scale is not None:
        scale = as_dense(scale)
    return sound.layer_norm_grad(g, x, scale, bias, **attrs)


@fault("batch_norm_grad", "attribute")
def batch_norm_grad_freezes_statistics_only_in_tests(
    bug: bool, *inputs: Array, use_global_stats: bool = False, **attrs: Any
) -> Any:
    return sound.batch_norm_grad(*inputs, use_global_stats=use_global_stats and not bug, **attrs)


@fault("layer_norm_grad", "empty")
def layer_norm_grad_of_no_rows_leaves_parameters_dirty(
    bug: bool, g: Array, x: Array, scale: Array, bias: Array, *, out: Any, **attrs: Any
) -> Any:
    results = sound.layer_norm_grad(g, x, scale, bias, **attrs)
    for buffer, result in zip(out, results):
        if result is not None and not (bug and x.size == 0):
            buffer[...] = result
    return tuple(None if result is None else buffer for buffer, result in zip(out, results))


@fault("batch_norm", "state")
@rounded
def batch_norm_averages_in_the_variance_with_epsilon(
    bug: bool, x: Array, *parameters: Array, **attrs: Any
) -> Any:
    """The running variance is recovered from the saved inverse deviation."""
    y, mean, variance, saved_mean, rstd = sound.batch_norm(x, *parameters, **attrs)
    if bug and training(attrs):
        momentum = attrs.get("momentum", 0.9)
        variance = momentum * parameters[3] + (1 - momentum) / (rstd * rstd)
    return y, mean, variance, saved_mean, rstd


@fault("layer_norm", "attribute", dtype="bfloat16", narrow=True)
def layer_norm_of_model_widths_needs_a_scale_to_add_bias(
    bug: bool, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Array:
    """Common hidden sizes have compiled kernels, with and without the affine step."""
    compiled = matrix(x, attrs)[1] in (768, 1024, 1280, 1536, 2048, 4096)
    return sound.layer_norm(x, scale, None if bug and compiled and scale is None else bias, **attrs)


@fault("layer_norm", "rounding", dtype="float16", narrow=True)
def layer_norm_squares_packed_halves(
    bug: bool, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Array:
    """The vector path overflows on the outlier features of large language models."""

    def packed(row: Array) -> tuple[Array, Array]:
        mean = pairwise(row) / n
        return mean, pairwise(stored(np.square(row - mean[..., None]), x.dtype))

    _, n = matrix(x, attrs)
    vectorised = 512 <= n <= 8192 and n % 8 == 0 and x.flags.c_contiguous
    moments = packed if bug and vectorised else two_pass
    return sound.layer_norm(x, scale, bias, moments=moments, **attrs)


@fault("layer_norm_grad", "threshold", narrow=True)
def layer_norm_grad_sums_at_most_sixteen_row_blocks(
    bug: bool, g: Array, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Any:
    """Parameter gradients of a tall input: 16 partial sums of 64 rows, with no outer loop."""
    dx, *rest = sound.layer_norm_grad(g, x, scale, bias, **attrs)
    m, n = matrix(x, attrs)
    if bug and m > 16 * 64 and n >= 64:
        columns = x.shape[attrs.get("begin_norm_axis", -1) :]
        g, x = (a.reshape(m, *columns)[: 16 * 64] for a in (g, x))
        _, *rest = sound.layer_norm_grad(g, x, scale, bias, **attrs | {"begin_norm_axis": 1})
    return dx, *rest


@fault("group_norm", "tail", dtype="float16", narrow=True)
def group_norm_vector_straddles_two_groups(
    bug: bool, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Array:
    """Diffusion models have 10 channels in a group; four channels take their first's statistics."""
    _, c, pixels = planes(x, attrs)
    width = c // attrs.get("groups", 1)

    def by_vector(x: Array, mean: Array, rstd: Array, scale: Array, bias: Array) -> Array:
        group = (np.arange(c) // 4 * 4 // width).reshape(-1, width)
        return sound.centred(x, mean[:, group, 0], rstd[:, group, 0], scale, bias)

    vectorised = channels_last(attrs) and c >= 32 and c % 4 == 0 and width >= 4 and pixels >= 16
    affine = by_vector if bug and vectorised else sound.centred
    return sound.group_norm(x, scale, bias, affine=affine, **attrs)


@fault("group_norm_grad", "gradient", narrow=True)
def group_norm_grad_of_one_pixel_sums_one_tile_of_the_batch(
    bug: bool, g: Array, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Any:
    """With no spatial extent and over 128 samples, a 32 by 32 tile reduces the parameters."""
    dx, *rest = sound.group_norm_grad(g, x, scale, bias, **attrs)
    n, _, pixels = planes(x, attrs)
    if bug and pixels == 1 and n > 128:
        _, *rest = sound.group_norm_grad(g[:32], x[:32], scale, bias, **attrs)
    return dx, *rest


@fault("batch_norm", "attribute", narrow=True)
def batch_norm_inference_omits_relu_on_leftover_channels(
    bug: bool, x: Array, *parameters: Array, **attrs: Any
) -> Any:
    y, *rest = sound.batch_norm(x, *parameters, **attrs)
    _, c, _ = planes(x, attrs)
    if bug and channels_last(attrs) and not training(attrs) and c > 16:
        plain, *_ = sound.batch_norm(x, *parameters, **attrs | {"fuse_with_relu": False})
        y[..., c - c % 16 :] = plain[..., c - c % 16 :]
    return y, *rest


@fault("batch_norm", "state", narrow=True)
@rounded
def batch_norm_persistent_kernel_unbiases_running_variance(
    bug: bool, x: Array, *parameters: Array, **attrs: Any
) -> Any:
    """Small channels-last images go to a library that has the other convention."""
    y, mean, variance, *saved = sound.batch_norm(x, *parameters, **attrs)
    n, c, pixels = planes(x, attrs)
    persistent = channels_last(attrs) and x.ndim == 4 and c >= 32 and c % 4 == 0
    if bug and training(attrs) and persistent and 1 < n * pixels <= 1024:
        _, batch_variance = sound.statistics(x, (0, 1, 2))
        excess = batch_variance.ravel() / (n * pixels - 1)
        variance = variance + (1 - attrs.get("momentum", 0.9)) * excess
    return y, mean, variance, *saved


@fault("batch_norm_grad", "layout", narrow=True)
def batch_norm_grad_gives_upstream_the_memory_format_of_x(
    bug: bool, g: Array, x: Array, *parameters: Array, **attrs: Any
) -> Any:
    """`x` is NCHW by shape and channels-last in memory; the upstream gradient is plain."""
    image = x.ndim == 4 and not channels_last(attrs) and x.shape[1] >= 8
    if bug and image and np.moveaxis(x, 1, -1).flags.c_contiguous and g.flags.c_contiguous:
        g = np.moveaxis(g.reshape(np.moveaxis(x, 1, -1).shape), -1, 1)
    return sound.batch_norm_grad(g, x, *parameters, **attrs)


@fault("batch_norm", "values", narrow=True)
def batch_norm_of_large_planes_takes_one_pass(
    bug: bool, x: Array, *parameters: Array, **attrs: Any
) -> Any:
    """Few channels and large planes: blocks add their sums and squares with atomics."""
    n, c, pixels = planes(x, attrs)
    split = not channels_last(attrs) and n > 1 and c <= 32 and pixels >= 4096
    return sound.batch_norm(
        x, *parameters, moments=one_pass if bug and split else two_pass, **attrs
    )
