"""Model-written faults, planted without sight of the harness. Importing this files them."""

from benchmarks.faults.held_out import broad, layer_paths, pointwise_paths, row_paths

__all__ = ["broad", "layer_paths", "pointwise_paths", "row_paths"]
