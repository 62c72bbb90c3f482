"""What a case should give: the float64 reference, and the error that a sound kernel adds."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from opharness.case import OUTSIDE, Case
from opharness.declare import Op
from opharness.dtypes import DTYPES, Array, DType, is_float, widen
from opharness.errors import InvalidCall, one_line
from opharness.place import Arithmetic
from opharness.slots import each, leaves, refill
from opharness.tracing.noise import Noisy, Precision
from opharness.tracing.tape import apply_rule


@dataclass(frozen=True)
class Target:
    """What one output should be."""

    value: Array
    """Floats in float64, before the final rounding."""
    dtype: DType
    error: Array = None
    """The noise, less the final rounding; None if nothing else is rounded."""
    samples: float = math.inf
    coarse: bool = False
    """The noise has the error of quantised factors or of 16-bit constants, which many share."""

    @property
    def exact(self) -> bool:
        """Nothing is rounded on the way: data is only moved, or is not floating point."""
        return self.error is None


@contextmanager
def refusals(op: Op) -> Iterator[None]:
    """Run a reference: without floating-point warnings, and with its refusals as InvalidCall."""
    try:
        with np.errstate(all="ignore"):
            yield
    except InvalidCall:
        raise
    except (ValueError, IndexError, TypeError) as error:
        raise InvalidCall(f"invalid call of {op.name}: {one_line(error)}") from error


def reference(op: Op, inputs: Mapping[str, Any], attrs: Mapping[str, Any]) -> dict[str, Any]:
    """The reference's outputs, by name."""
    with refusals(op):
        result = op.reference(*each(widen, tuple(inputs.values())), **attrs)
        outputs: dict[str, Any] = each(np.asarray, op.named(result))
        return outputs


def first_output(op: Op, inputs: Mapping[str, Any], attrs: Mapping[str, Any]) -> Any:
    """Something of the first output's shape. Raises InvalidCall if the call is not valid."""
    if op.elementwise:
        with refusals(op):
            return np.broadcast(*leaves(inputs).values())
    return reference(op, inputs, attrs)[op.outputs[0]]


def output_dtypes(
    op: Op, inputs: Mapping[str, Any], attrs: Mapping[str, Any], outputs: Mapping[str, Array]
) -> dict[str, DType]:
    """The dtype of each labelled output. Floats follow the first float input, unless declared."""
    declared = (
        leaves(op.named(op.float_dtypes(*inputs.values(), **attrs))) if op.float_dtypes else {}
    )
    usual = next((x.dtype for x in leaves(inputs).values() if is_float(x)), DTYPES["float64"])
    return {
        label: np.dtype(declared.get(label, usual)) if is_float(x) else x.dtype
        for label, x in outputs.items()
    }


def rounded_reference(
    op: Op, inputs: Mapping[str, Any], attrs: Mapping[str, Any]
) -> dict[str, Any]:
    """The outputs of a perfect kernel, by name."""
    outputs = reference(op, inputs, attrs)
    arrays = leaves(outputs)
    dtypes = output_dtypes(op, inputs, attrs, arrays)
    with np.errstate(all="ignore"):
        return refill(outputs, {label: x.astype(dtypes[label]) for label, x in arrays.items()})


def _wide_and_long(x: Array) -> Array:
    """In float64, with a long axis innermost in memory: NumPy is slow on short inner loops."""
    x = widen(x)
    inner = next((n for n in reversed(x.shape) if n > 1), 1)
    if x.size < 2048 or inner >= 32 or max(x.shape) < 4 * inner:
        return x
    axis = x.shape.index(max(x.shape))
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, axis, -1)), -1, axis)


def expect(case: Case, arithmetic: Arithmetic, drawn: Any = None) -> dict[str, Any]:
    """A `Target` for each output, by name. `drawn` is what a random op's forward kernel gave."""
    op, wide = case.op, each(widen if case.op.own else _wide_and_long, dict(case.inputs))
    broadcast = "broadcast" in case.layouts.values()
    given = broadcast or case.values in OUTSIDE
    precision = Precision.of(DTYPES[case.dtype], arithmetic, op, given=given, broadcast=broadcast)
    noisy: dict[str, Any] = {}
    if not op.exact and any(map(is_float, case.arrays.values())):
        symbols = each(lambda x: Noisy(x, precision), tuple(wide.values()))
        with refusals(op):
            if drawn is not None and op.forward:
                result = apply_rule(
                    op.forward, symbols[0], symbols[1:], dict(case.attrs), lambda: drawn
                )
            else:
                result = op(*symbols, **case.attrs)
        noisy = op.named(result)
    # A primitive's or a rule's noisy value is its reference; a decomposition's is not.
    if noisy and (op.noise or op.forward):
        outputs = each(lambda x: np.asarray(getattr(x, "value", x)), noisy)
    else:
        outputs = reference(op, wide, case.attrs)
    arrays, carriers = leaves(outputs), leaves(noisy)
    dtypes = output_dtypes(op, case.inputs, case.attrs, arrays)

    coarse = bool(arithmetic.quantised_bits) or precision.u > 1e-4

    def target(label: str, value: Array) -> Target:
        carrier: Any = carriers.get(label)
        error = (
            carrier.spread
            if is_float(value) and getattr(carrier, "error", None) is not None
            else None
        )
        value = widen(case.given.get(label, value))
        samples = getattr(carrier, "samples", math.inf)
        return Target(value, dtypes[label], error, samples, coarse)

    return refill(outputs, {label: target(label, value) for label, value in arrays.items()})
