"""How elementwise and moving ops round: `noise` functions that the catalogue's ops share."""

from collections.abc import Callable

import numpy as np

from opharness.dtypes import Array
from opharness.slots import each, leaves
from opharness.tracing.noise import Noisy, Step
from opharness.tracing.tape import reads_result

Model = Callable[[Step], Array]

DOUBT = 2 / 3
"""The error of a comparison that may go either way: enough for any share of its two branches."""


def total(*errors: Array) -> Array:
    """The sum of the errors that are not None."""
    present = [error for error in errors if error is not None]
    return sum(present[1:], present[0]) if present else None


def scaled(x: Noisy, factor: Array) -> Array:
    """The error of `factor * x`."""
    return None if x.error is None else x.error * np.abs(factor)


def exact(step: Step) -> None:
    """For an op whose result does not depend on rounding."""


def moved(step: Step) -> Array:
    """For an op that only moves data: the errors move with it."""
    inputs = leaves(dict(zip(step.op.inputs, step.inputs, strict=True)))
    if all(x.error is None for x in inputs.values()):
        return None

    def errors(x: Noisy) -> Array:
        return x.value if x.value.dtype.kind == "i" else x.spread

    attrs = step.attrs | {"value": 0.0} if "value" in step.attrs else step.attrs
    return step.op.reference(*each(errors, step.inputs), **attrs)


def kept(step: Step) -> Array:
    """For an elementwise op that passes on one of its inputs, or its negative."""
    return total(*(x.error for x in step.inputs))


def library(roundings: float = 6, condition: float = 0) -> Model:
    """For an elementwise function that is good to so many roundings.

    `condition` roundings of the argument are allowed too, as when `exp` scales it by log2(e).
    """

    def model(step: Step) -> Array:
        limits, size = step.precision.accumulator, np.abs(step.out)
        error = size * (roundings * step.u) + limits.tiny
        if step.op is not step.precision.judged and not size.max(initial=0) <= limits.largest:
            error = np.where(size > limits.largest, size, error)  # overflowed on the way
        if not condition and all(x.error is None for x in step.inputs):
            return error
        assert step.op.grad is not None
        extra = {"out": step.out} if reads_result(step.op.grad) else {}
        slopes = step.op.grad(1.0, *(x.value for x in step.inputs), **extra, **step.attrs)
        for x, slope in zip(step.inputs, slopes if len(step.inputs) > 1 else [slopes], strict=True):
            shift = total(x.error, np.abs(x.value) * (condition * step.u) if condition else None)
            if shift is not None:
                error = error + np.abs(slope) * shift
        return error

    return model


def compared(step: Step) -> Array:
    """For a comparison, which rounding turns where its two sides are within their errors."""
    x, y = step.inputs
    if x.value.dtype != np.float64 and y.value.dtype != np.float64:
        return None
    # At a kink of a user's op, a comparison of equal values may go either way.
    judged = step.precision.judged
    reach, ties = total(x.error, y.error), judged and judged.own and judged.forward
    if reach is None and not ties:
        return None
    gap = np.abs(x.value - y.value)
    near = gap < 2 * reach if reach is not None else False
    if step.op.name == "equal":
        near &= gap > 0
    elif ties:
        near |= gap == 0
    return near * DOUBT if np.any(near) else None
