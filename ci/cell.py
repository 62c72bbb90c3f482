"""Run one cell of the CI matrix in a virtual environment of its own, or list the jobs."""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent


def read_toml(path: str) -> dict[str, Any]:
    return tomllib.loads((ROOT / path).read_text(encoding="utf-8-sig"))


def read_cells() -> dict[str, dict[str, Any]]:
    matrix = read_toml("ci/matrix.toml")
    return {name: matrix["defaults"] | cell for name, cell in matrix["cells"].items()}


def list_jobs(runner_labels: list[str]) -> list[dict[str, Any]]:
    """A self-hosted cell is listed only if `runner_labels` has its label."""
    return [
        {
            "cell": name,
            "shard": shard + 1,
            "python": cell["python"],
            "conda": bool(cell["onednn"]),
            "runner": ["self-hosted", label] if label else ["ubuntu-latest"],
        }
        for name, cell in read_cells().items()
        if (label := cell["self_hosted"]) in ("", *runner_labels)
        for shard in range(cell["shards"])
    ]


def pin_lower_bounds(extras: list[str]) -> list[str]:
    project = read_toml("pyproject.toml")["project"]
    optional = (line for extra in extras for line in project["optional-dependencies"][extra])
    return sorted({line.replace(">=", "==") for line in (*project["dependencies"], *optional)})


def build_environment(name: str) -> dict[str, str]:
    cell = read_cells()[name]
    variables = {"PYENV_VERSION": cell["python"]}  # pyenv hides the versions that are not selected
    if cell["onednn"]:
        prefix = ROOT / "build" / "conda" / name
        # conda-forge's oneDNN needs a newer libstdc++ than the one that NumPy would load first.
        variables |= {"OPHARNESS_ONEDNN": str(prefix), "LD_LIBRARY_PATH": str(prefix / "lib")}
    return variables


def build_commands(name: str, shard: int | None, options: list[str]) -> list[list[str]]:
    cell, venv = read_cells()[name], f"build/venvs/{name}"
    package = f".[{','.join(cell['extras'])}]" if cell["extras"] else "."
    versions = pin_lower_bounds(cell["extras"]) if cell["oldest"] else ["-c", "ci/constraints.txt"]
    install = ["install", "--quiet", "--only-binary=:all:", package, *cell["install"], *versions]
    run = [f"--place={','.join(cell['places'])}", *cell["options"]]
    if shard and cell["shards"] > 1:  # only a whole run fails on a place that checked nothing
        run.append(f"--op-shard={shard}/{cell['shards']}")
    report = f"build/reports/{name}-{shard or 'all'}"
    run += [f"--op-report={report}", f"--junitxml={report}/junit.xml", *options]
    commands = [[f"python{cell['python']}", "-m", "venv", "--clear", venv]]
    if cell["onednn"]:
        create = ["create", "--yes", "--quiet", f"--prefix={ROOT}/build/conda/{name}"]
        commands += [["micromamba", *create, "--channel=conda-forge", f"onednn={cell['onednn']}"]]
    commands += [[f"{venv}/bin/pip", *install]]
    if cell["tests"] and shard in (None, 1):
        pytest_options = ["-q", "-rfEs", "--no-fold-skipped", "-n", "auto", "--dist=worksteal"]
        commands += [[f"{venv}/bin/pytest", *pytest_options, *cell["tests"]]]
    return [*commands, [f"{venv}/bin/opharness", "run", *run]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the run.")
    cells = read_cells()
    parser.add_argument("cell", nargs="?", choices=cells, help="without one, the jobs as JSON")
    parser.add_argument("--shard", type=int, help="by default the whole cell")
    parser.add_argument("--runners", default="", help="self-hosted labels to list jobs for: a,b")
    arguments, options = parser.parse_known_args()
    if arguments.cell is None:
        labels = arguments.runners.replace(",", " ").split()
        valid = {cell["self_hosted"] for cell in cells.values()} - {""}
        if not valid.issuperset(labels):
            parser.error(f"--runners takes {', '.join(sorted(valid))}, not {arguments.runners!r}")
        print(json.dumps(list_jobs(labels)))
        return 0
    shard_count = cells[arguments.cell]["shards"]
    if arguments.shard is not None and not 1 <= arguments.shard <= shard_count:
        parser.error(f"--shard is from 1 to {shard_count} in this cell")
    commands = build_commands(arguments.cell, arguments.shard, options)
    for program in (command[0] for command in commands if "/" not in command[0]):
        if not shutil.which(program):
            parser.error(f"this cell needs {program} on the PATH")
    environment = os.environ | build_environment(arguments.cell)
    for command in commands:
        print("+", shlex.join(command), flush=True)
        if status := subprocess.call(command, cwd=ROOT, env=environment):
            return status
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
