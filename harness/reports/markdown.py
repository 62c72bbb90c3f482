"""The Markdown summary of a run, for a CI job's page or a pull request."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import get_args

from opharness.reports.files import Run
from opharness.reports.summary import by_place, coverage, problems, stale_entries
from opharness.results import FAILURES, Result, Status

MOST = 50
"""The lines of one list. `index.html` has them all."""


def _text(words: str) -> str:
    """Users' words, with every character that Markdown or HTML would act on made plain."""
    return re.sub(r"[\\`*\[\]<>|&#~!$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(words.split()))


def _section(title: str, lines: Sequence[str]) -> list[str]:
    body = [f"- {_text(line)}" for line in lines[:MOST]]
    if len(lines) > MOST:
        body.append(f"- and {len(lines) - MOST} more")
    return ["", f"## {title} ({len(lines)})", "", *body] if lines else []


def markdown(results: Sequence[Result], run: Run, changes: Mapping[str, Sequence[str]]) -> str:
    statuses = [status for status in get_args(Status) if any(r.status == status for r in results)]
    head = ["place", "ops passed", "as composites", "cases", *statuses]
    rows = [head, ["---"] * len(head)]
    for place, own in by_place(results).items():
        counts, cases = Counter(r.status for r in own), sum(r.cases for r in own)
        numbers = [*map(len, coverage(own)), cases, *(counts[status] for status in statuses)]
        rows.append([_text(place), *map(str, numbers)])
    failures = [r.message.partition("\n")[0] or str(r) for r in results if r.status in FAILURES]
    lines = ["# opharness", "", _text(f"Level {run['level']}, seed {run['seed']}."), ""]
    lines += [f"| {' | '.join(row)} |" for row in rows]
    lists = {"Problems": problems(results, run), **changes, "Failures": failures}
    for title, entries in (lists | {"Stale known failures": stale_entries(results)}).items():
        lines += _section(title, entries)
    if changes and not any(changes.values()):
        lines += ["", "Against the baseline: no new failure, lost coverage or grown error."]
    return "\n".join(lines) + "\n"
