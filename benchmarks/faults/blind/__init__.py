"""Faults written by a model that had not seen the case generators. Importing files them."""

from benchmarks.faults.blind import elementwise, indexing, linear, norms, reductions, scans

__all__ = ["elementwise", "indexing", "linear", "norms", "reductions", "scans"]
