"""The declaration of an op: all that the harness knows about it, in one value."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from opharness.dtypes import FLOATS, Array
from opharness.errors import UsageError
from opharness.slots import each, match_name
from opharness.tracing.symbol import outermost

if TYPE_CHECKING:
    from opharness.cases.draw import Strategy
    from opharness.cases.invalid import Spoiler
    from opharness.tracing.noise import Step

Function = Callable[..., Any]
REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """An op. Calling it runs the reference on arrays, and hands symbols to their tracer.

    `docs/adding-an-op.md` explains each field with an example.
    """

    name: str
    reference: Function
    """The textbook definition, on float64 and integer arrays. It raises on an invalid call."""
    inputs: tuple[str, ...]
    attrs: Mapping[str, Any]
    """Each attribute's default, or REQUIRED."""
    cases: Strategy
    optional: tuple[str, ...] = ()
    lists: tuple[str, ...] = ()
    """The inputs and outputs that hold a list of tensors."""
    outputs: tuple[str, ...] = ("out",)
    dtypes: tuple[str, ...] = FLOATS
    float_dtypes: Function | None = None
    """`(*inputs, **attrs)` -> each output's dtype, where that is not the first float input's."""
    elementwise: bool = False
    keeps_shape: bool = False
    """Its first output has the shape of its first input."""
    exact: bool = False
    """It only moves or selects data, so by default it compares exactly."""
    noise: Callable[[Step], Array] | None = None
    """The rounding error of the first output. Without it, the decomposition gives the noise."""
    decomposition: Function | None = None
    grad: Function | None = None
    """`(g, *inputs, **attrs)` in catalogue ops; a parameter `out` gets the forward result."""
    grad_from: Function | None = None
    """For a user's op, `(output, g, *inputs, **attrs)`: the same from the output with that name."""
    wrt: tuple[str, ...] = ()
    """The differentiable inputs. Without `grad`, the decomposition is differentiated."""
    nearest: Function | None = None
    """`(actual, reference, *inputs, **attrs)` -> the valid outputs nearest to the actual ones."""
    nearest_grad: Function | None = None
    audit: Function | None = None
    """For a random op, `(actual, *inputs, **attrs)` -> what is wrong with the draw, or None."""
    in_place: Mapping[str, str] = field(default_factory=dict)
    """The outputs that may be written over an input, and that input."""
    tensor_attrs: tuple[str, ...] = ()
    """The attributes that may arrive as tensors."""
    invalid: tuple[Spoiler, ...] = ()
    canonical: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    """Expands shorthand in attributes, so that a kernel sees one spelling."""
    forward: Op | None = None
    """For a gradient op, the op that it differentiates."""
    own: bool = False
    """It is a user's op, and not in the catalogue."""
    untried: Collection[str] = ()
    """What its cases leave out."""
    caveats: Mapping[str, str] = field(default_factory=dict)
    """By the name of the op or of its gradient, how it is judged, if not in the usual way."""

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        from opharness.registry import find_op

        return find_op, (self.name,)

    def __call__(self, *inputs: Any, **attrs: Any) -> Any:
        inputs += (None,) * (len(self.inputs) - len(inputs))
        attrs = {**self.attrs, **attrs}
        if self.canonical:
            attrs = self.canonical(attrs)
        symbol = outermost(inputs)
        if symbol is not None:
            return symbol.apply(self, inputs, attrs)
        return self.reference(*each(np.asarray, inputs), **attrs)

    @property
    def usual_dtype(self) -> str:
        return "float32" if "float32" in self.dtypes else self.dtypes[0]

    def no_dtype(self, name: str) -> UsageError:
        """The error for a dtype that it does not have."""
        return UsageError(f"{self.name} has no dtype {name}; it has {', '.join(self.dtypes)}")

    def named(self, result: Any) -> dict[str, Any]:
        """What the op returned, by output name."""
        several = len(self.outputs) > 1 or self.forward is not None
        return dict(zip(self.outputs, result if several else (result,), strict=True))

    def packed(self, slots: Mapping[str, Any]) -> Any:
        """The inverse of `named`."""
        values = tuple(slots.values())
        return values if len(values) > 1 or self.forward is not None else values[0]

    def plain_attrs(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """A user's attributes under their declared names, as plain Python values."""
        kind = f"{self.name} attribute"
        return {match_name(kind, name, self.attrs): plain(value) for name, value in given.items()}

    def full_attrs(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every attribute, with defaults for those not given."""
        attrs = {**self.attrs, **given}
        for name, value in attrs.items():
            if value is REQUIRED:
                raise UsageError(f"{self.name} needs the attribute {name!r}")
        return self.canonical(attrs) if self.canonical else attrs


def plain(value: Any) -> Any:
    """A value with tuples for lists and Python numbers for NumPy's."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    return tuple(map(plain, value)) if isinstance(value, (list, tuple)) else value


def op_from(reference: Function, cases: Strategy, **fields: Any) -> Op:
    """The op with this reference: positional parameters are tensors, keyword-only ones attributes.

    An input that defaults to None is optional. With `grad`, `wrt` defaults to every input.
    """
    parameters = inspect.signature(reference).parameters.values()
    tensors = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]
    inputs = tuple(p.name for p in tensors)
    defaults = {
        "name": getattr(reference, "__name__", ""),
        "inputs": inputs,
        "optional": tuple(p.name for p in tensors if p.default is None),
        "attrs": {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY},
        "wrt": inputs if fields.get("grad") else (),
    }
    return Op(reference=reference, cases=cases, **{**defaults, **fields})


CATALOGUE: dict[str, Op] = {}


def declare(cases: Strategy, **fields: Any) -> Callable[[Function], Op]:
    """Decorate a reference to add its op to the catalogue. `fields` are those of `Op`."""

    def add(reference: Function) -> Op:
        op = op_from(reference, cases, **fields)
        CATALOGUE[op.name] = op
        return op

    return add


def require(condition: Any, message: str) -> None:
    """Refuse an invalid call, in a reference."""
    if not condition:
        raise ValueError(message)
