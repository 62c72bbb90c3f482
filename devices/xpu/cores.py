"""The tile API: what a program can do on the cores.

Each core works on one tile at a time. All tiles are simulated at once, so a program sees arrays of
shape `(*rows, tiles, width)`, and NumPy's elementwise functions stand for vector instructions.
"""

from __future__ import annotations

import math
import weakref
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opharness.devices.xpu.arithmetic import factor, flushed
from opharness.devices.xpu.memory import DeviceError, IllegalAddress, OutOfMemory
from opharness.devices.xpu.tensor import Shape, Tensor, cells_of, span_of
from opharness.dtypes import FORMATS, Array, DType

if TYPE_CHECKING:
    from opharness.devices.xpu.device import Device

LANES = 8
"""The elements in a vector. A tile's width is a multiple of it."""
TILE = 256
"""The most elements in a tile, unless a launch says otherwise."""
LOCAL_BYTES = 8192
"""Each core's local memory, which holds one tile of everything that is loaded and still in use."""
FLOAT32: DType = np.dtype(np.float32)
ROW = (-2, -1)


class Cores:
    """What a program is called with."""

    def __init__(self, device: Device, tile: int) -> None:
        self.device, self.tile = device, tile
        self._local: list[tuple[weakref.ref[Array], int]] = []

    def load(self, x: Tensor, rows: int = 0, fill: float = 0, *, raw: bool = False) -> Array:
        """Copy x to local memory. Its first `rows` axes stay; the rest are one row, cut into tiles.

        Lanes past the end of a row hold `fill`. Floats widen to float32, unless `raw`.
        """
        cells = self._read(x)
        return self._tiled(cells, rows, fill, x.dtype if raw else _register_dtype(x.dtype))

    def scalars(self, x: Tensor) -> Array:
        """One value for each row, of shape `(*x.shape, 1, 1)`."""
        return self._read(x).astype(_register_dtype(x.dtype))[..., None, None]

    def gather(self, x: Tensor, index: Tensor, axis: int) -> Array:
        """A raw load of the slices of x at these indices, as one row."""
        slices = self._read(x).take(self._indices(index, x.shape[axis]), axis)
        return self._tiled(np.asarray(slices), 0, 0, x.dtype)

    def store(self, y: Tensor, tiles: Array, *, flush: bool = True) -> None:
        """Copy tiles to y, but for the lanes past the end of each row. Floats round to nearest.

        A program that only moves or selects values passes `flush=False` to keep subnormals.
        """
        values = _untiled(tiles, y.shape)
        if flush and y.dtype in FORMATS:
            values = flushed(values, y.dtype)
        self._write(y, values)

    def atomic_add(
        self, y: Tensor, tiles: Array, index: Tensor | None = None, axis: int = 0
    ) -> None:
        """Add tiles to y, whose elements may overlap; or to its slices at these indices."""
        if y.dtype != FLOAT32 or min(y.strides, default=0) < 0:
            raise DeviceError("atomic_add needs a float32 tensor without negative strides")
        chosen = None if index is None else self._indices(index, y.shape[axis])
        if not y.size:
            return
        span = span_of(y)
        offsets = np.arange(span)
        spots: Array = as_strided(offsets, y.shape, [offsets.itemsize * s for s in y.strides])
        spots = spots if chosen is None else spots.take(chosen, axis)
        memory = cells_of(y.view((span,), (1,)), self.device)
        np.add.at(memory, spots.ravel(), _untiled(tiles, spots.shape).ravel())

    def mask(self, tiles: Array, n: int, fill: float = 0) -> Array:
        """Set the lanes past the first n of each row to `fill`, in place, and return the tiles."""
        tile, lane = divmod(n, tiles.shape[-1])
        tiles[..., tile : tile + 1, lane:] = fill
        tiles[..., tile + 1 :, :] = fill
        return tiles

    def positions(self, tiles: Array) -> Array:
        """Each lane's position in its row."""
        return np.arange(math.prod(tiles.shape[-2:])).reshape(tiles.shape[-2:])

    def sum(self, tiles: Array, axes: Shape = ROW) -> Array:
        """Add up all lanes of each row, tile by tile; or add up other axes. They are kept."""
        for axis in reversed(axes):
            if tiles.shape[axis] != 1:
                tiles = np.add.reduce(tiles, axis, keepdims=True)
        return tiles

    def max(self, tiles: Array) -> Array:
        return np.maximum.reduce(tiles, ROW, keepdims=True)

    def min(self, tiles: Array) -> Array:
        return np.minimum.reduce(tiles, ROW, keepdims=True)

    def dot(self, a: Array, b: Array) -> Array:
        """The matrix unit: each row of a times each row of b, in the device's matmul mode.

        `(*batch, m, tiles, width)` and `(*batch, n, tiles, width)` give m rows of n, in tiles.
        """
        (a, a_unit), (b, b_unit) = (factor(_joined(t), self.device.matmul) for t in (a, b))
        product = self._multiply(a, b.swapaxes(-1, -2), a_unit * b_unit)
        return self._tiled(product, product.ndim - 1, 0, FLOAT32)

    def _multiply(self, a: Array, b: Array, unit: float) -> Array:
        product = a @ b
        if unit != 1:
            product *= unit
        return product

    def _read(self, x: Tensor) -> Array:
        return cells_of(x, self.device)

    def _write(self, y: Tensor, values: Array) -> None:
        cells_of(y, self.device)[...] = values

    def _indices(self, index: Tensor, n: int) -> Array:
        values = self._read(index)
        if values.size and not -n <= values.min() <= values.max() < n:
            raise IllegalAddress(f"an index is out of range for an axis of length {n}")
        return values

    def _tiled(self, cells: Array, rows: int, fill: float, dtype: DType) -> Array:
        outer, n = cells.shape[:rows], math.prod(cells.shape[rows:])
        vectors = math.ceil(max(n, 1) / LANES)
        width = min(vectors * LANES, self.tile)
        count = math.ceil(vectors * LANES / width)
        # NumPy is slow along a short last axis, so such rows lie side by side in the host's memory.
        if rows and cells.shape[-1] < min(16, math.prod(outer)):
            buffer = np.empty((count * width, *outer), dtype)
            lanes = buffer.transpose(*range(1, rows + 1), 0)
        else:
            buffer = lanes = np.empty((*outer, count * width), dtype)
        self._claim(buffer, width * dtype.itemsize)
        lanes[..., :n].reshape(cells.shape)[...] = cells
        lanes[..., n:] = fill
        return lanes.reshape(*outer, count, width)

    def _claim(self, buffer: Array, size: int) -> None:
        self._local = [(ref, held) for ref, held in self._local if ref() is not None]
        self._local.append((weakref.ref(buffer), size))
        if (needed := sum(held for _, held in self._local)) > LOCAL_BYTES:
            raise OutOfMemory(
                f"out of local memory: the loaded tiles need {needed} bytes of {LOCAL_BYTES};"
                " keep fewer of them, or launch with a smaller tile"
            )


def _register_dtype(dtype: DType) -> DType:
    return FLOAT32 if dtype in FORMATS else dtype


def _joined(tiles: Array) -> Array:
    if tiles.dtype == np.float64:
        raise DeviceError("the xpu has no float64, but the program computed in it")
    return tiles.reshape(*tiles.shape[:-2], tiles.shape[-2] * tiles.shape[-1])


def _untiled(tiles: Array, shape: Shape) -> Array:
    rows = tiles.ndim - 2
    n = math.prod(shape[rows:])
    if rows < 0 or tiles.shape[:rows] != shape[:rows] or math.prod(tiles.shape[-2:]) < n:
        raise DeviceError(f"tiles of shape {tiles.shape} do not cover a tensor of shape {shape}")
    return _joined(tiles)[..., :n].reshape(shape)
