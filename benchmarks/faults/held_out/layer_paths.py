"""Faults on single dispatch paths of matrix products and norms."""

from typing import Any

import numpy as np

from benchmarks.faults.blind.dispatch import extents
from benchmarks.faults.registry import fault
from benchmarks.sound import linear, norms
from benchmarks.sound.arithmetic import (
    Array,
    count,
)


def _operands(x: Array, y: Array, attrs: dict[str, Any]) -> tuple[Array, Array]:
    return linear.matrices(x, y, attrs.get("transpose_x", False), attrs.get("transpose_y", False))


@fault("matmul", "tail", dtype="float16", narrow=True)
def matmul_decode_kernel_drops_half_a_k_tile(bug: bool, x: Array, y: Array, **attrs: Any) -> Array:
    """The path asks that K be a multiple of 8, but its loop steps by 16."""
    a, b = _operands(x, y, attrs)
    k, n = b.shape[-2:]
    if (
        bug
        and attrs.get("transpose_y")
        and a.shape[-2] <= 4
        and n >= 64
        and k > 128
        and k % 16 == 8
    ):
        attrs["dot"] = lambda p, q: linear.blas(p[..., :-8], q[..., :-8, :])
    return linear.matmul(x, y, **attrs)


@fault("matmul", "layout", narrow=True)
def matmul_folds_permuted_heads_into_one_batch(
    bug: bool, x: Array, y: Array, **attrs: Any
) -> Array:
    """Batch and head are merged as if the heads had never been transposed."""
    if (
        bug
        and x.ndim == y.ndim == 4
        and x.shape[:2] == y.shape[:2]
        and min(x.shape[2:]) >= 8
        and 0 < x.strides[1] < x.strides[2]
        and x.strides[3] == x.itemsize
    ):
        x = np.ascontiguousarray(x.swapaxes(1, 2)).reshape(x.shape)
    return linear.matmul(x, y, **attrs)


@fault("matmul_grad", "threshold", narrow=True)
def matmul_grad_shared_weight_keeps_last_batch_chunk(
    bug: bool, g: Array, x: Array, y: Array, **attrs: Any
) -> Any:
    """Each launch of 32 matrices overwrites the weight gradient of the one before."""
    dx, dy = linear.matmul_grad(g, x, y, **attrs)
    if bug and x.ndim == 3 and y.ndim == 2 and len(x) > 32 and min(y.shape) >= 16:
        last = (len(x) - 1) // 32 * 32
        dy = linear.matmul_grad(g[last:], x[last:], y, **attrs)[1]
    return dx, dy


@fault("layer_norm", "attribute", dtype="bfloat16", narrow=True)
def layer_norm_fixed_width_kernel_needs_scale_for_bias(
    bug: bool, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Array:
    n = count(x, norms.trailing_axes(x, attrs.get("begin_norm_axis", -1)))
    if bug and scale is None and 256 <= n <= 4096 and n % 256 == 0:
        bias = None
    return norms.layer_norm(x, scale, bias, **attrs)


@fault("layer_norm_grad", "tail", narrow=True)
def layer_norm_grad_two_stage_scale_drops_ragged_rows(
    bug: bool, g: Array, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Any:
    dx, dscale, dbias = norms.layer_norm_grad(g, x, scale, bias, **attrs)
    m, n, _ = extents(x, norms.trailing_axes(x, attrs.get("begin_norm_axis", -1)))
    if bug and scale is not None and m > 512 and m % 32 and n >= 64:
        g, x = (a.reshape(m, n)[: m // 32 * 32] for a in (g, x))
        short = norms.layer_norm_grad(g, x, scale.ravel(), None, epsilon=attrs.get("epsilon", 1e-5))
        dscale = short[1].reshape(scale.shape)
    return dx, dscale, dbias


@fault("group_norm", "values", narrow=True)
def group_norm_large_nhwc_planes_use_raw_moments(
    bug: bool, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Array:
    def moments(row: Array) -> tuple[Array, Array]:
        mean = row.mean(-1)
        return mean, np.maximum((row * row).mean(-1) - mean * mean, 0) * row.shape[-1]

    if (
        bug
        and attrs.get("data_layout") == "NHWC"
        and x.size
        and np.prod(x.shape[1:-1]) >= 1024
        and x.shape[-1] >= 8
    ):
        attrs["moments"] = moments
    return norms.group_norm(x, scale, bias, **attrs)


@fault("group_norm_grad", "gradient", dtype="float16", narrow=True)
def group_norm_grad_instance_path_keeps_last_sample_bias(
    bug: bool, g: Array, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Any:
    dx, dscale, dbias = norms.group_norm_grad(g, x, scale, bias, **attrs)
    n, c, *spatial = norms.channels_second(x, attrs.get("data_layout", "NCHW")).shape
    if bug and n > 1 and c == attrs.get("groups", 1) and c >= 8 and np.prod(spatial) >= 64:
        dbias = norms.group_norm_grad(g[-1:], x[-1:], scale, bias, **attrs)[2]
    return dx, dscale, dbias


@fault("batch_norm", "tail", narrow=True)
def batch_norm_nhwc_inference_masked_block_skips_relu(
    bug: bool, x: Array, *rest: Array, **attrs: Any
) -> Any:
    result = norms.batch_norm(x, *rest, **attrs)
    c = x.shape[-1]
    if (
        bug
        and attrs.get("is_test")
        and attrs.get("fuse_with_relu")
        and attrs.get("data_layout") == "NHWC"
        and c > 16
        and c % 16
    ):
        plain = norms.batch_norm(x, *rest, **attrs | {"fuse_with_relu": False})[0]
        result[0][..., c // 16 * 16 :] = plain[..., c // 16 * 16 :]
    return result


@fault("batch_norm_grad", "state", narrow=True)
def batch_norm_grad_wide_rank_two_ignores_frozen_stats(
    bug: bool, g: Array, x: Array, *rest: Array, **attrs: Any
) -> Any:
    if bug and x.ndim == 2 and x.shape[0] >= 16 and x.shape[1] >= 128:
        attrs["use_global_stats"] = False
    return norms.batch_norm_grad(g, x, *rest, **attrs)
