"""Paddle's legacy ops that make, move or index tensors, in catalogue ops."""

import math
from typing import Any

import numpy as np

from opharness import ops
from opharness.dtypes import Array, is_float
from opharness.models.compose import (
    Rules,
    as_matrix,
    expand,
    reshape,
    reshape_copying,
    several,
    supported,
    triangle,
)
from opharness.models.paddle_call import Call

rule = Rules()
rule |= {
    "shape": lambda c: np.array(c.Input.shape, np.int32),
    "range": lambda c: np.arange(c("start"), c("end"), c("step")).astype(c.Start.dtype),
    "fill_any_like": lambda c: c.filled(c.X.shape, c("value", 0), c.dtype("dtype", c.X.dtype)),
    "fill_zeros_like": lambda c: c.filled(c.X.shape, 0, c.X.dtype),
    "concat": lambda c: ops.concat(c.inputs["X"], axis=c("axis", 0)),
    "tile": lambda c: ops.tile(c.X, repeats=c("repeat_times")),
    "flip": lambda c: ops.flip(c.X, axis=c("axis")),
    "tril_triu": lambda c: triangle(c.X, c("diagonal", 0), not c("lower")),
    "gather": lambda c: ops.gather(c.X, _index(c.Index), axis=c("axis", 0)),
    "index_select": lambda c: ops.gather(c.X, c.Index, axis=c("dim", 0)),
    "take_along_axis": lambda c: {"Result": ops.take_along_axis(c.Input, c.Index, axis=c("Axis"))},
    "one_hot_v2": lambda c: ops.one_hot(c.X, num_classes=c("depth"), dtype="float32"),
}


def _index(index: Array) -> Array:
    return reshape(index, index.shape[:1]) if index.ndim == 2 else index


@rule("fill_constant")
def _fill_constant(c: Call) -> Array:
    dtype, text, value = c.dtype("dtype", "float32"), c("str_value", ""), c("value", 0)
    if text:  # it keeps the digits that the float32 `value` loses
        value = int(text) if text.lstrip("-").isdigit() else float(text)
    return c.filled(c("shape", ()), float(value) if "float" in dtype else int(value), dtype)


@rule("assign_value")
def _assign_value(c: Call) -> Array:
    values = next((x for name, x in c.attrs.items() if name.endswith("values") and x), ())
    return np.array(values).astype(c.dtype("dtype")).reshape(c("shape"))


@rule("uniform_random", "gaussian_random")
def _random(c: Call) -> Array:
    supported(not c("diag_num", 0), "diag_num")
    form = {"shape": c("shape"), "dtype": c.dtype("dtype", "float32"), "seed": c.seed}
    if "std" in c.attrs:
        return c.program.add("normal", mean=c("mean", 0.0), std=c("std"), **form)
    return c.program.add("uniform", low=c("min", -1.0), high=c("max", 1.0), **form)


@rule("reshape", "reshape2")
def _reshape(c: Call) -> Array:
    return reshape_copying(c.X, c("shape"))


@rule("transpose", "transpose2")
def _transpose(c: Call) -> Array:
    return ops.transpose(c.X, perm=c("axis"))


@rule("squeeze", "squeeze2")
def _squeeze(c: Call) -> Array:
    """An axis that is longer than 1 stays."""
    axes = several(c("axes", ())) or range(c.X.ndim)
    return ops.squeeze(c.X, axis=tuple(axis for axis in axes if c.X.shape[axis] == 1))


@rule("unsqueeze", "unsqueeze2")
def _unsqueeze(c: Call) -> Array:
    """The axes are added one after another."""
    x = c.X
    for axis in several(c("axes")):
        x = ops.unsqueeze(x, axis=axis)
    return x


@rule("flatten", "flatten2")
def _flatten(c: Call) -> Array:
    return as_matrix(c.X, c("axis", 1))


@rule("flatten_contiguous_range")
def _flatten_range(c: Call) -> Array:
    shape = c.X.shape or (1,)
    start, stop = c("start_axis", 1) % len(shape), c("stop_axis", 1) % len(shape) + 1
    return ops.reshape(c.X, shape=(*shape[:start], math.prod(shape[start:stop]), *shape[stop:]))


@rule("expand_v2")
def _expand(c: Call) -> Array:
    shape = c("shape")
    return expand(c.X, [c.X.shape[i - len(shape)] if n < 0 else n for i, n in enumerate(shape)])


@rule("stack")
def _stack(c: Call) -> Any:
    axis = c("axis", 0)
    return {"Y": ops.concat([ops.unsqueeze(x, axis=axis) for x in c.inputs["X"]], axis=axis)}


@rule("split")
def _split(c: Call) -> Any:
    axis, sections = c("axis", 0), c("sections", ())
    rest = c.X.shape[axis] - sum(n for n in sections if n >= 0)
    sections = tuple(rest if n < 0 else n for n in sections)
    return ops.split(c.X, sections=sections or c("num"), axis=axis)


@rule("slice", "strided_slice")
def _slice(c: Call) -> Array:
    window = {name: c(name) for name in ("axes", "starts", "ends")}
    y = ops.slice(c.Input, steps=c("strides", None) or None, **window)
    return ops.squeeze(y, axis=c("decrease_axis")) if c("decrease_axis", ()) else y


@rule("pad")
def _pad(c: Call) -> Array:
    flat, value = c("paddings"), c("pad_value", 0.0)
    paddings = tuple(zip(flat[::2], flat[1::2]))
    return ops.pad(c.X, paddings=paddings, value=value if is_float(c.X) else int(value))
