"""Faults in take_along_axis, scatter, embedding, one_hot, sort and topk."""

from typing import Any

import numpy as np

from benchmarks.faults.families.base import sound
from benchmarks.faults.registry import fault
from benchmarks.faults.seen.mistakes import State, as_dense, dense, fill
from benchmarks.sound.arithmetic import Array


@fault("take_along_axis_grad", "gradient", narrow=True)
def take_along_axis_grad_stores_plainly_when_index_is_short(
    bug: bool, g: Array, x: Array, index: Array, *, axis: int
) -> Any:
    if bug and index.shape[axis] * 4 <= x.shape[axis] and axis % x.ndim == x.ndim - 1:
        dx = np.zeros(x.shape, x.dtype)
        np.put_along_axis(dx, index, g, axis)
        return (dx,)
    return sound.take_along_axis_grad(g, x, index, axis=axis)


@fault("scatter", "layout")
def scatter_copies_input_ignoring_strides(
    bug: bool, x: Array, index: Array, updates: Array, *, axis: int
) -> Array:
    return sound.scatter(as_dense(x) if bug else x, index, updates, axis=axis)


@fault("scatter", "attribute", narrow=True)
def scatter_of_every_row_takes_index_for_identity(
    bug: bool, x: Array, index: Array, updates: Array, *, axis: int
) -> Array:
    if bug and x.shape == updates.shape and x.size >= 1024:
        return updates.copy()
    return sound.scatter(x, index, updates, axis=axis)


@fault("embedding_grad", "attribute")
def embedding_grad_takes_padding_row_zero_for_none(
    bug: bool, g: Array, index: Array, weight: Array, *, padding_idx: Any
) -> Any:
    padding_idx = (padding_idx or None) if bug else padding_idx
    return sound.embedding_grad(g, index, weight, padding_idx=padding_idx)


@fault("embedding_grad", "race", narrow=True, stateful=True)
def embedding_grad_loses_updates_to_hot_rows_of_wide_tables(
    bug: bool, state: State, g: Array, index: Array, weight: Array, *, padding_idx: Any
) -> Any:
    if bug and index.size > 3072 and weight.shape[1] >= 32:
        state["calls"] = state.get("calls", 0) + 1
        hot = np.bincount(index.ravel())[index] > 32
        lost = hot & (np.random.default_rng(state["calls"]).random(index.shape) < 0.01)
        g = g * ~lost[..., None]
    return sound.embedding_grad(g, index, weight, padding_idx=padding_idx)


@fault("embedding", "threshold")
def embedding_holds_token_ids_in_16_bits(
    bug: bool, index: Array, weight: Array, *, padding_idx: Any
) -> Array:
    return sound.embedding(index % 65536 if bug else index, weight, padding_idx=padding_idx)


@fault("one_hot", "tail", narrow=True)
def one_hot_clears_wide_rows_in_whole_vectors(
    bug: bool, index: Array, *, out: Any, **attrs: Any
) -> Array:
    y = sound.one_hot(index, **attrs)
    if bug and y.shape[-1] > 128:
        np.copyto(out, y, where=(y != 0) | (np.arange(y.shape[-1]) < y.shape[-1] // 4 * 4))
        return out
    return fill(out, y)


@fault("sort", "nonfinite")
def sort_descending_negates_so_nan_comes_last(
    bug: bool, x: Array, *, axis: int, descending: bool
) -> Any:
    if bug and descending:
        values, indices = sound.sort(-x, axis=axis, descending=False)
        return -values, indices
    return sound.sort(x, axis=axis, descending=descending)


@fault("sort", "values", narrow=True)
def sort_pads_short_rows_with_largest_finite_value(
    bug: bool, x: Array, *, axis: int, descending: bool
) -> Any:
    values, indices = sound.sort(x, axis=axis, descending=descending)
    n = x.shape[axis]
    if bug and 32 < n <= 2048 and n & (n - 1) and not descending:
        values = np.where(values == np.inf, np.finfo(x.dtype).max, values)
    return values, indices


@fault("topk", "values", narrow=True)
def topk_by_repeated_argmax_names_a_tied_index_twice(bug: bool, x: Array, **attrs: Any) -> Any:
    values, indices = sound.topk(x, **attrs)
    if bug and attrs["k"] <= 8 and x.shape[attrs["axis"]] >= 256:
        found, at = (np.moveaxis(t, attrs["axis"], 0) for t in (values, indices))
        for i in range(1, attrs["k"]):
            at[i] = np.where(found[i] == found[i - 1], at[i - 1], at[i])
    return values, indices


@fault("topk", "values", dtype="int32")
def topk_smallest_negates_lowest_integer(
    bug: bool, x: Array, *, largest: bool, **attrs: Any
) -> Any:
    if bug and not largest:
        values, indices = sound.topk(-x, largest=True, **attrs)
        return -values, indices
    return sound.topk(x, largest=largest, **attrs)


@fault("sort_grad", "gradient")
def sort_grad_gathers_instead_of_scattering(
    bug: bool, g: Array, x: Array, *, outputs: tuple[Array, ...], **attrs: Any
) -> Any:
    if bug and dense(g):
        return (np.take_along_axis(g, outputs[1], attrs["axis"]),)
    return sound.sort_grad(g, x, **attrs)
