"""Comparing a run's results with those of a baseline."""

from collections.abc import Iterator, Sequence

from opharness.reports.summary import grouped
from opharness.results import FAILURES, Result

GROWTH = 2
"""An error, or a share of other cases than the baseline's, has grown at so many times its value."""
NEW_FAILURES, LOST_COVERAGE, GROWN_ERRORS = "New failures", "Lost coverage", "Errors that grew"


def find_regressions(results: Sequence[Result], baseline: Sequence[Result]) -> dict[str, list[str]]:
    """What is worse than in the baseline, by section."""
    now, before = (grouped(side, lambda result: result.key) for side in (results, baseline))
    found: dict[str, list[str]] = {NEW_FAILURES: [], LOST_COVERAGE: [], GROWN_ERRORS: []}
    for key in sorted({*now, *before}):
        for section, text in _compare_results(now.get(key, []), before.get(key, [])):
            found[section].append(f"{key}: {text}")
    return found


def _sum_fields(results: Sequence[Result], *names: str) -> int:
    return sum(getattr(result, name) for result in results for name in names)


def _has_grown(new: Sequence[Result], old: Sequence[Result], *names: str) -> bool:
    """Whether a count has grown: at all on the same cases, and as a share on other cases."""
    totals = [max(_sum_fields(side, "cases", "unsupported", "excluded"), 1) for side in (new, old)]
    count, old_count = _sum_fields(new, *names), _sum_fields(old, *names)
    if totals[0] == totals[1] or not old_count:
        return count > old_count
    share, old_share = count / totals[0], old_count / totals[1]
    return share > min(GROWTH * old_share, (1 + old_share) / 2) + 2 / totals[0]


def _list_failure_kinds(results: Sequence[Result]) -> set[str]:
    return {
        f"{kind} of {output}" if output else kind
        for result in results
        for kind, group in result.kinds.items()
        for output in group["outputs"] or [""]
    }


def _compare_results(new: Sequence[Result], old: Sequence[Result]) -> Iterator[tuple[str, str]]:
    statuses, old_statuses = ({result.status for result in side} for side in (new, old))
    if added := statuses & FAILURES - old_statuses:
        yield NEW_FAILURES, ", ".join(sorted(added))
    elif old_statuses & FAILURES and statuses & FAILURES:
        yield from _compare_failures(new, old)
    elif _sum_fields(old, "cases") and "passed" not in statuses:
        if "passed" in old_statuses or "known_failure" not in statuses:
            if old_statuses - {"unsupported"}:
                yield LOST_COVERAGE, ", ".join(sorted(statuses)) or "did not run"
            return
        if not old_statuses & FAILURES and _has_grown(new, old, "known"):
            yield (
                NEW_FAILURES,
                f"{_sum_fields(new, 'known')} known to fail, up from {_sum_fields(old, 'known')}",
            )
    if not (_sum_fields(new, "cases") and _sum_fields(old, "cases")) or added:
        return
    if _has_grown(new, old, "unsupported", "excluded"):
        count, old_count = (_sum_fields(side, "unsupported", "excluded") for side in (new, old))
        yield LOST_COVERAGE, f"{count} cases are unsupported or excluded, up from {old_count}"
    worst, usual = (max(result.worst for result in side) for side in (new, old))
    if worst > max(GROWTH * usual, 0.1) and not old_statuses & FAILURES:
        yield GROWN_ERRORS, f"{usual:.0%} to {worst:.0%} of the allowance"
    worst, usual = (max(result.worst_failure for result in side) for side in (new, old))
    if worst > GROWTH * max(usual, 1) and (usual or _sum_fields(old, "failed")):
        yield GROWN_ERRORS, f"in failing cases, {usual:g} to {worst:g} times the allowance"


def _compare_failures(new: Sequence[Result], old: Sequence[Result]) -> Iterator[tuple[str, str]]:
    if not _sum_fields(old, "failed"):  # a crash, a bias, or a file without that field
        patterns, old_patterns = ({p for r in side for p in r.failing} for side in (new, old))
        if "*" not in old_patterns and (added := patterns - old_patterns):
            yield NEW_FAILURES, f"cases like {min(added)} fail too"
    elif added := _list_failure_kinds(new) - _list_failure_kinds(old):
        yield NEW_FAILURES, f"it now also fails by {', '.join(sorted(added))}"
    elif _has_grown(new, old, "failed", "known"):
        count, old_count = (_sum_fields(side, "failed", "known") for side in (new, old))
        yield NEW_FAILURES, f"{count} cases fail, up from {old_count}"
