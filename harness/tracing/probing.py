"""Noise and gradients of a function that cannot be followed on symbols, by probing its values."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from opharness.dtypes import Array
from opharness.errors import InvalidCall
from opharness.tracing.noise import Noisy, Precision

Function = Callable[..., Sequence[Array]]
STEP = 2.0**-20
WORK = 400_000
"""The elements that the differences of one input may evaluate. Beyond it, they are of a sample."""
LARGEST = 20_000


def _floating(x: Array) -> bool:
    return x is not None and x.dtype == np.float64


def _rms(x: Array) -> float:
    finite = x[np.isfinite(x)]
    return math.sqrt(np.mean(finite * finite)) if finite.size else 0.0


def with_noise(
    function: Function, inputs: Sequence[Array], precision: Precision, step: float = STEP
) -> list[Array]:
    """The function's outputs, with an error from how they move when the inputs are rounded.

    This cannot see cancellation inside the function, so each element gets at least the RMS
    movement of the whole tensor, and room for a sum along the longest axis.
    """
    rng = np.random.default_rng(0)
    outputs = function(*inputs)

    def shaken(x: Array) -> Array:
        return x * (1 + step * rng.choice((-1, 1), x.shape)) if _floating(x) else x

    probes = [function(*map(shaken, inputs)) for _ in range(2)]
    longest = max((n for x in inputs if x is not None for n in x.shape), default=1)
    unit = precision.storage.roundoff / 2 + precision.u * (4 + math.sqrt(longest))

    # A result that cancels to almost nothing still has the errors of an ordinary one.
    ordinary = function(*(x / (_rms(x) or 1) if _floating(x) else x for x in inputs))

    def noisy(y: Array, usual: Array, *moved: Array) -> Array:
        if not _floating(y):
            return y
        size = np.nan_to_num(
            sum(np.abs(other - y) for other in moved) / (len(moved) * step), posinf=0
        )
        error = (size + np.abs(y) + _rms(size) + _rms(y)) * unit + 4 * precision.u * _rms(usual)
        return Noisy(y, precision, error, samples=1)

    return list(map(noisy, outputs, ordinary, *probes))


def _stays_in_place(
    function: Callable[[Array], Array], x: Array, y: Array, axis: int, out_axis: int
) -> bool:
    """Whether each slice of x along an axis moves only the same slice of the output."""
    n = x.shape[axis]
    for bit, side in itertools.product(range((n - 1).bit_length()), (0, 1)):
        chosen = (np.arange(n) >> bit) % 2 == side
        nudge = np.random.default_rng(bit).uniform(-1e-3, 1e-3, x.shape) * (np.abs(x) + 1e-3)
        moved = function(x + nudge * chosen.reshape(-1, *(1,) * (x.ndim - axis - 1)))
        if (np.abs(moved - y) > 1e-11 * np.abs(y)).compress(~chosen, out_axis).any():
            return False
    return True


def differences(function: Callable[[Array], Array], x: Array, g: Array) -> tuple[Array, Array]:
    """The gradient of `sum(g * function(x))` by central differences, and its uncertainty.

    Slices that do not interact are stepped together, so an elementwise function takes one step.
    """
    if x.size > LARGEST:
        raise InvalidCall(f"{x.size} elements are too many for differences; give the op a `grad`")
    y = function(x)
    aligned: dict[int, int] = {}
    for axis, n in enumerate(x.shape):
        for out_axis in (axis + y.ndim - x.ndim, axis):
            fits = max(aligned.values(), default=-1) < out_axis < y.ndim and y.shape[out_axis] == n
            if fits and axis not in aligned and _stays_in_place(function, x, y, axis, out_axis):
                aligned[axis] = out_axis
    stepped = [1 if axis in aligned else n for axis, n in enumerate(x.shape)]
    count, most = math.prod(stepped), WORK // (x.size + y.size + 500) + 2
    spots = np.unique(np.linspace(0, count - 1, min(count, most)).astype(np.intp))
    others = tuple(axis for axis in range(y.ndim) if axis not in aligned.values())
    gradient, doubt = np.zeros(x.shape), np.full(x.shape, np.inf)
    for spot in (np.unravel_index(flat, stepped) for flat in spots):
        where = tuple(slice(None) if axis in aligned else i for axis, i in enumerate(spot))
        h = np.zeros(x.shape)
        h[where] = STEP * np.maximum(np.abs(x[where]), 1e-3)
        up, down = function(x + h) - y, y - function(x - h)
        gradient[where] = (g * (up + down)).sum(others) / (2 * h[where])
        gaps = np.abs(up - down) + (up != 0) * np.abs(y) * 2.0**-50  # a kink, or curvature
        doubt[where] = (np.abs(g) * gaps).sum(others) / (2 * h[where])
    return gradient, doubt + 2.0**-30 * (np.abs(gradient) + _rms(g))


def whole_numbers(
    function: Function, inputs: Sequence[Array], actual: Sequence[Array]
) -> list[Array]:
    """The outputs nearest to the actual ones. An integer that comes of rounded floats may be any
    that inputs within a few float32 roundings give.
    """
    rng, outputs = np.random.default_rng(0), list(function(*inputs))
    for _ in range(4):
        shakes = [rng.uniform(-1, 1, np.shape(x)) * STEP for x in inputs]
        for sign in (1, -1):
            moved = (x * (1 + sign * h) if _floating(x) else x for x, h in zip(inputs, shakes))
            for i, (y, got) in enumerate(zip(function(*moved), actual)):
                outputs[i] = outputs[i] if _floating(y) else np.where(y == got, y, outputs[i])
    return outputs
