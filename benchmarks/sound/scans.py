"""Ops that work along one axis and keep the shape: cumsum and the softmaxes."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.sound.arithmetic import (
    Array,
    Kernel,
    Moments,
    Total,
    along,
    blocks,
    pairwise,
    reduce,
    rounded,
)
from benchmarks.sound.reductions import nan_if_infinite, shifted_sum, softmax_rows


def sequential_scan(x: Array) -> Array:
    return np.cumsum(x, axis=-1)


def blocked_scan(x: Array, width: int = 32, carry: Kernel = sequential_scan) -> Array:
    """Scan each block, then add the scanned totals of the blocks before it."""
    local = sequential_scan(blocks(x, width))
    local[..., 1:, :] += carry(local[..., :-1, -1])[..., None]
    return local.reshape(*x.shape[:-1], local.shape[-2] * width)[..., : x.shape[-1]]


def doubling_scan(x: Array) -> Array:
    """Hillis and Steele's scan."""
    x, step = x.copy(), 1
    while step < x.shape[-1]:
        x[..., step:] = x[..., step:] + x[..., :-step]
        step *= 2
    return x


@rounded
def cumsum(x: Array, *, axis: int = -1, scan: Kernel = sequential_scan) -> Array:
    return along(scan, np.atleast_1d(x), axis)


@rounded
def cumsum_grad(
    g: Array, x: Array, *, axis: int = -1, scan: Kernel = sequential_scan
) -> tuple[Array]:
    return (along(lambda row: scan(row[..., ::-1])[..., ::-1], g, axis).reshape(x.shape),)


@rounded
def softmax(x: Array, *, axis: int = -1, exp_sum: Moments = shifted_sum) -> Array:
    return along(partial(softmax_rows, exp_sum=exp_sum), x, axis)


@rounded
def log_softmax(x: Array, *, axis: int = -1, exp_sum: Moments = shifted_sum) -> Array:
    def of_rows(row: Array) -> Array:
        shift, norm = exp_sum(row)
        return row - shift[..., None] - np.log(nan_if_infinite(norm))

    return along(of_rows, x, axis)


@rounded
def softmax_grad_saved(
    g: Array, x: Array, *, outputs: Any, axis: int = -1, total: Total = pairwise
) -> tuple[Array]:
    (y,) = outputs
    return (y * (g - reduce(total, g * y, axis)),)


@rounded
def softmax_grad(g: Array, x: Array, *, axis: int = -1, total: Total = pairwise) -> Any:
    y = softmax(x, axis=axis, exp_sum=partial(shifted_sum, total=total))
    return softmax_grad_saved(g, x, outputs=(y,), axis=axis, total=total)


@rounded
def log_softmax_grad_saved(g: Array, x: Array, *, outputs: Any, axis: int = -1) -> tuple[Array]:
    return (g - np.exp(outputs[0]) * reduce(pairwise, g, axis),)


@rounded
def log_softmax_grad(
    g: Array, x: Array, *, axis: int = -1, total: Total = pairwise
) -> tuple[Array]:
    y = softmax(x, axis=axis, exp_sum=partial(shifted_sum, total=total))
    return (g - y * reduce(total, g, axis),)
