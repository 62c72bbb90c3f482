"""The record of one check."""

import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from opharness.declare import Op
    from opharness.place import Place

CHECKS = ("output", "grad", "fw_comp", "rev_comp", "compiled", "invalid")
COMPOSITE = ("fw_comp", "rev_comp", "compiled")
"""The checks that run an op's decomposition, and not a kernel of its own."""
Status = Literal[
    "passed", "failed", "known_failure", "unsupported", "unavailable", "crashed", "timed_out"
]
FAILURES = frozenset({"failed", "crashed", "timed_out"})
KINDS = ("values", "shape", "dtype", "exception", "guard", "crash")
"""The ways in which a case can fail, as known failures and results name them."""


class Key(NamedTuple):
    """What a result is about. `op` is the forward op's name."""

    op: str
    check: str
    place: str
    dtype: str

    @classmethod
    def of(cls, op: "Op", place: "Place", dtype: str, check: str = "") -> "Key":
        """By default the check of the op's own kernel."""
        own = "grad" if op.forward else "output"
        return cls((op.forward or op).name, check or own, place.label, dtype)

    def __str__(self) -> str:
        return f"{self.op} {self.check} on {self.place}, {self.dtype}"


@dataclass(frozen=True)
class Result:
    """One check of one op, on one place, in one dtype. `docs/ci.md` explains the fields."""

    op: str
    check: str
    place: str
    dtype: str
    status: Status
    cases: int = 0
    test: str = ""
    message: str = ""
    case: str = ""
    saved: str = ""
    worst: float = 0.0
    known: int = 0
    unsupported: int = 0
    excluded: int = 0
    vacuous: int = 0
    failing: list[str] = field(default_factory=list)
    picture: dict[str, Any] = field(default_factory=dict)
    confirmed: list[str] = field(default_factory=list)
    stale: list[str] = field(default_factory=list)
    not_exercised: list[str] = field(default_factory=list)
    implementations: list[str] = field(default_factory=list)
    failed: int = 0
    worst_failure: float = 0.0
    kinds: dict[str, Any] = field(default_factory=dict)

    @property
    def key(self) -> Key:
        return Key(self.op, self.check, self.place, self.dtype)

    def __str__(self) -> str:
        counts = {
            "known to fail": self.known,
            "unsupported": self.unsupported,
            "excluded": self.excluded,
        }
        parts = [f"{self.cases} cases", *(f"{n} {what}" for what, n in counts.items() if n)]
        if self.status == "passed":
            parts.append(f"worst error {self.worst:.0%} of its allowance")
        if self.not_exercised:
            parts.append(f"not exercised: {' and '.join(self.not_exercised)}")
        if self.status == "passed" and self.message:
            parts.append(self.message)
        return f"{self.key}: {self.status} ({', '.join(parts)})"


def replay_line(result: Result, place: "Place") -> str:
    """What a failure's message gains if its case was saved."""
    words = ["opharness", "replay", result.saved, "--place", place.spec or place.label]
    return f"\n  replay: {shlex.join(words)}" if result.saved else ""


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file whole or not at all."""
    path = path.resolve()  # a link stays a link
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(content)
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
