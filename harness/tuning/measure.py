"""Measuring a kernel's errors, and those of gross faults planted in the same cases.

An error is measured as a need: the least `ntol`, or the least `atol`, at which it would pass.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from opharness.case import Case
from opharness.checking.check import Job, applicable
from opharness.checking.compare import RMS_SAMPLES, RMS_SHARE, Bound
from opharness.checking.judge import Mismatch
from opharness.checking.launch import Wrong
from opharness.checking.trial import Trial
from opharness.dtypes import Array, widen
from opharness.errors import Unsupported

TERMS = ("ntol", "atol")
PLANTED = 4096
"""Faults are planted in outputs of up to so many elements."""


@dataclass(frozen=True)
class Sample:
    """One output of one call. Each mapping is by term."""

    traits: tuple[str, ...]
    """Its layout and its kind of size."""
    worst: dict[str, float]
    spread: dict[str, list[float]]
    """The needs of up to 64 scattered elements, of those that no kernel gets exactly."""
    faults: dict[str, dict[str, float]]
    """The need of each planted fault that shows here."""


@dataclass
class Survey:
    samples: list[Sample] = field(default_factory=list)
    broken: bool = False
    """A case failed in a way that no tolerance mends."""


def needs(bound: Bound, actual: Array) -> dict[str, Array]:
    """Each element's need of each term, with the other terms as in the bound."""
    tolerance, ratios = bound.tolerance, bound.ratios(actual)
    if bound.strict:
        return dict.fromkeys(TERMS, ratios if ratios.size else np.zeros(actual.size))
    allowance = bound.allowance.reshape(-1)
    error = ratios * allowance
    fixed = tolerance.atol + tolerance.rtol * np.abs(bound.reference).reshape(-1)
    found = {
        "ntol": (error - fixed) / (allowance - fixed) * tolerance.ntol,
        "atol": error - allowance + tolerance.atol,
    }
    hopeless = np.where(ratios == np.inf, np.inf, 0)
    return {term: np.fmax(need, hopeless) for term, need in found.items()}  # NaN needs nothing


def _largest(found: dict[str, Array]) -> dict[str, float]:
    return {term: float(need.max(initial=0)) for term, need in found.items()}


def _planted(right: Array) -> Iterator[tuple[str, Array]]:
    flat = right.reshape(-1)
    yield "zeros", np.zeros_like(right)
    yield "a dropped tail", np.where(np.arange(flat.size) < flat.size * 7 // 8, flat, 0)
    yield "a shifted index", np.roll(flat, 1)


def _traits(case: Case, output: Array) -> tuple[str, ...]:
    size = max([output.size, *(x.size for x in case.arrays.values())])
    band = next((f"up to {n}" for n in (64, 1024, 16384) if size <= n), "over 16384")
    whole = "a multiple of 16" if output.size % 16 == 0 else "no multiple of 16"
    layout = "other layouts" if case.layouts else "contiguous inputs"
    return layout, f"tensors of {band} elements", f"output sizes that are {whole}"


def _sample(case: Case, seen: Mismatch) -> Sample:
    bound, actual = seen.bound, seen.actual
    own = needs(bound, actual)
    worst = _largest(own)
    if min(actual.size, bound.target.samples) >= RMS_SAMPLES:
        worst["ntol"] = max(worst["ntol"], math.sqrt(np.mean(own["ntol"] ** 2)) / RMS_SHARE)
    spots = np.arange(0, actual.size, actual.size // 64 | 1)
    right = bound.reference.astype(actual.dtype)
    coarse = np.frexp(widen(right).flat[spots])[0] * 16
    spots = spots[np.isfinite(coarse) & (coarse != np.rint(coarse))]
    faults = {}
    if 8 <= actual.size <= PLANTED and case.finite:
        for name, guess in _planted(right):
            if not bound.admits(guess):
                faults[name] = _largest(needs(bound, guess))
    spread = {term: need[spots].tolist() for term, need in own.items()}
    return Sample(_traits(case, actual), worst, spread, faults)


def survey(job: Job, level: str, seed: int) -> Survey:
    """Run a seed's cases against the table's tolerance, and note the errors without judging."""
    found, subject = Survey(), job.subject()
    if subject is None:
        return found
    seen: list[Mismatch] = []
    trial = Trial(replace(subject, layers=(), observer=seen.append))
    for case in filter(subject.admits, applicable(job, subject.kernel, job.generated(level, seed))):
        if any(entry.covers(case) for entry in subject.known_failures):
            continue
        try:
            with suppress(Unsupported):
                trial.run(case)
        except Wrong:
            return Survey(broken=True)
        with np.errstate(all="ignore"):
            found.samples += [_sample(case, output) for output in seen if output.actual.size]
        seen.clear()
    return found
