"""Ops that reduce axes away."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.sound.arithmetic import (
    Array,
    Axis,
    Kernel,
    Moments,
    Total,
    along,
    blocks,
    chunks,
    kept_shape,
    pairwise,
    reduce,
    rounded,
    two_pass,
)


def reduction(f: Kernel) -> Kernel:
    """A kernel from a function of rows."""

    @rounded
    def kernel(x: Array, *, axis: Axis = None, keepdims: bool = False, **options: Any) -> Array:
        return reduce(partial(f, **options), x, axis, keepdims)

    return kernel


def reduction_grad(slope: Kernel) -> Kernel:
    """A backward kernel from a function that gives the slope at each element of a row."""

    @rounded
    def kernel(
        g: Array, x: Array, *, axis: Axis = None, keepdims: bool = False, **options: Any
    ) -> tuple[Array]:
        return (g.reshape(kept_shape(x, axis)) * along(partial(slope, **options), x, axis),)

    return kernel


def peak(x: Array) -> Array:
    """The shift that keeps `exp` of a row in range."""
    top = x.max(-1, initial=-np.inf)
    return np.where(np.isfinite(top), top, 0)


def nan_if_infinite(norm: Array) -> Array:
    """The normaliser of a softmax, which makes the whole of a row with +inf in it NaN."""
    return np.where(np.isinf(norm), np.nan, norm)[..., None]


def shifted_sum(x: Array, total: Total = pairwise) -> tuple[Array, Array]:
    """A shift for each row, and the sum of `exp(x - shift)`."""
    shift = peak(x)
    return shift, total(np.exp(x - shift[..., None]))


def online_sum(x: Array) -> tuple[Array, Array]:
    """As `shifted_sum`, in one pass that rescales whenever the maximum grows."""
    top = np.full(x.shape[:-1], -np.inf, x.dtype)
    shift = running = np.zeros_like(top)
    for chunk in chunks(x):
        before, top = top, np.maximum(top, chunk.max(-1, initial=-np.inf))
        shift = np.where(np.isfinite(top), top, 0)
        running = running * np.exp(before - shift) + pairwise(np.exp(chunk - shift[..., None]))
    return shift, running


def softmax_rows(x: Array, exp_sum: Moments = shifted_sum) -> Array:
    shift, norm = exp_sum(x)
    return np.exp(x - shift[..., None]) / nan_if_infinite(norm)


sum_ = reduction(lambda x, total=pairwise: total(x))
mean = reduction(lambda x, total=pairwise: total(x) / x.shape[-1])
prod = reduction(lambda x: x.prod(-1))
prod_blocked = reduction(lambda x: blocks(x, 8, padding=1).prod(-1).prod(-1))
max_ = reduction(lambda x: x.max(-1))
min_ = reduction(lambda x: x.min(-1))
argmax = reduction(lambda x: x.argmax(-1))
argmin = reduction(lambda x: x.argmin(-1))


@reduction
def logsumexp(x: Array, exp_sum: Moments = shifted_sum) -> Array:
    shift, norm = exp_sum(x)
    return shift + np.log(norm)


@reduction
def var(x: Array, correction: float = 0, moments: Moments = two_pass) -> Array:
    return moments(x)[1] / max(x.shape[-1] - correction, 0)


sum_grad = reduction_grad(np.ones_like)
mean_grad = reduction_grad(lambda x: np.ones_like(x) / x.shape[-1])
logsumexp_grad = reduction_grad(softmax_rows)


@reduction_grad
def prod_grad(x: Array) -> Array:
    before, after = np.ones_like(x), np.ones_like(x)
    before[..., 1:] = np.cumprod(x[..., :-1], axis=-1)
    after[..., :-1] = np.cumprod(x[..., :0:-1], axis=-1)[..., ::-1]
    return before * after


@reduction_grad
def max_grad(x: Array, ties: str = "shared") -> Array:
    """Tied maxima share the gradient, or the "first" or the "last" takes it."""
    hit = (x == x.max(-1, keepdims=True)) | np.isnan(x)
    hits = hit.sum(-1, keepdims=True)
    if ties == "shared":
        return hit / hits.astype(x.dtype)
    return hit & (hit.cumsum(-1) == (1 if ties == "first" else hits))


@rounded
def min_grad(g: Array, x: Array, **attrs: Any) -> Any:
    return max_grad(g, -x, **attrs)


@reduction_grad
def var_grad(x: Array, correction: float = 0, moments: Moments = two_pass) -> Array:
    return 2 * (x - moments(x)[0][..., None]) / max(x.shape[-1] - correction, 0)
