"""Applying known failures to one case."""

from collections.abc import Iterable
from typing import Self

from opharness.case import Case
from opharness.checking.launch import Wrong
from opharness.rules import KnownFailure


class KnownFilter:
    """A context manager that suppresses the failures that the entries covering a case excuse."""

    def __init__(self, entries: Iterable[KnownFailure], case: Case) -> None:
        self.covering = [entry for entry in entries if entry.covers(case)]
        self.excused: list[Wrong] = []
        self.confirmed: dict[KnownFailure, None] = {}
        """The entries that have excused a failure, in order."""

    @property
    def may_run(self) -> bool:
        return all(entry.run for entry in self.covering)

    def excuse(self, wrong: Wrong) -> bool:
        matching = [e for e in self.covering if e.excuses(wrong.public_kind, wrong.output)]
        self.confirmed.update(dict.fromkeys(matching))
        self.excused += [wrong] * bool(matching)
        return bool(matching)

    def explain_mismatch(self, wrong: Wrong) -> list[str]:
        """Why the entries that cover the case do not excuse `wrong`."""
        if not self.covering:
            return []
        needed = f'kinds = ["{wrong.public_kind}"]'
        if wrong.output:
            needed += f' and outputs = ["{wrong.output}"]'
        names = ", ".join(entry.name for entry in self.covering)
        return [f"note: {names} covers this case, but not this failure, which has {needed}"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        return isinstance(error, Wrong) and self.excuse(error)
