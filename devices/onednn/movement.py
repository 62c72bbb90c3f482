"""Ops that move data: a reorder from one view to another, or the concat primitive."""

from typing import Any

import numpy as np

from opharness import Unsupported
from opharness.devices.onednn import _binding as dnnl
from opharness.devices.onednn.elementwise import sum_to
from opharness.devices.onednn.primitives import copy, create, fill, reshaped, run, widened
from opharness.devices.onednn.table import EVERY, kernel
from opharness.devices.onednn.tensor import of_rank, view
from opharness.dtypes import Array

_RESHAPES = ("assign", "reshape", "squeeze", "unsqueeze")


@kernel(*_RESHAPES, dtypes=EVERY)
def reshape(x: Array, out: Array, **_: Any) -> None:
    copy(x, view(out, x.shape))


@kernel(*(f"{op}_grad" for op in _RESHAPES))
def reshape_grad(g: Array, x: Array, out: Any, **_: Any) -> None:
    reshape(g, out[0])


@kernel("cast", dtypes=EVERY)
def cast(x: Array, out: Array, **_: Any) -> None:
    if out.dtype == np.bool_:
        raise Unsupported("oneDNN has no bool on a CPU")
    try:
        copy(x, out)
    except Unsupported:  # some pairs of dtypes have no reorder between them
        copy(widened(x), out)


kernel("cast_grad")(lambda g, x, out, dtype: cast(g, out[0]))


@kernel("fill_constant", dtypes=EVERY)
def fill_constant(out: Array, value: float, **_: Any) -> None:
    fill(out, value)


@kernel("transpose", dtypes=EVERY)
def transpose(x: Array, out: Array, perm: Any) -> None:
    copy(x.transpose(perm), out)


@kernel("transpose_grad")
def transpose_grad(g: Array, x: Array, out: Any, perm: Any) -> None:
    copy(g, out[0].transpose(perm))


kernel("expand", dtypes=EVERY)(lambda x, out, shape: copy(x, out))
kernel("expand_grad")(lambda g, x, out, shape: sum_to(g, out[0]))


def _tiled(x: Array, y: Array) -> tuple[Array, Array]:
    """Each axis as two: the tile's number, and the position in the tile."""
    shape = of_rank(x, y.ndim).shape
    one = tuple(length for n in shape for length in (1, n))
    every = tuple(length for m, n in zip(y.shape, shape) for length in (m // n, n))
    return view(x, one), reshaped(y, every)


@kernel("tile", dtypes=EVERY)
def tile(x: Array, out: Array, repeats: Any) -> None:
    copy(*_tiled(x, out))


@kernel("tile_grad")
def tile_grad(g: Array, x: Array, out: Any, repeats: Any) -> None:
    one, every = _tiled(out[0], g)
    sum_to(every, one)


@kernel("concat", dtypes=EVERY)
def concat(xs: list[Array], out: Array, axis: int) -> None:
    xs = [x for x in xs if x.size]
    primitive = create("concat", out, axis % out.ndim, xs)
    run(primitive, dict(enumerate(xs, dnnl.ARG_MULTIPLE_SRC)), dst=out)


@kernel("split", dtypes=EVERY)
def split(x: Array, out: list[Array], axis: int, **_: Any) -> None:
    start = 0
    for piece in out:
        end = start + piece.shape[axis]
        copy(_window(x, [axis], [start], [end], [1]), piece)
        start = end


kernel("concat_grad")(lambda g, xs, out, axis: split(g, out[0], axis))
kernel("split_grad")(lambda g, x, out, axis, sections: concat(g, out[0], axis))


def _window(x: Array, axes: Any, starts: Any, ends: Any, steps: Any) -> Array:
    index = [slice(None)] * x.ndim
    for axis, *bounds in zip(axes, starts, ends, steps):
        index[axis] = slice(*bounds)
    window = x[*index, ...]
    if window.size and any(n > 1 and s < 0 for n, s in zip(window.shape, window.strides)):
        raise Unsupported("oneDNN has no negative strides")
    return window


kernel("slice", dtypes=EVERY)(lambda x, out, **attrs: copy(_window(x, **attrs), out))


@kernel("slice_grad")
def slice_grad(g: Array, x: Array, out: Any, **attrs: Any) -> None:
    fill(out[0], 0)
    copy(g, _window(out[0], **attrs))


def interior(padded: Array, paddings: Any, mode: str = "constant") -> Array:
    if mode != "constant" and np.any(paddings):
        raise Unsupported("oneDNN pads with constants only")
    return padded[*(slice(a, n - b) for n, (a, b) in zip(padded.shape, paddings)), ...]


@kernel("pad", dtypes=EVERY)
def pad(x: Array, out: Array, paddings: Any, mode: str = "constant", value: float = 0) -> None:
    fill(out, value)
    copy(x, interior(out, paddings, mode))


@kernel("pad_grad")
def pad_grad(g: Array, x: Array, out: Any, paddings: Any, mode: str, value: float) -> None:
    copy(interior(g, paddings, mode), out[0])
