"""Faults in the op families that `seen` leaves out. Importing this package files them."""

from benchmarks.faults.families import (
    elementwise,
    indexing,
    movement,
    network,
    quantised,
    sampling,
    windows,
)

__all__ = ["elementwise", "indexing", "movement", "network", "quantised", "sampling", "windows"]
