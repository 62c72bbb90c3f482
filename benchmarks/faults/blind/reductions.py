"""Faults in ops that reduce axes away."""

from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from benchmarks.faults.blind.dispatch import GRAIN, extents, stored
from benchmarks.faults.registry import fault
from benchmarks.sound import reductions as sound
from benchmarks.sound.arithmetic import (
    Array,
    Axis,
    along,
    blocks,
    count,
    kept_shape,
    pairwise,
    reduce,
    rounded,
    two_pass,
)


@fault("logsumexp", "values")
@rounded
def logsumexp_starts_its_maximum_at_zero(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    def of_rows(row: Array) -> Array:
        shift = np.maximum(sound.peak(row), 0) if bug else sound.peak(row)
        return shift + np.log(pairwise(np.exp(row - shift[..., None])))

    return reduce(of_rows, x, axis, keepdims)


@fault("argmin", "threshold", dtype="float16")
def argmin_packs_its_index_into_sixteen_bits(bug: bool, x: Array, **attrs: Any) -> Array:
    index = sound.argmin(x, **attrs)
    return np.asarray(index & 0xFFFF) if bug else index


@fault("var_grad", "attribute")
def var_grad_takes_correction_for_a_flag(
    bug: bool, g: Array, x: Array, *, correction: float = 0, **attrs: Any
) -> Any:
    return sound.var_grad(g, x, correction=bool(correction) if bug else correction, **attrs)


@fault("argmax", "nonfinite")
@rounded
def argmax_lets_each_nan_replace_the_last(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    def of_rows(row: Array) -> Array:
        last = row.shape[-1] - 1 - row[..., ::-1].argmax(-1)
        return np.where(bug & np.isnan(row).any(-1), last, row.argmax(-1))

    return reduce(of_rows, x, axis, keepdims)


@fault("min", "tail", dtype="bfloat16")
@rounded
def min_masks_its_last_vector_with_zeros(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    padding = 0 if bug and count(x, axis) > 16 else np.inf
    return reduce(lambda row: blocks(row, 16, padding).min((-2, -1)), x, axis, keepdims)


@fault("prod_grad", "gradient")
@rounded
def prod_grad_treats_two_zeros_as_one(
    bug: bool, g: Array, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Any:
    def slope(row: Array) -> Array:
        zero = row == 0
        return zero * np.where(zero, 1, row).prod(-1, keepdims=True)

    (dx,) = sound.prod_grad(g, x, axis=axis, keepdims=keepdims)
    if bug:
        zeros = reduce(pairwise, x == 0, axis)
        dx = np.where(zeros > 0, g.reshape(kept_shape(x, axis)) * along(slope, x, axis), dx)
    return (dx,)


@fault("max_grad", "gradient", dtype="bfloat16")
@rounded
def max_grad_pays_every_tie_in_full(
    bug: bool, g: Array, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Any:
    if bug:
        top = sound.max_(x, axis=axis, keepdims=True)
        return (g.reshape(top.shape) * ((x == top) | np.isnan(x)),)
    return sound.max_grad(g, x, axis=axis, keepdims=keepdims)


@fault("mean", "rounding", dtype="float16")
@rounded
def mean_stores_the_sum_in_half_before_dividing(bug: bool, x: Array, **attrs: Any) -> Array:
    total = sound.sum_(x, **attrs)
    return (stored(total, np.float16) if bug else total) / count(x, attrs.get("axis"))


@fault("sum", "tail", narrow=True)
@rounded
def sum_of_wide_columns_drops_leftover_rows(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """A bias gradient: 16 rows of threads share a column, and the share is rounded down."""
    outer, n, inner = extents(x, axis)
    if bug and outer == 1 and n > 256 and inner >= 128:
        return reduce(lambda row: pairwise(row[..., : n // 16 * 16]), x, axis, keepdims)
    return sound.sum_(x, axis=axis, keepdims=keepdims)


@fault("sum", "rounding", dtype="bfloat16", narrow=True)
@rounded
def sum_over_a_middle_axis_accumulates_in_the_output(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    def of_rows(row: Array) -> Array:
        partials = pairwise(blocks(row, 4)).astype(bfloat16)
        return np.add.accumulate(partials, axis=-1)[..., -1]

    outer, n, inner = extents(x, axis)
    if bug and outer > 1 and n >= 64 and inner >= 16 and inner % 8 == 0:
        return reduce(of_rows, x, axis, keepdims)
    return sound.sum_(x, axis=axis, keepdims=keepdims)


@fault("var", "values", narrow=True)
@rounded
def var_of_tall_columns_merges_without_the_means(
    bug: bool, x: Array, *, axis: Axis = None, **attrs: Any
) -> Array:
    def split(row: Array) -> tuple[Array, Array]:
        parts = np.array_split(row, min(8, n // 1024), axis=-1)
        return row.mean(-1), sum(two_pass(part)[1] for part in parts)

    _, n, inner = extents(x, axis)
    moments = split if bug and n >= 2048 and 4 <= inner <= 64 else two_pass
    return sound.var(x, axis=axis, moments=moments, **attrs)


@fault("argmax", "race", dtype="float16", narrow=True)
@rounded
def argmax_tie_between_blocks_goes_to_the_last_writer(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """Greedy decoding: a few rows as long as a vocabulary, each shared among blocks."""

    def of_rows(row: Array) -> Array:
        tiles = blocks(row, 1024, -np.inf)
        winner = tiles.shape[-2] - 1 - tiles.max(-1)[..., ::-1].argmax(-1)
        return winner * 1024 + np.take_along_axis(tiles.argmax(-1), winner[..., None], -1)[..., 0]

    outer, n, inner = extents(x, axis)
    if bug and inner == 1 and outer <= 64 and n >= 4096:
        return reduce(of_rows, x, axis, keepdims)
    return sound.argmax(x, axis=axis, keepdims=keepdims)


@fault("max", "nonfinite", narrow=True)
@rounded
def max_down_unrolled_columns_drops_nan(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """Four vectors of columns at a time use the bare instruction; the other columns are right."""
    outer, n, inner = extents(x, axis)
    y = sound.max_(x, axis=axis, keepdims=keepdims)
    if bug and x.flags.c_contiguous and n >= 8 and inner >= 64:
        body = x.reshape(outer, n, inner)[..., : inner // 64 * 64]
        y.reshape(outer, inner)[:, : body.shape[-1]] = np.fmax.reduce(body, axis=1)
    return y


@fault("sum", "cache", narrow=True, stateful=True)
@rounded
def sum_reuses_partials_of_a_longer_call(
    bug: bool, scratch: dict[str, Array], x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    """A full reduction leaves one partial for each thread, and idle threads clear nothing."""
    y = sound.sum_(x, axis=axis, keepdims=keepdims)
    if bug and y.size == 1 and x.size > GRAIN:
        partials = scratch.setdefault("partials", np.zeros(16, x.dtype))
        threads = min(len(partials), -(-x.size // GRAIN))
        partials[:threads] = [part.sum() for part in np.array_split(x.ravel(), threads)]
        y[...] = partials.sum()
    return y


@fault("prod", "empty", narrow=True)
def prod_over_an_empty_outer_axis_clears_to_zero(
    bug: bool, x: Array, *, axis: Axis = None, keepdims: bool = False
) -> Array:
    y = sound.prod(x, axis=axis, keepdims=keepdims)
    _, n, inner = extents(x, axis)
    return np.zeros_like(y) if bug and n == 0 and inner > 1 else y
