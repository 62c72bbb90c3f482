"""The per-dtype tolerance table, and how overrides stack on it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from opharness.dtypes import DTYPES, FORMATS, DType, dtype_name
from opharness.errors import UsageError

TERMS = ("atol", "rtol", "ntol")


@dataclass(frozen=True)
class Tolerance:
    """`|actual - reference| <= atol + rtol * |reference| + ntol * noise`, and its sources."""

    atol: float
    rtol: float
    ntol: float
    sources: tuple[str, ...]

    def __str__(self) -> str:
        terms = f"atol={self.atol:.3g} rtol={self.rtol:.3g} ntol={self.ntol:.3g}"
        return f"{terms}, from {', then '.join(self.sources)}"


@dataclass(frozen=True)
class Layer:
    """The terms that one source overrides."""

    source: str
    terms: Mapping[str, float]
    applies_to_exact: bool = True
    """It also loosens the outputs that are compared exactly."""

    @classmethod
    def of(cls, source: str, **terms: Any) -> "Layer":
        """The terms that are not None, checked."""
        given = {name: value for name, value in terms.items() if value is not None}
        for name, value in given.items():
            number = isinstance(value, Real) and not isinstance(value, bool)
            if not (number and 0 <= value < 1e308):
                raise UsageError(f"{source}: {name} must be a finite number >= 0, not {value!r}")
        return cls(source, {name: float(value) for name, value in given.items()})


def _row(dtype: DType) -> Tolerance:
    limits = FORMATS[dtype]
    # Results near float32's smallest normal number are lost in most accumulators. The narrow
    # dtypes get one step of their own subnormals.
    atol = limits.subnormal if limits.tiny > 1e-30 else 4 * limits.tiny
    return Tolerance(atol, limits.roundoff, 4, (f"the {dtype_name(dtype)} table",))


EXACT = Tolerance(0, 0, 0, ("the table (exact)",))
TABLE = {dtype: _row(dtype) if dtype in FORMATS else EXACT for dtype in DTYPES.values()}


def stacked(base: Tolerance, layers: Iterable[Layer]) -> Tolerance:
    """Each layer changes only what it names, but `atol` with `rtol` is the classic formula."""
    for layer in layers:
        if layer.terms:
            classic = {"ntol": 0.0} if {"atol", "rtol"} <= layer.terms.keys() else {}
            terms = {**classic, **layer.terms}
            base = replace(base, **terms, sources=(*base.sources, layer.source))
    return base


def stack_on_exact(layers: Iterable[Layer]) -> Tolerance:
    """The tolerance of an output that is not rounded. It has no noise for `ntol` to multiply."""
    applicable = (layer for layer in layers if layer.applies_to_exact)
    return stacked(
        EXACT,
        (
            replace(layer, terms={k: v for k, v in layer.terms.items() if k != "ntol"})
            for layer in applicable
        ),
    )
