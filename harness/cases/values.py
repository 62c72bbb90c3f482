"""Value families. Each turns standard normal numbers `z`, one row for each lane, into values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from opharness.dtypes import FORMATS, Array, DType

POOL = 65521
"""A prime, so that no tile of a kernel meets the same numbers twice."""


@cache
def _pool() -> Array:
    return np.tile(np.random.default_rng(0).standard_normal(POOL), 2)


def normals(rng: np.random.Generator, shape: tuple[int, ...], dtype: Any = np.float64) -> Array:
    """Standard normal numbers. Many of them are cut from a pool, which is ten times as fast."""
    size = math.prod(shape)
    if size < 512:
        return np.asarray(rng.standard_normal(shape), dtype)
    start = int(rng.random() * POOL)
    cut = _pool()[start : start + min(size, POOL)].astype(dtype)
    return cut.reshape(shape) if size <= POOL else np.resize(cut, shape)


@dataclass(frozen=True)
class Source:
    rng: np.random.Generator
    dtype: DType
    gradient: bool

    def per_lane(self, z: Array, options: Sequence[float]) -> Array:
        return np.asarray(options)[(self.rng.random((len(z), 1)) * len(options)).astype(np.intp)]

    @property
    def reach(self) -> float:
        """log2 of the largest magnitude. Gradients square their inputs, so they get less."""
        full = min(math.log2(FORMATS[self.dtype].largest) - 1, 500)
        return min(full / 2, 20) if self.gradient else full

    @property
    def offsets(self) -> tuple[float, ...]:
        """Means that are far above a spread of 1, which the dtype still resolves."""
        u = FORMATS[self.dtype].roundoff
        return (10, 40, 100) if u > 1e-4 else (30, 300, 1e3, 1e4) if u > 1e-9 else (1e3, 1e5, 1e7)

    def positions(self, z: Array) -> Array:
        """A place in each lane: the last, in the tail, the first, or anywhere."""
        n, roll = z.shape[1], self.rng.random((2, len(z)))
        anywhere = (roll[0] * n).astype(np.intp)
        spots = np.where(roll[1] < 0.55, n - 1 - anywhere % 8 * (roll[1] < 0.2), anywhere)
        return np.where(roll[1] > 0.85, 0, spots) % n


def _marked(z: Array, spots: Array) -> Array:
    """Make the answer depend on two neighbouring elements of each lane."""
    rows, height = np.arange(len(z)), 6 + math.sqrt(z.shape[1])
    z[rows, spots - 1] = -0.6 * height
    z[rows, spots] = height
    return z


def _spike(z: Array, s: Source) -> Array:
    return _marked(z, s.positions(z)) * s.per_lane(z, (1, 1, -1))


def _peak(z: Array, s: Source) -> Array:
    """One logit so far above the others that its `exp` overflows unless it is the one taken off."""
    z[np.arange(len(z)), s.positions(z)] = 120 if s.dtype.itemsize < 8 else 800
    return z


def _far_end(z: Array, s: Source) -> Array:
    return _marked(z, np.full(len(z), z.shape[1] - 1))


def _sparse(z: Array, s: Source) -> Array:
    """A few small integers among zeros: even a 16-bit result shows the loss of one."""
    x = np.where(np.abs(z) > math.sqrt(2 * math.log(max(z.shape[1] / 16, 1.5))), np.rint(z), 0.0)
    x[np.arange(len(z)), s.positions(z)] = 3
    return x


def _one_hot(z: Array, s: Source) -> Array:
    """From a classification loss: one weight in each lane, or none in a lane that is ignored."""
    x = np.zeros_like(z)
    x[np.arange(len(z)), s.positions(z)] = s.per_lane(z, (-1, -1, -0.5, -3, 0))[:, 0]
    return x


def _extreme(z: Array, s: Source) -> Array:
    """Masks made of the dtype's lowest number, in part of a lane or all of it."""
    lowest = -FORMATS[s.dtype].largest
    return np.where(z < s.per_lane(z, (0, 1, 9)), lowest * s.per_lane(z, (1, 0.5)), z)


def _product(z: Array, s: Source) -> Array:
    """Factors of which every partial product stays in range."""
    return np.exp(z / math.sqrt(z.shape[1] + 1)) * np.where(np.roll(z, 1) < -0.5, -1, 1)


def factors(z: Array, s: Source, few: Sequence[float]) -> Array:
    x = np.sign(z + 1)
    for _ in range(3):
        x[np.arange(len(z)), s.positions(z)] = s.per_lane(z, few)[:, 0]
    return x


_LANDMARKS = (0, 0, 1, 1, 0.5, 2, 3, 4, 6, 10, 11.5, 17, 20, 45, 87, 89, 104, 710, math.pi / 2)

FAMILIES: dict[str, Callable[[Array, Source], Array]] = {
    "normal": lambda z, s: z,
    "ints": lambda z, s: np.rint(2 * z),
    "halves": lambda z, s: np.rint(6 * z) / 2,
    "binary": lambda z, s: np.rint(6 * z) * 0.5 ** s.rng.integers(1, 8, z.shape),
    "counts": lambda z, s: np.rint(np.abs(z)) + 1,
    "positive": lambda z, s: np.abs(z) + 0.25,
    "ones": lambda z, s: np.ones_like(z),
    "zeros": lambda z, s: np.zeros_like(z),
    "constant": lambda z, s: np.broadcast_to(z[:, :1], z.shape),
    "level": lambda z, s: np.broadcast_to(np.abs(z[:, :1]), z.shape),
    "small": lambda z, s: z * s.per_lane(z, (3e-2, 3e-3, 1e-3, 3e-4)),
    "tiny": lambda z, s: z * 2 ** (-min(s.reach, 40) * s.rng.uniform(0.2, 1, (len(z), 1))),
    "large": lambda z, s: z * s.per_lane(z, (3, 10, 40, 150)),
    "scaled": lambda z, s: 32 * (z + np.copysign(0.25, z)),
    "wide": lambda z, s: np.copysign(2 ** s.rng.uniform(-s.reach, s.reach, z.shape), z),
    "near_one": lambda z, s: 1 + z * s.per_lane(z, (1e-1, 1e-2, 1e-4, 1e-6)),
    "landmarks": lambda z, s: np.copysign(s.per_lane(z, _LANDMARKS), z),
    "offset": lambda z, s: z + s.per_lane(z, s.offsets) * s.per_lane(z, (1, 1, -1)),
    "negative": lambda z, s: 2 * z - s.per_lane(z, (20, 200, 2e4)),
    "rising": lambda z, s: np.sort(z) * s.per_lane(z, (1, 8, -3)),
    "spike": _spike,
    "peak": _peak,
    "far_end": _far_end,
    "one_hot": _one_hot,
    "sparse": _sparse,
    "extreme": _extreme,
    "product": _product,
    "factors": lambda z, s: factors(z, s, (2, -3, 0.5, 1)),
    "few_zeros": lambda z, s: _product(z, s) * factors(z, s, (0, 1, 1, 2)),
}
FORWARD_ONLY = ("extreme",)
