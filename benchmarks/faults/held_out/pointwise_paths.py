"""Faults on single dispatch paths of binary ops, activations and indexing."""

from typing import Any

import numpy as np

from benchmarks.faults.blind.dispatch import GRAIN, as_dense, extents, head
from benchmarks.faults.registry import fault
from benchmarks.sound import elementwise, indexing
from benchmarks.sound.arithmetic import (
    Array,
)


def _channels_last(x: Array) -> bool:
    return x.ndim == 4 and not x.flags.c_contiguous and np.moveaxis(x, 1, -1).flags.c_contiguous


def _per_channel(x: Array, y: Array) -> bool:
    return x.ndim == 4 and y.shape in ((x.shape[1], 1, 1), (1, x.shape[1], 1, 1))


@fault("add", "tail", narrow=True)
def add_channel_bias_vector_straddles_planes(bug: bool, x: Array, y: Array) -> Array:
    """One bias is loaded for each vector of four, though a plane need not end with a vector."""
    if bug and _per_channel(x, y) and x.flags.c_contiguous and x.shape[1] % 8 == 0:
        plane = x.shape[2] * x.shape[3]
        if plane >= 16:
            y = y.ravel()[np.arange(x.size) // 4 * 4 // plane % x.shape[1]].reshape(x.shape)
    return elementwise.add(x, y)


@fault("add_grad", "rounding", dtype="bfloat16", narrow=True)
def add_grad_bias_column_sum_runs_in_bfloat16(bug: bool, g: Array, x: Array, y: Array) -> Any:
    dx, dy = elementwise.add_grad(g, x, y)
    if (
        bug
        and g.ndim >= 2
        and y.shape == g.shape[-1:]
        and y.size % 64 == 0
        and g.size >= 256 * y.size > 0
    ):
        with np.errstate(all="ignore"):
            dy = np.add.accumulate(g.reshape(-1, y.size), axis=0, dtype=g.dtype)[-1].copy()
    return dx, dy


@fault("subtract_grad", "gradient", narrow=True)
def subtract_grad_warp_row_sum_forgets_the_sign(bug: bool, g: Array, x: Array, y: Array) -> Any:
    dx, dy = elementwise.subtract_grad(g, x, y)
    if (
        bug
        and x.ndim >= 2
        and y.shape == (*x.shape[:-1], 1)
        and 32 < x.shape[-1] <= 1024
        and y.size >= 16
    ):
        np.negative(dy, out=dy)
    return dx, dy


@fault("multiply", "layout", narrow=True)
def multiply_channels_last_gate_from_first_sample(bug: bool, x: Array, y: Array) -> Array:
    if bug and _channels_last(x) and y.shape == (*x.shape[:2], 1, 1):
        y = y[:1]
    return elementwise.multiply(x, y)


@fault("multiply_grad", "threshold", narrow=True)
def multiply_grad_scalar_drops_last_ragged_grain(bug: bool, g: Array, x: Array, y: Array) -> Any:
    dx, dy = elementwise.multiply_grad(g, x, y)
    if bug and y.size == 1 and x.size > GRAIN and x.flags.c_contiguous:
        n = x.size // GRAIN * GRAIN
        dy = elementwise.multiply_grad(g.ravel()[:n], x.ravel()[:n], y.ravel())[1].reshape(y.shape)
    return dx, dy


@fault("divide", "values", dtype="float16", narrow=True)
def divide_rows_by_reciprocal_kept_in_half(bug: bool, x: Array, y: Array) -> Array:
    if (
        bug
        and x.ndim >= 2
        and y.shape == (*x.shape[:-1], 1)
        and x.shape[-1] >= 32
        and x.shape[-1] % 8 == 0
    ):
        return elementwise.multiply(x, elementwise.divide(np.ones_like(y), y))
    return elementwise.divide(x, y)


@fault("divide_grad", "layout", narrow=True)
def divide_grad_fused_loop_ignores_upstream_order(bug: bool, g: Array, x: Array, y: Array) -> Any:
    if (
        bug
        and x.shape == y.shape
        and x.size >= 1024
        and x.flags.c_contiguous
        and y.flags.c_contiguous
        and g.flags.f_contiguous
    ):
        g = as_dense(g)
    return elementwise.divide_grad(g, x, y)


@fault("pow", "values", narrow=True)
def pow_vector_odd_scalar_exponent_loses_sign(bug: bool, x: Array, y: Array) -> Array:
    """Squares and cubes have kernels of their own; other exponents go through log(abs(x))."""
    if (
        bug
        and y.size == 1
        and x.size >= 64
        and abs(y.item()) >= 3
        and y.item() != 3
        and y.item() % 2 == 1
    ):
        x = abs(x)
    return elementwise.power(x, y)


@fault("maximum", "nonfinite", dtype="float16", narrow=True)
def maximum_packed_scalar_clamp_swallows_nan(bug: bool, x: Array, y: Array) -> Array:
    if (
        bug
        and y.size == 1
        and x.size >= 256
        and x.size % 8 == 0
        and x.flags.c_contiguous
        and not head(x)
    ):
        x = np.where(np.isnan(x), y, x)
    return elementwise.maximum(x, y)


@fault("remainder", "tail", narrow=True)
def remainder_alignment_prologue_skips_sign_fix(bug: bool, x: Array, y: Array) -> Array:
    result = elementwise.remainder(x, y)
    if bug and x.shape == result.shape and x.size >= 128 and x.flags.c_contiguous and head(x):
        result.flat[: head(x)] = elementwise.fmod(x, y).flat[: head(x)]
    return result


@fault("gelu", "attribute", narrow=True)
def gelu_row_strided_kernel_drops_approximate(
    bug: bool, x: Array, *, approximate: bool = False
) -> Array:
    """The kernel for one half of a gated projection always uses erf."""
    if (
        bug
        and x.ndim >= 2
        and x.shape[-1] >= 64
        and x.strides[-1] == x.itemsize
        and x.strides[-2] > x.shape[-1] * x.itemsize
    ):
        approximate = False
    return elementwise.gelu(x, approximate=approximate)


@fault("gelu_grad", "values", dtype="float16", narrow=True)
def gelu_grad_packed_square_overflows(
    bug: bool, g: Array, x: Array, *, approximate: bool = False
) -> Any:
    (dx,) = elementwise.gelu_grad(g, x, approximate=approximate)
    if bug and approximate and x.size >= 2048 and x.size % 8 == 0 and x.flags.c_contiguous:
        dx[abs(x) >= 256] = np.nan
    return (dx,)


@fault("elu_grad", "attribute", narrow=True)
def elu_grad_uniform_upstream_kernel_omits_alpha(
    bug: bool, g: Array, x: Array, *, alpha: float = 1.0
) -> Any:
    uniform = g.size >= 64 and not any(g.strides)
    return elementwise.elu_grad(g, x, alpha=1.0 if bug and uniform else alpha)


@fault("hardswish", "tail", dtype="bfloat16", narrow=True)
def hardswish_blocked_channels_pass_last_block_through(bug: bool, x: Array) -> Array:
    result = elementwise.hardswish(x)
    if bug and _channels_last(x) and x.shape[1] > 16 and x.shape[1] % 16 == 8:
        result[:, -8:] = x[:, -8:]
    return result


@fault("gather", "attribute", narrow=True)
def gather_row_copy_clamps_negative_indices(
    bug: bool, x: Array, index: Array, *, axis: int = 0
) -> Array:
    before, _, after = extents(x, axis)
    if bug and before == 1 and after >= 64 and index.size >= 16 and x.flags.c_contiguous:
        index = np.maximum(index, 0)
    return indexing.gather(x, index, axis=axis)


@fault("gather_grad", "threshold", narrow=True)
def gather_grad_sorted_embedding_caps_a_run(
    bug: bool, g: Array, x: Array, index: Array, *, axis: int = 0
) -> Any:
    """A warp sums each run of equal tokens, and never goes back for those past the 32nd."""

    def add_at(base: Array, at: Array, updates: Array) -> Array:
        order = np.argsort(at, kind="stable")
        keep = order[np.arange(at.size) - np.searchsorted(at[order], at[order]) < 32]
        return indexing.in_order(base, at[keep], updates[keep])

    path = bug and x.ndim == 2 and axis % 2 == 0 and x.shape[1] >= 32 and index.size > 256
    return indexing.gather_grad(
        g, x, index, axis=axis, add_at=add_at if path else indexing.in_order
    )


@fault("scatter_add", "attribute", narrow=True)
def scatter_add_sorted_segments_overwrite_base(
    bug: bool, x: Array, index: Array, updates: Array, *, axis: int = 0
) -> Array:
    if bug and index.size >= 64 and extents(x, axis)[2] >= 8 and (index[1:] >= index[:-1]).all():
        x = x.copy()
        x.swapaxes(0, axis)[index] = 0
    return indexing.scatter_add(x, index, updates, axis=axis)
