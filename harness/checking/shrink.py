"""Shrinking a failing case: smaller sizes, plainer layouts, attributes and values."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from opharness.case import Case
from opharness.cases.generate import redraw
from opharness.checking.expect import first_output
from opharness.checking.known import KnownFilter
from opharness.checking.launch import Wrong
from opharness.checking.trial import Subject, Trial
from opharness.dtypes import Array, is_float, widen
from opharness.errors import InvalidCall, Unsupported
from opharness.slots import each, refill

WORK = 6_000_000
"""The elements that all attempts may touch together, counting 5,000 more for each attempt."""
SECONDS = 10.0
"""A backstop for slow kernels. The work limit is what makes the result repeatable."""


class Shrinker:
    """Keeps the simplest case so far that fails in the same way."""

    def __init__(self, subject: Subject, case: Case, wrong: Wrong) -> None:
        self.subject, self.case, self.wrong = subject, case, wrong
        self.work = WORK + 16 * _size(case)
        self.deadline = time.monotonic() + SECONDS

    @property
    def spent(self) -> bool:
        return self.work < 0 or time.monotonic() > self.deadline

    def outcome(self, case: Case) -> Wrong | bool:
        """How a case fails; True if it passes, False if it cannot be run."""
        self.work -= 5000 + _size(case)
        try:
            if not (_fits(case) and self.subject.admits(case)):
                return False
            known = KnownFilter(self.subject.known_failures, case)
            Trial(self.subject).run(case, known)
        except Wrong as wrong:
            return wrong
        except (InvalidCall, Unsupported):
            return False
        return not known.excused

    def attempt(self, make: Callable[[], Case]) -> bool:
        if self.spent:
            return False
        try:
            case = make()
        except InvalidCall:
            return False
        outcome = self.outcome(case)
        if not isinstance(outcome, Wrong) or _family(outcome) != _family(self.wrong):
            return False
        self.case, self.wrong = case, outcome
        return True

    def change(self, **fields: Any) -> bool:
        return self.attempt(lambda: replace(self.case, **fields))

    def run(self) -> None:
        self._plainer_call()
        if self.case.given:  # the given outputs belong to these very inputs
            return
        if self.case.recipe:
            self._smaller_recipe()
            self._plainer_recipe()
            self._smaller_recipe()
        self._crop()
        self._plainer_call()
        self._plainer_values()

    def _plainer_call(self) -> None:
        if self.case.then is not None:
            sequel = self.case.sequel()
            if not self.change(then=None) and sequel is not None:
                self.attempt(lambda: sequel)
        for label in list(self.case.layouts):
            self.change(layouts={k: v for k, v in self.case.layouts.items() if k != label})
        for name in ("tensor_attrs", "no_grad_set"):
            if getattr(self.case, name):
                self.change(**{name: ()})

    def _redrawn(self, tries: int, **fields: Any) -> bool:
        """Try a changed recipe: with the old values where they fit, then with new ones."""
        old = self.case
        assert old.recipe is not None
        recipe = replace(old.recipe, **fields)
        makers = [lambda: _carried_over(old, redraw(old, recipe))] if "extents" in fields else []
        for i in range(tries):
            makers.append(lambda i=i: redraw(old, replace(recipe, seed=recipe.seed + i)))  # type: ignore[misc]
        return any(self.attempt(make) for make in makers)

    def _smaller_recipe(self) -> None:
        assert self.case.recipe is not None
        extents = self.case.recipe.extents
        for name in sorted(extents, key=lambda name: -extents[name]):
            self._smaller_extent(name)

    def _smaller_extent(self, name: str) -> None:
        def now() -> int:
            assert self.case.recipe is not None
            return self.case.recipe.extents[name]

        def fails_at(n: int) -> bool:
            assert self.case.recipe is not None
            return self._redrawn(1, extents={**self.case.recipe.extents, name: n})

        # Failures are seldom monotonic in a size, so first try the lengths around block edges.
        edges = {2**k + d for k in range(21) for d in ((0, 1) if k > 1 else (0, 1, -1))} - {0}
        if not any(fails_at(n) for n in sorted(edges) if n < now()):
            low = 1 << max(now() - 1, 1).bit_length() - 1
            while now() - low > 1 and not self.spent:
                if not fails_at(middle := (low + now()) // 2):
                    low = middle

    def _plainer_recipe(self) -> None:
        assert self.case.recipe is not None
        for name in list(self.case.recipe.picks):
            picks = self.case.recipe.picks
            if picks[name] and name in _build_picks(self.case):
                self._redrawn(2, picks={**picks, name: 0})

    def _crop(self) -> None:
        """Cut all the axes of one length to a part, which keeps the values that matter."""
        progress = True
        while progress and not self.spent:
            case = self.case
            progress = any(self.attempt(make) for make in _crops(case))

    def _plainer_values(self) -> None:
        floats = [label for label, x in self.case.arrays.items() if is_float(x) and x.size]
        for label in floats:
            for plainer in _PLAINER:
                x = self.case.arrays[label]
                with np.errstate(all="ignore"):
                    new = np.asarray(plainer(widen(x))).astype(x.dtype)
                if new.tobytes() != x.tobytes() and self._with_values(label, new):
                    break

    def _with_values(self, label: str, new: Array) -> bool:
        inputs = refill(self.case.inputs, self.case.arrays | {label: new})
        return self.change(inputs=inputs, values="shrunk")


def _finite(x: Array) -> Array:
    return np.where(np.isfinite(x), x, 1.0)


def _one_digit(x: Array) -> Array:
    """Each value to one significant digit, which keeps its sign and size."""
    unit = 10.0 ** np.floor(np.log10(np.abs(x)))
    return np.where(np.isfinite(x) & (x != 0), np.rint(x / unit) * unit, x)


_PLAINER: tuple[Callable[[Array], Array], ...] = (
    np.ones_like,
    lambda x: 1.0 + np.arange(x.size).reshape(x.shape) % 7,
    lambda x: np.where(np.isfinite(x), 1.0, x),
    lambda x: _one_digit(_finite(x)),
    _one_digit,
)


def _build_picks(case: Case) -> list[str]:
    """The choices that shaped the inputs, as against those of the layouts and repeats."""
    assert case.recipe is not None
    names = list(case.recipe.picks)
    return names[: names.index("extra")] if "extra" in names else names


def _family(wrong: Wrong) -> str:
    return "values" if wrong.kind in ("rms", "bias") else wrong.kind


def _size(case: Case) -> int:
    return sum(array.size for array in case.arrays.values())


def _fits(case: Case) -> bool:
    """Whether the upstream gradient has the shape of the forward output."""
    op = case.op.forward
    if op is None:
        return True
    out = first_output(op, {name: case.inputs[name] for name in op.inputs}, case.attrs)
    return bool(each(lambda x: x.shape, out) == each(np.shape, case.inputs["out_grad"]))


def _carried_over(old: Case, new: Case) -> Case:
    """The new case with the far corner of each old float input that is large enough."""
    arrays = dict(new.arrays)
    for label, x in arrays.items():
        source = old.arrays.get(label)
        if (
            source is not None
            and is_float(x)
            and source.ndim == x.ndim
            and all(np.less_equal(x.shape, source.shape))
        ):
            arrays[label] = np.array(
                source[tuple(slice(m - n, m) for n, m in zip(x.shape, source.shape))]
            )
    return replace(new, inputs=refill(new.inputs, arrays))


def _crops(case: Case) -> Iterator[Callable[[], Case]]:
    lengths = {n for shape in case.shapes.values() for n in shape if n > 1}
    for n in sorted(lengths, reverse=True):
        half, quarter = math.ceil(n / 2), max(n // 4, 1)
        parts = {(0, half), (n - half, n), (0, n - quarter), (quarter, n)}
        parts |= {(0, n - 4**k) for k in range(10) if 4**k < quarter}
        for start, stop in sorted(parts, key=lambda part: (part[1] - part[0], part)):

            def cropped(n: int = n, part: slice = slice(start, stop)) -> Case:
                def cut(x: Array) -> Array:
                    return np.array(x[tuple(part if m == n else slice(None) for m in x.shape)])

                return replace(case, inputs=each(cut, dict(case.inputs)), recipe=None)

            yield cropped
