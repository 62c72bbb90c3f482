"""Reading `opharness.toml`."""

import re
import tomllib
from dataclasses import dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from opharness.errors import UsageError, unknown
from opharness.ops import catalogue
from opharness.place import Place
from opharness.registry import find_op
from opharness.results import Key
from opharness.rules import KnownFailure, Override, Rule, TimeLimit, matching

FILE_NAME = "opharness.toml"


@dataclass(frozen=True)
class Config:
    overrides: tuple[Override, ...] = ()
    known_failures: tuple[KnownFailure, ...] = ()
    time_limits: tuple[TimeLimit, ...] = ()
    own_ops: tuple[str, ...] = ()
    """Users' ops that entries may name although this run does not define them."""

    def time_limit(self, place: Place, key: Key) -> float | None:
        rules = [*matching(place.time_limits, key), *matching(self.time_limits, key)]
        return rules[-1].seconds if rules else None

    def check_op_names(self, all_defined: bool = True) -> None:
        """Refuse an entry for an unknown op. Before users' ops are defined, a misspelt one."""
        for rule in (*self.overrides, *self.known_failures, *self.time_limits):
            name = (rule.op or "").removesuffix("_grad")
            if not rule.op or name in self.own_ops:
                continue
            if all_defined or _misspelt(name):
                try:
                    find_op(rule.op)
                except UsageError as error:
                    hint = "If it is your own op, list it in own_ops."
                    raise UsageError(f"{rule.source}: {error} {hint}") from None


def _misspelt(op: str) -> bool:
    return not op.isidentifier() or bool(get_close_matches(op.lower(), catalogue(), 1, 0.85))


def find_config(folder: Path) -> Path | None:
    """The nearest `opharness.toml` at or above a folder."""
    paths = (parent / FILE_NAME for parent in (folder, *folder.parents))
    return next((path for path in paths if path.is_file()), None)


def load_config(folder: Path) -> Config:
    path = find_config(folder)
    return Config() if path is None else read_config(path)


def read_config(path: Path) -> Config:
    try:
        tables = tomllib.loads(text := path.read_text(encoding="utf-8-sig"))
        for name in tables:
            if name not in (valid := ("tolerance", "known_failure", "time_limit", "own_ops")):
                raise unknown("key", name, valid)
        own_ops = tables.get("own_ops", [])
        if not isinstance(own_ops, list):
            raise UsageError("own_ops must be a list of op names")
        return Config(
            _entries(Override, "tolerance", tables),
            _entries(KnownFailure, "known_failure", tables),
            _entries(TimeLimit, "time_limit", tables),
            tuple(own_ops),
        )
    except UnicodeDecodeError:
        raise UsageError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:  # the line as Python spells it shows a stray character
        at = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(at[1]) - 1 if at else -1]
        raise UsageError(f"{path}: {error}: {line!r}") from None
    except RecursionError:
        raise UsageError(f"{path}: its values are nested too deeply") from None
    except (OSError, UsageError) as error:
        raise UsageError(f"{path}: {error}") from None


def _entries[R: Rule](cls: type[R], table: str, tables: dict[str, Any]) -> tuple[R, ...]:
    entries = tables.get(table, [])
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise UsageError(f"start each entry with [[{table}]], in double brackets")
    valid = [field.name for field in fields(cls) if field.name not in ("source", "where")]
    rules = []
    for number, entry in enumerate(entries, 1):
        where = f"[[{table}]] {number}"
        try:
            for key in entry:
                if key not in valid:
                    raise unknown("key", key, valid)
            given = {"reason": "no reason given", **entry}
            rules.append(cls(**given, source=f"{FILE_NAME} {where}"))
        except UsageError as error:
            raise UsageError(f"{where}: {error}") from None
    return tuple(rules)
