"""Tensors on a place, in their layouts and inside poisoned buffers."""

import math
from operator import mul
from typing import Any

import numpy as np

from opharness.dtypes import Array, DType
from opharness.layouts import Layout, geometry
from opharness.place import Place, defines

GUARD = 256
"""Poisoned elements on each side of a tensor. A multiple of 64, so alignment is kept."""
POISONS = (0xFF, 0x7B)
"""Bytes that make NaN, and a huge number, in every float dtype. A maximum may ignore a NaN."""


def poisoned(size: int, dtype: DType, poison: int) -> Array:
    buffer = np.empty(size * dtype.itemsize, np.uint8)
    buffer.fill(1 - poison if dtype.kind == "b" else POISONS[poison])
    return buffer.view(dtype)


def same_bits(a: Array, b: Array) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.nbytes < 32768:
        return bool(a.tobytes() == b.tobytes())
    bits = "u8" if a.nbytes % 8 == 0 else f"u{a.itemsize}"
    return bool((a.ravel().view(bits) == b.ravel().view(bits)).all())


def upload(place: Place, array: Array) -> Any:
    """A tensor that shares no memory with the array, even if the place's transfer would."""
    if not defines(place, "write"):
        return place.to_device(array.copy())
    tensor = place.empty(array.shape, array.dtype)
    place.write(tensor, array)
    return tensor


class Staged:
    """A tensor on a place, and the image that its whole buffer should keep."""

    def __init__(
        self, place: Place, array: Array, layout: Layout = "contiguous", poison: int = 0
    ) -> None:
        self.place, self.shape = place, array.shape
        self.guarded = defines(place, "view")
        if not self.guarded:
            self.image = np.array(array, order="C")
            self._upload()
            return
        self.strides, offset = geometry(layout, array)
        self.offset = GUARD + offset
        self._steps = [stride * array.itemsize for stride in self.strides]
        span = 1 + sum(map(mul, self.shape, self.strides)) - sum(self.strides) if array.size else 0
        self.image = poisoned(self.offset + span + GUARD, array.dtype, poison)
        self._window(self.image)[...] = array
        self._upload()

    def _upload(self) -> None:
        self.buffer = self.tensor = upload(self.place, self.image)
        if self.guarded:
            self.tensor = self.place.view(self.buffer, self.shape, self.strides, self.offset)
        self.metadata = self.place.read_metadata(self.tensor)

    @classmethod
    def blank(cls, place: Place, shape: tuple[int, ...], dtype: DType, poison: int) -> "Staged":
        """A poisoned buffer for an output.

        Its guard bands differ from the inputs', which a kernel that overruns both would copy.
        """
        contents = poisoned(math.prod(shape), dtype, poison).reshape(shape)
        return cls(place, contents, poison=1 - poison)

    def _window(self, image: Array) -> Array:
        if not self.guarded:
            return image
        return np.ndarray(self.shape, image.dtype, image, self.offset * image.itemsize, self._steps)

    def rewrite(self, array: Array) -> None:
        """New values; in the same memory, if the place can write to it."""
        self._window(self.image)[...] = array
        if defines(self.place, "write"):
            self.place.write(self.buffer, self.image)
        else:
            self._upload()

    def read(self, *, writable: bool) -> tuple[Array, str | None]:
        """The tensor's values, and what has been written that should not have been."""
        if (metadata := self.place.read_metadata(self.tensor)) != self.metadata:
            name = next(name for name in metadata if metadata[name] != self.metadata[name])
            change = f"from {self.metadata[name]} to {metadata[name]}"
            return self._window(self.image), f"had its {name} changed by the kernel, {change}"
        image = np.asarray(self.place.to_host(self.buffer), order="C")
        if image.shape != self.image.shape or image.dtype != self.image.dtype:
            sent = f"{self.image.dtype} {self.image.shape}"
            return image, f"came back as {image.dtype} {image.shape}, not {sent}"
        values = self._window(image)
        if writable:
            values = values.copy()
            self._window(self.image)[...] = values
        if same_bits(image, self.image):
            return values, None
        if not same_bits(values, self._window(self.image)):
            return values, "was changed by the kernel"
        bits = f"u{image.itemsize}"
        spots = np.flatnonzero(image.view(bits) != self.image.view(bits))
        side = "before its start" if spots[0] < self.offset else "in its gaps"
        side = "past its end" if spots[-1] >= image.size - GUARD else side
        return values, f"was overrun: the kernel wrote {spots.size} elements out of bounds, {side}"
