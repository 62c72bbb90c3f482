"""Compiling the `.cu` files, and launching their kernels."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

MOST_THREADS = 256
MOST_BLOCKS = 4096
REALS = {"float32": "float", "float64": "double"}


def source(file: str, dtype: str) -> str:
    """The whole text to compile: one file, for one type of `real`."""
    texts = (Path(__file__).with_name(f"{name}.cu").read_text() for name in ("common", file))
    settings = f"typedef {REALS[dtype]} real;\n#define MOST_THREADS {MOST_THREADS}\n"
    return settings + "".join(texts)


@cache
def _kernel(cupy: Any, name: str, dtype: str) -> Any:
    file, function = name.split(".")
    return cupy.RawKernel(source(file, dtype), function)


def launch(cupy: Any, name: str, dtype: Any, lanes: int, length: int, *arguments: Any) -> None:
    """Run `file.function` with a block for each lane, on the current stream.

    Arrays must be contiguous. An int is passed as `long long`, and a float as `real`.
    """
    real = np.dtype(dtype)
    scalars: dict[type, Any] = {int: np.int64, bool: np.int64, float: real.type}
    typed = tuple(scalars[type(x)](x) if type(x) in scalars else x for x in arguments)
    threads = min(1 << (length // 8).bit_length(), MOST_THREADS)
    if lanes:
        _kernel(cupy, name, real.name)((min(lanes, MOST_BLOCKS),), (threads,), typed)
