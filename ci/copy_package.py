"""Copy the package into a directory for PYTHONPATH, on a machine where pip cannot build it."""

import shutil
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
REQUIRED_MODULES = ("numpy", "ml_dtypes", "scipy", "pytest", "xdist", "pytest_timeout")


def copy_package(site_directory: Path) -> None:
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for package, source in settings["tool"]["setuptools"]["package-dir"].items():
        shutil.copytree(ROOT / source, site_directory.joinpath(*package.split(".")))
    # pytest finds the plugin in this metadata, and the harness its places.
    project = settings["project"]
    metadata_directory = site_directory / f"opharness-{project['version']}.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: opharness\nVersion: {project['version']}\n"
    )
    lines = []
    for group, entry_points in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entry_points.items())]
    (metadata_directory / "entry_points.txt").write_text("\n".join(lines))


if __name__ == "__main__":
    if sys.version_info < (3, 12):  # noqa: UP036 - nothing has checked `requires-python`
        sys.exit(f"{sys.executable} is older than Python 3.12; set PYTHON")
    if missing := [name for name in REQUIRED_MODULES if not find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}")
    copy_package(Path(sys.argv[1]))
