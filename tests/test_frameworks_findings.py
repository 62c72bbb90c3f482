"""The frameworks' bugs: generated cases find them, and each example in the manual is true."""

import math
import platform
import re
from pathlib import Path

import numpy as np
import pytest
from packaging.version import Version

from opharness.checking.check import Job, run_check
from opharness.place import active
from opharness.places import require_place
from opharness.registry import find_op

PAGE = (Path(__file__).parent.parent / "docs/findings.md").read_text()
SECTIONS = {
    name: (Version(release), text)
    for name, release, text in re.findall(r"(?ms)^## (\w+) ([\d.]+)\n(.*?)(?=^## |\Z)", PAGE)
}
ROWS = [
    pytest.param(name, *row, id=f"{name}-{number}")
    for name, (_, text) in SECTIONS.items()
    for number, row in enumerate(
        re.findall(r"(?m)^\|([^|]+)\| `(.+?)` \| (.+?) \| `(.+?)` \|$", text)
    )
    if row[2].startswith(("`", "raises"))
]


def open_documented_place(name):
    """A later release is not skipped, so that a test fails once a release has the fix."""
    release, _ = SECTIONS[name]
    pytest.importorskip(name, minversion=str(release))
    if platform.machine() != "x86_64":
        pytest.skip("the examples were reduced on x86-64")
    return require_place(name)


@pytest.mark.parametrize(
    ("name", "op", "dtype", "symptom"),
    [
        ("paddle", "log_softmax", "float32", r"= -6[45][\d.]*, reference"),
        ("torch", "fmod", "float32", r"= nan, reference -?\d"),
        ("onnxruntime", "max", "float32", r"= -?\d.*, reference nan"),
        ("jax", "conv2d", "float64", r"= nan, reference (?!nan)"),
    ],
)
def test_generated_cases_find_a_live_bug(name, op, dtype, symptom):
    place = open_documented_place(name)
    job = Job(find_op(op), dtype, place, folder=None)
    known, place.known_failures = job.known_failures(job.key), ()
    cases = []
    with active(place):
        result = run_check(job, (cases.append(c) or c for c in job.generated("default", 0)))
    assert result.status == "failed" and re.search(symptom, result.message), result.message
    assert any(entry.covers(cases[-1]) for entry in known)


def test_every_place_has_its_examples():
    assert {row.values[0] for row in ROWS} == {"torch", "jax", "paddle", "onnxruntime"}


@pytest.mark.parametrize(("name", "title", "example", "gives", "right"), ROWS)
def test_an_example_gives_what_the_manual_says(name, title, example, gives, right):
    library = open_documented_place(name).library
    if "AVX-512" in title and not library.cpu._is_avx512_bf16_supported():
        pytest.skip("needs AVX-512 with its bfloat16 instructions")
    names = {"np": np, "inf": math.inf, "nan": math.nan}
    exec(re.search(r"(?ms)^```py\n(.*?)^```", SECTIONS[name][1])[1], names)
    if gives.startswith("raises"):
        with pytest.raises(Exception, match=gives.split("`")[1]):
            eval(example, names)
        return
    value, stated, due = (eval(text.strip("`"), names) for text in (example, gives, right))
    value = value.tolist() if hasattr(value, "tolist") else value
    assert value == pytest.approx(stated, rel=1e-3, abs=0, nan_ok=True)
    assert not abs(value - due) <= abs(value - stated)
