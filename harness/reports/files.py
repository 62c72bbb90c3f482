"""`results.json` and `index.html`."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import fields
from importlib.resources import files
from pathlib import Path
from typing import Any, get_args, get_origin

from opharness.errors import UsageError, one_line
from opharness.reports.summary import by_place, coverage, problems
from opharness.results import CHECKS, Result, Status, write_atomically

FORMAT = 1
Run = dict[str, Any]
"""All of `results.json` but its results: seed, level, places, shard, partial."""


_SIGNATURES = {
    "results.json": (rb'"format"\s*:\s*\d', rb'"results"\s*:\s*\['),
    "index.html": (rb"<title>opharness report",),
    "summary.md": (rb"\A# opharness\s+Level ",),
}
"""The patterns by which each file of a report is recognised."""
_REPORT_FILES = ("results.json", "index.html")


def check_report_directory(directory: Path, names: Iterable[str] = _REPORT_FILES) -> None:
    """Refuse to replace a file that is not part of a report."""
    for path in (directory / name for name in names):
        if path.is_file() and path.stat().st_size and not _is_report_file(path):
            raise UsageError(f"{path} is not part of an opharness report; choose another directory")


def _is_report_file(path: Path) -> bool:
    content = path.read_bytes()
    return all(re.search(pattern, content) for pattern in _SIGNATURES[path.name])


def write_report(folder: Path, results: Iterable[Result], run: Mapping[str, Any]) -> None:
    """The order of the results does not depend on how the tests were scheduled."""
    check_report_directory(folder)
    try:
        _write_files(folder, results, run)
    except OSError:  # as on a full disk: an earlier report must not stand for this one
        for name in _REPORT_FILES:
            with suppress(OSError):
                (folder / name).unlink()
        raise


def _write_files(folder: Path, results: Iterable[Result], run: Mapping[str, Any]) -> None:
    ordered = sorted(results, key=lambda r: (*r.key, r.test))
    document = {"format": FORMAT, **run, "results": [vars(result) for result in ordered]}
    write_atomically(folder / "results.json", json.dumps(document).encode())
    covered = {place: [*map(len, coverage(own))] for place, own in by_place(ordered).items()}
    shown = {**document, "coverage": covered, "problems": problems(ordered, run)}
    data = json.dumps(shown).replace("<", "\\u003c")  # so that no text can end the script element
    page = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    write_atomically(folder / "index.html", page.replace("/*DATA*/", data).encode())


_TYPES: dict[str, Any] = {
    field.name: get_origin(field.type) or field.type for field in fields(Result)
}
_TYPES |= {"status": str, "worst": (int, float), "worst_failure": (int, float)}


def _result(record: Mapping[str, Any]) -> Result:
    result = Result(**{name: value for name, value in record.items() if name in _TYPES})
    if result.status not in get_args(Status) or result.check not in CHECKS:
        raise ValueError(f"no such status or check: {result.status!r}, {result.check!r}")
    for name, value in vars(result).items():
        if not isinstance(value, _TYPES[name]):
            raise TypeError(f"{name} cannot be {value!r}")
    for kind, group in result.kinds.items():
        if not all(type(item) is str for name in ("cases", "outputs") for item in group[name]):
            raise TypeError(f"the {kind} failures cannot be {group!r}")
    return result


def results_file(path: Path) -> Path:
    return path / "results.json" if path.is_dir() else path


def read_results(path: Path) -> tuple[list[Result], Run]:
    """Read a `results.json`, or the one in a folder."""
    path = results_file(path)
    try:
        run = json.loads(path.read_bytes())
        if (version := run.pop("format")) != FORMAT:
            raise UsageError(f"{path}: format {version!r} needs a newer opharness")
        results = [_result(record) for record in run.pop("results")]
        if shard := run.get("shard"):
            run["shard"] = {
                "index": int(shard["index"]),
                "count": int(shard["count"]),
                "run": str(shard["run"]),
            }
        places = {
            label: {"available": True, "named": False, **entry}
            for label, entry in run.get("places", {}).items()
        }
        return results, {"seed": "unknown", "level": "unknown", **run, "places": places}
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = one_line(error)
        raise UsageError(f"{path}: not a results.json, or a damaged one ({cause})") from None
