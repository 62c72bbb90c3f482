"""`Program`: a graph of catalogue ops in static single assignment form."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from opharness.checking.expect import rounded_reference
from opharness.checking.launch import Wrong
from opharness.declare import Op, plain
from opharness.dtypes import DTYPES, FORMATS, Array, DType, dtype_name
from opharness.errors import CheckFailed, InvalidCall, UsageError, unknown
from opharness.place import Place, active
from opharness.places import require_place
from opharness.programs.backward import gradients
from opharness.programs.execute import run_node
from opharness.programs.graph import Node, Value, blank, inferred
from opharness.programs.lowering import composed
from opharness.registry import find_op
from opharness.slots import each, leaves, refill

Step = Callable[[Node, dict[str, Any]], Mapping[str, Any]]
"""Computes a node's outputs from its inputs, both by name."""


def _by_name(op: Op, inputs: tuple[Any, ...]) -> dict[str, Any]:
    if len(inputs) > len(op.inputs):
        raise InvalidCall(
            f"{op.name}({', '.join(op.inputs)}) is given {len(inputs)} inputs; "
            "attributes go by keyword"
        )
    slots = dict(zip_longest(op.inputs, inputs))
    for name, slot in slots.items():
        if slot is None and name not in op.optional:
            raise InvalidCall(f"{op.name} needs the input {name!r}")
    return slots


class Program:
    """Build one with `trace`, with `load_model`, or from `input` and ops on its values."""

    def __init__(self, expand: Callable[[Op], bool] = lambda op: False) -> None:
        """`expand` picks the ops that are added as their decomposition, if they have one."""
        self.inputs: dict[str, Value] = {}
        self.outputs: list[Value] = []
        self.nodes: list[Node] = []
        self.expand = expand
        self.label = ""
        """Given to the nodes that are added."""
        self.float_dtype = DTYPES["float32"]
        """That of a float constant that meets no float value."""
        self._count = 0
        self._calls: dict[Any, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A place in its own process gets a finished program, without the means to extend it."""
        return vars(self) | {"expand": None, "_calls": {}}

    @classmethod
    def trace(cls, function: Callable[..., Any], /, **inputs: Any) -> Program:
        """Follow a function of catalogue ops. An input is an example, or `(shape, dtype)`."""
        program = cls()
        for name, x in inputs.items():
            program.input(name, *(x if isinstance(x, tuple) else (x.shape, x.dtype)))
        result = function(**program.inputs)
        program.outputs = list(result) if isinstance(result, (tuple, list)) else [result]
        program._own(program.outputs)
        return program

    def input(self, name: str, shape: Sequence[int], dtype: Any = "float32") -> Value:
        if name in self.inputs or name in map(str, range(1, self._count + 1)):
            raise UsageError(f"the program has a value named {name!r} already")
        self.inputs[name] = Value(self, name, blank(tuple(shape), DTYPES[dtype_name(dtype)]))
        if self.inputs[name].dtype == np.float64:
            self.float_dtype = DTYPES["float64"]
        return self.inputs[name]

    def constant(self, array: Any, dtype: Any = None) -> Value:
        with np.errstate(over="ignore"):
            return self._value(np.asarray(array, dtype, order="C"), constant=True)

    def _value(self, array: Array, constant: bool = False) -> Value:
        self._count += 1
        while str(self._count) in self.inputs:
            self._count += 1
        return Value(self, str(self._count), array, constant)

    def _own(self, values: Iterable[Any]) -> None:
        for value in values:
            if not (isinstance(value, Value) and value.program is self):
                raise UsageError(f"{value!r} is not a value of this program")

    def _lifted(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Numbers and float64 arrays become constants in the dtype of the values beside them."""
        given = leaves(inputs)
        dtypes: list[DType] = [x.dtype for x in given.values() if isinstance(x, Value)]
        floating = next((dtype for dtype in dtypes if dtype in FORMATS), self.float_dtype)
        number = next((dtype for dtype in dtypes if dtype != np.bool_), None)

        def lift(x: Any) -> Value:
            if isinstance(x, Value):
                return x
            usual = floating if np.asarray(x).dtype == np.float64 else None
            return self.constant(x, number if type(x) is int else usual)

        lifted = refill(inputs, {label: lift(x) for label, x in given.items()})
        self._own(leaves(lifted).values())
        return lifted

    def add(self, op: str | Op, /, *inputs: Any, **attrs: Any) -> Any:
        """Add a node and return what the op returns. The same call again adds nothing."""
        op = find_op(op)
        slots = self._lifted(_by_name(op, inputs))
        return self._apply(op, slots, op.full_attrs(op.plain_attrs(attrs)))

    def _apply(self, op: Op, slots: dict[str, Any], attrs: dict[str, Any]) -> Any:
        if op.decomposition and self.expand(op):
            return composed(self, op, slots, attrs)
        if op.name == "sum" and attrs["axis"] == ():
            return slots["x"]
        call = (op, *((label, x.name) for label, x in leaves(slots).items()), repr(attrs))
        if call not in self._calls:
            outputs = each(self._value, inferred(op, slots, attrs))
            self.nodes.append(Node(op, slots, attrs, outputs, self.label))
            self._calls[call] = op.packed(outputs)
        return self._calls[call]

    def gradients(
        self,
        out: Value | Sequence[Value],
        inputs: Value | Sequence[Value],
        *,
        seeds: Any = None,
        stop: Iterable[Value] = (),
        composite: bool | Callable[[Node], bool] = False,
    ) -> list[Value | None]:
        """Add the backward graph. Returns each input's gradient, or None where none arrives.

        Args:
            seeds: The upstream gradient of each target in `out`; ones by default.
            stop: Values through which no gradient flows further back.
            composite: Use the composite rule and not the backward kernel: for all nodes, or
                for those that a function picks.
        """
        targets, sources = ([x] if isinstance(x, Value) else list(x) for x in (out, inputs))
        stop = list(stop)
        self._own([*targets, *sources, *stop])
        seeds = [seeds] * len(targets) if seeds is None or isinstance(out, Value) else list(seeds)
        if len(seeds) != len(targets):
            raise UsageError(f"there are {len(targets)} targets but {len(seeds)} seeds")
        picks = composite if callable(composite) else lambda node: composite
        return gradients(self, list(zip(targets, seeds)), sources, stop, picks)

    def needed(self, fetch: Sequence[Value]) -> list[Node]:
        """The nodes that these values depend on, in order."""
        wanted, nodes = {value.name for value in fetch}, []
        for node in reversed(self.nodes):
            if any(value.name in wanted for value in leaves(node.outputs).values()):
                wanted.update(value.name for value in leaves(node.inputs).values())
                nodes.append(node)
        return nodes[::-1]

    def evaluate(
        self, feed: Mapping[str, Any], step: Step, fetch: Sequence[Value] | None = None
    ) -> list[Any]:
        """Run the needed nodes through `step`. A value is kept only until its last use."""
        fetch = self.outputs if fetch is None else fetch
        nodes = self.needed(fetch)
        reads = [*fetch, *(value for node in nodes for value in leaves(node.inputs).values())]
        uses, live = Counter(value.name for value in reads), dict(feed)
        for name in self.inputs:
            if uses[name] and name not in feed:
                raise UsageError(f"the input {name!r} is needed, and not given")

        def read(value: Value) -> Any:
            if value.constant:
                return value.value
            uses[value.name] -= 1
            return live[value.name] if uses[value.name] else live.pop(value.name)

        for node in nodes:
            results = leaves(step(node, each(read, dict(node.inputs))))
            live |= {v.name: results[k] for k, v in leaves(node.outputs).items() if uses[v.name]}
            del results  # or they would live through the next step
        return [read(value) for value in fetch]

    def checked_feed(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        arrays = {name: np.asarray(x) for name, x in feed.items()}
        for name, x in arrays.items():
            if name not in self.inputs:
                raise unknown("input", name, self.inputs)
            if (x.shape, x.dtype) != (self.inputs[name].shape, self.inputs[name].dtype):
                raise UsageError(f"{self.inputs[name]!r} is given as {x.dtype}{list(x.shape)}")
        return arrays

    def _fitted(
        self, feed: Mapping[str, Any], fetch: Sequence[Value]
    ) -> tuple[Program, Mapping[str, Any], Sequence[Value]]:
        """The program that serves this feed, with the feed and fetch in its terms."""
        return self, feed, fetch

    def _fetched(
        self, feed: Mapping[str, Any], fetch: Sequence[Value] | None, step: Step
    ) -> list[Array]:
        self._own(fetch or ())
        program, feed, fetch = self._fitted(feed, self.outputs if fetch is None else fetch)
        return program.evaluate(program.checked_feed(feed), step, fetch)

    def run(
        self,
        feed: Mapping[str, Any],
        fetch: Sequence[Value] | None = None,
        place: str | Place | type[Place] = "cpu",
    ) -> list[Array]:
        """The arrays of `fetch`, by default of the outputs, from the place's kernels.

        An op that the place lacks runs as its decomposition; without one it is `Unsupported`.
        """
        device = require_place(place)
        try:
            with active(device), np.errstate(all="ignore"):
                return self._fetched(feed, fetch, partial(run_node, device))
        except Wrong as wrong:
            raise CheckFailed(f"on {device.label}: {wrong.message}") from None

    def reference(
        self, feed: Mapping[str, Any], fetch: Sequence[Value] | None = None
    ) -> list[Array]:
        """As `run`, with each node's float64 reference rounded to its dtype."""
        return self._fetched(feed, fetch, lambda n, xs: rounded_reference(n.op, xs, n.attrs))

    def decomposed(self) -> Program:
        """A program with the same inputs and outputs, in primitives alone."""
        new = Program(expand=lambda op: True)
        feed = {name: new.input(name, x.shape, x.dtype) for name, x in self.inputs.items()}
        new.outputs = self.copied_into(new, feed, self.outputs)
        return new

    def copied_into(
        self, other: Program, feed: Mapping[str, Value], fetch: Sequence[Value]
    ) -> list[Value]:
        """Add the nodes that `fetch` needs to another program, whose values `feed` holds."""
        label = other.label

        def lift(x: Any) -> Value:
            return x if isinstance(x, Value) else other.constant(x)

        def step(node: Node, inputs: dict[str, Any]) -> dict[str, Any]:
            other.label = node.label or label
            return node.op.named(other.add(node.op, *each(lift, inputs).values(), **node.attrs))

        copies = [lift(x) for x in self.evaluate(feed, step, fetch)]
        other.label = label
        return copies

    def __str__(self) -> str:
        read = {v.name: v for node in self.nodes for v in leaves(node.inputs).values()}
        constants = [
            f"{value!r} = {plain(value.value) if value.size <= 4 else '...'}"
            for value in read.values()
            if value.constant
        ]
        body = [*constants, *map(repr, self.nodes)]
        body.append(f"return {', '.join(f'%{value.name}' for value in self.outputs)}")
        return "\n  ".join([f"program({', '.join(map(repr, self.inputs.values()))}):", *body])
