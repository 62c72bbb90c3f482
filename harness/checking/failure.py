"""The report of a failing case: its message, its smallest form, and a picture of its errors."""

import textwrap
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from opharness.case import Case
from opharness.checking.evidence import about_cause, about_errors, about_rounding
from opharness.checking.judge import Mismatch
from opharness.checking.launch import Wrong
from opharness.checking.shrink import Shrinker
from opharness.checking.trial import Subject
from opharness.declare import Op
from opharness.results import COMPOSITE, Key

PICTURE = (24, 64)
"""The most rows and columns in a picture."""


def heading(key: Key, op: Op) -> str:
    how = f" ({key.check})" if key.check in COMPOSITE else ""
    return f"{op.name}{how} on {key.place}, {key.dtype}"


def failure_text(head: str, lines: Iterable[str]) -> str:
    return "\n".join([head, *(textwrap.indent(line, "  ") for line in lines)])


def described(
    subject: Subject, case: Case, wrong: Wrong, save: Callable[[Case], Path] | None
) -> dict[str, Any]:
    """The fields of a failed `Result`. With `save`, the case is shrunk and saved."""
    head = f"{heading(subject.key, case.op)} failed on case {case.id}"
    with np.errstate(all="ignore"):
        evidence = [*wrong.notes, *about_errors(wrong, case)]
    lines, path, smallest = [wrong.message], "", case
    if subject.kernel.place.broken():
        evidence.append("this process can no longer use the device")
    elif save:
        shrinker = Shrinker(subject, case, wrong)
        if not any("rounding" in line for line in evidence):
            evidence += about_rounding(shrinker)
        shrinker.run()
        smallest = shrinker.case
        if not shrinker.wrong.notes and smallest is not case:
            evidence = [note for note in evidence if note not in wrong.notes]
        evidence += about_cause(shrinker)
        if smallest is not case:
            lines.append(f"smallest failing case: {smallest.id}")
            lines.append(textwrap.indent("\n".join(_shown(smallest, shrinker.wrong)), "  "))
    try:
        path = str(save(smallest)) if save else ""
    except OSError as error:
        lines.append(f"the case could not be saved: {error}")
    lines += [f"note: {note}" for note in [case.op.caveats.get(case.op.name)] if note]
    if evidence:
        lines.insert(1, f"evidence: {'; '.join(dict.fromkeys(evidence))}")
    picture = _picture(wrong.detail) if isinstance(wrong.detail, Mismatch) else {}
    return {
        "status": "crashed" if wrong.kind == "crash" else "failed",
        "message": failure_text(head, lines),
        "case": case.id,
        "saved": path,
        "picture": picture,
    }


def _shown(case: Case, wrong: Wrong) -> Iterator[str]:
    for label, array in case.arrays.items():
        if array.size <= 24:
            yield f"{label} = {' '.join(np.array2string(array, separator=', ').split())}"
    yield from (line for line in wrong.message.splitlines() if not line.startswith("tolerance"))


def _picture(mismatch: Mismatch) -> dict[str, Any]:
    """The output as a matrix of its last axis, in blocks. A digit is a block's worst error:
    0 within the tolerance, and then one more for each factor of ten beyond it.
    """
    shape = mismatch.actual.shape
    blocks = mismatch.ratios.reshape(-1, shape[-1] if shape else 1)
    for axis, most in enumerate(PICTURE):
        n = blocks.shape[axis]
        blocks = np.maximum.reduceat(blocks, np.arange(min(n, most)) * n // min(n, most), axis)
    digits = np.ceil(np.log10(blocks.clip(1, 1e9))).astype(int)
    rows = ["".join(map(str, row)) for row in digits]
    return {"output": mismatch.label, "shape": list(shape), "rows": rows}
