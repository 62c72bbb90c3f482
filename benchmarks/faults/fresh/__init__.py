"""A further set of faults written without sight of the harness, for its first-try catch rate."""

from benchmarks.faults.fresh import (
    batch_norms,
    elementwise,
    elementwise_grads,
    indexing,
    linear,
    norms,
    reduction_grads,
    reductions,
    scans,
    selections,
)

__all__ = [
    "batch_norms",
    "elementwise",
    "elementwise_grads",
    "indexing",
    "linear",
    "norms",
    "reduction_grads",
    "reductions",
    "scans",
    "selections",
]
