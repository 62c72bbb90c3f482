"""Kernels that draw random numbers."""

import math

from opharness.devices.array_kernels.table import KERNELS, Array, Shape, Xp, check, kernel


@kernel("dropout")
def dropout(xp: Xp, x: Array, p: float, seed: int, training: bool) -> tuple[Array, Array]:
    check(0 <= p <= 1, "p is not a probability")
    keep = 1 - p if training else 1
    mask = xp.asarray(xp.random.RandomState(seed).random_sample(x.size) < keep).reshape(x.shape)
    return xp.where(mask, x / (keep or 1), 0), mask


KERNELS["dropout_grad"] = lambda xp, g, x, **attrs: dropout(xp, g, **attrs)[0]


@kernel("uniform")
def uniform(xp: Xp, shape: Shape, dtype: str, low: float, high: float, seed: int) -> Array:
    check(low < high, "the interval is empty")
    draws = xp.random.RandomState(seed).random_sample(math.prod(shape))
    return (low + (high - low) * draws).reshape(shape)


@kernel("normal")
def normal(xp: Xp, shape: Shape, dtype: str, mean: float, std: float, seed: int) -> Array:
    check(std > 0, "std is not positive")
    draws = xp.random.RandomState(seed).standard_normal(math.prod(shape))
    return (mean + std * draws).reshape(shape)
