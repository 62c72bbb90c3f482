"""What the sound kernels share: rounding once, axes as rows, and the orders of a sum."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

Array = Any
Axis = int | tuple[int, ...] | None
Kernel = Callable[..., Any]
Total = Callable[[Array], Array]  # sums the last axis
Moments = Callable[[Array], tuple[Array, Array]]  # last axis: mean, sum of squared deviations


def is_float(x: Any) -> bool:
    # NumPy files bfloat16 under the kind "V".
    return isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "fV"


def widen(x: Any) -> Any:
    """A 16-bit float array as float32; anything else as it is, layout included."""
    return x.astype(np.float32) if is_float(x) and x.itemsize < 4 else x


def round_to(x: Array, dtype: Any) -> Array:
    """A new dense array, in `dtype` unless it holds indices."""
    with np.errstate(all="ignore"):
        return None if x is None else np.array(x, dtype if is_float(x) else np.int64, order="C")


def rounded(kernel: Kernel) -> Kernel:
    """Run `kernel` in at least float32 and round its results once.

    The first result takes the dtype of the first float input and the rest that of the last, so
    that float32 parameters beside a 16-bit `x` get float32 statistics and gradients.
    """

    @wraps(kernel)
    def run(*inputs: Any, **attrs: Any) -> Any:
        dtypes = [x.dtype for x in inputs if is_float(x)]
        if attrs.get("outputs"):
            attrs["outputs"] = tuple(map(widen, attrs["outputs"]))
        with np.errstate(all="ignore"):
            result = kernel(*map(widen, inputs), **attrs)
        if not isinstance(result, tuple):
            return round_to(result, dtypes[0])
        return round_to(result[0], dtypes[0]), *(round_to(r, dtypes[-1]) for r in result[1:])

    return run


def axes_of(x: Array, axis: Axis) -> tuple[int, ...]:
    if axis is None or x.ndim == 0:
        return tuple(range(x.ndim))
    return tuple(sorted(int(a) % x.ndim for a in np.atleast_1d(axis)))


def count(x: Array, axis: Axis) -> int:
    return math.prod(x.shape[a] for a in axes_of(x, axis))


def kept_shape(x: Array, axis: Axis) -> tuple[int, ...]:
    """The shape of a reduction of `x` under `keepdims`."""
    axes = axes_of(x, axis)
    return tuple(1 if a in axes else n for a, n in enumerate(x.shape))


def _order(x: Array, axis: Axis) -> list[int]:
    axes = axes_of(x, axis)
    return sorted(range(x.ndim), key=lambda a: a in axes)


def rows(x: Array, axis: Axis) -> Array:
    """`x` with the given axes merged into one last axis."""
    moved = x.transpose(_order(x, axis))
    return moved.reshape(*moved.shape[: x.ndim - len(axes_of(x, axis))], count(x, axis))


def along(f: Callable[[Array], Array], x: Array, axis: Axis) -> Array:
    """Apply over `axis` a function that maps rows to rows of the same length."""
    order = _order(x, axis)
    inverse = [order.index(a) for a in range(x.ndim)]
    return f(rows(x, axis)).reshape([x.shape[a] for a in order]).transpose(inverse)


def reduce(f: Total, x: Array, axis: Axis, keepdims: bool = True) -> Array:
    """Apply over `axis` a function that maps each row to one number."""
    result = np.asarray(f(rows(x, axis)))
    return result.reshape(kept_shape(x, axis)) if keepdims else result


def unbroadcast(g: Array, x: Array, total: Total) -> Array:
    """Sum `g` over the axes along which `x` was broadcast."""
    shape = (1,) * (g.ndim - x.ndim) + x.shape
    axes = tuple(a for a, n in enumerate(shape) if n != g.shape[a])
    return (reduce(total, g, axes) if axes else g).reshape(x.shape)


def blocks(x: Array, width: int, padding: float = 0.0) -> Array:
    """The last axis, padded and split into (blocks, width)."""
    n = x.shape[-1]
    padded = np.full((*x.shape[:-1], -(-n // width) * width), padding, x.dtype)
    padded[..., :n] = x
    return padded.reshape(*x.shape[:-1], -(-n // width), width)


def chunks(x: Array, most: int = 64) -> list[Array]:
    """The last axis in at most `most` runs, which are single elements if it is short."""
    return list(np.array_split(x, max(1, min(most, x.shape[-1])), axis=-1))


def pairwise(x: Array) -> Array:
    # NumPy sums pairwise only along a contiguous axis.
    return np.ascontiguousarray(x).sum(-1)


def sequential(x: Array) -> Array:
    return np.add.accumulate(x, axis=-1)[..., -1] if x.shape[-1] else pairwise(x)


def blocked(x: Array) -> Array:
    """Partial sums of 128 neighbours, then their sum."""
    return sequential(sequential(blocks(x, 128)) if x.shape[-1] > 128 else x)


def lanes(x: Array) -> Array:
    """Eight running sums, as in a vector register, then their sum."""
    return pairwise(sequential(blocks(x, 8).swapaxes(-1, -2)))


def two_pass(x: Array, total: Total = pairwise) -> tuple[Array, Array]:
    mean = total(x) / x.shape[-1]
    return mean, total(np.square(x - mean[..., None]))


def welford(x: Array) -> tuple[Array, Array]:
    """Welford's update, in Chan's form for a chunk at a time."""
    first, *rest = chunks(x)
    seen, (mean, m2) = first.shape[-1], two_pass(first)
    for chunk in rest:
        n, (chunk_mean, chunk_m2) = chunk.shape[-1], two_pass(chunk)
        delta, share = chunk_mean - mean, n / (seen + n)
        mean = mean + delta * share
        m2 = m2 + chunk_m2 + delta * delta * (seen * share)
        seen += n
    # The update turns an infinite mean into NaN.
    return np.where(np.isfinite(mean), mean, pairwise(x) / seen), m2
