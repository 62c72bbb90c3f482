"""Faults in ops that move or convert data."""

from typing import Any

import numpy as np

from benchmarks.faults.families.base import sound
from benchmarks.faults.registry import fault
from benchmarks.faults.seen.mistakes import State, as_dense, chop, dense, extents, fill
from benchmarks.sound.arithmetic import Array


@fault("transpose", "tail", narrow=True)
def transpose_tiled_path_skips_corner_tile(bug: bool, x: Array, *, perm: Any, out: Any) -> Array:
    y = sound.transpose(x, perm=perm)
    swaps = x.ndim == 2 and (perm is None or perm[0] % 2 == 1)
    if bug and swaps and dense(x) and min(x.shape) >= 32:
        rows, columns = (n // 32 * 32 for n in y.shape)
        out[:rows], out[:, :columns] = y[:rows], y[:, :columns]
        return out
    return fill(out, y)


@fault("transpose", "cache", stateful=True)
def transpose_caches_plan_by_both_shapes(bug: bool, state: State, x: Array, *, perm: Any) -> Array:
    key = x.shape, x.transpose(perm).shape
    return sound.transpose(x, perm=state.setdefault(key, perm) if bug else perm)


@fault("transpose_grad", "gradient")
def transpose_grad_does_not_invert_permutation(bug: bool, g: Array, x: Array, *, perm: Any) -> Any:
    if bug:
        return (sound.transpose(g, perm=perm).reshape(x.shape),)
    return sound.transpose_grad(g, x, perm=perm)


@fault("reshape", "layout", narrow=True)
def reshape_takes_column_major_for_contiguous(bug: bool, x: Array, *, shape: Any) -> Array:
    return sound.reshape(as_dense(x) if bug and x.flags.f_contiguous else x, shape=shape)


@fault("concat", "empty")
def concat_stops_at_first_empty_input(bug: bool, xs: list[Array], *, axis: int, out: Any) -> Array:
    y = sound.concat(xs, axis=axis)
    lengths = [x.shape[axis] for x in xs]
    stop = sum(lengths[: lengths.index(0)]) if bug and 0 in lengths else None
    out.swapaxes(0, axis)[:stop] = y.swapaxes(0, axis)[:stop]
    return out


@fault("concat", "layout", narrow=True)
def concat_outer_axis_checks_only_first_input_for_strides(
    bug: bool, xs: list[Array], *, axis: int
) -> Array:
    copies = dense(xs[0]) and extents(xs[0], axis)[0] == 1
    return sound.concat([as_dense(x) for x in xs] if bug and copies else xs, axis=axis)


@fault("slice", "attribute")
def slice_backwards_clamps_end_to_zero(bug: bool, x: Array, **attrs: Any) -> Array:
    if bug:
        ends = zip(attrs["axes"], attrs["ends"])
        attrs["ends"] = [end if end is None else max(end, -x.shape[axis]) for axis, end in ends]
    return sound.slice(x, **attrs)


@fault("pad_grad", "gradient")
def pad_grad_of_reflection_only_crops(bug: bool, g: Array, x: Array, **attrs: Any) -> Any:
    if bug and attrs["mode"] == "reflect":
        attrs["mode"] = "constant"
    return sound.pad_grad(g, x, **attrs)


@fault("pad", "attribute", narrow=True)
def pad_of_outermost_axis_clears_instead_of_filling(bug: bool, x: Array, **attrs: Any) -> Array:
    if bug and x.ndim > 1 and dense(x) and not any(map(any, attrs["paddings"][1:])):
        attrs["value"] = 0
    return sound.pad(x, **attrs)


@fault("tril", "nonfinite")
def tril_multiplies_by_mask(bug: bool, x: Array, *, diagonal: int) -> Array:
    if bug:
        return x * np.tri(*x.shape[-2:], diagonal, x.dtype)
    return sound.tril(x, diagonal=diagonal)


@fault("expand_grad", "empty")
def expand_grad_skips_zeroing_for_empty_upstream(
    bug: bool, g: Array, x: Array, *, shape: Any, out: Any
) -> Any:
    return out if bug and g.size == 0 else (fill(out[0], *sound.expand_grad(g, x, shape=shape)),)


@fault("cast", "rounding", narrow=True)
def cast_to_bfloat16_rounds_ties_away(bug: bool, x: Array, *, dtype: str) -> Array:
    if bug and dtype == "bfloat16" and x.dtype == np.float32:
        bits = (x.view(np.uint32) + np.uint32(0x8000)) & np.uint32(0xFFFF0000)
        x = np.where(np.isfinite(x), bits.view(np.float32), x)
    return sound.cast(x, dtype=dtype)


@fault("cast", "values")
def cast_to_bool_truncates_first(bug: bool, x: Array, *, dtype: str) -> Array:
    return sound.cast(np.trunc(x) if bug and dtype == "bool" else x, dtype=dtype)


@fault("fill_constant", "values", dtype="int64")
def fill_constant_holds_value_as_float32(bug: bool, *, value: Any, **attrs: Any) -> Array:
    return sound.fill_constant(value=chop(value, 24) if bug else value, **attrs)
