"""Binary ops and activations."""

import math
from typing import Any

import numpy as np
from scipy.special import erf, erfc, expit

from benchmarks.sound.arithmetic import Array, Kernel, Total, pairwise, rounded, unbroadcast

Pair = tuple[Array, Array]
SQRT_HALF = math.sqrt(0.5)
TANH_SCALE = math.sqrt(2 / math.pi)
CUBIC = 0.044715


def binary(ufunc: Kernel) -> Kernel:
    return rounded(lambda x, y: ufunc(x, y))


add = binary(np.add)
subtract = binary(np.subtract)
multiply = binary(np.multiply)
divide = binary(np.divide)
maximum = binary(np.maximum)
minimum = binary(np.minimum)
fmod = binary(np.fmod)
remainder = binary(np.remainder)
floor_divide = binary(np.floor_divide)
atan2 = binary(np.arctan2)


@rounded
def power(x: Array, y: Array) -> Array:
    # NumPy takes a lone exponent of 0.5 for a square root, which differs at -inf.
    return np.where(np.isneginf(x) & (y == 0.5), -x, np.power(x, y))


def binary_grad(rule: Kernel) -> Kernel:
    """A backward kernel from a rule that gives both gradients in the broadcast shape."""

    @rounded
    def kernel(g: Array, x: Array, y: Array, *, total: Total = pairwise, **options: Any) -> Pair:
        dx, dy = rule(g, x, y, **options)
        return unbroadcast(dx, x, total), unbroadcast(dy, y, total)

    return kernel


add_grad = binary_grad(lambda g, x, y: (g, g))
subtract_grad = binary_grad(lambda g, x, y: (g, -g))
multiply_grad = binary_grad(lambda g, x, y: (g * y, g * x))
divide_grad = binary_grad(lambda g, x, y: (g / y, -g * (x / y / y)))


@binary_grad
def power_grad(g: Array, x: Array, y: Array) -> Pair:
    dx = np.where(y == 0, 0, y * power(x, y - 1))
    dy = np.where((x == 0) & (y >= 0), 0, power(x, y) * np.log(x))
    return g * dx, g * dy


@binary_grad
def maximum_grad(g: Array, x: Array, y: Array, share: float = 0.5) -> Pair:
    """At a tie `x` gets `share` of the gradient and `y` the rest."""
    to_x = np.where(x == y, share, x > y).astype(g.dtype)
    return g * to_x, g * (1 - to_x)


@rounded
def minimum_grad(g: Array, x: Array, y: Array, **options: Any) -> Any:
    return maximum_grad(g, -x, -y, **options)


def _floored(x: Array, y: Array) -> Array:
    # floor(x / y) is one too many when the quotient rounds up to an integer.
    return np.where(np.isfinite(x / y), np.floor_divide(x, y), x / y)


fmod_grad = binary_grad(lambda g, x, y: (g, -g * np.copysign(_floored(abs(x), abs(y)), x / y)))
remainder_grad = binary_grad(lambda g, x, y: (g, -g * _floored(x, y)))


@binary_grad
def atan2_grad(g: Array, x: Array, y: Array) -> Pair:
    r = np.hypot(x, y)
    return g * (y / r / r), -g * (x / r / r)


def tanh_argument(x: Array) -> Array:
    return TANH_SCALE * (x + CUBIC * x * x * x)


@rounded
def gelu(x: Array, *, approximate: bool = False) -> Array:
    return 0.5 * x * (1 + (np.tanh(tanh_argument(x)) if approximate else erf(x * SQRT_HALF)))


@rounded
def gelu_without_cancellation(x: Array, *, approximate: bool = False) -> Array:
    return x * (expit(2 * tanh_argument(x)) if approximate else 0.5 * erfc(-x * SQRT_HALF))


@rounded
def gelu_grad(g: Array, x: Array, *, approximate: bool = False) -> tuple[Array]:
    x = np.clip(x, -50, 50)  # the slope is constant out there, and x * x must not overflow
    if approximate:
        u = 2 * tanh_argument(x)
        cdf, pdf = expit(u), expit(u) * expit(-u) * 2 * TANH_SCALE * (1 + 3 * CUBIC * x * x)
    else:
        cdf, pdf = 0.5 * (1 + erf(x * SQRT_HALF)), np.exp(-0.5 * x * x) * (TANH_SCALE / 2)
    return (g * (cdf + x * pdf),)


@rounded
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(x))


@rounded
def elu_grad(g: Array, x: Array, *, alpha: float = 1.0) -> tuple[Array]:
    return (np.where(x > 0, g, g * alpha * np.exp(x)),)


@rounded
def elu_grad_saved(g: Array, x: Array, *, outputs: Any, alpha: float = 1.0) -> tuple[Array]:
    return (np.where(x >= 0, g, g * (outputs[0] + alpha)),)


@rounded
def hardswish(x: Array) -> Array:
    return x * (np.clip(x + 3, 0, 6) / 6)


@rounded
def hardswish_multiply_add(x: Array) -> Array:
    return x * np.clip(x * (1 / 6) + 0.5, 0, 1)


@rounded
def hardswish_grad(g: Array, x: Array, *, closed: bool = False) -> tuple[Array]:
    """With `closed`, the kinks at -3 and 3 belong to the parabola."""
    inside = abs(x) <= 3 if closed else abs(x) < 3
    return (g * np.where(inside, x / 3 + 0.5, x > 0),)
