"""One simulated chip, as the host sees it: allocation, transfers and launches."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from opharness import Arithmetic
from opharness.devices.xpu.cores import LANES, TILE, Cores
from opharness.devices.xpu.faults import Fault
from opharness.devices.xpu.memory import Block, DeviceError, Memory, OutOfMemory
from opharness.devices.xpu.streams import Scheduler, Stream
from opharness.devices.xpu.tensor import Tensor, block_of, cells_of
from opharness.dtypes import DTYPES, Array


class Device:
    """A kernel finds it as `x.device` or `place.device`. Devices share no state."""

    def __init__(
        self, capacity: int, dtypes: Collection[str], matmul: Arithmetic, fault: Fault
    ) -> None:
        self.memory, self.matmul, self.fault = Memory(capacity), matmul, fault
        self.dtypes = frozenset(DTYPES[name] for name in dtypes)
        self.scheduler = Scheduler()
        self.stream = self.new_stream()
        """The default stream."""
        self.unfreed: set[Block] = set()
        """What `malloc` has handed out."""
        self._uploads = self.new_stream()

    def new_stream(self) -> Stream:
        return Stream(self.scheduler)

    def empty(self, shape: Sequence[int], dtype: Any) -> Tensor:
        """A dirty tensor that is freed when nothing, queued work included, refers to it."""
        dtype = np.dtype(dtype)
        if dtype not in self.dtypes:
            raise DeviceError(f"this xpu has no {dtype}")
        if min(shape, default=0) < 0:
            raise ValueError(f"a length is negative in {shape}")
        size = math.prod(shape) * dtype.itemsize
        try:
            block = self.memory.allocate(size)
        except OutOfMemory:
            self.synchronize()  # queued work may be all that keeps some blocks alive
            block = self.memory.allocate(size)
        return Tensor(self, block, block.bytes.view(dtype).reshape(shape))

    def malloc(self, shape: Sequence[int], dtype: Any) -> Tensor:
        """A dirty tensor that stays until `free`."""
        tensor = self.empty(shape, dtype)
        self.unfreed.add(block_of(tensor, self))
        return tensor

    def free(self, tensor: Tensor) -> None:
        """Free a tensor's allocation now, even if queued work still needs it."""
        block = block_of(tensor, self)
        block.free()
        self.unfreed.discard(block)

    def upload(self, array: Array) -> Tensor:
        tensor = self.empty(array.shape, array.dtype)
        self._send(tensor, array)
        return tensor

    def write(self, tensor: Tensor, array: Array) -> None:
        """Queue a copy from the host, after the work that the default stream has now."""
        self._uploads.wait(self.stream.record())
        self._send(tensor, array)

    def _send(self, tensor: Tensor, array: Array) -> None:
        cells, staged = cells_of(tensor, self), np.array(array)
        if (staged.shape, staged.dtype) != (tensor.shape, tensor.dtype):
            raise DeviceError(f"cannot write {staged.dtype} {staged.shape} to {tensor}")
        self._uploads.enqueue(lambda: np.copyto(cells, staged))

    def read(self, tensor: Tensor) -> Array:
        """A copy on the host. It waits for uploads and the default stream, and no other."""
        self.stream.synchronize()
        self._uploads.synchronize()
        return np.array(cells_of(tensor, self), order="C")

    def launch(
        self, program: Callable[[Cores], object], stream: Stream | None = None, tile: int = TILE
    ) -> None:
        """Queue a program, after the uploads so far. Its errors are raised by a later wait."""
        if tile <= 0 or tile % LANES:
            raise DeviceError(f"a tile is a whole number of vectors of {LANES}, not {tile}")
        stream = stream or self.stream
        if self.fault.awaits_uploads:
            stream.wait(self._uploads.record())
        stream.enqueue(lambda: program(self.fault.cores(self, tile)))

    def synchronize(self) -> None:
        """Wait for every stream."""
        self.scheduler.run_all()
