"""Replacing a composite op, or a backward op, by the ops that define it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from opharness.checking.expect import output_dtypes, refusals
from opharness.declare import Op
from opharness.dtypes import DTYPES, dtype_name, is_float
from opharness.programs.graph import Value
from opharness.slots import each, leaves, refill

if TYPE_CHECKING:
    from opharness.programs.program import Program


def composed(program: Program, op: Op, inputs: Mapping[str, Any], attrs: Mapping[str, Any]) -> Any:
    """Add an op's decomposition. As in a kernel, 16-bit values are float32 on the way."""

    def cast(x: Any, dtype: Any) -> Any:
        if not isinstance(x, Value):
            return program.constant(x, dtype)
        return x if x.dtype == dtype else program.add("cast", x, dtype=dtype_name(dtype))

    def widened(x: Value) -> Any:
        return cast(x, DTYPES["float32"]) if is_float(x) and x.dtype.itemsize < 4 else x

    assert op.decomposition is not None
    with refusals(op):
        outputs = op.named(op.decomposition(*each(widened, dict(inputs)).values(), **attrs))
    dtypes = output_dtypes(op, inputs, attrs, leaves(outputs))
    return op.packed(refill(outputs, {k: cast(y, dtypes[k]) for k, y in leaves(outputs).items()}))
