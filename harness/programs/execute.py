"""Running nodes on a place. Values pass through the host, so each call has all the guards."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from opharness.case import Case, main_dtype
from opharness.checking.expect import Target
from opharness.checking.launch import Kernel, Launcher, Wrong
from opharness.declare import Op
from opharness.errors import InvalidCall, Unsupported
from opharness.place import Place
from opharness.programs.graph import Node, Value
from opharness.results import Key
from opharness.rules import KnownFailure, matching
from opharness.slots import each, leaves, refill

if TYPE_CHECKING:
    from opharness.programs.program import Program


def one_call(
    op: Op, inputs: Mapping[str, Any], attrs: Mapping[str, Any], expand: Callable[[Op], bool]
) -> tuple[Program, dict[str, Any]]:
    """The program of one call, whose inputs are named by their labels, and its output slots."""
    from opharness.programs.program import Program

    program = Program(expand)
    values = {label: program.input(label, x.shape, x.dtype) for label, x in leaves(inputs).items()}
    outputs = op.named(program.add(op, *refill(inputs, values).values(), **attrs))
    program.outputs = list(leaves(outputs).values())
    return program, outputs


def filled(slots: Mapping[str, Any], arrays: list[Any]) -> dict[str, Any]:
    """The slots, holding these arrays in order."""
    return refill(slots, dict(zip(leaves(slots), arrays, strict=True)))


def run_node(
    place: Place, node: Node, inputs: dict[str, Any], known: tuple[KnownFailure, ...] = ()
) -> dict[str, Any]:
    """A node's outputs, by name. A call that one of the `known` failures covers is declined."""
    op, dtype = node.op, main_dtype(node.op, inputs, node.attrs)
    function = place.find_kernel(op.name, dtype)
    if function is None:
        return _by_parts(place, op, inputs, node.attrs, dtype)
    case, kernel = Case(op, dtype, inputs, node.attrs), Kernel(op, function, place)
    if reason := place.excludes(case):
        raise Unsupported(f"{op.name}: {reason}")
    for entry in matching(known, Key.of(op, place, dtype)):
        if entry.covers(case):
            raise Unsupported(f"its {op.name} is a known failure: {entry.reason}")
    forward: dict[str, Any] = {}
    if op.forward and "outputs" in kernel.keywords:
        sources = {name: inputs[name] for name in op.forward.inputs}
        forward = _run_call(place, op.forward, sources, node.attrs, lambda op: False)
    wanted = each(lambda value: Target(value.value, value.dtype), dict(node.outputs))
    try:
        arrays = Launcher(kernel, case).call(wanted, forward)
        for label, value in leaves(node.outputs).items():
            _check_type(value, arrays.get(label))
    except Wrong as wrong:
        raise Wrong(wrong.kind, f"in {node!r}: {wrong.message}") from None
    return refill(node.outputs, arrays)


def _check_type(value: Value, array: Any) -> None:
    if array is None or (array.shape, array.dtype) != (value.shape, value.dtype):
        got = "nothing" if array is None else f"{array.dtype}{list(array.shape)}"
        raise Wrong("shape", f"the kernel gave {got} for {value!r}")


def _by_parts(
    place: Place, op: Op, inputs: dict[str, Any], attrs: Mapping[str, Any], dtype: str
) -> dict[str, Any]:
    if op.decomposition is None:
        raise Unsupported(f"{place.label} has no {dtype} kernel for {op.name}")
    try:
        return _run_call(place, op, inputs, attrs, lambda other: other is op)
    except InvalidCall as error:  # a user's op that cannot be traced
        raise Unsupported(str(error)) from None


def _run_call(
    place: Place,
    op: Op,
    inputs: dict[str, Any],
    attrs: Mapping[str, Any],
    expand: Callable[[Op], bool],
) -> dict[str, Any]:
    program, slots = one_call(op, inputs, attrs, expand)
    return filled(slots, program.evaluate(leaves(inputs), partial(run_node, place)))
