"""The parts of a program: typed values, and the nodes that compute them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from opharness.checking.expect import first_output, rounded_reference
from opharness.declare import Op
from opharness.dtypes import FORMATS, Array, DType
from opharness.errors import InvalidCall
from opharness.slots import each, leaves
from opharness.tracing.symbol import Symbol

if TYPE_CHECKING:
    from opharness.programs.program import Program


def blank(shape: tuple[int, ...], dtype: DType) -> Array:
    """Zeros that take no memory."""
    return np.ndarray(shape, dtype, bytes(8), strides=(0,) * len(shape))


class Value(Symbol):
    """A tensor in a program, assigned once. Ops and operators applied to it add nodes."""

    def __init__(self, program: Program, name: str, value: Array, constant: bool = False) -> None:
        self.program, self.name, self.constant = program, name, constant
        self.value = value
        """A constant's contents; for any other value, zeros of its shape and dtype."""

    def apply(self, op: Op, inputs: tuple[Any, ...], attrs: dict[str, Any]) -> Any:
        return self.program.add(op, *inputs, **attrs)

    def blurred(self, size: Array, stored: bool) -> Symbol:
        return self

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return f"%{self.name}: {self.dtype}{list(self.shape)}"


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: Op
    inputs: Mapping[str, Any]
    """By name: values, lists of them, or None. So are the outputs."""
    attrs: Mapping[str, Any]
    outputs: Mapping[str, Any]
    label: str = ""
    """Its name in the model that it came from."""

    def __repr__(self) -> str:
        given = [f"{k}={v!r}" for k, v in self.attrs.items() if v != self.op.attrs[k]]
        arguments = ", ".join([*map(_slot_text, self.inputs.values()), *given])
        results = ", ".join(map(repr, leaves(self.outputs).values()))
        call = f"{results} = {self.op.name}({arguments})"
        return f"{call}  # {self.label}" if self.label else call


def _slot_text(slot: Any) -> str:
    if isinstance(slot, list):
        return f"[{', '.join(map(_slot_text, slot))}]"
    return "None" if slot is None else f"%{slot.name}"


def inferred(op: Op, inputs: Mapping[str, Any], attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Blank outputs, by name. The reference is the one definition of shapes and dtypes too."""
    arrays = each(lambda value: value.value, dict(inputs))
    if op.forward:
        return {f"{name}_grad": arrays[name] for name in op.forward.wrt}
    if op.elementwise:
        dtypes = tuple(x.dtype for x in arrays.values())
        shape = first_output(op, arrays, attrs).shape
        return {"out": blank(shape, _elementwise_dtype(op, dtypes, tuple(attrs.items())))}
    try:
        outputs = rounded_reference(op, arrays, attrs)
    except InvalidCall:  # zeros are not valid as indices that must differ
        outputs = rounded_reference(op, each(_counting, dict(inputs)), attrs)
    return dict(each(lambda y: blank(y.shape, y.dtype), outputs))


@lru_cache(1024)
def _elementwise_dtype(op: Op, dtypes: tuple[DType, ...], attrs: tuple[Any, ...]) -> Any:
    ones = {name: np.ones((), dtype) for name, dtype in zip(op.inputs, dtypes)}
    return rounded_reference(op, ones, dict(attrs))["out"].dtype


def _counting(value: Value) -> Array:
    if value.constant or value.dtype in FORMATS:
        return value.value
    return np.arange(value.size).reshape(value.shape).astype(value.dtype)
