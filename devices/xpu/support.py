"""Support tables: which ops a chip has, in which dtypes."""

import tomllib
from pathlib import Path

from opharness.dtypes import dtype_name
from opharness.errors import UsageError, one_line

TABLES = {
    generation: Path(__file__).with_name(f"generation{generation}.toml") for generation in (1, 2)
}


def read_table(path: Path) -> dict[str, tuple[str, ...]]:
    """Each op's dtypes. An entry also promises the op's backward kernel, in its float dtypes."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read the support table {path}: {one_line(error)}") from None
    for op, dtypes in table.items():
        if not (isinstance(dtypes, list) and all(isinstance(name, str) for name in dtypes)):
            raise UsageError(f"{path}: {op} must be a list of dtypes, not {dtypes!r}")
    return {op: tuple(map(dtype_name, dtypes)) for op, dtypes in table.items()}
