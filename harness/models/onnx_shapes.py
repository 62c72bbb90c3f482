"""ONNX's constants, shape computations, data movement and indexing, in catalogue ops."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opharness import ops
from opharness.declare import require
from opharness.dtypes import Array, widen
from opharness.models.compose import (
    Rules,
    as_matrix,
    cast,
    expand,
    known,
    move_axis,
    number,
    part,
    reshape,
    reshape_copying,
    supported,
    triangle,
)

rule = Rules()
rule |= {
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Size": lambda x: np.array(x.size, np.int64),
    "NonZero": lambda x: np.argwhere(np.reshape(known(x), x.shape)).T,
    "EyeLike": lambda x, dtype=None, k=0: np.eye(len(x.value), x.shape[1], k, dtype or x.dtype),
    "Flatten": lambda x, axis=1: as_matrix(x, axis),
    "Squeeze": lambda x, axes=None: ops.squeeze(x, axis=known(axes)),
    "Unsqueeze": lambda x, axes: ops.unsqueeze(x, axis=known(axes)),
    "Transpose": lambda x, perm=None: ops.transpose(x, perm=known(perm)),
    "Expand": lambda x, shape: expand(x, np.broadcast_shapes(x.shape, known(shape))),
    "Tile": lambda x, repeats: ops.tile(x, repeats=known(repeats)),
    "Concat": lambda *xs, axis: ops.concat(list(xs), axis=axis),
    "Trilu": lambda x, k=None, upper=1: triangle(x, number(k, 0), upper),
    "Gather": lambda x, index, axis=0: ops.gather(x, index, axis=axis),
}


@rule("Constant")
def _constant(
    value: Array = None,
    value_int: Any = None,
    value_ints: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
) -> Array:
    forms = [(value, None), (value_int, "int64"), (value_ints, "int64")]
    forms += [(value_float, "float32"), (value_floats, "float32")]
    (array,) = (np.asarray(x, dtype) for x, dtype in forms if x is not None)
    return array


@rule("ConstantOfShape")
def _constant_of_shape(shape: Array, value: Array = None) -> Array:
    return np.full(known(shape), np.float32(0) if value is None else value.reshape(()))


@rule("Range")
def _range(start: Array, limit: Array, delta: Array, stash_type: int = 1) -> Array:
    first, step = number(start), number(delta)
    count = max(math.ceil((number(limit) - first) / step), 0)
    return widen(first + step * np.arange(count)).astype(start.dtype)


@rule("Reshape")
def _reshape(x: Array, shape: Array, allowzero: int = 0) -> Array:
    return ops.reshape(x, shape=known(shape)) if allowzero else reshape_copying(x, known(shape))


@rule("Split")
def _split(
    x: Array, split: Any = None, *, outputs: int, axis: int = 0, num_outputs: int = 0
) -> Any:
    length = -(-x.shape[axis] // outputs)
    equal = (*[length] * (outputs - 1), x.shape[axis] - length * (outputs - 1))
    return ops.split(x, sections=known(split) or equal, axis=axis)


@rule("Slice")
def _slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    starts = known(starts)
    axes, steps = known(axes, tuple(range(len(starts)))), known(steps, (1,) * len(starts))
    # Exporters write "to the end" as the largest int64, which no kernel needs to see.
    lengths = [x.shape[axis] for axis in axes]
    starts = tuple(min(max(i, -n), n) for i, n in zip(starts, lengths, strict=True))
    ends = tuple(min(max(i, -n - 1), n) for i, n in zip(known(ends), lengths, strict=True))
    return ops.slice(x, axes=axes, starts=starts, ends=ends, steps=steps)


@rule("Pad")
def _pad(x: Array, pads: Any, value: Any = None, axes: Any = None, mode: str = "constant") -> Array:
    supported(mode in ("constant", "reflect", "edge", "wrap"), f"mode {mode}")
    pads, axes = known(pads), known(axes, range(x.ndim))
    paddings = [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        length = x.shape[axis] + before + after
        if min(before, after) < 0:  # crops, and may cut into the padding at the other end
            x = part(x, axis, max(-before, 0), max(x.shape[axis] + min(after, 0), 0))
        before = min(max(before, 0), length - x.shape[axis])
        paddings[axis] = (before, length - x.shape[axis] - before)
    fill = number(value, 0) if mode == "constant" else 0
    return ops.pad(x, paddings=tuple(paddings), mode=mode, value=fill)


@rule("DepthToSpace")
def _depth_to_space(x: Array, blocksize: int, mode: str = "DCR") -> Array:
    (n, c, h, w), b = x.shape, blocksize
    if mode == "DCR":
        x = x.reshape(n, b, b, c // b**2, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(n, c // b**2, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(n, c // b**2, h * b, w * b)


@rule("SpaceToDepth")
def _space_to_depth(x: Array, blocksize: int, mode: str = "DCR") -> Array:
    (n, c, h, w), b = x.shape, blocksize
    perm = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return x.reshape(n, c, h // b, b, w // b, b).transpose(perm).reshape(n, -1, h // b, w // b)


@rule("Compress")
def _compress(x: Array, condition: Array, axis: int | None = None) -> Array:
    x = reshape(x, (x.size,)) if axis is None else x
    return ops.gather(x, np.flatnonzero(known(condition)), axis=axis or 0)


@rule("OneHot")
def _one_hot(index: Array, depth: Array, values: Array, axis: int = -1) -> Array:
    """An index out of range gives a row that is all off."""
    index, n = cast(index, "int64"), int(number(depth))
    hot = ops.one_hot(ops.remainder(index, n), num_classes=n, dtype="int32")
    inside = ops.unsqueeze((index >= -n) & (index < n), axis=-1)
    return move_axis(ops.gather(reshape(values, (2,)), ops.where(inside, hot, 0)), -1, axis)


@rule("GatherElements")
def _gather_elements(x: Array, index: Array, axis: int = 0) -> Array:
    for other, n in enumerate(index.shape):
        if other != axis % x.ndim and n < x.shape[other]:
            x = part(x, other, 0, n)
    return ops.take_along_axis(x, index, axis=axis)


def _strides(shape: tuple[int, ...]) -> Array:
    return np.array([math.prod(shape[i + 1 :]) for i in range(len(shape))], np.int64)


def _rows(x: Array, index: Array, batch_dims: int = 0) -> tuple[Array, Array]:
    """x with its indexed axes as one, and the place on that axis of each tuple of indices."""
    depth = batch_dims + index.shape[-1]
    lengths = x.shape[batch_dims:depth]
    steps = ops.remainder(cast(index, "int64"), np.array(lengths, np.int64)) * _strides(lengths)
    row = ops.sum(steps, axis=-1)
    if batch_dims:
        batch = x.shape[:batch_dims]
        first = np.arange(math.prod(batch)) * math.prod(lengths)
        row = row + first.reshape(*batch, *(1,) * (row.ndim - batch_dims))
    return reshape(x, (math.prod(x.shape[:depth]), *x.shape[depth:])), row


@rule("GatherND")
def _gather_nd(x: Array, index: Array, batch_dims: int = 0) -> Array:
    return ops.gather(*_rows(x, index, batch_dims))


def _scattered(x: Array, row: Array, updates: Array, reduction: str) -> Array:
    supported(reduction in ("none", "add"), f"reduction {reduction}")
    op = ops.scatter if reduction == "none" else ops.scatter_add
    return op(x, reshape(row, (row.size,)), reshape(updates, (row.size, *x.shape[1:])))


@rule("ScatterND")
def _scatter_nd(x: Array, index: Array, updates: Array, reduction: str = "none") -> Array:
    return reshape(_scattered(*_rows(x, index), updates, reduction), x.shape)


@rule("ScatterElements", "Scatter")
def _scatter_elements(
    x: Array, index: Array, updates: Array, axis: int = 0, reduction: str = "none"
) -> Array:
    require(index.shape == updates.shape, "indices and updates must have one shape")
    axis, strides = normalize_axis_index(axis, x.ndim), _strides(x.shape)
    others = np.tensordot(strides * (np.arange(x.ndim) != axis), np.indices(index.shape), 1)
    spot = ops.remainder(cast(index, "int64"), x.shape[axis]) * int(strides[axis]) + others
    return reshape(_scattered(reshape(x, (x.size,)), spot, updates, reduction), x.shape)
