"""Faults written without sight of the harness, to measure its first-try catch rate."""

from benchmarks.faults.unseen import (
    broad_reductions,
    elementwise,
    indexing,
    linear,
    norms,
    reductions,
    scans,
)

__all__ = ["broad_reductions", "elementwise", "indexing", "linear", "norms", "reductions", "scans"]
