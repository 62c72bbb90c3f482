"""Kernels for every op, written once over an array namespace: NumPy or CuPy.

They share no code with the references. Each computes in float32, or float64, and rounds once.
"""

from opharness.devices.array_kernels import (  # noqa: F401 - each module fills the table
    elementwise,
    indexing,
    movement,
    network,
    norms,
    products,
    quantised,
    reductions,
    resampling,
    sampling,
    windows,
)
from opharness.devices.array_kernels.table import Namespace, register_all

__all__ = ["Namespace", "register_all"]
