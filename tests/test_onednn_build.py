"""Where the binding cannot be built, the rest of the package still is, and the place says why."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BUILT = shutil.ignore_patterns("*.so", "licences", "unbuilt.txt", "__pycache__")


@pytest.mark.skipif(not find_spec("setuptools"), reason="needs setuptools")
@pytest.mark.parametrize(
    ("setting", "reason"),
    [("none", "OPHARNESS_ONEDNN=none was set"), ("harness", "does not hold oneDNN 3|pybind11")],
)
def test_the_place_gives_the_reason(tmp_path, setting, reason):
    for name in ("harness", "devices", "op_tests"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=BUILT)
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    build = [sys.executable, "setup.py", "--quiet", "build", "--build-lib", "site"]
    subprocess.run(build, cwd=tmp_path, env=os.environ | {"OPHARNESS_ONEDNN": setting}, check=True)
    script = f"""
import re
from opharness.places import open_place
assert re.search({reason!r}, open_place("onednn").reason)
assert open_place("cpu").find_kernel("relu", "float32")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path / "site", check=True)
