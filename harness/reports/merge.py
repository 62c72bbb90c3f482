"""Merging the results of shards and matrix cells."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from opharness.errors import UsageError
from opharness.reports.files import Run, read_results, results_file
from opharness.results import Result, write_atomically


def merged(paths: Sequence[Path], out: Path | None = None) -> tuple[list[Result], Run]:
    """With `out`, the saved cases are copied there."""
    results: list[Result] = []
    runs: list[Run] = []
    shards: dict[tuple[str, int], dict[int, Path]] = defaultdict(dict)
    for path in dict.fromkeys(results_file(path).resolve() for path in paths):
        own, run = read_results(path)
        results += [_moved(result, path.parent, out) for result in own] if out else own
        runs.append(run)
        if shard := run.get("shard"):
            seen = shards[shard["run"], shard["count"]]
            if seen.setdefault(shard["index"], path) != path:
                raise UsageError(f"{seen[shard['index']]} and {path} are the same shard")
    missing = [
        f"shard {index}/{count} is missing, beside {next(iter(seen.values()))}"
        for (_, count), seen in shards.items()
        for index in range(1, count + 1)
        if index not in seen
    ]
    errors = missing + sorted(text for run in runs for text in run.get("errors", ()))

    def common(name: str) -> object:
        values = list(dict.fromkeys(run[name] for run in runs))
        return values[0] if len(values) == 1 else ", ".join(map(str, values))

    run = {"seed": common("seed"), "level": common("level"), "places": _places(runs)}
    run["partial"] = bool(missing) or any(one.get("partial") for one in runs)
    return results, run | ({"errors": errors} if errors else {})


def _places(runs: Sequence[Run]) -> dict[str, Run]:
    places: dict[str, Run] = {}
    for label, entry in (item for run in runs for item in run["places"].items()):
        first = places.setdefault(label, entry)
        # A cell that should have had the place, and did not, stays a problem.
        missed = first["named"] and not first["available"]
        if not missed and (entry["available"] or entry["named"]):
            places[label] = entry
    return places


def _moved(result: Result, folder: Path, out: Path) -> Result:
    source = folder / "cases" / Path(result.saved).name
    if not source.is_file():
        return result
    target = out / "cases" / source.name
    write_atomically(target, source.read_bytes())
    message = result.message.replace(result.saved, str(target))
    return replace(result, saved=str(target), message=message)
