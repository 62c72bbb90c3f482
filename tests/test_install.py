"""The package as users get it: from a git URL and a wheel, outside the checkout."""

import os
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run(*words, ok=True, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run([*map(str, words)], **pipes, **options)
    assert (done.returncode == 0) == ok, done.stdout
    return done.stdout


def wheel_from_git():
    listing = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).exists(), listing.splitlines()):
        Path("source", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, Path("source", name))
    git = ("git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for step in ("init", "add .", "commit -m source"):
        run(*git, *step.split())
    url = f"git+{Path('source').resolve().as_uri()}"
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir=dist", url)
    return next(Path("dist").resolve().glob("*.whl"))


def environment_with(wheel):
    """A new venv. It sees this one's libraries, but not its editable opharness."""
    venv = Path("venv").resolve()
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = (sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--no-deps")
    run(*pip, wheel)
    packages = next(venv.glob("lib/*/site-packages"))
    (packages / "libraries.pth").write_text("\n".join(site.getsitepackages()))
    (venv / "bin/pytest").write_text('#!/bin/sh\nexec python -P -m pytest "$@"\n')
    (venv / "bin/pytest").chmod(0o755)
    clean = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return pip, {"env": clean | {"PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}"}}


def test_three_users_from_a_git_url():
    wheel = wheel_from_git()
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0].split("-")[0] for name in names} == {"opharness"}
    assert "opharness/py.typed" in names
    pip, inside = environment_with(wheel)
    Path("empty").mkdir()
    assert "venv" in run("python", "-c", "import opharness; print(opharness)", **inside)
    suite = run("opharness", "run", "--op-level=quick", "--op-type=relu", cwd="empty", **inside)
    assert "cpu: 1 of 1 ops passed" in suite and "xpu: 1 of 1 ops passed" in suite
    assert "onednn: unavailable" not in suite or os.uname().machine != "x86_64"

    Path("other/op_tests").mkdir(parents=True)
    Path("other/harness.py").write_text("MINE = True")
    Path("other/op_tests/__init__.py").touch()
    Path("other/op_tests/test_a.py").write_text("import harness\ndef test(): assert harness.MINE")
    assert "1 passed" in run("pytest", cwd="other", **inside)

    shutil.copytree(ROOT / "examples", "examples")
    assert "3 passed" in run("pytest", cwd="examples/kernel_author", **inside)
    assert "18 passed" in run("pytest", "--place=cpu", cwd="examples/from_paddle", **inside)
    log = run("./bring_up.sh", cwd="examples/chip_vendor", **inside)
    assert "passed (composite)" in log and "REFUSED" in log and "1 known failure" in log

    run("opharness", "new-place", "my_chip", **inside)
    run(*pip, "./my_chip")
    assert "1 passed" in run("pytest", cwd="my_chip", **inside)
    options = ("--place=my_chip", "--op-type=add,exp", "--op-level=quick", "-n0")
    assert "my_chip: 1 of 2 ops passed" in run("opharness", "run", *options, cwd="empty", **inside)
    assert "named 'cpu' already" in run("opharness", "new-place", "cpu", ok=False, **inside)
