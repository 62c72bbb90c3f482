"""Builds the oneDNN binding. All else is in pyproject.toml.

OPHARNESS_ONEDNN chooses the library: unset for the one among the build requirements, the prefix
of another installation, or `none`. If the build fails, the rest of the package still installs,
and a note beside the place tells it why it is unavailable.
"""

import os
import platform
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SETTING = "OPHARNESS_ONEDNN"
LIBRARY = "libdnnl-opharness.so"
"""A SONAME of our own, since paddlepaddle loads another libdnnl.so.3."""
LICENCES, NOTE = "licences", "unbuilt.txt"


def find_prefix() -> Path:
    if chosen := os.environ.get(SETTING):
        if chosen == "none":
            raise RuntimeError(f"{SETTING}=none was set")
        return Path(chosen).expanduser().resolve()
    try:
        files = metadata.files("onednn-devel-cpu-gomp") or []
    except metadata.PackageNotFoundError:
        files = []
    for file in files:
        if file.match("include/dnnl.h"):
            return Path(file.locate()).resolve().parents[1]
    raise RuntimeError(
        f"onednn-devel-cpu-gomp was not among the build tools on {sys.platform} "
        f"{platform.machine()}, and {SETTING} names no other oneDNN"
    )


def bundle(prefix: Path, folder: Path) -> None:
    """Copy the library and its licence files into the package."""
    found = [*prefix.glob("lib*/libdnnl.so.3"), *prefix.glob("lib/*/libdnnl.so.3")]
    if not found or not (prefix / "include/oneapi/dnnl/dnnl.h").exists():
        raise RuntimeError(f"{prefix} does not hold oneDNN 3 with its headers")
    tools = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    if (patchelf := shutil.which("patchelf", path=tools)) is None:
        raise RuntimeError("patchelf is not installed")
    shutil.copy(found[0], folder / LIBRARY)
    subprocess.run([patchelf, "--set-soname", LIBRARY, folder / LIBRARY], check=True)
    if os.environ.get(SETTING):  # it may need its neighbours, such as an OpenMP runtime
        subprocess.run([patchelf, "--set-rpath", found[0].parent, folder / LIBRARY], check=True)
    (folder / LICENCES).mkdir()
    for name in ("LICENSE", "THIRD-PARTY-PROGRAMS", "copyright"):
        for file in prefix.glob(f"share/doc/*dnn*/{name}"):
            shutil.copy(file, folder / LICENCES)


def products(binding: Path) -> list[Path]:
    return [binding, *(binding.with_name(name) for name in (LIBRARY, LICENCES, NOTE))]


def remove_products(binding: Path) -> None:
    for path in products(binding):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


class BuildBinding(build_ext):
    def build_extension(self, ext: Extension) -> None:
        binding = self.built = Path(self.get_ext_fullpath(ext.name))
        binding.parent.mkdir(parents=True, exist_ok=True)
        remove_products(binding)
        try:
            prefix = find_prefix()
            import pybind11

            bundle(prefix, binding.parent)
            ext.include_dirs = [pybind11.get_include(), str(prefix / "include")]
            ext.library_dirs = [str(binding.parent)]
            super().build_extension(ext)
        except Exception as error:
            remove_products(binding)
            binding.with_name(NOTE).write_text(" ".join(str(error).split()))
            self.warn(f"the onednn place will be unavailable: {error}")

    def copy_extensions_to_source(self) -> None:
        """For an editable install."""
        binding = Path(self.get_ext_fullpath(self.extensions[0].name))
        remove_products(binding)
        for source, target in zip(products(self.built), products(binding)):
            if source.exists():
                shutil.move(source, target)


setup(
    ext_modules=[
        Extension(
            "opharness.devices.onednn._binding",
            ["devices/onednn/binding.cpp"],
            libraries=[f":{LIBRARY}"],
            # The time goes into oneDNN, so optimising the binding would only slow the install.
            extra_compile_args=["-std=c++17", "-O0", "-g0", "-fvisibility=hidden"],
            extra_link_args=["-s", "-Wl,-rpath,$ORIGIN"],
            optional=True,
        )
    ],
    cmdclass={"build_ext": BuildBinding},
)
