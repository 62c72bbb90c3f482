"""Narrow faults, each on one dispatch path of the sort that tuned kernels have."""

from benchmarks.faults.tuned import (
    batch_norm,
    elementwise,
    extrema,
    indexing,
    linear,
    norms,
    reductions,
    scans,
)

__all__ = [
    "batch_norm",
    "elementwise",
    "extrema",
    "indexing",
    "linear",
    "norms",
    "reductions",
    "scans",
]
