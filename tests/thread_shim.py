"""Builds CUDA C for the host with `thread_shim.h`, and launches it on NumPy's memory."""

import ctypes
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

ERRORS = {1: "the arguments do not have the parameters' types", 2: "threads missed a barrier"}
_ENTRY = """
extern "C" int launch_{0}(unsigned grid, unsigned block, const char* codes, void** args) {{
  return shim::launch({0}, grid, block, codes, args);
}}"""


def kernel_names(source):
    return re.findall(r'^(?:KERNEL|extern "C" __global__ void) (\w+)\(', source, re.MULTILINE)


@cache
def _library(source):
    header = Path(__file__).with_suffix(".h")
    text = source + "".join(map(_ENTRY.format, kernel_names(source)))
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/kernels.so"
        flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-Wl,-Bsymbolic"]
        command = ["g++", *flags, "-include", header, "-xc++", "-", "-o", built]
        subprocess.run(command, input=text, text=True, check=True)
        return ctypes.CDLL(built)


def launch(source, name, grid, block, arguments):
    """An argument is a NumPy array, passed by address, or a NumPy scalar."""
    codes, cells = "", []
    for x in arguments:
        pointer = isinstance(x, np.ndarray)
        codes += x.dtype.char.upper() if pointer else x.dtype.char
        cells.append(np.array(x.ctypes.data, np.uintp) if pointer else np.array(x))
    addresses = (ctypes.c_void_p * len(cells))(*(cell.ctypes.data for cell in cells))
    outcome = getattr(_library(source), f"launch_{name}")(grid, block, codes.encode(), addresses)
    if outcome:
        raise RuntimeError(f"{name}: {ERRORS[outcome]}")
