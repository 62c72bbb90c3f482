"""`@opharness.op`: an op of the user's own, from a plain NumPy function."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, overload

import numpy as np

from opharness.cases.draw import Strategy
from opharness.declare import Function, Op, op_from
from opharness.dtypes import FLOATS, Array, dtype_name, widen
from opharness.errors import InvalidCall, UsageError
from opharness.ops import catalogue
from opharness.registry import OWN_OPS
from opharness.slots import each, match_name
from opharness.tracing.following import followable
from opharness.tracing.noise import Noisy
from opharness.tracing.probing import LARGEST, differences, whole_numbers, with_noise
from opharness.tracing.symbol import Symbol, outermost, stored
from opharness.tracing.tape import pullback
from opharness.user_cases import attribute_options, strategy

_BY_DIFFERENCES = f"the gradient is by differences, on up to {LARGEST} elements"


@overload
def op(function: Function, /) -> Op: ...
@overload
def op(
    *,
    shapes: str | None = ...,
    domains: Mapping[str, Any] | None = ...,
    attrs: Mapping[str, Sequence[Any]] | None = ...,
    dtypes: Sequence[Any] = ...,
    outputs: Sequence[str] = ...,
    grad: Function | None = ...,
) -> Callable[[Function], Op]: ...
def op(
    function: Function | None = None,
    /,
    *,
    shapes: str | None = None,
    domains: Mapping[str, Any] | None = None,
    attrs: Mapping[str, Sequence[Any]] | None = None,
    dtypes: Sequence[Any] = FLOATS,
    outputs: Sequence[str] = ("out",),
    grad: Function | None = None,
) -> Op | Callable[[Function], Op]:
    """Declare an op. Positional parameters are tensors; keyword-only ones are attributes.

    Args:
        shapes: How the inputs' shapes relate, as in `"... d, d"` or `"m k, k n"`. By default
            they all have one shape.
        domains: For an input, its open interval `(low, high)`, or a function
            `(rng, shape, sizes)` that makes its values, such as indices.
        attrs: The values to try for an attribute. By default a flag takes both values, a
            float also two smaller ones, and an integer the next one or, for an axis, others.
        outputs: The names of the outputs, if the function returns several.
        grad: `(out_grad, *inputs, **attrs)` -> the gradients. Rarely needed: they are derived.
    """

    def declare(function: Function) -> Op:
        bare = op_from(function, Strategy(tuple, {}), outputs=tuple(outputs))
        if bare.name in catalogue() or bare.name.endswith("_grad"):
            raise UsageError(f"the op name {bare.name!r} is taken; give your function another")
        ranges = {match_name("input", k, bare.inputs): v for k, v in (domains or {}).items()}
        options = attribute_options(bare, attrs or {})
        wrt = tuple(name for name in bare.inputs if not callable(ranges.get(name)))
        own = _Own(bare, wrt, grad)
        OWN_OPS[bare.name] = replace(
            bare,
            reference=own.reference,
            cases=strategy(bare, shapes, ranges, options),
            dtypes=tuple(map(dtype_name, dtypes)),
            decomposition=own.followed,
            grad=partial(own.gradients, bare.outputs[0]),
            grad_from=own.gradients,
            wrt=wrt,
            nearest=own.nearest,
            own=True,
            untried={f"other values of {name}" for name in options if len(options[name]) == 1},
            caveats=own.caveats,
        )
        return OWN_OPS[bare.name]

    return declare if function is None else declare(function)


def _parts(result: Any) -> list[Any]:
    return list(result) if isinstance(result, (tuple, list)) else [result]


class _Own:
    """A user's function as reference, noise and gradient: on symbols if it allows, else probed."""

    def __init__(self, bare: Op, wrt: tuple[str, ...], grad: Function | None) -> None:
        self.bare, self.wrt, self.grad = bare, wrt, grad
        self.caveats: dict[str, str] = {}

    def nearest(
        self, actual: Mapping[str, Array], reference: Any, *inputs: Any, **attrs: Any
    ) -> Any:
        outputs = whole_numbers(lambda *xs: self._outputs(*xs, **attrs), inputs, [*actual.values()])
        return dict(zip(self.bare.outputs, outputs))

    def reference(self, *inputs: Array, **attrs: Any) -> Any:
        result = self.bare.reference(*each(np.array, inputs), **attrs)  # it may write to its inputs
        if (len(result) if isinstance(result, tuple) else 1) != len(self.bare.outputs):
            raise InvalidCall(f"{self.bare.name} returns several arrays; give outputs=(...)")
        return each(np.asarray, result)

    def _outputs(self, *inputs: Array, **attrs: Any) -> list[Array]:
        return [widen(y) for y in self.bare.named(self.reference(*inputs, **attrs)).values()]

    def followed(self, *inputs: Any, **attrs: Any) -> Any:
        try:
            return self._on_symbols(self.bare.reference, inputs, attrs)
        except Exception as error:  # whatever a symbol cannot do; the reference raises real errors
            self.caveats[self.bare.name] = f"the noise is only probed, since {error}"
            precision = next((x.precision for x in inputs if isinstance(x, Noisy)), None)
            if precision is None:
                raise InvalidCall(f"{self.bare.name} cannot be traced into primitives") from None
            values = each(lambda x: x.value, inputs)
            outputs = with_noise(lambda *xs: self._outputs(*xs, **attrs), values, precision)
            return self.bare.packed(dict(zip(self.bare.outputs, outputs)))

    @staticmethod
    def _on_symbols(function: Function, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        result = followable(function)(*inputs, **attrs)
        first = result[0] if isinstance(result, tuple) else result
        if outermost(inputs) is not None and not isinstance(first, Symbol):
            raise TypeError("the result was not followed")
        return result

    def gradients(self, output: str, /, g: Array, *inputs: Any, **attrs: Any) -> Any:
        """From one output. The user's `grad`, if there is one, is for the first."""
        rule = self.grad if output == self.bare.outputs[0] else None
        slots = dict(zip(self.bare.inputs, inputs))

        def selected_output(*watched: Any) -> Any:
            arguments = slots | dict(zip(self.wrt, watched))
            result = self._on_symbols(self.bare.reference, [*arguments.values()], attrs)
            return stored(self.bare.named(result)[output])

        try:
            if rule:
                parts = self._on_symbols(rule, (g, *inputs), attrs)
            else:
                parts = pullback(selected_output, [slots[name] for name in self.wrt], g, saves=True)
        except Exception as error:  # as in `followed`
            how = "the noise is only probed" if rule else _BY_DIFFERENCES
            self.caveats[f"{self.bare.name}_grad"] = f"{how}, since {error}"
            parts = self._probed(output, rule, g, inputs, attrs)
        return tuple(_parts(parts)) if len(self.wrt) > 1 else _parts(parts)[0]

    def _probed(
        self,
        output: str,
        rule: Function | None,
        g: Array,
        inputs: Sequence[Any],
        attrs: Mapping[str, Any],
    ) -> list[Array]:
        doubts: list[list[Array]] = []

        def gradients(g: Array, *values: Array) -> list[Array]:
            if rule:
                return [each(np.asarray, part) for part in _parts(rule(g, *values, **attrs))]
            pairs = [self._by_differences(name, output, g, values, attrs) for name in self.wrt]
            doubts.append([doubt for _, doubt in pairs])
            return [gradient for gradient, _ in pairs]

        values = each(lambda x: x.value if isinstance(x, Noisy) else x, (g, *inputs))
        if isinstance(g, Symbol) and not isinstance(g, Noisy):
            raise InvalidCall(f"the gradient of {self.bare.name} cannot be traced into primitives")
        if not isinstance(g, Noisy):
            return gradients(*values)
        parts = with_noise(gradients, values, g.precision, step=2.0**-12)
        for part, doubt in zip(parts, doubts[0] if doubts else ()):
            if part is not None:
                part.error = part.error + doubt
        return parts

    def _by_differences(
        self, name: str, output: str, g: Array, values: Sequence[Array], attrs: Mapping[str, Any]
    ) -> tuple[Array, Array]:
        at, index = self.bare.inputs.index(name), self.bare.outputs.index(output)
        if values[at] is None:
            return None, None
        return differences(
            lambda x: self._outputs(*values[:at], x, *values[at + 1 :], **attrs)[index],
            values[at],
            g,
        )
