"""`Model`: a program that was translated from a file, for one set of input shapes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from opharness.case import main_dtype
from opharness.checking.expect import rounded_reference
from opharness.declare import Op
from opharness.dtypes import Array
from opharness.errors import Unsupported, UsageError, one_line, unknown
from opharness.models.dimensions import Axes, input_shapes
from opharness.programs.graph import Value
from opharness.programs.program import Program
from opharness.slots import each, leaves

DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, MemoryError)
"""What a file that parses, but makes no sense, raises in a translator."""
Declared = tuple[Axes | None, str]
"""An input in the file: its dimensions, if it has any on record, and its dtype."""


class Model(Program):
    def __init__(
        self,
        translate: Callable[[Model], None],
        dims: Mapping[str, int],
        samples: Mapping[str, Any],
    ) -> None:
        super().__init__()
        self.names: dict[str, list[Value]] = {}
        """The values that each variable of the file has had, in order."""
        self.dims = dict(dims)
        """The size of each dynamic dimension."""
        self.weights: set[str] = set()
        """The inputs that are trained parameters."""
        self.folding = False
        """An op on constants gives a constant, and no node."""
        self.lacking: set[str] = set()
        """The unsupported ops that the translator has met."""
        self._translate = translate
        self._samples = {name: np.asarray(x) for name, x in samples.items()}
        self._pinned: dict[str, Array] = {}
        """The inputs whose contents went into a shape or an attribute."""
        self._folded: set[str] = set()
        self._refitted: Model | None = None
        translate(self)
        if self.lacking:
            raise UsageError(f"unsupported ops: {', '.join(sorted(self.lacking))}")
        self._inputs_of(self._samples)
        self._samples, self.label, self.folding = {}, "", False

    def declare(self, inputs: Mapping[str, Declared]) -> None:
        """Add the inputs, and settle the size of each dynamic dimension."""
        declared = {name: axes for name, (axes, _) in inputs.items()}
        shapes, self.dims = input_shapes(declared, self.dims, self._samples)
        for name, (_, dtype) in inputs.items():
            self.names[name] = [self.input(name, shapes[name], dtype)]

    def _apply(self, op: Op, slots: dict[str, Any], attrs: dict[str, Any]) -> Any:
        if self.folding and not op.audit and all(x.constant for x in leaves(slots).values()):
            self._folded.update(x.name for x in leaves(slots).values())
            arrays = rounded_reference(op, each(lambda x: x.value, slots), attrs)
            return op.packed(each(self.constant, arrays))
        try:
            main_dtype(op, slots, attrs)
        except UsageError as error:
            raise Unsupported(str(error).partition(";")[0]) from None
        return super()._apply(op, slots, attrs)

    def gradients(
        self, out: Value | Sequence[Value], inputs: Value | Sequence[Value], **options: Any
    ) -> list[Value | None]:
        sources = [inputs] if isinstance(inputs, Value) else list(inputs)
        self._own(sources)
        for value in sources:
            if value.name in self._folded:
                raise UsageError(f"{value!r} was folded into another constant, so has no gradient")
        return super().gradients(out, sources, **options)

    def known(self, value: Value) -> Array:
        """The contents of a value that sets a shape or an attribute, from the samples if needed."""
        if value.constant:
            return value.value
        read = [value, *(x for node in self.needed([value]) for x in leaves(node.inputs).values())]
        for name in sorted(self.inputs.keys() & {x.name for x in read}):
            if name not in self._samples:
                raise UsageError(f"a shape or attribute depends on the input {name!r}; give it")
            self._pinned[name] = self._samples[name].copy()
        return self.reference(self._pinned, [value])[0]

    @contextmanager
    def translating(self, kind: str, label: str) -> Iterator[None]:
        """Label an op's nodes. A lack is noted, so that all are listed; damage is an error."""
        outer, self.label = self.label, label
        try:
            yield
        except Unsupported as lack:
            self.lacking.add(f"{kind} ({lack})" if str(lack) else kind)
        except DAMAGE as error:
            if outer:
                raise
            cause = str(error) if isinstance(error, UsageError) else one_line(error)
            sizes = ", ".join(f"{name}={size}" for name, size in self.dims.items())
            hint = f" (dynamic dimensions: {sizes})" if sizes else ""
            raise UsageError(f"{kind} {label!r}: {cause}{hint}") from error
        finally:
            self.label = outer

    def _inputs_of(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        """A feed may also hold what the model computes, such as expected outputs."""
        for name in feed:
            if name not in self.names and name not in self.inputs:
                raise unknown("input", name, self.inputs)
            if name not in self.inputs and name in self.weights:
                raise UsageError(f"{name!r} is stored in the model, and cannot be given")
        return {name: np.asarray(feed[name]) for name in feed if name in self.inputs}

    def _fits(self, feed: Mapping[str, Array]) -> bool:
        pinned = (np.array_equal(feed.get(name, x), x) for name, x in self._pinned.items())
        return all(pinned) and all(x.shape == self.inputs[name].shape for name, x in feed.items())

    def _fitted(
        self, feed: Mapping[str, Any], fetch: Sequence[Value]
    ) -> tuple[Program, Mapping[str, Any], Sequence[Value]]:
        """This model or, for other dynamic sizes, another translation of its file."""
        feed = self._inputs_of(feed)
        if self._fits(feed):
            return self, feed, fetch
        if self._refitted is None or not self._refitted._fits(feed):
            self._refitted = Model(self._translate, {}, self._pinned | feed)
        other = self._refitted
        pairs = [zip(values, other.names.get(name, ())) for name, values in self.names.items()]
        twins = {old.name: new for pair in pairs for old, new in pair}
        for value in fetch:
            if value.name not in twins:
                raise UsageError(
                    f"{value!r} was added for other input shapes; "
                    "give these to load_model, as inputs= or dims="
                )
        return other, feed, [twins[value.name] for value in fetch]
