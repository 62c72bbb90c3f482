"""Ops that join, split, slice and pad."""

import builtins
import itertools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from opharness import ops
from opharness.cases.draw import Draw, Shape, Tensor
from opharness.cases.invalid import bad_attr, bad_axis, bad_shape
from opharness.declare import require
from opharness.dtypes import FLOATS, Array
from opharness.ops.shape import moving, per_axis, shaped


def _sizes(d: Draw, n: int) -> Shape:
    """Lengths that add up to n: uneven, some of them empty, or many."""
    count = d.pick("pieces", (2, 1, 3, 5, 20))
    cuts = sorted(n * ((7 * i * i + 3 * i + 4) % 11) // 10 for i in range(count - 1))
    return tuple(b - a for a, b in itertools.pairwise([0, *cuts, n]))


def _pieces(d: Draw, shape: Shape, axis: int) -> tuple[list[Tensor]]:
    return ([Tensor((*shape[:axis], n, *shape[axis + 1 :])) for n in _sizes(d, shape[axis])],)


@moving(
    per_axis(_pieces),
    lambda g, xs, axis: ops.split(g, sections=tuple(x.shape[axis] for x in xs), axis=axis),
    lists=("xs",),
    tensor_attrs=("axis",),
    invalid=(bad_axis(), bad_shape("xs"), bad_shape("xs", 0)),
)
def concat(xs: list[Array], *, axis: int = 0) -> Array:
    return np.concatenate(xs, axis)


def _sections(d: Draw, shape: Shape, axis: int) -> tuple[Tensor]:
    n = shape[axis]
    d.attr("sections", (max(k for k in (1, 2, 3, 4) if n % k == 0), _sizes(d, n), _sizes(d, n)))
    return (Tensor(shape),)


@moving(
    per_axis(_sections),
    lambda g, x, axis, **_: ops.concat(g, axis=axis),
    lists=("out",),
    tensor_attrs=("sections",),
    invalid=(bad_axis(), bad_attr("sections", 11, (9, 9))),
)
def split(x: Array, *, sections: int | Shape, axis: int = 0) -> list[Array]:
    """Into so many equal parts, or into parts of these lengths."""
    if isinstance(sections, int):
        require(sections > 0, "sections must be positive")
        return np.split(x, sections, axis)
    require(sum(sections) == x.shape[axis], "the sections must add up to the axis's length")
    return np.split(x, np.cumsum(sections)[:-1], axis)


def _windows(d: Draw, shape: Shape, axis: int) -> tuple[Tensor]:
    spelled = d.attrs.pop("axis")
    axes = d.attr("axes", [(spelled,), *[(spelled, (axis + 1) % len(shape))] * (len(shape) > 1)])
    chosen = [
        d.pick(f"window {i}", ((1, n, 1), (0, -1, 1), (-n // 2, 1 << 30, 1), (0, n, 2),
                               (1, -1, 3), (-1, -n - 1, -1), (n, 0, -2), (2, 1, 1)))
        for i, n in enumerate(shape[a] for a in axes)
    ]  # fmt: skip
    for name, values in zip(("starts", "ends", "steps"), zip(*chosen)):
        d.attr(name, (values,))
    return (Tensor(shape),)


def _slices(
    x: Array, axes: Shape, starts: Shape, ends: Shape, steps: Shape | None
) -> dict[int, Any]:
    windows = map(builtins.slice, starts, ends, steps or (1,) * len(starts))
    require(
        len(starts) == len(ends) == len(steps or starts), "one start, end and step for each axis"
    )
    return dict(zip(normalize_axis_tuple(axes, x.ndim), windows, strict=True))


def _slice_grad(g: Array, x: Array, **attrs: Any) -> Array:
    for axis, window in _slices(x, **attrs).items():
        zeros = np.zeros((*g.shape[:axis], x.shape[axis], *g.shape[axis + 1 :]))
        g = ops.scatter(zeros, np.arange(x.shape[axis])[window], g, axis=axis)
    return g


@moving(
    per_axis(_windows),
    _slice_grad,
    tensor_attrs=("starts", "ends"),
    invalid=(bad_attr("axes", (9,)), bad_attr("steps", (0,))),
    canonical=lambda attrs: attrs | {"steps": attrs["steps"] or (1,) * len(attrs["starts"])},
)
def slice(
    x: Array, *, axes: Shape, starts: Shape, ends: Shape, steps: Shape | None = None
) -> Array:
    """Python's slices, one for each of the axes."""
    windows = _slices(x, axes, starts, ends, steps)
    return x[tuple(windows.get(axis, builtins.slice(None)) for axis in range(x.ndim))]


def _padding(d: Draw, shape: Shape) -> Shape:
    shape = shape or (1,)
    mode = d.attr(
        "mode", ("constant", "constant", "reflect", "edge", "wrap")[: 5 if all(shape) else 1]
    )
    widths = [
        d.pick(f"width {i - len(shape)}", ((0, 0), (1, 1), (0, 2), (3, 1)))
        for i in range(len(shape))
    ]
    most = [
        {"reflect": n - 1, "wrap": n}.get(mode, 3 if math.prod(shape) < 3000 or n > 8 else 1)
        for n in shape
    ]
    d.attr("paddings", [tuple((min(a, m), min(b, m)) for (a, b), m in zip(widths, most))])
    d.attr("value", (0, 1) if d.dtype not in FLOATS else (0.0, -1.5, 0.1))
    return shape


def _pad_grad(g: Array, x: Array, paddings: tuple[Shape, ...], mode: Any, value: float) -> Array:
    if mode == "constant":
        starts = tuple(before for before, _ in paddings)
        ends = tuple(start + n for start, n in zip(starts, x.shape))
        return ops.slice(g, axes=tuple(range(x.ndim)), starts=starts, ends=ends)
    source = np.pad(np.arange(x.size).reshape(x.shape), paddings, mode).reshape(-1)
    flat = ops.scatter_add(np.zeros(x.size), source, ops.reshape(g, shape=(g.size,)))
    return ops.reshape(flat, shape=x.shape)


@moving(
    shaped(_padding, cost=lambda rows, columns: 6 * rows * columns),
    _pad_grad,
    tensor_attrs=("paddings", "value"),
    invalid=(bad_attr("paddings", ((1, 1),) * 6), bad_attr("mode", "mirror")),
)
def pad(
    x: Array, *, paddings: tuple[Shape, ...], mode: Any = "constant", value: float = 0
) -> Array:
    """One (before, after) pair for each axis. Modes: constant, reflect, edge, wrap."""
    require(np.shape(paddings) == (x.ndim, 2), "one (before, after) pair for each axis")
    require(mode in ("constant", "reflect", "edge", "wrap"), f"unknown mode {mode!r}")
    return np.pad(x, paddings, mode, **({"constant_values": value} if mode == "constant" else {}))
