"""The manual's samples run, its links lead somewhere, and what is generated is current."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from opharness.cli import main
from opharness.config import load_config
from opharness.places import parse_spec, registered

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_a_pages_python_runs(page, pytester):
    source = "\n\n".join(blocks(page, "python"))
    pytester.makepyfile(test_page=f"{source}\n\ndef test_it_ran():\n    pass")
    options = ["--place=cpu", "--op-level=quick"] if "OpTest" in source else []
    assert pytester.runpytest_subprocess(*options).ret == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_settings_load_and_its_links_lead_somewhere(page):
    for text in (text for text in blocks(page, "toml") if "[[" in text):
        Path("opharness.toml").write_text(text)
        load_config(Path.cwd()).check_op_names()
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()
    ] == []


def test_the_op_page_is_current():
    page = runpy.run_path(str(ROOT / "docs/make_ops.py"))["page"]()
    assert page == (ROOT / "docs/ops.md").read_text(), "run python docs/make_ops.py"


def test_the_matrix_has_a_cell_for_every_place():
    script = runpy.run_path(str(ROOT / "ci/cell.py"))
    cells = script["read_cells"]().values()
    assert {parse_spec(spec)[0] for cell in cells for spec in cell["places"]} == {*registered()}
    assert "--op-shard=2/2" in script["build_commands"]("cpu", 2, [])[-1]
    assert len(script["list_jobs"](["gpu", "avx512"])) == sum(cell["shards"] for cell in cells)


@pytest.mark.parametrize(
    ("runners", "expected"), [("", set()), ("gpu", {"gpu"}), ("gpu, avx512", {"gpu", "avx512"})]
)
def test_self_hosted_cells_are_opt_in(runners, expected):
    command = [sys.executable, ROOT / "ci/cell.py", "--runners", runners]
    jobs = json.loads(subprocess.check_output(command))
    assert {job["runner"][-1] for job in jobs} == {"ubuntu-latest", *expected}


def test_the_oldest_cell_installs_the_lower_bounds():
    install = runpy.run_path(str(ROOT / "ci/cell.py"))["build_commands"]("oldest", None, [])[1]
    pins = dict(word.split("==") for word in install if "==" in word)
    assert {"numpy", "torch", "jax", "onnx", "onnxruntime"} <= pins.keys()
    project = (ROOT / "pyproject.toml").read_text()
    assert all(f'"{name}>={version}"' in project for name, version in pins.items())


def test_places_and_ops_are_listed(capsys):
    assert main(["places"]) == 0 and main(["ops", "--place", "cpu"]) == 0
    text = capsys.readouterr().out
    assert re.search(r"(?m)^cpu +available +numpy", text) and "when named" in text
    assert re.search(r"(?m)^softmax +f64\* f32\* f16\* bf16\*$", text)
