"""What an op says about its cases, and the named choices from which one case is drawn."""

from __future__ import annotations

import math
import random
import struct
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from opharness.dtypes import Array

Shape = tuple[int, ...]
ANY_SIZE = 1 << 20


class Domain(NamedTuple):
    """An interval of valid values. Gradient cases stay off its ends."""

    low: float = -math.inf
    high: float = math.inf
    closed: bool = True


@dataclass(frozen=True)
class Tensor:
    """An input that is yet to be filled with values."""

    shape: Shape
    axes: tuple[int, ...] = ()
    """The axes that the op works along. A family such as `offset` fills each such lane."""
    families: tuple[str, ...] = ()
    """Its own value families; without them it gets the case's, and the case's special values."""
    domain: Domain | None = None
    dtype: str | None = None
    make: Callable[[np.random.Generator, Shape], Array] | None = None
    """Makes the values outright, as for indices."""
    final_shape: Shape | None = None
    """The shape that it is given once filled, if its lanes are not whole axes of that."""

    @property
    def lanes(self) -> int:
        return math.prod(n for axis, n in enumerate(self.shape) if axis not in self.axes)


@dataclass(frozen=True)
class Strategy:
    """How to draw an op's cases: `build(draw, **extents)` returns its inputs as `Tensor`s."""

    build: Callable[..., tuple[Any, ...]]
    extents: Mapping[str, int]
    """The sizes that a kernel may dispatch on, each with its largest value."""
    families: tuple[str, ...] = ("normal", "ints")
    specials: tuple[str, ...] = ()
    """Which of `nan`, `inf` and `masked` are fair."""
    grad_specials: tuple[str, ...] = ()
    cost: Callable[..., float] | None = None
    """The work for given extents, in elements. The default is their product."""
    effort: float = 300
    """The time for the grid of sizes, in units of one small case."""
    backward: float = 0.7
    """The part of that effort which the gradient gets, as each of its cases takes longer."""
    models: tuple[tuple[int, ...], ...] = ()
    """Extents that real models produce."""
    often_one: Mapping[str, float] = field(default_factory=dict)
    """How many times as many paths kernels have where an extent is 1 as in another band of it."""
    nonempty: tuple[str, ...] = ()
    mend: Callable[..., tuple[Any, ...]] | None = None
    """`(draw, *arrays)` -> the arrays, without combinations of values that are unfair."""

    def work(self, extents: Mapping[str, int]) -> float:
        sizes = {name: max(n, 1) for name, n in extents.items()}
        return self.cost(**sizes) if self.cost else math.prod(sizes.values())


@dataclass(frozen=True)
class Recipe:
    """All that is needed to draw a case again, or a simpler one like it."""

    extents: Mapping[str, int]
    seed: int
    pinned: Mapping[str, Any] = field(default_factory=dict)
    picks: Mapping[str, int] = field(default_factory=dict)
    long: bool = False
    """One axis is very long: it is kept whole, and the answer depends on its far end."""


class Pairs:
    """Makes choices so that each option soon meets every option of every other choice."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.meetings: dict[tuple[str, int], dict[str, int]] = {}
        """For each choice and fact, a count for each option, as the 32-bit digits of one number."""

    def choose(self, name: str, count: int, context: list[str]) -> int:
        """The option that has least often met the facts in `context`, which it then joins."""
        if (name, count) not in self.meetings:
            self.meetings[name, count] = defaultdict(int)
        rows, jitter = self.meetings[name, count], self.rng.random
        digits = sum(map(rows.__getitem__, context)).to_bytes(4 * count, "little")
        scores = [met + 3 * jitter() for met in struct.unpack(f"<{count}I", digits)]
        best = scores.index(min(scores))
        step = 1 << 32 * best
        for fact in context:
            rows[fact] += step
        context.append(f"{name}={best}")
        return best


class Draw:
    """The choices for one case. List options simplest first: shrinking moves toward the first."""

    def __init__(
        self, dtype: str, gradient: bool, recipe: Recipe, choose: Callable[[str, int], int]
    ) -> None:
        self.dtype, self.gradient, self.recipe, self._choose = dtype, gradient, recipe, choose
        self.picks = dict(recipe.picks)
        self.attrs = dict(recipe.pinned)

    def pick[T](self, name: str, options: Sequence[T]) -> T:
        """One of the options. An option that is listed twice comes twice as often."""
        if len(options) == 1:
            return options[0]
        if name not in self.picks:
            self.picks[name] = self._choose(name, len(options))
        return options[self.picks[name] % len(options)]

    def attr(self, name: str, options: Sequence[Any]) -> Any:
        """Choose an attribute, unless the user has pinned it."""
        if name not in self.attrs:
            self.attrs[name] = self.pick(name, options)
        return self.attrs[name]

    def flag(self, name: str) -> bool:
        return bool(self.attr(name, (False, True)))

    def axis(self, name: str, axis: int, rank: int) -> int:
        """Set an axis attribute, in either spelling. Returns it counted from the front."""
        return int(self.attr(name, (axis, axis - rank))) % max(rank, 1)

    def split(self, name: str, extent: int, count: int) -> Shape:
        """So many dimensions, whose product is the extent or, for a prime, close to it."""
        if count <= 1:
            return (extent,) * count
        if extent < 2 or self.recipe.long:
            spot = self.pick(f"{name} spot", range(count))
            return tuple(extent if i == spot else 1 for i in range(count))
        even = max(round(extent ** (1 / count)), 1)
        target = self.pick(f"{name} split {count}", (even, even, 2, 3, 1, max(extent // 3, 1)))
        near = sorted(
            range(max(target - 12, target // 2 + 1), target + 12), key=lambda n: abs(n - target)
        )
        first = next((n for n in near if n < 2 * target and extent % n == 0), min(target, extent))
        return (first, *self.split(name, extent // first, count - 1))

    def dims(self, name: str, extent: int, most: int = 2) -> Shape:
        """An extent as up to `most` dimensions; an extent of 1 may be none at all."""
        counts = [0, 0, 1] if extent == 1 else [1, *range(1, most + 1)]
        return self.split(name, extent, self.pick(f"{name} rank", counts))
