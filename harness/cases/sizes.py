"""The extents of an op's cases: small ones, empty ones, the grid of size bands, and long axes."""

import itertools
import math
import random
from bisect import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from operator import mul

from opharness.cases.draw import ANY_SIZE, Strategy
from opharness.errors import unknown

Extents = dict[str, int]

BANDS = ((1, 1), (2, 4), (5, 16), (17, 64), (65, 256), (257, 1024), (1025, 4096), (4097, 16384))
CALL = 16000
"""The number of elements that take as long as the fixed cost of a case."""
LONGEST = 1 << 25
"""The most work in a case with a long axis. Only a user's op with wide fixed sizes has more."""
NEAR_MODELS = 0.3
"""The share of the effort that goes to shapes like those of models, if an op names any."""
Cell = dict[str, tuple[int, int]]


@dataclass(frozen=True)
class Level:
    effort: float
    cap: int
    """The work in the largest cell of the grid, in elements."""
    thresholds: tuple[int, ...]
    """Each axis in turn gets just longer than these or, with less effort, the first few."""
    big: int
    """How many cases lie beyond the grid."""
    share: float = 1
    """The part of the grid and of the model shapes that a dtype gets."""


LEVELS = {
    "quick": Level(0.02, 1 << 12, (1 << 16,), 0),
    "default": Level(1, 1 << 17, (1 << 15, 1 << 16, 1 << 16, 1 << 15, 1 << 16), 1),
    "deep": Level(6, 1 << 19, (1 << 15, 1 << 16, 1 << 16, 1 << 15, 1 << 17, 1 << 19), 4),
}
SHARES = {"float32": 1, "float16": 0.75, "bfloat16": 0.75}


def level_named(name: str) -> Level:
    if name not in LEVELS:
        raise unknown("level", name, LEVELS)
    return LEVELS[name]


def facts(extents: Extents) -> list[str]:
    """What a kernel may dispatch on: the region of the grid, each band, and each alignment."""
    bands = {name: bisect(BANDS, (n, math.inf)) for name, n in extents.items()}
    region = str([(band + 1) // 3 for band in bands.values()])
    return [
        *[region] * 3,
        *[str(bands)] * 2,
        *(f"{name} {band}" for name, band in bands.items()),
        *(f"{name} {n % 8 == 0}" for name, n in extents.items()),
    ]


def _within(rng: random.Random, low: int, high: int, aligned: bool) -> int:
    """A length in a band: a multiple of 8, and maybe of no more, or else a ragged one."""
    n = round(math.exp(rng.uniform(math.log(low - 0.49), math.log(high + 0.49))))
    if high <= 4:
        return n
    power = 1 << round(math.log2(n))
    block = max(min(power // 4, 64), 8)
    ragged = (power + 1, power - 1, n | 1, n | 1, n & ~7 | 4, n & ~3 | 2)
    whole = (
        power,
        power,
        power * 3 // 4,
        -(-n // block) * block,
        n & ~15 | 8,
        n & ~15 | 8,
        n & ~31 | 16,
    )
    chosen = rng.choice(whole if aligned else ragged)
    return chosen if low <= chosen <= high else -(-n // block) * block if aligned else n


def _least(rng: random.Random, low: int, high: int, aligned: bool) -> int:
    """Such a length at the low end of the band."""
    return min(low + (15 if aligned else rng.choice((0, 2, 6))) * (low > 16), high)


def _in_cell(rng: random.Random, strategy: Strategy, cell: Cell, cap: float) -> Iterator[Extents]:
    """Extents in a cell. Of each two draws, one has an extent aligned and the other ragged."""
    while True:
        first = {name: rng.random() < 0.5 for name in cell}
        for aligned in (first, {name: not flag for name, flag in first.items()}):
            tries = ({k: _within(rng, *cell[k], aligned[k]) for k in cell} for _ in range(12))
            fitting = next((extents for extents in tries if strategy.work(extents) <= cap), None)
            yield fitting or {name: _least(rng, *cell[name], aligned[name]) for name in cell}


def _squared(rng: random.Random, cell: Cell, extents: Extents) -> Extents:
    """At times the extents of one band are equal, and a kernel can take one for another."""
    if rng.random() > 0.2:
        return extents
    return {name: min(n for k, n in extents.items() if cell[k] == cell[name]) for name in cell}


def _cells(strategy: Strategy, cap: int) -> list[tuple[Cell, float]]:
    """The first cell of the grid and those within the cap, each with its least work."""
    axes = [
        [(low, min(high, most)) for low, high in BANDS if low <= most]
        for most in strategy.extents.values()
    ]
    cells = (dict(zip(strategy.extents, limits)) for limits in itertools.product(*axes))
    priced = ((c, strategy.work({name: low for name, (low, _) in c.items()})) for c in cells)
    return [next(priced), *((cell, work) for cell, work in priced if work <= cap)]


def _grid(rng: random.Random, strategy: Strategy, level: Level) -> Iterator[Extents]:
    """The effort goes to the cells where kernels have paths, and less of it to the costly ones.

    A path that starts at some size holds for all larger ones, so a costly cell tries many paths.
    """
    cells = _cells(strategy, level.cap)
    prices = [1 + min(3 * work, 1.3 * level.cap) / CALL for _, work in cells]
    weights = [
        math.prod(odds for name, odds in strategy.often_one.items() if cell[name] == (1, 1))
        / price**0.25
        for (cell, _), price in zip(cells, prices)
    ]
    effort = max(strategy.effort * level.effort * level.share, 8 * max(level.share**2, 0.5))
    effort *= 1 - NEAR_MODELS * bool(strategy.models and level.effort >= 1)
    scale, due = effort / sum(map(mul, weights, prices)), rng.random()
    for (cell, work), weight in zip(cells, weights):
        count, due = divmod(due + weight * scale, 1)  # what one cell is owed goes to the next
        cap = max(min(6 * work, 1.5 * level.cap), 2 * CALL)
        for extents in itertools.islice(_in_cell(rng, strategy, cell, cap), int(count)):
            yield _squared(rng, cell, extents)


def _big(rng: random.Random, strategy: Strategy, level: Level) -> Iterator[Extents]:
    """Cases beyond the grid, where kernels start their threads: five to eight times its cap."""
    goal = level.cap * min(max(strategy.effort * level.effort * level.share / 125, 4.7), 8)
    heavy = [cell for cell, work in _cells(strategy, level.cap) if work > level.cap / 8]
    growing = [name for name, most in strategy.extents.items() if most == ANY_SIZE]
    for cell in rng.sample(heavy, min(level.big, len(heavy))):
        extents = next(_in_cell(rng, strategy, cell, level.cap))
        while growing and (growth := min(goal / strategy.work(extents), 2)) > 1:
            name = rng.choice(growing)
            extents[name] += 2 * math.ceil(extents[name] * (growth - 1) / 2)
        yield extents


def _thin(rng: random.Random, strategy: Strategy, choices: tuple[int, ...]) -> Extents:
    return {name: min(rng.choice(choices), most) for name, most in strategy.extents.items()}


def _coinciding(rng: random.Random, strategy: Strategy) -> Extents:
    """Two or more equal extents, where a kernel can take one axis for another."""
    names, n = list(strategy.extents), rng.choice((2, 3, 4, 5, 8, 16, 32, 32, 48, 64))
    equal = rng.sample(names, rng.choice((2, 2, len(names))) if n < 16 else 2)
    others = _thin(rng, strategy, (1, 1, 1, 2, 3))
    return others | {name: min(n, strategy.extents[name]) for name in equal}


def _empty(rng: random.Random, strategy: Strategy, count: int) -> Iterator[Extents]:
    """Each axis in turn is empty. Where the others are not thin, a tuned path may meet it."""
    for name in strategy.extents:
        for i in range(count * (name not in strategy.nonempty)):
            widths = (1, 2, 3, 5) if i % 3 == 0 else (1, 2, 17, 24, 32, 32, 67, 128)
            often = [k for k, odds in strategy.often_one.items() if rng.random() < 1 - 3 / odds]
            fixed = dict.fromkeys(often, 1) | {name: 0}
            tries = (_thin(rng, strategy, widths) | fixed for _ in range(8))
            yield from itertools.islice((e for e in tries if strategy.work(e) < 2 * CALL), 1)


def _models(rng: random.Random, strategy: Strategy, level: Level) -> Iterator[Extents]:
    """The shapes of real models, which kernels are tuned for, and then smaller ones like them."""
    models = rng.sample(strategy.models, len(strategy.models))
    exact = math.ceil(len(models) * min(2 * level.share, 1))  # models run in 16 bits
    yield from (dict(zip(strategy.extents, model)) for model in models[:exact])
    effort = strategy.effort * level.effort * level.share * NEAR_MODELS
    for model in itertools.cycle(models):
        if effort < 0:
            return
        extents = {
            name: _within(rng, max(n // 4, 2), n, rng.random() < 0.6) if n > 1 else n
            for name, n in zip(strategy.extents, model)
        }
        effort -= 1 + strategy.work(extents) / CALL
        yield extents


def _widened(strategy: Strategy, extents: Extents, names: Iterable[str], most: float) -> Extents:
    """Each of these axes in turn is as wide as fits in so much work, or as costs next to nothing.

    Three, as in colours and points, is the thinnest that no tile of a power of two divides.
    """
    for name in names:
        for width, limit in ((67, 1.1 * strategy.work(extents)), (3, most), (2, most)):
            wider = extents | {name: min(width, strategy.extents[name])}
            if strategy.work(wider) <= limit:
                extents = wider
                break
    return extents


def _long(rng: random.Random, strategy: Strategy, level: Level) -> Iterator[Extents]:
    """Each axis in turn just past the thresholds, with the others thin in several ways."""
    ones = dict.fromkeys(strategy.extents, 1)
    effort = strategy.effort * level.effort * level.share
    count = None if effort > 500 else 3 if effort > 70 else 2
    for name in (name for name, most in strategy.extents.items() if most == ANY_SIZE):
        others = [k for k in strategy.extents if k != name]
        rng.shuffle(others)
        others.sort(key=lambda k: strategy.often_one.get(k, 1))
        most = max(2.1 * level.cap, 1.6 * strategy.work(ones | {name: 1 << 16}))
        ways = itertools.cycle((others[::-1], [], others, others, others[::-1]))
        for i, (threshold, names) in enumerate(zip(level.thresholds[:count], ways)):
            # Where nothing says which axis to keep at 1, one case has room to widen two.
            room = most if i or strategy.often_one else max(most, 5 * level.cap)
            extents = ones | {name: threshold + rng.choice((1, 2, 3, 7, 16, 64, 77))}
            yield _widened(strategy, extents, names if level.effort >= 1 else [], room)


def for_dtype(level: Level, dtype: str) -> Level:
    """Dtypes whose kernels are tuned less, and so have fewer paths, get less time."""
    return replace(level, share=SHARES.get(dtype, 0.3))


def plan(rng: random.Random, strategy: Strategy, level: Level) -> list[tuple[Extents, bool]]:
    """The extents of each case, small ones first, and whether one of them is a long axis."""
    usual = min(max(strategy.effort * level.effort / 6, 10), 50 * max(level.effort, 1))
    small = round(usual * max(level.share**2, 0.4))
    found = [_thin(rng, strategy, (1,)) for _ in range(2 + small // 20)]
    found += [_thin(rng, strategy, (1, 2, 2, 3, 3, 4, 5, 6, 8)) for _ in range(small)]
    if (count := len(strategy.extents)) > 1:
        found += [_coinciding(rng, strategy) for _ in range(small * count // 4)]
    found += _empty(rng, strategy, 1 + small // 4)
    found += [*_grid(rng, strategy, level), *_big(rng, strategy, level)]
    most = LONGEST * max(level.effort, 1)
    long = [extents for extents in _long(rng, strategy, level) if strategy.work(extents) <= most]
    if level.effort >= 1:
        found += _models(rng, strategy, level)
    else:
        long = rng.sample(long, min(len(long), 1))
    cases = [(extents, False) for extents in found] + [(extents, True) for extents in long]
    rng.shuffle(cases)
    # Empty cases follow the small ones, which say more about what is wrong. The large ones stay
    # shuffled, and some small ones come last: a call may find the scratch space of a larger one.
    cases.sort(key=lambda c: 64 if 0 in c[0].values() else min(strategy.work(c[0]), CALL / 2))
    last = rng.sample(range(len(cases)), len(cases) // 16)
    return [case for i, case in enumerate(cases) if i not in last] + [cases[i] for i in last]


def thinned(sizes: list[tuple[Extents, bool]], most: int | None) -> list[tuple[Extents, bool]]:
    """An even sample of a plan, which keeps one long case for each axis, below and above 2**16."""
    if most is None or len(sizes) <= most:
        return sizes
    long = {
        (max(e, key=e.__getitem__), min(max(e.values()) >> 16, 1)): i
        for i, (e, is_long) in enumerate(sizes)
        if is_long
    }
    kept = {i * len(sizes) // most for i in range(most)} | set(long.values())
    return [sizes[i] for i in sorted(kept)]
