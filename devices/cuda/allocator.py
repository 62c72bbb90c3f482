"""A CuPy allocator whose blocks are poisoned, and lie between guard bands.

The harness guards the tensors that it makes. This guards those that a kernel makes for itself.
"""

from typing import Any

import numpy as np

from opharness.devices.cuda.launch import launch

GUARD = 512
"""Bytes on each side of a block: CuPy's own alignment."""
POISON = 0xFF
"""NaN in every float dtype."""
_MOST_HELD = 1 << 30


class GuardingAllocator:
    def __init__(self, cupy: Any) -> None:
        self.cupy, self.pool = cupy, cupy.cuda.MemoryPool()
        self._unchecked: list[tuple[Any, int]] = []
        """Blocks and their sizes. Holding them keeps the pool from reusing them meanwhile."""
        self._held = 0
        self._damage: list[str] = []

    def malloc(self, size: int) -> Any:
        if self._held > _MOST_HELD:
            self._inspect()
        block = self.pool.malloc(size + 2 * GUARD)
        block.memset_async(POISON, size + 2 * GUARD)
        self._unchecked.append((block, size))
        self._held += size + 2 * GUARD
        return block + GUARD

    def check(self) -> None:
        """Raise if anything has written beside a block that was allocated since the last check."""
        self._inspect()
        damage, self._damage = self._damage, []
        if damage:
            raise RuntimeError(f"an allocation was overrun: {damage[0]}")

    def release(self) -> None:
        self._unchecked, self._held, self._damage = [], 0, []
        if self.pool.total_bytes() > _MOST_HELD:  # other workers share the card
            self.pool.free_all_blocks()

    def _inspect(self) -> None:
        blocks, self._unchecked, self._held = self._unchecked, [], 0
        if not blocks:
            return
        starts = np.array([(b.ptr, b.ptr + GUARD + size) for b, size in blocks], np.uint64)
        with self.cupy.cuda.using_allocator(self.pool.malloc):
            bands = self.cupy.asarray(starts)
            touched = self.cupy.zeros(starts.shape, np.int32)
        arguments = (bands, touched, starts.size, GUARD, POISON)
        launch(self.cupy, "guards.inspect", np.float32, starts.size, GUARD // 4, *arguments)
        for index, side in np.argwhere(touched.get()):
            where = ("before the start", "past the end")[side]
            self._damage.append(f"written {where} of a block of {blocks[index][1]} bytes")
