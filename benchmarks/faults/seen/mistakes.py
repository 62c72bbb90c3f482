"""Dispatch tests and mistakes that several faults share."""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from benchmarks.sound.arithmetic import Array, Axis, Total, axes_of, blocks, count, pairwise

State = dict[Any, Any]


def address(x: Array) -> int:
    return int(x.ctypes.data)


def dense(x: Array) -> bool:
    return bool(x.size and x.flags.c_contiguous)


def head(x: Array) -> int:
    """How many elements lie before the first 16-byte boundary."""
    return int(-address(x) % 16 // x.itemsize)


def extents(x: Array, axis: Axis) -> tuple[int, int, int]:
    """The sizes before, along and after the reduced axes."""
    axes = axes_of(x, axis)
    first = min(axes, default=0)
    after = math.prod(x.shape[a] for a in range(first, x.ndim) if a not in axes)
    return math.prod(x.shape[:first]), count(x, axis), after


def as_dense(x: Array) -> Array:
    """What a kernel that ignores strides reads. It wraps round rather than leave the buffer."""
    if x is None or x.size == 0:
        return x
    span = 1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.strides)) // x.itemsize
    return np.resize(as_strided(x, (min(span, x.size),), (x.itemsize,)), x.shape)


def past_row_ends(x: Array, width: int) -> Array:
    """A dense array with its rows run on to a multiple of `width`, which is at most 16."""
    n = x.shape[-1]
    return as_strided(x, (*x.shape[:-1], n + -n % width), (*x.strides[:-1], x.itemsize))


def fill(out: Array, result: Array, stop: int | None = None) -> Array:
    """Store a result, or only its first `stop` elements."""
    if stop is None:
        out[...] = result
    else:
        out.flat[:stop] = result.ravel()[:stop]
    return out


def clobber(x: Array, values: Array) -> None:
    """Use an input as scratch space."""
    if x.flags.writeable:
        x[...] = values


def without_tail(width: int) -> Total:
    """A sum that stops after the last whole block."""
    return lambda x: pairwise(x[..., : x.shape[-1] // width * width])


def up_to(limit: int) -> Total:
    return lambda x: pairwise(x[..., :limit])


def accumulating_in(dtype: Any) -> Total:
    def total(x: Array) -> Array:
        if x.shape[-1] == 0:
            return pairwise(x)
        return np.add.accumulate(x.astype(dtype), axis=-1)[..., -1].astype(x.dtype)

    return total


def losing_a_block(state: State, width: int) -> Total:
    """A sum whose blocks race: on every other call one partial sum is overwritten."""
    state["calls"] = calls = state.get("calls", 0) + 1

    def total(x: Array) -> Array:
        partials = pairwise(blocks(x, width))
        if calls % 2 == 0 and partials.shape[-1] > 1:
            partials[..., calls // 2 % partials.shape[-1]] = 0
        return pairwise(partials)

    return total


def one_pass(x: Array) -> tuple[Array, Array]:
    """Moments from the sum and the sum of squares."""
    mean = pairwise(x) / x.shape[-1]
    return mean, np.maximum(pairwise(x * x) - x.shape[-1] * mean * mean, 0)


def chop(x: Array, bits: int) -> Array:
    """Truncate to `bits` significant bits: 8 for bfloat16, 11 for float16 and TF32."""
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.trunc(fraction * 2**bits), exponent - bits)


def through(dtype: Any, x: Array) -> Array:
    """`x` after a stay in a narrower dtype."""
    return x.astype(dtype).astype(x.dtype)
