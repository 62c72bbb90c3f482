import json
import os
import subprocess
import sys
import textwrap

import pytest
import scipy.special  # noqa: F401 - pytester would unload what a run is the first to import

import opharness.reports.files
import opharness.testing.items  # noqa: F401
from opharness.places import open_places

open_places([])


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """Saved cases land here, and no `opharness.toml` of the checkout is found."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command():
    """Runs `opharness ...` in a process of its own. Its output is both streams together."""

    def run(*words, **options):
        line = [sys.executable, "-m", "opharness", *map(str, words)]
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.run(line, text=True, env=environment, **pipes, **options)

    return run


@pytest.fixture
def run_tests(pytester):
    """Runs pytest on one test file; the result has the report's records as `.records`."""

    def run(source, *options, place="cpu"):
        header = "import numpy as np, opharness, pytest\nfrom opharness import OpTest\n"
        header += "from opharness.devices.cpu import Cpu\n"
        pytester.makepyfile(test_it=header + textwrap.dedent(source))
        pytester.syspathinsert()
        options += ("--place", place) if place else ()
        result = pytester.runpytest_inprocess(
            "--op-level=quick", "--op-report=report", "-p", "no:cacheprovider", *options
        )
        path = pytester.path / "report" / "results.json"
        result.records = json.loads(path.read_text())["results"] if path.exists() else None
        result.text = "\n".join([*result.outlines, *result.errlines])
        return result

    return run
