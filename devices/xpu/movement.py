"""Kernels that move data: copies between views, and reads and writes at indices."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from opharness.devices.xpu.cores import FLOAT32
from opharness.devices.xpu.patterns import Kernel, copy, fill, like, pointwise, sum_like, unchanged
from opharness.devices.xpu.tensor import Shape, Tensor
from opharness.dtypes import DTYPES


def squeeze(x: Tensor, axis: Any) -> Tensor:
    units = [i for i, n in enumerate(x.shape) if n == 1]
    gone = units if axis is None else normalize_axis_tuple(axis, x.ndim)
    return copy(x).reshape([n for i, n in enumerate(x.shape) if i not in gone])


def unsqueeze(x: Tensor, axis: Any) -> Tensor:
    rank = x.ndim + np.size(axis)
    new = normalize_axis_tuple(axis, rank)
    return copy(x[tuple(None if i in new else slice(None) for i in range(rank))])


def transpose_grad(g: Tensor, x: Tensor, perm: Shape | None) -> tuple[Tensor]:
    dx = like(x)
    copy(g, dx.transpose(perm))
    return (dx,)


def _window(x: Tensor, axes: Shape, starts: Shape, ends: Shape, steps: Shape) -> Tensor:
    cuts = dict(zip(normalize_axis_tuple(axes, x.ndim), map(slice, starts, ends, steps)))
    return x[tuple(cuts.get(axis, slice(None)) for axis in range(x.ndim))]


def slice_grad(g: Tensor, x: Tensor, **attrs: Any) -> tuple[Tensor]:
    dx = fill(like(x), 0)
    copy(g, _window(dx, **attrs))
    return (dx,)


def flip(x: Tensor, axis: Any) -> Tensor:
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    return copy(x[tuple(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim))])


def _parts(x: Tensor, lengths: Sequence[int], axis: int) -> list[Tensor]:
    front = (slice(None),) * normalize_axis_index(axis, x.ndim)
    edges = itertools.pairwise([0, *itertools.accumulate(lengths)])
    return [x[(*front, slice(start, end))] for start, end in edges]


def _with_axis(x: Tensor, axis: int, lengths: Shape) -> Shape:
    axis = normalize_axis_index(axis, x.ndim)
    return x.shape[:axis] + lengths + x.shape[axis + 1 :]


def concat(xs: list[Tensor], axis: int) -> Tensor:
    lengths = [x.shape[axis] for x in xs]
    y = xs[0].device.empty(_with_axis(xs[0], axis, (sum(lengths),)), xs[0].dtype)
    for x, part in zip(xs, _parts(y, lengths, axis)):
        copy(x, part)
    return y


def split(x: Tensor, sections: int | Sequence[int], axis: int) -> list[Tensor]:
    lengths = [x.shape[axis] // sections] * sections if isinstance(sections, int) else sections
    return [copy(part) for part in _parts(x, lengths, axis)]


def gather(x: Tensor, index: Tensor, axis: int) -> Tensor:
    y = x.device.empty(_with_axis(x, axis, index.shape), x.dtype)
    x.device.launch(lambda cores: cores.store(y, cores.gather(x, index, axis), flush=False))
    return y


def gather_grad(g: Tensor, x: Tensor, index: Tensor, axis: int) -> tuple[Tensor]:
    sums = fill(like(x, FLOAT32), 0)
    x.device.launch(lambda cores: cores.atomic_add(sums, cores.load(g), index, axis))
    return (pointwise(unchanged, sums, dtype=x.dtype),)


def _without_padding(rows: Tensor, index: Tensor, padding_idx: int | None) -> Tensor:
    if padding_idx is None:
        return rows
    return pointwise(
        lambda row, i: np.where(i == padding_idx, 0, row), rows, index[..., None], exact=True
    )


def fill_constant(shape: Shape, value: float, dtype: str, place: Any) -> Tensor:
    return fill(place.device.empty(shape, DTYPES[dtype]), value)


def _same_elements_grad(g: Tensor, x: Tensor, **_: Any) -> tuple[Tensor]:
    return (copy(g, like(g, x.dtype)).reshape(x.shape),)


KERNELS: dict[str, Kernel] = {
    "assign": lambda x: copy(x),
    "cast": lambda x, dtype: copy(x, like(x, DTYPES[dtype])),
    "reshape": lambda x, shape: copy(x).reshape(shape),
    "squeeze": squeeze,
    "unsqueeze": unsqueeze,
    **{
        f"{name}_grad": _same_elements_grad
        for name in ("assign", "cast", "reshape", "squeeze", "unsqueeze")
    },
    "transpose": lambda x, perm: copy(x.transpose(perm)),
    "transpose_grad": transpose_grad,
    "expand": lambda x, shape: copy(x.broadcast_to(shape)),
    "expand_grad": lambda g, x, shape: (sum_like(x, unchanged, g, exact=True),),
    "slice": lambda x, **attrs: copy(_window(x, **attrs)),
    "slice_grad": slice_grad,
    "flip": flip,
    "flip_grad": lambda g, x, axis: (flip(g, axis),),
    "concat": concat,
    "concat_grad": lambda g, xs, axis: (split(g, [x.shape[axis] for x in xs], axis),),
    "split": split,
    "split_grad": lambda g, x, sections, axis: (concat(g, axis),),
    "gather": gather,
    "gather_grad": gather_grad,
    "embedding": lambda index, weight, padding_idx: _without_padding(
        gather(weight, index, 0), index, padding_idx
    ),
    "embedding_grad": lambda g, index, weight, padding_idx: gather_grad(
        _without_padding(g, index, padding_idx), weight, index, 0
    ),
    "fill_constant": fill_constant,
}
