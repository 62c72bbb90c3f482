"""Every kernel, and the call that runs one. Importing this module loads oneDNN."""

from collections.abc import Callable
from typing import Any

from opharness import Unsupported
from opharness.devices.onednn import _binding as dnnl
from opharness.devices.onednn import (  # noqa: F401 - each module fills the table
    movement,
    norms,
    products,
    quantised,
    reductions,
    windows,
)
from opharness.devices.onednn.elementwise import eltwise
from opharness.devices.onednn.primitives import CALL, Call, fill
from opharness.devices.onednn.table import EVERY
from opharness.devices.onednn.tensor import constant
from opharness.dtypes import DTYPES

_SUPPORTING = {"reorder": 2, "eltwise": 1, "binary": 1, "sum": 1}
"""Primitives that may only assist another, by rank. Any other has rank 0; the lowest is named."""


def launch(
    call: Call, op: str, function: Callable[..., Any], inputs: Any, attrs: Any, out: Any
) -> None:
    """oneDNN treats empty tensors unevenly, so the two common kinds are settled here."""
    outputs = [x for x in _listed(out) if x.size]
    token = CALL.set(call)
    try:
        if op.endswith("_grad") and not any(g.size for g in _listed(inputs[0])):
            for gradient in outputs:
                fill(gradient, 0)
        elif outputs:
            function(*inputs, out=out, **attrs)
    finally:
        CALL.reset(token)


def _listed(out: Any) -> list[Any]:
    if isinstance(out, (tuple, list)):
        return [x for item in out for x in _listed(item)]
    return [] if out is None else [out]


def implementation(call: Call) -> str | None:
    """The `impl_info_str` of the call's main primitives."""
    primitives = [step.primitive for step in call.steps]
    ranks = [_SUPPORTING.get(primitive.kind.split("_")[0], 0) for primitive in primitives]
    main = min(ranks, default=0)
    names = (primitive.implementation for primitive, rank in zip(primitives, ranks) if rank == main)
    return "+".join(dict.fromkeys(names)) or None


def native_dtypes() -> tuple[str, ...]:
    """Those in which oneDNN computes on this CPU, under the process's ISA."""

    def works(dtype: str) -> bool:
        x, out = constant(0, DTYPES[dtype]), constant(0, DTYPES[dtype])
        try:
            launch(Call(1), "relu", eltwise, ("relu", x), {}, out)
        except Unsupported:
            return False
        return True

    return tuple(filter(works, EVERY))


def isa() -> str:
    return dnnl.isa().removeprefix("cpu_isa_")
