"""An input's values: its lanes from families, rounded to the dtype, with special values planted."""

import math
from collections.abc import Sequence

import numpy as np

from opharness.cases.draw import Domain, Tensor
from opharness.cases.values import FAMILIES, Source, factors, normals
from opharness.dtypes import DTYPES, FORMATS, Array


def _into(x: Array, domain: Domain) -> Array:
    """Reflect the values outside a domain into it."""
    low, high, _ = domain
    if math.isinf(low) or math.isinf(high):
        return np.where(x < low, low + (low - x), np.where(x > high, high - (x - high), x))
    folded = high - np.abs((x - low) % (2 * (high - low)) - (high - low))
    return np.where((x < low) | (x > high), folded, x)


def _rounded(x: Array, s: Source, domain: Domain | None) -> Array:
    """Values of the dtype that are finite, not subnormal, and inside the domain."""
    limits = FORMATS[s.dtype]
    if domain:
        x = _into(x, domain)
    if limits.tiny > 1e-30 or s.reach > 100:
        x = np.where(np.abs(x) < limits.tiny, 0.0, np.clip(x, -limits.largest, limits.largest))
    if s.dtype == DTYPES["bfloat16"]:  # ten times as fast as in one step
        x = x.astype(np.float32)
    x = x.astype(s.dtype)
    if domain:
        low, high, closed = domain
        wide = x.astype(np.float64)
        outside = (wide < low) | (wide > high)
        if s.gradient or not closed:
            outside |= (wide == low) | (wide == high)
        inner = (low + high) / 2 if math.isfinite(high - low) else min(max(0, low + 1), high - 1)
        x[outside] = inner
    return x


def _floats(lanes: int, n: int, families: Sequence[str], s: Source, domain: Domain | None) -> Array:
    """Lanes from several families, shuffled. Many short lanes are drawn from a table of them."""
    rows = min(lanes, max(16381 // n, 127))
    table = normals(s.rng, (rows, n))
    if len(families) > 1:
        families = [families[i] for i in s.rng.permutation(len(families))[:rows].tolist()]
    for i, family in enumerate(families):
        part = table[i * rows // len(families) : (i + 1) * rows // len(families)]
        part[...] = FAMILIES[family](part, s)
    table = _rounded(table, s, domain)
    if rows < lanes:
        return table.take(s.rng.integers(rows, size=lanes), axis=0)
    return table.take(s.rng.permutation(rows), axis=0) if len(families) > 1 else table


def _integers(shape: tuple[int, int], families: Sequence[str], s: Source) -> Array:
    if s.dtype == np.bool_:
        return s.rng.random(shape) < s.per_lane(
            np.empty(shape[0]), (0, 0.5, 1, 0.5 / shape[1], 1 - 0.5 / shape[1])
        )
    limits = np.iinfo(s.dtype)
    if "factors" in families or "product" in families or "few_zeros" in families:
        large = math.isqrt(math.isqrt(limits.max))  # three such factors still fit
        few = factors(s.rng.standard_normal(shape), s, (2, 3, 1, 0, large, large - 2))
        return few.astype(np.int64).astype(s.dtype)
    small = s.rng.integers(max(limits.min, -4), 5, shape, s.dtype)
    if len(families) == 1 and families[0] in ("normal", "ints", "halves"):
        return small
    # Equal values are so common that without a mark every extreme would lie near the start.
    marked, rows = small + s.dtype.type(8 * (limits.min == 0)), np.arange(shape[0])
    spots = np.full(shape[0], shape[1] - 1) if "far_end" in families else s.positions(small)
    marked[rows, spots - 1], marked[rows, spots] = max(limits.min, -60), 100
    if len(families) == 1 and families[0] in ("spike", "far_end"):
        return marked
    # Neighbours of a large number differ only in bits that a float would drop. The lowest
    # number is left out: it has no negative, and dividing it by -1 traps.
    # There are few such numbers, so that two operands often lie around the same one.
    base = s.rng.choice(np.array([limits.max - 8, limits.max // 3, limits.min + 9], s.dtype))
    full = s.rng.integers(limits.min + (limits.min < 0), limits.max, shape, s.dtype, endpoint=True)
    if "extreme" in families:  # an op that only orders its values takes the lowest one too
        full[s.rng.random(shape) < 0.2] = limits.min
    kinds = [small, base + small, full, *[marked] * ("spike" in families)]
    return np.choose(s.rng.integers(len(kinds), size=(shape[0], 1)), kinds)


def _plant(x: Array, specials: Sequence[str], s: Source) -> None:
    """Put special values in some of the lanes, one kind in each."""
    lanes, n = x.shape
    chosen = s.rng.random(lanes) < (0.15 if n == 1 else 0.5)
    first = -1 if n == 1 and lanes > 3 else s.rng.integers(lanes)  # the tail, and on to the head
    chosen[(first + np.arange(max(len(specials), 1 + (first < 0)))) % lanes] = True
    rows, turn = np.flatnonzero(chosen), int(s.rng.random() * len(specials))
    for i, special in enumerate(specials):
        _plant_in(x, rows[(i + turn) % len(specials) :: len(specials)], special, s)


def _plant_in(x: Array, rows: Array, special: str, s: Source) -> None:
    """Put NaN, an infinity or a run of -inf in these lanes."""
    n = x.shape[1]
    z = np.empty((len(rows), n), bool)  # only its shape is read
    spots = s.positions(z)
    if special != "masked":
        again = np.where(s.rng.random(len(rows)) < 0.3, s.positions(z), spots)  # two in some lanes
        for where in (spots, again):
            x[rows, where] = np.nan if special == "nan" else s.per_lane(z, (np.inf, -np.inf))[:, 0]
        return
    # Hidden are: all before the spot, all after it, all but it or, going forward, all.
    style = s.per_lane(z, (0, 0, 1, 2) if s.gradient else (0, 0, 1, 2, 3))
    side = np.sign(np.arange(n) - spots[:, None])
    hidden = ((side < 0) & (style != 1)) | ((side > 0) & (style != 0)) | (style == 3)
    x[rows] = np.where(hidden, x.dtype.type(-np.inf), x[rows])


def fill(tensor: Tensor, families: Sequence[str], specials: Sequence[str], s: Source) -> Array:
    """The values of an input. With several families, each lane has one of them."""
    if tensor.dtype:
        s = Source(s.rng, DTYPES[tensor.dtype], s.gradient)
    if tensor.make:
        made = np.asarray(tensor.make(s.rng, tensor.shape))
        return made.astype(s.dtype) if made.dtype == np.float64 else made
    if 0 in tensor.shape:
        return np.zeros(tensor.final_shape or tensor.shape, s.dtype)
    order = [axis for axis in range(len(tensor.shape)) if axis not in tensor.axes]
    lanes, n = tensor.lanes, math.prod(tensor.shape[axis] for axis in tensor.axes)
    if s.dtype in FORMATS:
        x = _floats(lanes, n, families, s, tensor.domain)
        if specials:
            _plant(x, specials, s)
    else:
        x = _integers((lanes, n), families, s)
    order += tensor.axes
    x = x.reshape([tensor.shape[axis] for axis in order])
    x = np.asarray(x.transpose(sorted(range(x.ndim), key=order.__getitem__)), order="C")
    return x.reshape(tensor.final_shape or tensor.shape)
