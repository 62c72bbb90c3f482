"""Ops that rearrange or repeat data, and what all ops that only move data share."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opharness import ops
from opharness.cases.draw import ANY_SIZE, Draw, Shape, Strategy, Tensor
from opharness.cases.invalid import bad_attr, bad_axis, bad_shape
from opharness.cases.shapes import NONFINITE, along_axis, broadcasting, plane
from opharness.declare import Function, Op, declare, require
from opharness.dtypes import EVERY, Array
from opharness.tracing import rounding

MOVED: dict[str, Any] = {"families": ("normal", "wide"), "specials": NONFINITE}
"""Distinct values show a wrong position; wide ones a detour through another dtype."""


def moving(cases: Strategy, grad: Function | None, **fields: Any) -> Callable[[Function], Op]:
    defaults = {"noise": rounding.moved, "exact": True, "dtypes": EVERY}
    return declare(cases, grad=grad, **{**defaults, **fields})


def shaped(choose: Callable[[Draw, Shape], Shape | None], **fields: Any) -> Strategy:
    """`choose(d, shape)` sets the attributes, and may return another shape for the input."""

    def build(d: Draw, shape: Shape) -> tuple[Tensor]:
        chosen = choose(d, shape)
        return (Tensor(shape if chosen is None else chosen),)

    return plane(build, **{**MOVED, **fields})


def per_axis(build: Callable[..., tuple[Any, ...]], **fields: Any) -> Strategy:
    return along_axis(
        build,
        **{
            **MOVED,
            "effort": 150,
            "models": (),
            "cost": lambda **n: 4 * math.prod(n.values()),
            **fields,
        },
    )


def _back_to_shape(g: Array, x: Array, **_: Any) -> Array:
    return ops.reshape(g, shape=x.shape)


def _as_reshape(function: Function) -> Function:
    """The decomposition of an op that only changes the shape."""
    return lambda x, **attrs: ops.reshape(
        x, shape=function(np.broadcast_to(0, x.shape), **attrs).shape
    )


@moving(shaped(lambda d, shape: None), lambda g, x: g, decomposition=_as_reshape(np.asarray))
def assign(x: Array) -> Array:
    """A copy."""
    return x


def _new_shape(d: Draw, shape: Shape) -> None:
    size = math.prod(shape)
    options = [(size,), shape[::-1], (1, *shape, 1), (math.prod(shape[:2]), *shape[2:])]
    d.attr("shape", options + ([(-1,), (*shape[-1:], -1)] if size else []) + [()] * (size == 1))


@moving(
    shaped(_new_shape),
    _back_to_shape,
    tensor_attrs=("shape",),
    invalid=(bad_attr("shape", (7, 11, 13), (-1, -1)),),
)
def reshape(x: Array, *, shape: Shape) -> Array:
    """One length may be -1."""
    return np.reshape(x, shape)


def _permutation(d: Draw, outer: int, rows: int, columns: int) -> tuple[Tensor]:
    shape = d.dims("outer", outer) + d.dims("rows", rows) + d.dims("columns", columns, 1)
    if pinned := d.attrs.get("perm"):
        shape = (*d.split("outer", outer * rows, len(pinned) - 1), columns)
    orders = list(itertools.permutations(range(len(shape))))
    order = d.pick(f"order {len(shape)}", orders[1 :: len(orders) // 24 + 1] + orders[:1])
    d.attr("perm", (None, order, order, order, tuple(axis - len(shape) for axis in order)))
    return (Tensor(shape),)


def _transpose_grad(g: Array, x: Array, perm: Shape | None) -> Array:
    inverse = perm and tuple(np.argsort([axis % x.ndim for axis in perm]).tolist())
    return ops.transpose(g, perm=inverse)


@moving(
    Strategy(
        _permutation,
        dict.fromkeys(("outer", "rows", "columns"), ANY_SIZE),
        models=((1, 197, 192), (12, 64, 64), (2, 64, 196)),
        often_one={"outer": 5},
        **MOVED,
    ),
    _transpose_grad,
    invalid=(bad_attr("perm", (0, 0), (0, 7)),),
)
def transpose(x: Array, *, perm: Shape | None = None) -> Array:
    return np.transpose(x, perm)


def _unit_axes(d: Draw, shape: Shape) -> Shape:
    spot = d.pick(f"spot {len(shape)}", range(len(shape) + 1))
    rank = len(shape) + 2
    d.attr("axis", (None, spot, spot - rank, (spot, -1)))
    return (*shape[:spot], 1, *shape[spot:], 1)


@moving(
    shaped(_unit_axes), _back_to_shape, decomposition=_as_reshape(np.squeeze), invalid=(bad_axis(),)
)
def squeeze(x: Array, *, axis: int | Shape | None = None) -> Array:
    return np.squeeze(x, axis)


def _new_axes(d: Draw, shape: Shape) -> None:
    spot = d.pick(f"spot {len(shape)}", range(len(shape) + 1))
    d.attr("axis", (spot, spot - len(shape) - 1, (spot, -1), (len(shape) + 1, spot)))


@moving(
    shaped(_new_axes),
    _back_to_shape,
    decomposition=_as_reshape(np.expand_dims),
    invalid=(bad_axis(extra=1),),
)
def unsqueeze(x: Array, *, axis: int | Shape) -> Array:
    """Axes count in the result."""
    return np.expand_dims(x, axis)


def _expansion(d: Draw, full: Shape, lean: Shape) -> tuple[Tensor]:
    d.attr("shape", (np.broadcast_shapes(full, lean),))
    return (Tensor(min(lean, full, key=lambda shape: len(shape) - shape.count(1))),)


@moving(
    broadcasting(_expansion, effort=150, models=(), **MOVED),
    lambda g, x, shape: g,
    tensor_attrs=("shape",),
    invalid=(bad_shape("x"),),
)
def expand(x: Array, *, shape: Shape) -> Array:
    """`np.broadcast_to`."""
    return np.broadcast_to(x, shape)


def _repeats(d: Draw, shape: Shape) -> None:
    d.attr("repeats", ((2,), (1,), (3, 1), (2, 3), (1, 2, 1), (2, 1, 1, 1, 2), (0, 2)))


def _tile_grad(g: Array, x: Array, repeats: Shape) -> Array:
    shape = (1,) * (g.ndim - x.ndim) + x.shape
    pairs = zip((1,) * (g.ndim - len(repeats)) + repeats, shape)
    blocks = ops.reshape(g, shape=tuple(itertools.chain(*pairs)))
    return ops.reshape(ops.sum(blocks, axis=tuple(range(0, blocks.ndim, 2))), shape=x.shape)


@moving(
    shaped(_repeats, cost=lambda rows, columns: 8 * rows * columns),
    _tile_grad,
    tensor_attrs=("repeats",),
    invalid=(bad_attr("repeats", (-1,)),),
)
def tile(x: Array, *, repeats: Shape) -> Array:
    require(min(repeats, default=0) >= 0, "repeats must not be negative")
    return np.tile(x, repeats)


def _flipped(d: Draw, shape: Shape) -> None:
    d.attr("axis", [None, 0, -1, (0, -1), 1, (-2,)][: (1, 3, 6)[min(len(shape), 2)]])


@moving(shaped(_flipped), lambda g, x, axis: ops.flip(g, axis=axis), invalid=(bad_axis(),))
def flip(x: Array, *, axis: int | Shape | None = None) -> Array:
    return np.flip(x, axis)


def _matrix(d: Draw, shape: Shape) -> Shape:
    d.attr("diagonal", (0, 1, -1, 3, -17, 100_000))
    return (1, 1)[len(shape) :] + shape


@moving(shaped(_matrix), lambda g, x, diagonal: ops.tril(g, diagonal=diagonal))
def tril(x: Array, *, diagonal: int = 0) -> Array:
    require(x.ndim >= 2, "tril takes a matrix or a batch of them")
    return np.tril(x, diagonal)
