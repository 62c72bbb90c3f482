"""Tensors in device memory. The host can describe them, and cannot read them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from opharness.devices.xpu.memory import Block, IllegalAddress
from opharness.dtypes import Array, DType

if TYPE_CHECKING:
    from opharness.devices.xpu.device import Device

Shape = tuple[int, ...]


class Tensor:
    """A shape and strides over a block of device memory. Its methods make views, never copies."""

    __slots__ = ("_block", "_cells", "device", "dtype", "ndim", "shape", "size")
    __array_ufunc__ = None

    def __init__(self, device: Device, block: Block, cells: Array) -> None:
        self.device, self._block, self._cells = device, block, cells
        self.shape: Shape = cells.shape
        self.dtype: DType = cells.dtype
        self.ndim: int = cells.ndim
        self.size: int = cells.size

    @property
    def strides(self) -> Shape:
        """In elements."""
        return tuple(stride // self.dtype.itemsize for stride in self._cells.strides)

    def view(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Tensor:
        """Any elements of the same allocation. `offset` counts from this tensor's first."""
        if 0 in shape:
            return self._over(np.empty(shape, self.dtype))
        memory, size = self._block.bytes, self.dtype.itemsize
        start = (offset_of(self) + offset) * size
        steps = [stride * size for stride in strides]
        reach = [(n - 1) * step for n, step in zip(shape, steps, strict=True)]
        low = start + sum(min(r, 0) for r in reach)
        high = start + sum(max(r, 0) for r in reach) + size
        if low < 0 or high > memory.size:
            raise IllegalAddress(
                f"out of bounds: bytes {low} to {high} of an allocation of {memory.size}"
            )
        return self._over(np.ndarray(shape, self.dtype, memory, start, steps))

    def reshape(self, shape: Sequence[int]) -> Tensor:
        """Raises ValueError if the strides do not allow it. An axis can always be split."""
        return self._over(self._cells.reshape(shape, copy=False))

    def transpose(self, order: Sequence[int] | None = None) -> Tensor:
        return self._over(self._cells.transpose(order))

    def broadcast_to(self, shape: Shape) -> Tensor:
        return self if shape == self.shape else self._over(np.broadcast_to(self._cells, shape))

    def __getitem__(self, key: Any) -> Tensor:
        """Slices, integers, None and `...`."""
        parts = key if isinstance(key, tuple) else (key,)
        if not all(part is None or part is ... or type(part) in (slice, int) for part in parts):
            raise TypeError("an xpu tensor takes slices and integers; use Cores.gather for indices")
        return self._over(self._cells[parts if ... in parts else (*parts, ...)])

    def _over(self, cells: Array) -> Tensor:
        return Tensor(self.device, self._block, cells)

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError("an xpu tensor is in device memory: use Cores.load in a kernel, or to_host")

    __array__ = __bool__ = __iter__ = __reduce__ = _refuse

    def __repr__(self) -> str:
        return f"<xpu tensor {self.dtype} {self.shape}>"


def block_of(tensor: Tensor, device: Device) -> Block:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected an xpu tensor, not {type(tensor).__name__}")
    if tensor.device is not device:
        raise IllegalAddress("the tensor is in the memory of another xpu")
    return tensor._block


def cells_of(tensor: Tensor, device: Device) -> Array:
    """The memory behind a tensor, for the simulated hardware alone."""
    block_of(tensor, device).bytes  # noqa: B018 (raises if it has been freed)
    return tensor._cells


def span_of(tensor: Tensor) -> int:
    """The elements from a tensor's first to its last, with the gaps."""
    return 1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.strides))


def offset_of(tensor: Tensor) -> int:
    """The elements between the start of a tensor's allocation and its first element."""
    distance: int = tensor._cells.ctypes.data - tensor._block.bytes.ctypes.data
    return distance // tensor.dtype.itemsize
