"""The kernels that a place's autograd makes of a forward kernel: backward, and training mode."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from opharness.checking.launch import Kernel, returned_slots
from opharness.declare import Op
from opharness.errors import MissingBackward, Unsupported
from opharness.place import Linearization, Place
from opharness.slots import leaves, refill


@dataclass
class _Differentiated:
    place: Place
    op: Op
    forward: Callable[..., Any]
    outputs: Sequence[str]
    """The outputs from which gradients flow."""

    def __post_init__(self) -> None:
        if "place" in Kernel(self.op, self.forward, self.place).keywords:
            self.forward = partial(self.forward, place=self.place)

    def _linearize(
        self, inputs: Sequence[Any], attrs: Mapping[str, Any], frozen: Collection[str]
    ) -> tuple[dict[str, Any], Linearization]:
        """The inputs that require a gradient, by name, and the call under autograd."""
        slots = dict(zip(self.op.inputs, inputs, strict=True))
        variables = {name: slots[name] for name in self.op.wrt if name not in frozen}
        tensors = leaves(variables)

        def run_forward(*watched: Any) -> tuple[list[Any], dict[str, Any]]:
            arguments = slots | refill(variables, dict(zip(tensors, watched)))
            outputs = returned_slots(self.op, self.forward(*arguments.values(), **attrs))
            return list(leaves({name: outputs[name] for name in self.outputs}).values()), outputs

        return variables, self.place.linearize(run_forward, list(tensors.values()))


@dataclass
class Backward(_Differentiated):
    """`f_grad`. With several `outputs`, `out_grad` is a list with one gradient for each."""

    has_backward: bool = False
    """Another call has had a backward, so a call without one is a fault and not a refusal."""
    has_lost_graph: bool = False

    def __call__(
        self, /, out_grad: Any, *inputs: Any, no_grad_set: Collection[str] = (), **attrs: Any
    ) -> tuple[Any, ...]:
        try:
            variables, call = self._linearize(inputs, attrs, no_grad_set)
            if not any(call.connected):
                if not self.has_backward:
                    raise MissingBackward("the result carries no autograd graph")
                self.has_lost_graph = True
            gradients = call.pull_back(out_grad if isinstance(out_grad, list) else [out_grad])
        except MissingBackward as error:
            if not self.has_backward:
                raise
            raise RuntimeError(f"other calls have a backward, but in this one {error}") from None
        slots = refill(variables, dict(zip(leaves(variables), gradients, strict=True)))
        return tuple(slots.get(name) for name in self.op.wrt)


@dataclass
class TrainingForward(_Differentiated):
    """The forward kernel on inputs that require gradients. It records which have a backward."""

    connected: set[str] = field(default_factory=set)
    """The outputs that had a backward in some call."""
    reason: str = "the result carries no autograd graph"
    """Why there is no backward, if `connected` stays empty."""

    def __call__(self, /, *inputs: Any, no_grad_set: Collection[str] = (), **attrs: Any) -> Any:
        try:
            _, call = self._linearize(inputs, attrs, no_grad_set)
        except MissingBackward as error:
            self.reason = str(error)
            raise
        tensors = leaves({name: call.auxiliary[name] for name in self.outputs})
        names = {label.partition(".")[0] for label, flag in zip(tensors, call.connected) if flag}
        # A kernel often returns early on an empty tensor, which says nothing about the others.
        operands = [*leaves(dict(zip(self.op.inputs, inputs))).values(), *tensors.values()]
        is_empty = any(0 in getattr(tensor, "shape", ()) for tensor in operands)
        if not (is_empty or names <= self.connected) and self._try_backward(inputs, attrs):
            self.connected |= names
        return self.op.packed({name: call.auxiliary[name] for name in self.op.outputs})

    def _try_backward(self, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> bool:
        """Whether a backward exists. It gets a call of its own, since it may overwrite outputs."""
        try:
            _, call = self._linearize(inputs, attrs, ())
            outputs = leaves({name: call.auxiliary[name] for name in self.outputs})
            call.pull_back(list(outputs.values()))
        except Unsupported as error:
            self.reason = str(error) or "the backward raised Unsupported"
            return False
        except Exception:  # the gradient check reports it
            pass
        return True
