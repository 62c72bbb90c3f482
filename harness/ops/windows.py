"""Sliding windows: their geometry, and the ops `unfold` and `fold` that lay them out."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from opharness import ops
from opharness.cases.draw import ANY_SIZE, Draw, Shape, Strategy, Tensor
from opharness.cases.invalid import bad_attr
from opharness.declare import declare, require
from opharness.dtypes import FLOATS, Array
from opharness.errors import UsageError
from opharness.ops.shape import MOVED, moving
from opharness.tracing import sums

Pairs = tuple[tuple[int, int], ...]


def spelled_out(attrs: dict[str, Any], rank: int) -> dict[str, Any]:
    """One value for each spatial axis; for `paddings`, one (before, after) pair."""
    full = dict(attrs)
    if full.get("strides", 1) is None:
        full["strides"] = full["kernel_size"]
    for name in full.keys() & {"kernel_size", "strides", "dilations", "output_padding", "paddings"}:
        value = (full[name],) * rank if isinstance(full[name], int) else tuple(full[name])
        if name == "paddings":
            if len(value) == 2 * rank and isinstance(value[0], int):
                value = tuple(zip(value[::2], value[1::2]))
            value = tuple((p, p) if isinstance(p, int) else p for p in value)
        if len(value) != rank:
            raise UsageError(f"{name} needs one value for each of {rank} axes, not {attrs[name]}")
        full[name] = value
    return full


@dataclass(frozen=True)
class Window:
    kernel_size: Shape
    strides: Shape
    paddings: Pairs
    dilations: Shape

    def __post_init__(self) -> None:
        require(
            min(self.kernel_size + self.strides + self.dilations) > 0,
            "sizes and strides must be positive",
        )
        require(min(map(min, self.paddings)) >= 0, "paddings must not be negative")

    @property
    def spans(self) -> Shape:
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel_size, self.dilations))

    def room(self, size: Shape) -> Shape:
        """How far a window can slide along each padded axis."""
        room = tuple(
            n + sum(p) - span for n, p, span in zip(size, self.paddings, self.spans, strict=True)
        )
        require(min(room) >= 0, "the window is larger than the padded input")
        return room

    def positions(self, size: Shape) -> Shape:
        return tuple(room // stride + 1 for room, stride in zip(self.room(size), self.strides))

    def covered(self, positions: Shape, extra: Shape) -> Shape:
        """The size that has so many positions, and `extra` elements that no window reaches."""
        parts = zip(positions, self.strides, self.spans, self.paddings, extra, strict=True)
        return tuple((n - 1) * s + span - sum(p) + e for n, s, span, p, e in parts)

    def _padded(self, shape: Shape, value: float) -> tuple[Array, Array]:
        """A padded buffer, and the part of it that is not padding."""
        padded = np.full(
            (*shape[:2], *(n + sum(p) for n, p in zip(shape[2:], self.paddings))), value, np.float64
        )
        inner = [slice(p[0], p[0] + n) for n, p in zip(shape[2:], self.paddings)]
        return padded, padded[:, :, *inner]

    def _taps(self, padded: Array, positions: Shape) -> Array:
        """A view of shape (N, C, *kernel_size, *positions)."""
        steps = padded.strides[2:]
        strides = (
            *padded.strides[:2],
            *np.multiply(steps, self.dilations),
            *np.multiply(steps, self.strides),
        )
        shape = (*padded.shape[:2], *self.kernel_size, *positions)
        return np.lib.stride_tricks.as_strided(padded, shape, strides)

    def unfold(self, x: Array, value: float = 0) -> Array:
        positions = self.positions(x.shape[2:])
        padded, inner = self._padded(x.shape, value)
        inner[...] = x
        return self._taps(padded, positions).reshape(
            *x.shape[:2], math.prod(self.kernel_size), *positions
        )

    def fold(self, columns: Array, size: Shape) -> Array:
        positions = self.positions(size)
        require(
            columns.shape[2:] == (math.prod(self.kernel_size), *positions),
            "the columns do not fit the size",
        )
        padded, inner = self._padded((*columns.shape[:2], *size), 0)
        taps = self._taps(padded, positions)
        for i, tap in enumerate(np.ndindex(self.kernel_size)):
            taps[(slice(None), slice(None), *tap)] += columns[:, :, i]
        return inner


def draw_window(
    d: Draw, rank: int, positions: int, *, heavy: bool, dilated: bool = True, pooling: bool = False
) -> tuple[Window, Shape]:
    """A window with unequal values for each axis, and a size with about so many positions."""

    def option(name: str, triples: list[Any], pick: Any = d.attr) -> Any:
        return spelled_out({name: pick(name, [t[-rank:] for t in triples])}, rank)[name]

    kernels = [(1, 1, 1), (3, 3, 3), (2, 2, 2), (2, 1, 3), (1, 3, 2), (1, 3, 3)]
    kernels += [] if heavy else [(2, 5, 5), (1, 7, 7), (3, 4, 1)]
    steps = [(1, 1, 1), (1, 1, 1), *[(2, 2, 2)] * (1 + pooling), (1, 2, 1), (2, 1, 3)]
    gaps = [(1, 1, 1)] * 3 + [(2, 2, 2), (2, 1, 3)]
    if d.recipe.long:  # the other axes stay thin
        kernels = [(1, 1, 1), (1, 2, 1), (1, 1, 3), (2, 1, 1)]
        steps, gaps = [(1, 1, 1), (1, 1, 2)], [(1, 1, 1)]
    kernel = option(
        "kernel_size",
        kernels[1:] + kernels[:1] if pooling else kernels,
        d.attr if pooling else d.pick,
    )
    strides = option("strides", steps)
    dilations = option("dilations", gaps) if dilated else (1,) * rank
    half = [k // 2 for k in kernel]
    uneven = [(h, 0) if i % 2 else (0, h) for i, h in enumerate(half)]
    wide = [(h + 1, h + i) for i, h in enumerate(half)]
    styles = [((0, 0),) * rank, tuple(zip(half, half)), tuple(zip(half, half)), tuple(uneven)]
    window = Window(
        kernel,
        strides,
        option("paddings", styles + [tuple(wide)] * (not pooling and not d.recipe.long)),
        dilations,
    )
    extra = tuple(d.pick(f"extra {i}", (0, 1, 2)) % s for i, s in enumerate(strides))
    size = window.covered(d.split("positions", positions, rank), extra)
    return window, tuple(max(n, step) for n, step in zip(size, dilations))


def _sliding(build: Any, **fields: Any) -> Strategy:
    def shaped(d: Draw, channels: int, positions: int) -> tuple[Tensor]:
        rank = (
            len(d.attrs["kernel_size"]) if "kernel_size" in d.attrs else d.pick("rank", (2, 1, 3))
        )
        window, size = draw_window(
            d, rank, positions, heavy=channels * positions > 500, pooling=True
        )
        return (Tensor(build(d, (d.pick("batch", (1, 2)), channels), window, size)),)

    extents = {"channels": ANY_SIZE, "positions": ANY_SIZE}
    return Strategy(
        shaped,
        extents,
        cost=lambda channels, positions: 30 * channels * positions,
        effort=150,
        nonempty=("positions",),
        **fields,
    )


def _images(d: Draw, front: Shape, window: Window, size: Shape) -> Shape:
    d.attr("value", (0.0, -1.5))
    return front + size


def _columns(d: Draw, front: Shape, window: Window, size: Shape) -> Shape:
    return (*front, math.prod(window.kernel_size), *window.positions(d.attr("size", (size,))))


def _by_kernel(attrs: dict[str, Any]) -> dict[str, Any]:
    return spelled_out(attrs, len(attrs["kernel_size"]))


BAD_WINDOWS = (
    bad_attr("strides", (0, 0), (0, 0, 0)),
    bad_attr("dilations", (99, 99), (99, 99, 99)),
)


@moving(
    _sliding(_images, **MOVED),
    lambda g, x, value, **window: ops.fold(g, size=x.shape[2:], **window),
    dtypes=FLOATS,
    canonical=_by_kernel,
    invalid=BAD_WINDOWS,
)
def unfold(
    x: Array,
    *,
    kernel_size: Shape,
    strides: Any = 1,
    paddings: Any = 0,
    dilations: Any = 1,
    value: float = 0.0,
) -> Array:
    """(N, C, *size) -> (N, C, elements of a window, *positions), padded with `value`."""
    return Window(kernel_size, strides, paddings, dilations).unfold(x, value)


@declare(
    _sliding(_columns, families=("normal", "ints", "positive")),
    grad=lambda g, x, size, **window: ops.unfold(g, **window),
    noise=lambda step: sums.scattered(step.inputs[0], lambda x: step.op.reference(x, **step.attrs)),
    canonical=_by_kernel,
    invalid=BAD_WINDOWS,
)
def fold(
    x: Array,
    *,
    size: Shape,
    kernel_size: Shape,
    strides: Any = 1,
    paddings: Any = 0,
    dilations: Any = 1,
) -> Array:
    """The adjoint of `unfold`: adds the windows back into (N, C, *size)."""
    return Window(kernel_size, strides, paddings, dilations).fold(x, size)
