"""Device memory: a fixed amount, handed out in blocks that are never clean."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from opharness.dtypes import Array

ALLOCATORS = ("direct", "pooled")
DIRT = 0xFF
"""The byte in memory that nothing has written to yet. It makes NaN in every float dtype."""


class DeviceError(RuntimeError):
    """A program used the device wrongly."""


class OutOfMemory(DeviceError):
    """Device memory, or a core's local memory, is full."""


class UseAfterFree(DeviceError):
    """A tensor was read, written or freed after it had been freed."""


class IllegalAddress(DeviceError):
    """A view or an index leads outside its allocation."""


class Leak(DeviceError):
    """A test ended with memory from `malloc` not freed."""


class Block:
    """One allocation. It goes back to its memory when it is freed, or when nothing refers to it."""

    def __init__(self, memory: Memory, storage: Array, size: int) -> None:
        self.memory, self.size = memory, size
        self.storage: Array | None = storage

    @property
    def bytes(self) -> Array:
        if self.storage is None:
            raise UseAfterFree(f"use after free of a block of {self.size} bytes")
        return self.storage[: self.size]

    def free(self) -> None:
        if self.storage is None:
            raise UseAfterFree(f"double free of a block of {self.size} bytes")
        storage, self.storage = self.storage, None
        self.memory.release(storage)

    def __del__(self) -> None:
        if self.storage is not None:
            self.free()


class Memory:
    """`direct` makes each block to measure. `pooled` rounds sizes up, and hands out the block
    of that size that was freed last, with whatever it held.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.in_use = 0
        """The bytes in live blocks."""
        self.pooled = 0
        """The bytes in freed blocks that wait to be used again."""
        self._mode = "pooled"
        self._pool: defaultdict[int, list[Array]] = defaultdict(list)

    @property
    def mode(self) -> str:
        return self._mode

    @mode.setter
    def mode(self, mode: str) -> None:
        self._mode = mode
        self._trim()

    def allocate(self, size: int) -> Block:
        taken = _size_class(size) if self._mode == "pooled" else size
        if waiting := self._pool.get(taken):
            storage = waiting.pop()
            self.pooled -= taken
        else:
            if self.in_use + taken > self.capacity:
                raise OutOfMemory(
                    f"out of device memory: {taken} bytes wanted, {self.in_use} of"
                    f" {self.capacity} in use; the option memory=MiB sets the size"
                )
            if self.in_use + self.pooled + taken > self.capacity:
                self._trim()
            storage = np.empty(taken, np.uint8)
            storage.fill(DIRT)
        self.in_use += taken
        return Block(self, storage, size)

    def release(self, storage: Array) -> None:
        self.in_use -= storage.size
        if self._mode == "pooled":
            self._pool[storage.size].append(storage)
            self.pooled += storage.size

    def _trim(self) -> None:
        self._pool.clear()
        self.pooled = 0


def _size_class(size: int) -> int:
    """Four sizes to each doubling, in steps of at least 256 bytes."""
    step = 1 << max(size.bit_length() - 3, 8)
    return -(-size // step) * step
