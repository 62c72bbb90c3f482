"""The table of kernels. Each takes its op's inputs and attributes, and fills `out`."""

from collections.abc import Callable
from typing import Any

FLOATS = ("float32", "bfloat16")
BYTES = ("int8", "uint8")
EVERY = (*FLOATS, *BYTES)
"""An allow-list: oneDNN also accepts some float64 and int32 work, and then gets it wrong."""

KERNELS: dict[tuple[str, str], Callable[..., Any]] = {}


def kernel[F: Callable[..., Any]](*ops: str, dtypes: tuple[str, ...] = FLOATS) -> Callable[[F], F]:
    def add(function: F) -> F:
        KERNELS.update({(op, dtype): function for op in ops for dtype in dtypes})
        return function

    return add
