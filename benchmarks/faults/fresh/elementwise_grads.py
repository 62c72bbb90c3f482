"""Faults in the gradients of binary ops and activations."""

from typing import Any

import numpy as np
from scipy.special import expit

from benchmarks.faults.blind.dispatch import dense
from benchmarks.faults.registry import fault
from benchmarks.faults.seen.mistakes import State, up_to
from benchmarks.sound import elementwise as sound
from benchmarks.sound.arithmetic import Array, pairwise, rounded, unbroadcast


@fault("add_grad", "cache", narrow=True, stateful=True)
def add_grad_grows_its_vector_of_ones_with_zeros(
    bug: bool, state: State, g: Array, x: Array, y: Array
) -> Any:
    """A bias gradient is a product with a kept vector of ones, which is filled only once."""
    if bug and x.shape == g.shape and y.shape == g.shape[-1:] and g.size >= 32 * y.size >= 256:
        ones = state.setdefault("ones", int(g.size // y.size))
        return sound.add_grad(g, x, y, total=up_to(ones))
    return sound.add_grad(g, x, y)


@fault("subtract_grad", "aliasing", narrow=True)
def subtract_grad_negates_a_buffer_that_both_share(bug: bool, g: Array, x: Array, y: Array) -> Any:
    """To save a large copy both gradients start as one buffer, and that of `y` is negated."""
    dx, dy = sound.subtract_grad(g, x, y)
    if bug and x.shape == y.shape and g.size >= 8192 and dense(g):
        dx = dy
    return dx, dy


@fault("divide_grad", "gradient", narrow=True)
@rounded
def divide_grad_of_row_divisors_divides_once(bug: bool, g: Array, x: Array, y: Array) -> Any:
    """The block-per-row kernel is written for the saved quotient, and is handed `x`."""
    dx, dy = sound.divide_grad(g, x, y)
    if bug and x.ndim >= 2 and y.shape == (*x.shape[:-1], 1) and x.shape[-1] >= 128:
        dy = -unbroadcast(g * x, y, pairwise) / y
    return dx, dy


@fault("pow_grad", "gradient", dtype="float64")
@rounded
def pow_grad_of_exponent_takes_the_log_of_zero(bug: bool, g: Array, x: Array, y: Array) -> Any:
    """At a zero base the result times the logarithm is 0 times -inf."""
    dx, dy = sound.power_grad(g, x, y)
    if bug:
        dy = unbroadcast(g * sound.power(x, y) * np.log(x), y, pairwise)
    return dx, dy


@fault("maximum_grad", "tail", dtype="float16", narrow=True)
def maximum_grad_bitmask_lacks_its_last_byte(bug: bool, g: Array, x: Array, y: Array) -> Any:
    """Winners are packed eight to a byte; the partial byte stays clear, which names `y`."""
    dx, dy = sound.maximum_grad(g, x, y)
    if bug and x.shape == y.shape and x.size >= 1024:
        body = x.size // 8 * 8
        dx.flat[body:], dy.flat[body:] = 0, g.ravel()[body:]
    return dx, dy


@fault("gelu_grad", "gradient")
@rounded
def gelu_grad_differentiates_the_cube_without_its_three(
    bug: bool, g: Array, x: Array, *, approximate: bool = False
) -> Any:
    """The slope of the tanh form reuses the forward polynomial."""
    if bug and approximate:
        x = np.clip(x, -50, 50)
        u = 2 * sound.tanh_argument(x)
        return (g * expit(u) * (1 + u * expit(-u)),)
    return sound.gelu_grad(g, x, approximate=approximate)
