"""Noise: the rounding error that a sound kernel makes, carried through an op's definition.

Each value has an error of the size that one plain run in the accumulator's precision reaches.
A primitive op says how it adds to and passes on that error (`rounding.py`); a composite op or a
gradient rule gets its noise by being run on noisy values.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from opharness.declare import Op
from opharness.dtypes import DTYPES, FORMATS, Array, DType, Format
from opharness.place import Arithmetic
from opharness.slots import each
from opharness.tracing.symbol import Symbol


@dataclass(frozen=True)
class Precision:
    """What a kernel of one dtype, on one place, rounds to."""

    storage: Format
    accumulator: Format
    arithmetic: Arithmetic
    judged: Op | None = None
    """The op whose noise is being found."""
    given: bool = False
    """The inputs are a user's, a model's or broadcast, so their signs may come in long runs."""
    broadcast: bool = False
    """An input is broadcast by the harness."""

    @classmethod
    def of(
        cls, dtype: DType, arithmetic: Arithmetic, op: Op | None = None, **origin: bool
    ) -> Precision:
        storage = FORMATS.get(dtype, FORMATS[DTYPES["float32"]])
        usual = "float64" if dtype == np.float64 else "float32"
        return cls(
            storage, FORMATS[DTYPES[arithmetic.accumulator or usual]], arithmetic, op, **origin
        )

    @property
    def own(self) -> bool:
        """It is a user's op, whose cases were not drawn to be fair to it."""
        return self.judged is not None and self.judged.own

    @property
    def u(self) -> float:
        """The accumulator's unit roundoff; doubled in float64, where the reference rounds too."""
        return max(self.accumulator.roundoff, 2.0**-52)


@dataclass(frozen=True)
class Step:
    """One primitive op applied to noisy inputs, as its `noise` function sees it."""

    op: Op
    out: Any
    inputs: tuple[Any, ...]
    attrs: dict[str, Any]
    precision: Precision

    @property
    def u(self) -> float:
        return self.precision.u


@dataclass(frozen=True)
class Shared:
    """What a `noise` function returns when fewer errors than elements are independent."""

    error: Array
    samples: int


class Noisy(Symbol):
    """A float64 value and its error, which is None while the value is exact.

    `samples` bounds how many of its errors are independent: a row shares the error of its sum.
    """

    def __init__(
        self, value: Array, precision: Precision, error: Array = None, samples: float = math.inf
    ) -> None:
        self.value, self.precision = np.asarray(value), precision
        self.error, self.samples = error, samples
        self.sums: dict[tuple[int, ...], Any] = {}
        """By axes, what `summed` has found: a norm's gradient sums one value several times."""

    @property
    def spread(self) -> Array:
        """The error as an array of the value's shape."""
        if type(self.error) is np.ndarray and self.error.shape == self.value.shape:
            return self.error
        return np.broadcast_to(0.0 if self.error is None else self.error, self.value.shape)

    def apply(self, op: Op, inputs: tuple[Any, ...], attrs: dict[str, Any]) -> Any:
        if op.noise is None and op.decomposition is not None:
            return op.decomposition(*each(self._lift, inputs), **attrs)
        assert op.noise is not None, f"{op.name} has neither noise nor a decomposition"
        inputs = each(self._lift, inputs)
        result = op.reference(*each(lambda x: x.value, inputs), **attrs)
        first = result[0] if isinstance(result, tuple) else result
        integer = not isinstance(first, list) and first.dtype.kind in "iu"
        error = None if integer else op.noise(Step(op, first, inputs, attrs, self.precision))
        flat = [x for slot in inputs for x in (slot if type(slot) is list else [slot])]
        samples = min([x.samples for x in flat if x is not None])
        if isinstance(error, Shared):
            error, samples = error.error, min(samples, error.samples)
        if isinstance(first, list):
            pairs = zip(first, error or [None] * len(first), strict=True)
            return [Noisy(value, self.precision, e, samples) for value, e in pairs]
        if error is not None:
            samples = min(samples, first.size)
            if not math.isfinite(error.sum()):
                # NaN and infinity are right or wrong, never rounded.
                error = np.where(np.isfinite(first) & ~np.isnan(error), error, 0.0)
        noisy = Noisy(first, self.precision, error, samples)
        return (noisy, *result[1:]) if isinstance(result, tuple) else noisy

    def blurred(self, size: Array, stored: bool) -> Symbol:
        if self.value.dtype != np.float64 or (stored and size is self and self.error is None):
            return self  # an input, or a copy of one, is a value of the dtype already
        precision, size = (
            self.precision,
            np.abs(size.value if isinstance(size, Symbol) else size, dtype=float),
        )
        if stored:
            kept = precision.storage
            floor = kept.tiny if precision.arithmetic.flush_to_zero else kept.subnormal
            # Half the worst case: the allowance multiplies it, and this rounding happens once.
            size *= kept.roundoff / 2
            size += max(floor / 2, precision.accumulator.tiny)
        else:
            size *= precision.u
        error = size if self.error is None else size + self.error
        return Noisy(self.value, precision, error, self.samples)

    def _lift(self, x: Any) -> Noisy:
        if type(x) is Noisy:
            return x
        # A kernel holds a constant such as 0.1 only to its accumulator's precision.
        inexact = isinstance(x, float) and math.isfinite(x) and np.float32(x).item() != x
        return Noisy(x, self.precision, np.float64(abs(x) * self.precision.u) if inexact else None)
