"""Ops that read or write at indices."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opharness import ops
from opharness.cases.draw import ANY_SIZE, Draw, Shape, Strategy, Tensor
from opharness.cases.invalid import bad_axis, bad_index, bad_shape
from opharness.cases.shapes import lane, plane
from opharness.declare import declare, require
from opharness.dtypes import FLOATS, Array
from opharness.ops.casting import as_dtype, from_attr, named_dtype
from opharness.ops.reduction import WIDE_NUMBERS
from opharness.ops.shape import MOVED, moving
from opharness.tracing import rounding, sums
from opharness.tracing.noise import Step

Maker = Callable[[np.random.Generator, Shape], Array]


def indices(d: Draw, n: int, *, negative: bool = True) -> Maker:
    """Indices into an axis of length n: scattered, in order, or with heavy duplicates."""
    pattern = d.pick("indices", ("random", "random", "few", "sorted", "same", "run", "far"))
    wrap = negative and d.pick("negative", (False, False, True))

    def make(rng: np.random.Generator, shape: Shape) -> Array:
        size = math.prod(shape)
        index = rng.integers(max(n, 1), size=size)
        if size and pattern in ("few", "same"):
            index = index[rng.integers(min(size, 3 if pattern == "few" else 1), size=size)]
        elif pattern == "sorted":
            index.sort()
        elif pattern == "run":
            index = (np.arange(size) + index[:1].sum()) % max(n, 1)
        if pattern != "sorted" and n > 1 << 15:
            index[2::4] = n - 1
        if pattern == "far" or n > 1 << 15 or (pattern == "random" and d.recipe.long):
            index[-1:], index[:-1][:1] = n - 1, 0
        return (index - n * (wrap & (rng.random(size) < 0.5))).reshape(shape)

    return make


def _with_axis(shape: Shape, axis: int, lengths: Shape) -> Shape:
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def indexed(build: Callable[..., tuple[Any, ...]], **fields: Any) -> Strategy:
    """For `build(d, shape, axis, count)`, with so many indices into one axis."""

    def shaped(d: Draw, before: int, along: int, after: int, count: int) -> tuple[Any, ...]:
        return build(d, *lane(d, before, along, after), count)

    defaults: dict[str, Any] = {
        "cost": lambda before, along, after, count: 2 * before * (along + count) * after,
        "nonempty": ("along",),
        "effort": 200,
        "often_one": {"before": 4, "along": 0.3, "after": 2},
        **MOVED,
    }
    extents = {"before": 256, "along": ANY_SIZE, "after": ANY_SIZE, "count": ANY_SIZE}
    return Strategy(shaped, extents, **{**defaults, **fields})


_MODELS = ((1, 1000, 128, 256), (1, 50, 768, 128), (1, 32000, 4, 512), (8, 128, 64, 16))
_OUT_OF_RANGE = (
    bad_axis(),
    bad_index("index", lambda inputs, attrs: inputs["x"].shape[attrs["axis"]]),
)


def _in_range(index: Array, n: int) -> Array:
    require(index.dtype.kind in "iu", "indices must be integers")
    require(((index >= -n) & (index < n)).all(), f"an index is out of range for length {n}")
    return np.where(index < 0, index + n, index)


def _gather_grad(g: Array, x: Array, index: Array, axis: int) -> Array:
    rows = ops.reshape(g, shape=_with_axis(x.shape, axis % x.ndim, (index.size,)))
    return ops.scatter_add(
        np.zeros(x.shape), ops.reshape(index, shape=(index.size,)), rows, axis=axis
    )


def _gathered(d: Draw, shape: Shape, axis: int, count: int) -> tuple[Tensor, Tensor]:
    return Tensor(shape), Tensor(d.dims("count", count), make=indices(d, shape[axis]))


@moving(
    indexed(_gathered, effort=1600, backward=1, models=_MODELS),
    _gather_grad,
    wrt=("x",),
    invalid=_OUT_OF_RANGE,
    tensor_attrs=("axis",),
)
def gather(x: Array, index: Array, *, axis: int = 0) -> Array:
    """`np.take`."""
    return np.take(x, _in_range(index, x.shape[axis]), axis)


def _check_updates(x: Array, index: Array, updates: Array, axis: int) -> Array:
    require(index.ndim == 1, "index must be 1-d")
    shape = _with_axis(x.shape, normalize_axis_index(axis, x.ndim), index.shape)
    require(updates.shape == shape, f"updates must have shape {shape}")
    return _in_range(index, x.shape[axis])


def _adder(shape: Shape, index: Array, axis: int) -> Callable[[Array], Array]:
    """The function that adds slices into zeros of this shape."""
    axis %= len(shape)
    before, n, after = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    slots = ((np.arange(before)[:, None] * n + index)[..., None] * after + np.arange(after)).ravel()

    def add(terms: Array) -> Array:
        totals = np.zeros(math.prod(shape), terms.dtype)
        np.add.at(totals, slots, terms.ravel())
        return totals.reshape(shape)

    return add


def _scatter_add_noise(step: Step) -> Array:
    (x, index, updates), axis = step.inputs, step.attrs["axis"]
    n = x.shape[axis]
    slots = np.concatenate([np.arange(n), index.value % max(n, 1)])
    return sums.scattered(ops.concat([x, updates], axis=axis), _adder(x.shape, slots, axis))


def _updates(d: Draw, shape: Shape, axis: int, count: int) -> tuple[Tensor, ...]:
    index = Tensor((count,), make=indices(d, shape[axis]))
    base = Tensor(shape, families=("normal", "ints", "zeros"))
    return base, index, Tensor(_with_axis(shape, axis, (count,)), (axis,))


@declare(
    indexed(
        _updates,
        families=("normal", "ints", "positive", "sparse", "large"),
        effort=1600,
        models=_MODELS,
    ),
    grad=lambda g, x, index, updates, axis: (g, ops.gather(g, index, axis=axis)),
    wrt=("x", "updates"),
    noise=_scatter_add_noise,
    keeps_shape=True,
    dtypes=WIDE_NUMBERS,
    invalid=(*_OUT_OF_RANGE, bad_shape("updates")),
)
def scatter_add(x: Array, index: Array, updates: Array, *, axis: int = 0) -> Array:
    """Adds the slices of `updates` at a 1-d index; duplicates add up."""
    return x + _adder(x.shape, _check_updates(x, index, updates, axis), axis)(updates)


def _distinct_updates(d: Draw, shape: Shape, axis: int, count: int) -> tuple[Tensor, ...]:
    n = shape[axis]
    count, shift = min(count, n), d.pick("negative", (0, 0, n))
    index = Tensor(
        (count,),
        make=lambda rng, _: np.roll(rng.permutation(n - 1).tolist() + [n - 1], 1)[:count] - shift,
    )
    return Tensor(shape), index, Tensor(_with_axis(shape, axis, (count,)))


def _scatter_grad(
    g: Array, x: Array, index: Array, updates: Array, axis: int
) -> tuple[Array, Array]:
    dx = ops.scatter(g, index, np.zeros(updates.shape), axis=axis)
    return dx, ops.gather(g, index, axis=axis)


@moving(
    indexed(_distinct_updates),
    _scatter_grad,
    wrt=("x", "updates"),
    invalid=(*_OUT_OF_RANGE, bad_shape("updates")),
)
def scatter(x: Array, index: Array, updates: Array, *, axis: int = 0) -> Array:
    """Replaces slices at a 1-d index, which has no duplicates."""
    index = _check_updates(x, index, updates, axis)
    require(np.unique(index).size == index.size, "index must not have duplicates")
    out = np.array(x, np.result_type(x, updates))
    np.moveaxis(out, axis, 0)[index] = np.moveaxis(updates, axis, 0)
    return out


def put_back(g: Array, x: Array, index: Array, axis: int) -> Array:
    """Add each element of g at the position in x that its index names."""
    n, axis = x.shape[axis], axis % x.ndim
    starts = np.arange(x.size).reshape(x.shape).take([0] * min(n, 1), axis)
    slots = ops.where(index < 0, index + n, index) * math.prod(x.shape[axis + 1 :]) + starts
    flat = ops.scatter_add(
        np.zeros(x.size), ops.reshape(slots, shape=(g.size,)), ops.reshape(g, shape=(g.size,))
    )
    return ops.reshape(flat, shape=x.shape)


def _picked(d: Draw, shape: Shape, axis: int, count: int) -> tuple[Tensor, Tensor]:
    return Tensor(shape), Tensor(_with_axis(shape, axis, (count,)), make=indices(d, shape[axis]))


@moving(indexed(_picked), put_back, wrt=("x",), invalid=_OUT_OF_RANGE)
def take_along_axis(x: Array, index: Array, *, axis: int = -1) -> Array:
    return np.take_along_axis(x, _in_range(index, x.shape[axis]), axis)


def _lookup(d: Draw, count: int, rows: int, width: int) -> tuple[Tensor, Tensor]:
    d.attr("padding_idx", (None, None, 0, rows - 1 - d.recipe.long * (rows > 2)))
    index = Tensor(d.dims("count", count), make=indices(d, rows, negative=False))
    return index, Tensor((rows, width))


def _embedding(index: Array, weight: Array, padding_idx: int | None) -> Array:
    rows = ops.gather(weight, index)
    if padding_idx is None:
        return rows
    return ops.where(ops.unsqueeze(ops.equal(index, padding_idx), axis=-1), 0.0, rows)


@declare(
    Strategy(
        _lookup,
        dict.fromkeys(("count", "rows", "width"), ANY_SIZE),
        cost=lambda count, rows, width: 2 * (count + rows) * width,
        nonempty=("rows",),
        models=((4096, 2, 64), (3500, 65, 32), (512, 1000, 128)),  # segments, characters, words
        **MOVED,
    ),
    decomposition=_embedding,
    wrt=("weight",),
    exact=True,
    invalid=(bad_index("index", lambda inputs, attrs: len(inputs["weight"])),),
)
def embedding(index: Array, weight: Array, *, padding_idx: int | None = None) -> Array:
    """Rows of `weight`; the row `padding_idx` reads as zeros and gets no gradient."""
    require(weight.ndim == 2 and (index >= 0).all(), "weight must be 2-d, and no index negative")
    require(padding_idx is None or 0 <= padding_idx < len(weight), "padding_idx is not a row")
    return np.where((index == padding_idx)[..., None], 0.0, weight[index])


def _classes(d: Draw, shape: Shape) -> tuple[Tensor]:
    n = d.attr("num_classes", (max(shape[-1] if shape else 1, 1),))
    d.attr("dtype", (d.dtype,))
    return (Tensor(shape[:-1], make=indices(d, n, negative=False)),)


@moving(
    plane(_classes),
    None,
    dtypes=(*FLOATS, "int64", "int32"),
    noise=rounding.exact,
    float_dtypes=from_attr,
    canonical=named_dtype,
    tensor_attrs=("num_classes",),
    invalid=(bad_index("index", lambda inputs, attrs: attrs["num_classes"]),),
)
def one_hot(index: Array, *, num_classes: int, dtype: str = "float32") -> Array:
    require(((index >= 0) & (index < num_classes)).all(), "an index is not a class")
    return as_dtype(index[..., None] == np.arange(num_classes), dtype)
