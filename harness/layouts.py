"""Memory layouts: where the elements of a tensor lie in its buffer."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from opharness.dtypes import Array

Layout = str | tuple[int, ...]
"""A name below, or strides in elements."""
Shape = tuple[int, ...]

NAMES = (
    "transposed",
    "misaligned",
    "sliced",
    "strided",
    "channels_last",
    "reversed_axes",
    "time_major",
    "spaced",
)
BY_VALUES = ("broadcast", "shared")
"""Layouts that only some values allow. A `shared` input is the very tensor of an earlier one."""


@lru_cache(4096)
def layouts_for(shape: Shape) -> list[str]:
    """The named layouts that differ from the contiguous one, and from each other, at this shape."""
    if 0 in shape:
        return []

    def seen_as(name: str) -> tuple[int, ...]:
        strides, offset = _named(name, shape)
        return (*(stride for stride, n in zip(strides, shape) if n > 1), offset)

    found = {seen_as("contiguous"): "contiguous"}
    for name in NAMES:
        found.setdefault(seen_as(name), name)
    return list(found.values())[1:]


def _dense(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Strides without gaps, with the axes stored in this order."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


@lru_cache(256)
def _named(name: str, shape: Shape) -> tuple[tuple[int, ...], int]:
    axes = list(range(len(shape)))
    if name == "transposed":
        axes[-2:] = axes[-2:][::-1]
    elif name == "channels_last":
        axes[1:] = axes[2:] + axes[1:2]
    elif name == "time_major":  # (time, batch, width) or (batch, time, heads, width), permuted
        axes[-3:-1] = axes[-3:-1][::-1]
    elif name == "reversed_axes":
        axes.reverse()
    elif name == "sliced":  # a corner of a larger tensor; rows stay contiguous
        return _dense([n + 1 for n in shape[:-1]] + [n + 3 for n in shape[-1:]], axes), 0
    elif name == "spaced" and shape:  # dense samples, as aligned as ever, with gaps between them
        first, *rest = _dense(shape, axes)
        return (first + 64, *rest), 0
    elif name == "strided":
        return tuple(2 * stride for stride in _dense(shape, axes)), 0
    return _dense(shape, axes), int(name == "misaligned")


def geometry(layout: Layout, array: Array) -> tuple[tuple[int, ...], int]:
    """Strides and offset, in elements. `broadcast` has stride 0 wherever the values allow it."""
    if isinstance(layout, tuple):
        return layout, 0
    if layout != "broadcast" or array.size == 0:
        return _named(layout, array.shape)
    bits = array.view(f"u{array.itemsize}")
    same = [bool((bits == bits.take([0], axis)).all()) for axis in range(array.ndim)]
    strides = _dense([1 if s else n for s, n in zip(same, array.shape)], range(array.ndim))
    return tuple(0 if s else stride for s, stride in zip(same, strides)), 0


def layout_of(array: np.ndarray) -> Layout | None:
    """The strides of a user's array, unless it is contiguous or they cannot be kept."""
    if array.flags.c_contiguous or any(s < 0 or s % array.itemsize for s in array.strides):
        return None
    return tuple(stride // array.itemsize for stride in array.strides)
