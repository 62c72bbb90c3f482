"""Writing tuned tolerances into `opharness.toml`, with its comments, order and line ends kept."""

import codecs
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import tomlkit
from tomlkit.exceptions import ParseError
from tomlkit.items import Array

from opharness.config import FILE_NAME, read_config
from opharness.dtypes import dtype_name
from opharness.errors import UsageError
from opharness.results import Key, write_atomically
from opharness.tolerance import TERMS


def _sections(text: str) -> Iterator[tomlkit.TOMLDocument]:
    """Each entry as a document of its own: in one, tomlkit would regroup the entries by kind."""
    pending = ""
    for part in re.split(r"(?m)^(?=(?:[ \t]*(?:#.*)?\n)*[ \t]*\[\[)", text):  # comments go along
        pending += part
        with suppress(ParseError):  # the cut was inside a string or an array
            yield tomlkit.parse(pending)
            pending = ""
    if pending:
        raise UsageError(f"{FILE_NAME} has an entry that cannot be rewritten; nothing was written")


def write_entries(path: Path, entries: Mapping[Key, Mapping[str, float | str]]) -> None:
    """An entry with the same four filters is updated where it stands; others are added."""
    raw = path.read_bytes() if path.exists() else b""
    if raw:
        try:
            read_config(path)  # it may have been edited during the measurement
        except UsageError as error:
            raise UsageError(f"{error}; nothing was written") from None
    sections = list(_sections(raw.decode("utf-8-sig").replace("\r\n", "\n")))
    filed = {
        Key(table["op"], table["check"], table["place"], dtype_name(table["dtype"])): table
        for section in sections
        for table in section.get("tolerance", ())
        if all(name in table for name in Key._fields)
    }
    added = []
    for key, fields in entries.items():
        values = {
            k: int(v) if isinstance(v, float) and v % 1 == 0 else v for k, v in fields.items()
        }
        entry = {"op": key.op, "place": key.place, "dtype": key.dtype, "check": key.check, **values}
        if key in filed:
            for term in (filed[key].keys() & TERMS) - values.keys():
                del filed[key][term]
            filed[key].update(values)
        elif isinstance(inline := sections[0].get("tolerance"), Array):
            inline.append(entry)
        else:
            added.append(tomlkit.dumps({"tolerance": [entry]}))
    text = "".join(map(tomlkit.dumps, sections))
    if added:
        text = "\n".join([text.rstrip("\n") + "\n", *added]).lstrip("\n")
    text = text.replace("\n", "\r\n" if b"\r\n" in raw else "\n")
    write_atomically(path, codecs.BOM_UTF8 * raw.startswith(codecs.BOM_UTF8) + text.encode())
