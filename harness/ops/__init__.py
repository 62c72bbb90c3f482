"""The op catalogue, one module for each family. `ops.softmax` is the op of that name."""

from functools import cache
from importlib import import_module
from typing import Any

from opharness.declare import CATALOGUE, Op

FAMILIES = (
    "unary", "activation", "binary", "reduction", "scan", "shape", "pieces", "casting", "index",
    "sorting", "products", "windows", "convolution", "pooling", "resize", "row_norms", "norm",
    "batch", "loss", "transformer", "sampling", "quantised",
)  # fmt: skip
PRIMITIVES = (
    "add", "subtract", "multiply", "divide", "maximum", "minimum", "less", "equal", "where",
    "exp", "expm1", "log", "log1p", "sqrt", "tanh", "erf", "isfinite", "sum", "max", "matmul",
    "cast", "reshape", "transpose", "expand", "slice", "concat",
    "gather", "take_along_axis", "scatter_add", "unfold", "fold", "uniform",
)  # fmt: skip
"""What the composite ops, and their gradients, decompose into."""


def _op_named(name: str) -> Any:
    if not name.startswith("_") and name in catalogue():
        globals()[name] = CATALOGUE[name]
        return CATALOGUE[name]
    raise AttributeError(f"the catalogue has no op {name!r}")


@cache
def catalogue() -> dict[str, Op]:
    """Every op, by name."""
    for family in FAMILIES:
        import_module(f"{__name__}.{family}")
    return CATALOGUE


__getattr__ = _op_named  # as a `def`, mypy may read it too late in an import cycle
