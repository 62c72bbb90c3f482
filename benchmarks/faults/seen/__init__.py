"""The faults that case generation may be tuned against. Importing this package files them."""

from benchmarks.faults.seen import (
    activations,
    batch_norm,
    binary,
    indexing,
    linear,
    norms,
    reduction_grads,
    reductions,
    scans,
)

__all__ = [
    "activations",
    "batch_norm",
    "binary",
    "indexing",
    "linear",
    "norms",
    "reduction_grads",
    "reductions",
    "scans",
]
