"""Faults to inject. Each lives below the kernels, so it reaches every op that uses that part."""

import math
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from opharness.devices.xpu.cores import FLOAT32, LANES, ROW, Cores
from opharness.devices.xpu.memory import Block
from opharness.devices.xpu.tensor import Shape, Tensor, block_of, cells_of, offset_of, span_of
from opharness.dtypes import FORMATS, Array


class DropsTail(Cores):
    """A load leaves out the last vector of a row, unless that is full."""

    def load(self, x: Tensor, rows: int = 0, fill: float = 0, *, raw: bool = False) -> Array:
        n = math.prod(x.shape[rows:])
        tiles = super().load(x, rows, fill, raw=raw)
        return self.mask(tiles, n - n % LANES, fill)


class IgnoresStrides(Cores):
    """Every tensor is read as if it were contiguous."""

    def _read(self, x: Tensor) -> Array:
        if not x.size:
            return super()._read(x)
        memory = block_of(x, self.device).bytes.view(x.dtype)
        return np.resize(memory[offset_of(x) :], x.shape)


class Overruns(Cores):
    """The last vector of a store is not masked."""

    def _write(self, y: Tensor, values: Array) -> None:
        super()._write(y, values)
        super()._write(y.view((-y.size % LANES,), (1,), span_of(y)), 0)


class SkipsLastElement(Cores):
    """A store ends one element early."""

    def _write(self, y: Tensor, values: Array) -> None:
        last = cells_of(y, self.device)[(*[slice(-1, None)] * y.ndim, ...)]
        before = last.copy()
        super()._write(y, values)
        last[...] = before


class AccumulatesNarrow(Cores):
    """Sums and matrix products keep their running total in float16."""

    def sum(self, tiles: Array, axes: Shape = ROW) -> Array:
        if tiles.dtype != FLOAT32 or not tiles.size:
            return super().sum(tiles, axes)
        for axis in reversed(axes):
            tiles = np.add.accumulate(tiles, axis, np.float16).take([-1], axis)
        return tiles.astype(FLOAT32)

    def _multiply(self, a: Array, b: Array, unit: float) -> Array:
        total: Array = np.float16(0)
        for start in range(0, a.shape[-1], LANES):
            part = slice(start, start + LANES)
            product = super()._multiply(a[..., part], b[..., part, :], unit)
            total = (total + product).astype(np.float16)
        return total


class Truncates(Cores):
    """A store to a 16-bit float rounds toward zero."""

    def _write(self, y: Tensor, values: Array) -> None:
        if y.dtype in FORMATS and values.dtype == FLOAT32:
            dropped = round(math.log2(FORMATS[y.dtype].roundoff / FORMATS[FLOAT32].roundoff))
            values = (values.view(np.uint32) >> dropped << dropped).view(FLOAT32)
        super()._write(y, values)


class CachesForever(Cores):
    """Reads go through a cache that a write from the host does not invalidate."""

    _lines: WeakKeyDictionary[Block, dict[object, Array]] = WeakKeyDictionary()

    def _read(self, x: Tensor) -> Array:
        lines = self._lines.setdefault(block_of(x, self.device), {})
        return lines.setdefault((offset_of(x), x.shape, x.strides), super()._read(x).copy())

    def _write(self, y: Tensor, values: Array) -> None:
        self._lines.pop(block_of(y, self.device), None)
        super()._write(y, values)


@dataclass(frozen=True)
class Fault:
    cores: type[Cores] = Cores
    awaits_uploads: bool = True
    """A launch waits for the copies from the host that were queued before it."""
    declares_matmul: bool = True
    """The place tells the harness how its matrix unit rounds."""


FAULTS = {
    "none": Fault(),
    "drop-tail": Fault(DropsTail),
    "stride": Fault(IgnoresStrides),
    "missing-wait": Fault(awaits_uploads=False),
    "overrun": Fault(Overruns),
    "unwritten-output": Fault(SkipsLastElement),
    "narrow-accumulator": Fault(AccumulatesNarrow),
    "truncation": Fault(Truncates),
    "stale-cache": Fault(CachesForever),
    "claims-float": Fault(declares_matmul=False),
}
