"""The sizes of a model's dynamic dimensions: chosen by name, from an input's array, or default."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opharness.dtypes import Array
from opharness.errors import UsageError, unknown

BATCH, LENGTH = 2, 32
"""The size of a dynamic dimension that is not set: on an input's first axis, and on another."""
Axes = Sequence[int | str | None]
"""An input's dimensions in the file: each a size, a name or neither."""


def input_shapes(
    declared: Mapping[str, Axes | None], chosen: Mapping[str, int], samples: Mapping[str, Array]
) -> tuple[dict[str, list[int]], dict[str, int]]:
    """Each input's shape, and each dynamic dimension's size.

    Where samples disagree on a dimension, each keeps its own shape and the first sets the size.
    """
    shapes = {name: _named(name, axes, samples) for name, axes in declared.items()}
    _check_chosen(chosen, {n for shape in shapes.values() for n in shape if isinstance(n, str)})
    dims = dict(chosen)
    for name in filter(samples.__contains__, declared):
        wanted, shape = [chosen.get(n, n) for n in shapes[name]], list(samples[name].shape)
        fits = all(isinstance(n, str) or n == size for n, size in zip(wanted, shape))
        if len(wanted) != len(shape) or not fits:
            listed = ", ".join(map(str, wanted))
            raise UsageError(f"the input {name!r} has shape [{listed}], not {shape}")
        for n, size in zip(wanted, shape):
            if isinstance(n, str):
                dims.setdefault(n, size)
        shapes[name] = shape
    for name, axes in shapes.items():
        shapes[name] = [_size(n, axis, dims) for axis, n in enumerate(axes)]
    return shapes, dims


def _named(name: str, axes: Axes | None, samples: Mapping[str, Array]) -> list[Any]:
    """With a name for each dimension that has neither that nor a size."""
    if axes is None:
        if name not in samples:
            raise UsageError(f"the file gives no shape for the input {name!r}; give an array")
        axes = [None] * samples[name].ndim
    return [(f"{name}.{i}" if i else "batch") if n is None else n for i, n in enumerate(axes)]


def _check_chosen(chosen: Mapping[str, Any], dynamic: set[str]) -> None:
    for name, size in chosen.items():
        if name not in dynamic:
            raise unknown("dynamic dimension", name, dynamic)
        if not isinstance(size, (int, np.integer)) or size < 0:
            raise UsageError(f"the dimension {name} must be a whole number, not {size!r}")


def _size(dim: int | str, axis: int, dims: dict[str, int]) -> int:
    """A dimension that `dims` lacks is added to it."""
    if not isinstance(dim, str) or dim.isdigit():
        return int(dim)
    if dim not in dims and "+" in dim:  # as in "past_length + length"
        dims[dim] = sum(_size(term.strip(), axis, dims) for term in dim.split("+"))
    return int(dims.setdefault(dim, LENGTH if axis else BATCH))
