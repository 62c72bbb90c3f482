"""The backward graph of a program, from its ops' gradient rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from opharness.dtypes import is_float
from opharness.errors import UsageError
from opharness.programs.graph import Node, Value
from opharness.programs.lowering import composed
from opharness.slots import each, leaves
from opharness.tracing.vjp import gradient_of

if TYPE_CHECKING:
    from opharness.programs.program import Program


def _differentiable(node: Node) -> dict[str, Value]:
    """The inputs that gradients go to, by the label of their gradient."""
    op = node.op
    wrt = op.inputs if op.forward else op.wrt
    slots = leaves({f"{name}_grad": node.inputs[name] for name in wrt})
    return {label: value for label, value in slots.items() if is_float(value)}


def _carrying(node: Node) -> list[Value]:
    """The outputs that gradients flow from: a forward op's first."""
    names = node.op.outputs if node.op.forward else node.op.outputs[:1]
    return list(filter(is_float, leaves({name: node.outputs[name] for name in names}).values()))


def _seed(program: Program, target: Value, seed: Any) -> Value:
    if not is_float(target):
        raise UsageError(f"{target!r} has no gradient: it is not a float")
    if not isinstance(seed, Value):
        seed = program.constant(np.ones(target.shape) if seed is None else seed, target.dtype)
    if (seed.shape, seed.dtype) != (target.shape, target.dtype):
        raise UsageError(f"the seed {seed!r} does not fit its target {target!r}")
    return seed  # type: ignore[no-any-return]


def gradients(
    program: Program,
    targets: Sequence[tuple[Value, Any]],
    sources: Sequence[Value],
    stop: Sequence[Value],
    composite: Callable[[Node], bool],
) -> list[Value | None]:
    """Each source's gradient. A target comes with its seed, or None for ones."""
    stopped, affected = {v.name for v in stop}, {v.name for v in sources}
    path = []
    for node in program.needed([target for target, _ in targets]):
        if any(value.name in affected for value in _differentiable(node).values()):
            affected |= {value.name for value in _carrying(node)} - stopped
            path.append(node)
    found: dict[str, Value] = {}

    def send(value: Value, gradient: Value) -> None:
        if value.name in affected:
            found[value.name] = found[value.name] + gradient if value.name in found else gradient

    def arrived(value: Value) -> bool:
        return value.name in found and value.name not in stopped

    def received(value: Value) -> Value:
        if arrived(value):
            return found[value.name]
        return program.constant(np.zeros(value.shape), value.dtype)

    for target, seed in targets:
        send(target, _seed(program, target, seed))
    for node in reversed(path):
        if not any(map(arrived, _carrying(node))):
            continue
        if node.op.forward:
            raise UsageError(f"{node.op.name} has no gradient; build it with composite=True")
        op = gradient_of(node.op)
        inputs = {"out_grad": each(received, node.outputs[node.op.outputs[0]]), **node.inputs}
        if composite(node):
            result = composed(program, op, inputs, node.attrs)
        else:
            result = program.add(op, *inputs.values(), **node.attrs)
        parts = leaves(op.named(result))
        for label, value in _differentiable(node).items():
            send(value, parts[label])
    return [found.get(value.name) for value in sources]
