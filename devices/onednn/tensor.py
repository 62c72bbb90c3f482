"""The place's tensors: host memory with a shape and strides."""

from typing import Any

import numpy as np

from opharness.devices.host import aligned


class Tensor(np.ndarray[Any, Any]):
    """NumPy keeps the books of shapes and views, and refuses to compute."""

    __array_ufunc__ = None  # type: ignore[assignment]


def empty(shape: tuple[int, ...], dtype: Any = np.float32) -> Any:
    return aligned(Tensor, shape, dtype)


def constant(value: float, dtype: Any = np.float32) -> Tensor:
    return np.array(value, dtype).view(Tensor)


def view(x: Any, shape: tuple[int, ...]) -> Any:
    """Another shape over the same memory. Raises ValueError if the strides do not allow it."""
    return x.reshape(shape, copy=False)


def of_rank(x: Any, rank: int) -> Any:
    return x[(None,) * (rank - x.ndim) + (...,)]


def broadcast(x: Any, shape: tuple[int, ...]) -> Any:
    return np.broadcast_to(x, shape, subok=True)


def strides_of(x: Any) -> tuple[int, ...]:
    """In elements. An axis of length 1 gets the stride that it would have without a gap."""
    strides, extent = [], 1
    for n, stride in zip(x.shape[::-1], x.strides[::-1]):
        strides.append(extent if n == 1 else stride // x.itemsize)
        extent = strides[-1] * n or extent
    return tuple(strides[::-1])


def span(x: Any) -> int:
    """The elements from the first to the last, with the gaps."""
    return int(1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.strides)) // x.itemsize)


def bytes_of(x: Any) -> Any:
    if not x.flags.c_contiguous:
        x = np.lib.stride_tricks.as_strided(x, (span(x),), (x.itemsize,))
    return x.reshape(-1).view(np.uint8)
