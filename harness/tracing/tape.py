"""Reverse-mode differentiation of a function that is written in catalogue ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from inspect import signature
from typing import Any

import numpy as np

from opharness import ops
from opharness.declare import Function, Op
from opharness.dtypes import Array
from opharness.slots import each
from opharness.tracing.symbol import Symbol, outermost, stored

Gradients = dict[int, Array]


@dataclass(eq=False)
class Tape:
    level: int
    saves: bool
    """A kernel may keep any result for its backward pass, in the tensor's dtype."""
    steps: list[Callable[[Gradients], None]] = field(default_factory=list)

    def watches(self, x: Any) -> bool:
        return isinstance(x, Taped) and x.tape is self

    def send(self, gradients: Gradients, slot: Any, gradient: Any) -> None:
        """Add a gradient to what the values in a slot have received."""
        if isinstance(slot, list):
            for item, part in zip(slot, gradient, strict=True):
                self.send(gradients, item, part)
        elif self.watches(slot):
            key = id(slot)
            gradients[key] = gradients[key] + gradient if key in gradients else gradient


class Taped(Symbol):
    def __init__(self, value: Array, tape: Tape) -> None:
        self.value = value if isinstance(value, Symbol) else np.asarray(value)
        self.tape, self.level = tape, tape.level

    def apply(self, op: Op, inputs: tuple[Any, ...], attrs: dict[str, Any]) -> Any:
        if op.wrt and op.grad is None and op.decomposition:
            return op.decomposition(*inputs, **attrs)
        tape = self.tape
        values = each(lambda x: x.value if tape.watches(x) else x, inputs)
        result = op(*values, **attrs)
        if not op.wrt:
            return result
        outputs = op.named(result)
        first = outputs[op.outputs[0]] = each(lambda x: Taped(x, tape), outputs[op.outputs[0]])

        def back(gradients: Gradients) -> None:
            if any(id(x) in gradients for x in (first if isinstance(first, list) else [first])):
                saved = each(stored, result) if tape.saves and not op.exact else result
                parts = apply_rule(op, _received(gradients, first), values, attrs, lambda: saved)
                for name, part in zip(op.wrt, parts, strict=True):
                    tape.send(gradients, inputs[op.inputs.index(name)], part)

        tape.steps.append(back)
        return op.packed(outputs)

    def blurred(self, size: Array, stored: bool) -> Symbol:
        if not isinstance(self.value, Symbol):
            return self
        whole = size is self
        result = Taped(
            self.value.blurred(size.value if self.tape.watches(size) else size, stored), self.tape
        )
        self.tape.steps.append(lambda gradients: self._pass_back(gradients, result, whole))
        return result

    def _pass_back(self, gradients: Gradients, result: Taped, whole: bool) -> None:
        # A kernel that stores a value also stores that value's gradient.
        if id(result) in gradients:
            g = gradients[id(result)]
            self.tape.send(gradients, self, stored(g) if whole else g)


def _received(gradients: Gradients, slot: Any) -> Any:
    return each(lambda x: gradients[id(x)] if id(x) in gradients else np.zeros(x.shape), slot)


def pullback(
    function: Function, inputs: Sequence[Any], g: Any, *, saves: bool = False
) -> tuple[Any, ...]:
    """The gradient of `sum(g * function(*inputs))` for each input."""
    inner = outermost([*inputs, g])
    tape = Tape(level=inner.level + 1 if inner is not None else 1, saves=saves)
    watched = each(lambda x: Taped(x, tape), tuple(inputs))
    gradients: Gradients = {}
    result = function(*watched)
    tape.send(gradients, result, g)
    while tape.steps:
        tape.steps.pop()(gradients)
    return tuple(_received(gradients, watched))


@lru_cache(1024)
def reads_result(rule: Function) -> bool:
    return "out" in signature(rule).parameters


def apply_rule(
    op: Op, g: Any, inputs: Sequence[Any], attrs: dict[str, Any], result: Callable[[], Any]
) -> tuple[Any, ...]:
    """An op's gradients, one for each differentiable input and in that input's shape."""
    slots = dict(zip(op.inputs, inputs, strict=True))
    if op.grad is None:
        return _through_decomposition(op, g, slots, attrs)
    extra = {"out": result()} if reads_result(op.grad) else {}
    parts = op.grad(g, *inputs, **extra, **attrs)
    pairs = zip(op.wrt, parts if len(op.wrt) > 1 else (parts,), strict=True)
    return tuple(_reduced(part, slots[name]) for name, part in pairs)


def _through_decomposition(
    op: Op, g: Any, slots: dict[str, Any], attrs: dict[str, Any]
) -> tuple[Any, ...]:
    def first_output(*watched: Any) -> Any:
        assert op.decomposition is not None
        inputs = slots | dict(zip(op.wrt, watched, strict=True))
        return op.named(op.decomposition(*inputs.values(), **attrs))[op.outputs[0]]

    return pullback(first_output, [slots[name] for name in op.wrt], g)


def _reduced(gradient: Any, x: Any) -> Any:
    """Sum a gradient over the axes along which its input was broadcast."""
    if x is None:
        return None
    if isinstance(x, list):
        return [_reduced(part, item) for part, item in zip(gradient, x, strict=True)]
    shape = getattr(x, "shape", ())
    if gradient.shape == shape:
        return gradient
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(i for i, n in enumerate(gradient.shape) if padded[i] == 1 != n)
    return ops.reshape(ops.sum(gradient, axis=axes) if axes else gradient, shape=shape)
