"""Tolerance overrides and known failures: data with a reason, from an adapter or a file."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from opharness.case import Case
from opharness.dtypes import dtype_name
from opharness.errors import UsageError, unknown
from opharness.places import parse_spec, registered
from opharness.results import CHECKS, KINDS, Key
from opharness.slots import normalize_name
from opharness.tolerance import Layer


@dataclass(frozen=True, kw_only=True)
class Rule:
    """Optional filters on a result, and why the rule is there."""

    reason: str
    op: str | None = None
    place: str | None = None
    """A name matches the place under any options; `xpu:matmul=int16` only with that option."""
    dtype: str | None = None
    check: str | None = None
    source: str = "the adapter"

    def __post_init__(self) -> None:
        for name in ("reason", "op", "place", "dtype", "check"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, str) and value.strip()):
                raise UsageError(f"{name} must be a string that is not empty, not {value!r}")
        if self.dtype is not None:
            object.__setattr__(self, "dtype", dtype_name(self.dtype))
        if self.place is not None:
            name = parse_spec(self.place)[0]
            if set(name) & set(",*:"):
                raise UsageError(f"place takes one place's name, as in results, not {name!r}")
            if name.lower() in registered().keys() - {name}:
                raise unknown("place", name, registered())
        if self.check is not None and self.check not in CHECKS:
            raise unknown("check", self.check, CHECKS)

    def is_for(self, label: str) -> bool:
        """Whether the filter on the place lets this one through."""
        if self.place is None:
            return True
        (name, options), (own_name, own_options) = parse_spec(self.place), parse_spec(label)
        return name == own_name and options.items() <= own_options.items()

    def matches(self, key: Key) -> bool:
        names = (None, key.op, f"{key.op}_grad") if key.check == "grad" else (None, key.op)
        return (
            self.op in names
            and self.dtype in (None, key.dtype)
            and self.check in (None, key.check)
            and self.is_for(key.place)
        )

    @property
    def name(self) -> str:
        return f"{self.source} ({self.reason})"

    @property
    def filters(self) -> int:
        return sum(value is not None for value in (self.op, self.place, self.dtype, self.check))


@dataclass(frozen=True, kw_only=True)
class Override(Rule):
    """Other tolerances, for the results that the filters match."""

    atol: float | None = None
    rtol: float | None = None
    ntol: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not Layer.of("tolerance", atol=self.atol, rtol=self.rtol, ntol=self.ntol).terms:
            raise UsageError("a tolerance needs at least one of atol, rtol and ntol")

    @property
    def layer(self) -> Layer:
        layer = Layer.of(self.name, atol=self.atol, rtol=self.rtol, ntol=self.ntol)
        return replace(layer, applies_to_exact=self.op is not None)


@dataclass(frozen=True, kw_only=True)
class KnownFailure(Rule):
    """Cases that are known to fail. All others are still checked."""

    cases: Sequence[str] = ("*",)
    """Patterns for case ids, in which `*` stands for any text."""
    kinds: Sequence[str] = ("values",)
    """The ways in which they fail."""
    outputs: Sequence[str] = ()
    """The outputs whose values, shape or dtype are wrong; by default any."""
    where: Callable[[Case], bool] | None = None
    """In an adapter, a further condition on the case."""
    run: bool = True
    """False for cases that crash or hang: they are counted as known, and not run."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("cases", "kinds", "outputs"):
            value = getattr(self, name)
            items = [value] if isinstance(value, str) else value
            is_list = isinstance(items, (list, tuple)) and all(type(item) is str for item in items)
            if not (is_list and (items or name == "outputs")):
                what = "case ids or patterns" if name == "cases" else "names"
                raise UsageError(f"{name} must be a list of {what}, not {value!r}")
            object.__setattr__(self, name, tuple(items))
        for kind in (kind for kind in self.kinds if kind not in KINDS):
            raise unknown("kind of failure", kind, KINDS)
        if not isinstance(self.run, bool):
            raise UsageError(f"run must be true or false, not {self.run!r}")

    def excuses(self, kind: str, output: str) -> bool:
        """Whether it excuses such a failure of a covered case. `output` may be empty."""
        if self.outputs and kind in ("values", "shape", "dtype"):
            return kind in self.kinds and normalize_name(output) in map(
                normalize_name, self.outputs
            )
        return kind in self.kinds

    @property
    def blanket(self) -> bool:
        return "*" in self.cases and self.where is None

    def covers(self, case: Case) -> bool:
        named = any(id_matches(case.id, pattern) for pattern in self.cases)
        return named and (self.where is None or bool(self.where(case)))


@dataclass(frozen=True, kw_only=True)
class TimeLimit(Rule):
    """How long one item may take, for the results that the filters match."""

    seconds: float = 0
    reason: str = "no reason given"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not Layer.of("time limit", seconds=self.seconds).terms.get("seconds"):
            raise UsageError("a time limit needs seconds, above 0")


def id_matches(case_id: str, pattern: str) -> bool:
    return case_id == pattern or fnmatchcase(case_id, pattern)


def matching[R: Rule](rules: Iterable[R], key: Key) -> list[R]:
    """The rules for a result, the winning one last: more filters win, then the later entry."""
    return sorted((rule for rule in rules if rule.matches(key)), key=lambda rule: rule.filters)
