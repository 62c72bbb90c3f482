"""The memory of the places whose tensors are NumPy arrays."""

import math
from typing import Any

import numpy as np

from opharness import Place
from opharness.dtypes import Array, DType

ALIGNMENT = 64


def aligned(kind: type[np.ndarray[Any, Any]], shape: tuple[int, ...], dtype: Any) -> Array:
    """An array of this class, with any contents, that starts on a cache line."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT, np.uint8)
    return kind(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)


class HostPlace(Place):
    array_type: type[np.ndarray[Any, Any]] = np.ndarray

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return aligned(self.array_type, shape, dtype)

    def write(self, tensor: Array, array: Array) -> None:
        tensor[...] = array

    def view(
        self, buffer: Array, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
    ) -> Array:
        size = buffer.itemsize
        steps = [stride * size for stride in strides]
        return self.array_type(shape, buffer.dtype, buffer, offset * size, steps)
