"""The last op's cases and references, kept for the next place."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from opharness.case import Case
from opharness.slots import leaves

BYTES = 400 << 20


class Memo:
    """It holds one set of cases. What does not fit in `BYTES` is computed again."""

    def __init__(self) -> None:
        self._key: Hashable = None
        self._cases: list[Case] = []
        self._targets: dict[Hashable, tuple[Case, dict[str, Any]]] = {}
        self._room = 0

    def cases(self, key: Hashable, make: Callable[[], Iterable[Case]]) -> Iterator[Case]:
        if key == self._key:
            yield from self._cases
            return
        self._key, self._cases, self._targets, self._room = None, [], {}, BYTES
        for case in make():
            self._cases.append(case)
            self._room -= (not case.variant) * sum(x.nbytes for x in case.arrays.values())
            if self._room < -BYTES:
                self._cases.clear()
            yield case
        self._key = key if self._room >= -BYTES else None

    def targets(
        self, source: Case, variant: Hashable, make: Callable[[], dict[str, Any]]
    ) -> dict[str, Any]:
        """The targets of a case, or of its sequel. The case is kept, so that its ids stay its."""
        key = (id(source.inputs), id(source.attrs), variant)
        if key in self._targets:
            return self._targets[key][1]
        targets = make()
        if self._room > 0:
            self._room -= sum(2 * target.value.nbytes for target in leaves(targets).values())
            self._targets[key] = source, targets
        return targets
