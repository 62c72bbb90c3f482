"""The cases of a user's op, from the `shapes`, `domains` and `attrs` of `@opharness.op`."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from opharness.cases.draw import ANY_SIZE, Domain, Draw, Strategy, Tensor
from opharness.declare import REQUIRED, Op
from opharness.errors import UsageError

FAMILIES = ("normal", "positive", "halves", "small", "large", "offset", "spike")
_MODEL_WIDTHS = (768, 1024, 2048, 4096, 5120)
_DIMENSION = re.compile(r"\.\.\.|\d+|(?:\d+\*)?[A-Za-z_]\w*")


def _values_near(name: str, default: Any) -> tuple[Any, ...]:
    if isinstance(default, bool):
        return default, not default
    if isinstance(default, float):
        return (default, default * 0.7, default * 0.4) if default else (0.0, 0.3)
    if isinstance(default, int):  # a call that the function refuses is left out
        return (default, 0, -1, -2) if name in ("axis", "dim") else (default, default + 1)
    return (default,)


def attribute_options(bare: Op, given: Mapping[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
    """The values to try for each attribute."""
    options: dict[str, Sequence[Any]] = {
        name: _values_near(name, default)
        for name, default in bare.attrs.items()
        if default is not REQUIRED
    }
    for name, values in bare.plain_attrs(given).items():
        if not (isinstance(values, tuple) and values):
            raise UsageError(f"attrs must give a list of values to try for {name!r}")
        options[name] = values
    if missing := [name for name in bare.attrs if name not in options]:
        raise UsageError(f"{missing[0]!r} has no default; give attrs={{{missing[0]!r}: [...]}}")
    return options


def _patterns(bare: Op, shapes: str | None) -> list[list[str]]:
    """Each input's dimensions, as they are written."""
    parts = shapes.split(",") if shapes is not None else ["... n"] * len(bare.inputs)
    if len(parts) != len(bare.inputs):
        inputs = ", ".join(bare.inputs)
        raise UsageError(f"shapes={shapes!r} must have one part for each of {inputs}")
    for token in " ".join(parts).split():
        if not _DIMENSION.fullmatch(token):
            raise UsageError(f"in shapes, {token!r} is not a name, a number, `2*name` or `...`")
    return [part.split() for part in parts]


def _split(token: str) -> tuple[int, str]:
    """A dimension's factor, and the name of its size if it has one."""
    if token.isdigit():
        return int(token), ""
    factor, _, name = token.rpartition("*")
    return int(factor or 1), name


def _shape(pattern: list[str], sizes: Mapping[str, int], rest: Sequence[int]) -> tuple[int, ...]:
    shape: list[int] = []
    for factor, name in map(_split, pattern):
        shape += rest if name == "..." else [factor * sizes.get(name, 1)]
    return tuple(shape)


def _tensor(shape: tuple[int, ...], domain: Any, sizes: Mapping[str, int]) -> Tensor:
    if callable(domain):
        return Tensor(shape, make=lambda rng, shape: domain(rng, shape, sizes))
    last = (len(shape) - 1,) if shape else ()
    if domain is None:
        return Tensor(shape, last)
    low, high = domain
    ends = (-math.inf if low is None else low, math.inf if high is None else high)
    return Tensor(shape, last, domain=Domain(*ends, closed=False))


def strategy(
    bare: Op, shapes: str | None, domains: Mapping[str, Any], options: Mapping[str, Sequence[Any]]
) -> Strategy:
    patterns = _patterns(bare, shapes)

    def build(d: Draw, /, **sizes: int) -> tuple[Tensor | None, ...]:
        rest = d.dims("...", sizes.get("...", 1), 3)
        tensors = []
        for name, pattern in zip(bare.inputs, patterns):
            tensor = _tensor(_shape(pattern, sizes, rest), domains.get(name), sizes)
            tensors.append(d.pick(name, (tensor, None)) if name in bare.optional else tensor)
        for name, values in options.items():
            d.attr(name, values)
        return tuple(tensors)

    names = [name for pattern in patterns for _, name in map(_split, pattern) if name]
    extents = dict.fromkeys(names or ["..."], ANY_SIZE)
    if len(extents) > 5:
        raise UsageError("shapes may name at most five sizes; fix the others as numbers")
    fixed = math.prod(_shape(patterns[0], {}, ())) if patterns else 1
    return Strategy(
        build,
        extents,
        FAMILIES,
        cost=lambda **sizes: 2 * fixed * math.prod(sizes.values()),
        effort=400,
        models=tuple((*[3] * (len(extents) - 1), width) for width in _MODEL_WIDTHS),
        nonempty=tuple(name for name in extents if name != "..."),
    )
