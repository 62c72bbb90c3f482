"""The closing op x place summary, and what makes a run fail besides a failed test."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from opharness.results import COMPOSITE, FAILURES, Result

IDLE_ROWS = 10
"""With more ops than this that no place supports, they are only counted."""


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def problems(results: Sequence[Result], run: Mapping[str, Any]) -> list[str]:
    """What did not run is never green. One shard alone need not reach every place."""
    checked = {result.place for result in results if result.cases}
    whole = "shard" not in run and not run.get("partial")
    found = [*run.get("errors", ())]
    if run.get("partial") and not found:
        found.append("the run was stopped, so these results are partial")
    for label, place in run["places"].items():
        if place["named"] and not place["available"]:
            found.append(f"place {label} is unavailable: {place.get('reason')}")
        elif place["named"] and label not in checked and whole:
            found.append(f"place {label} checked nothing")
    if results and whole and not checked and not found:
        found.append("no place checked anything")
    return found


def _cell(results: Sequence[Result]) -> str:
    counts = Counter(result.status for result in results)
    if counts.keys() <= {"unsupported", "unavailable"}:
        return "/".join(sorted(counts)) or "-"
    words = []
    for status in sorted(counts, key=lambda s: (s not in FAILURES, s != "passed", s)):
        word = status.upper() if status in FAILURES else status
        words.append(f"{counts[status]} {word.replace('_', ' ')}")
    composite = "passed" in counts and all(r.check in COMPOSITE for r in results if r.cases)
    return ", ".join(words) + (" (composite)" if composite else "")


def grouped[K](results: Iterable[Result], key: Callable[[Result], K]) -> dict[K, list[Result]]:
    groups: dict[K, list[Result]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return groups


def by_place(results: Iterable[Result]) -> dict[str, list[Result]]:
    return dict(sorted(grouped(results, lambda result: result.place).items()))


def coverage(results: Sequence[Result]) -> tuple[set[str], set[str]]:
    """The ops of one place that passed on kernels of their own, and those only as composites."""
    passed = [result for result in results if result.status == "passed"]
    flawed = {r.op for r in results if r.status not in ("passed", "unsupported")}
    kernels = {r.op for r in passed if r.check in ("output", "grad")} - flawed
    return kernels, {r.op for r in passed if r.check in COMPOSITE} - kernels - flawed


def _matrix(results: Sequence[Result], places: Sequence[str]) -> list[str]:
    cells = grouped(results, lambda result: (result.op, result.place))
    rows = [
        [op or "?", *(_cell(cells.get((op, place), [])) for place in places)]
        for op in sorted({result.op for result in results})
    ]
    busy = [row for row in rows if not set(row[1:]) <= {"unsupported", "-"}]
    idle = len(rows) - len(busy)
    shown = busy if idle > IDLE_ROWS else rows
    lines = table([["op", *places], *shown]) if shown else []
    return [*lines, f"{idle} other ops are unsupported"] if idle > IDLE_ROWS else lines


def _totals(place: str, own: Sequence[Result]) -> Iterator[str]:
    kernels, composites = coverage(own)
    line = f"{place}: {len(kernels)} of {len({result.op for result in own})} ops passed"
    if composites:
        line += f", and {len(composites)} more as composites"
    if known := {result.op for result in own if result.status == "known_failure"}:
        line += f"; {len(known)} have known failures"
    line += f"; {sum(result.cases for result in own)} cases ran"
    for kind in ("unsupported", "excluded"):
        if count := sum(getattr(result, kind) for result in own):
            line += f", {count} {kind}"
    yield line
    if skipped := sorted({what for result in own for what in result.not_exercised}):
        yield f"{place}: not exercised: {', '.join(skipped)}"


def summary(results: Sequence[Result], run: Mapping[str, Any]) -> list[str]:
    own = by_place(results)
    places = [label for label in {**run["places"], **own} if label in own]
    lines = _matrix(results, places)
    for label in places:
        lines += _totals(label, own[label])
    for label, place in run["places"].items():
        if not place["available"] and not place["named"]:
            lines.append(f"{label}: unavailable: {place.get('reason')}")
    lines += [f"stale known failure: {entry}: its cases passed" for entry in stale_entries(results)]
    return [*lines, f"level {run['level']}, seed {run['seed']}"]


def stale_entries(results: Sequence[Result]) -> list[str]:
    """The known failures whose cases passed wherever they ran."""
    stale = {entry for result in results for entry in result.stale}
    return sorted(stale - {entry for result in results for entry in result.confirmed})
