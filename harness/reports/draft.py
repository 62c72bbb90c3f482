"""Drafting known failures from a run's results."""

from collections.abc import Sequence
from typing import Any

import tomlkit

from opharness.results import FAILURES, Key, Result


def draft(results: Sequence[Result]) -> str:
    """TOML entries with empty reasons, which `opharness.toml` refuses until they are filled in."""
    entries: dict[tuple[Key, str], dict[str, Any]] = {}
    for result in results:
        if result.status not in FAILURES or not (result.case or result.failing):
            continue
        runs = result.status == "failed"
        whole = {
            "values" if runs else "": {"cases": result.failing or [result.case], "outputs": []}
        }
        for kind, group in ((result.kinds or whole) if runs else whole).items():
            entry = entries.setdefault((result.key, kind), {**result.key._asdict(), "cases": []})
            entry["cases"] = list(dict.fromkeys([*entry["cases"], *group["cases"]]))
            entry |= {"kinds": [kind]} if runs else {"run": False}
            if group["outputs"]:
                entry["outputs"] = sorted({*entry.get("outputs", ()), *group["outputs"]})
            entry["reason"] = entry.pop("reason", "")
    for entry in entries.values():
        entry["cases"] = tomlkit.item(entry["cases"]).multiline(len(entry["cases"]) > 1)
        if "run" in entry:
            entry["cases"].comment("only the first that was met: widen it, or remove this line")
    return tomlkit.dumps({"known_failure": list(entries.values())}) if entries else ""
