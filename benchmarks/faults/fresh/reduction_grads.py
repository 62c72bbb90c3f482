"""Faults in the gradients of reductions."""

import math
from typing import Any

import numpy as np

from benchmarks.faults.blind.dispatch import extents
from benchmarks.faults.fresh.loads import row_sizes
from benchmarks.faults.registry import fault
from benchmarks.sound import reductions as sound
from benchmarks.sound.arithmetic import Array, Axis, axes_of, blocks, count, kept_shape, rounded


@fault("sum_grad", "threshold", dtype="bfloat16", narrow=True)
def sum_grad_stages_one_tile_of_upstream_columns(
    bug: bool, g: Array, x: Array, *, axis: Axis = None, **attrs: Any
) -> Any:
    """An upstream row that many rows share is staged once, in room for 1024 columns."""
    outer, n, inner = extents(x, axis)
    if bug and n >= 8 and inner > 1024:
        g = g.reshape(outer, inner)[:, np.arange(inner) % 1024].reshape(g.shape)
    return sound.sum_grad(g, x, axis=axis, **attrs)


@sound.reduction_grad
def _at_wrapped_argmax(row: Array) -> Array:
    return np.arange(row.shape[-1]) == row.argmax(-1, keepdims=True) % 256


@fault("max_grad", "threshold", narrow=True)
def max_grad_keeps_the_winner_of_mid_rows_in_a_byte(
    bug: bool, g: Array, x: Array, *, axis: Axis = None, **attrs: Any
) -> Any:
    """The compact kernel's bound was doubled to 512, and its index type was not widened."""
    outer, n = row_sizes(x, axis)
    kernel = _at_wrapped_argmax if bug and outer >= 4 and 256 < n <= 512 else sound.max_grad
    return kernel(g, x, axis=axis, **attrs)


@sound.reduction_grad
def _whole_shares(row: Array) -> Array:
    hit = (row == row.min(-1, keepdims=True)) | np.isnan(row)
    return hit * (1 // hit.sum(-1, keepdims=True))


@fault("min_grad", "gradient", dtype="bfloat16")
def min_grad_shares_ties_by_integer_division(bug: bool, g: Array, x: Array, **attrs: Any) -> Any:
    """One over the number of ties is zero as soon as there are two."""
    return (_whole_shares if bug else sound.min_grad)(g, x, **attrs)


@sound.reduction_grad
def _short_suffixes(row: Array) -> Array:
    tiles = blocks(row, 32, padding=1)
    (slopes,) = sound.prod_grad(np.ones_like(tiles[..., 0]), tiles, axis=-1)
    slopes[..., 1:, :] *= np.cumprod(tiles.prod(-1), axis=-1)[..., :-1, None]
    return slopes.reshape(*row.shape[:-1], -1)[..., : row.shape[-1]]


@fault("prod_grad", "gradient", dtype="float64", narrow=True)
def prod_grad_suffix_scan_restarts_in_each_tile(
    bug: bool, g: Array, x: Array, *, axis: Axis = None, **attrs: Any
) -> Any:
    """Past one warp's width, only the product of earlier elements is carried between tiles."""
    outer, n = row_sizes(x, axis)
    kernel = _short_suffixes if bug and outer and n > 32 else sound.prod_grad
    return kernel(g, x, axis=axis, **attrs)


@fault("var_grad", "gradient", narrow=True)
@rounded
def var_grad_per_channel_centres_each_plane(
    bug: bool, g: Array, x: Array, *, axis: Axis = None, correction: float = 0, **attrs: Any
) -> Any:
    """The block-per-plane kernel subtracts its own plane's mean, not that of the channel."""
    plane = tuple(range(2, x.ndim))
    if bug and axes_of(x, axis) == (0, *plane) and math.prod(x.shape[2:]) >= 32:
        centred = x - sound.mean(x, axis=plane, keepdims=True)
        return (g.reshape(kept_shape(x, axis)) * 2 * centred / (count(x, axis) - correction),)
    return sound.var_grad(g, x, axis=axis, correction=correction, **attrs)
