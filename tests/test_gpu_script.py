"""Each part of `ci/gpu.sh`, on the CPU."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent.parent / "ci" / "gpu.sh"


def run_script(tmp_path, hidden_modules, *arguments):
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({hidden_modules!r}))"
    )
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")} | {
        "PYTHON": sys.executable,
        "PYTHONPATH": str(tmp_path),
        "DEVICE": "cpu",
        "WORKERS": "0",
        "REPORT": str(tmp_path),
    }
    return subprocess.run([SCRIPT, *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("part", "library", "options", "place_count"),
    [
        ("cuda", "cupy", "--op-type=relu", 1),
        ("torch", "torch", "--op-type=relu", 1),
        ("jax", "jax", "--op-type=relu", 1),
        (
            "production",
            "liger_kernel",
            "--op-type=softmax,matmul,attention --op-level=quick --op-case=*/0-[0-9] -k output",
            3,
        ),
    ],
)
def test_a_part_passes_and_writes_its_report(tmp_path, part, library, options, place_count):
    if not find_spec(library):
        pytest.skip(f"needs {library}")
    arguments = (part, "--op-dtype=float32", *options.split())
    process = run_script(tmp_path, ["tomlkit", "pybind11"], *arguments)
    assert process.returncode == 0, process.stdout + process.stderr
    results = json.loads((tmp_path / part / "results.json").read_text())["results"]
    assert len({r["place"] for r in results if r["status"] == "passed"}) == place_count


def test_a_failed_part_is_named(tmp_path):
    process = run_script(tmp_path, ["torch"], "torch", "--op-type=relu")
    assert process.returncode == 1 and "FAILED: torch" in process.stderr


def test_missing_packages_are_named(tmp_path):
    process = run_script(tmp_path, ["ml_dtypes", "scipy"])
    assert process.returncode == 1 and "lacks ml_dtypes, scipy" in process.stderr
