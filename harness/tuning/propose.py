"""From measured errors to a tolerance, or to the reason why they are a bug."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

from opharness.tuning.measure import TERMS, Sample, Survey

ABOVE_FLOOR = 2
BELOW_CEILING = 4
LEAST_NTOL = 1
TABLE_NTOL = 4


@dataclass(frozen=True)
class Proposal:
    term: str
    value: float
    floor: float
    ceiling: float
    gap: float
    """How many times the value the ceiling must be."""

    @property
    def terms(self) -> dict[str, float]:
        """`ntol` is always named, so that no other entry's can linger."""
        return {"ntol": TABLE_NTOL, self.term: self.value}

    @property
    def fits(self) -> bool:
        return self.value * self.gap <= self.ceiling

    @property
    def exact(self) -> bool:
        """Only equal values pass, and so there is nothing to tune."""
        return self.floor == 0 and self.ceiling in (0, math.inf)

    def doubled(self) -> "Proposal":
        return replace(self, value=2 * self.value)


def _rounded_up(value: float) -> float:
    """To two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.ceil(value / unit) * unit:.2g}")


def _ceiling(samples: Sequence[Sample], term: str) -> float:
    """The typical need of the planted fault that shows least; 0 if none shows."""
    by_fault = defaultdict(list)
    for sample in samples:
        for name, need in sample.faults.items():
            by_fault[name].append(need[term])
    return min(map(median, by_fault.values()), default=0.0)


def _uneven(samples: Sequence[Sample], term: str, floor: float) -> str | None:
    """Rounding touches most elements, at every size and in every layout. A bug does not."""
    shares: dict[str, list[float]] = defaultdict(list)
    least = max(floor / 64, TABLE_NTOL if term == "ntol" else 0)
    for sample in samples:
        if len(spread := sample.spread[term]) >= 4:
            for trait in ("all", *sample.traits):
                shares[trait].append(sum(need > least for need in spread) / len(spread))
    means: Mapping[str, float] = {k: fmean(v) for k, v in shares.items() if len(v) >= 10}
    if not means:
        return "too few inexact elements show whether the errors are even"
    clean, worst = min(means, key=means.__getitem__), max(means, key=means.__getitem__)
    if means[clean] < means[worst] / 8:
        return f"large errors come with {worst}, and not with {clean}"
    if means["all"] < 0.55:
        return f"large errors are confined to {means['all']:.1%} of the elements"
    return None


def propose(surveys: Sequence[Survey], tighten: bool = True) -> Proposal | str:
    """A tolerance, or why none is justified. `ntol` is tried first: it follows the input."""
    if any(found.broken for found in surveys):
        return "a case fails in a way that no tolerance mends"
    samples, refusals = [sample for found in surveys for sample in found.samples], []
    # A kernel must keep two fifths of the bits that lie between rounding and a gross fault.
    gap = max(BELOW_CEILING, min(_ceiling(samples, "ntol"), 2.0**53) ** 0.4 / ABOVE_FLOOR)
    for term in TERMS:
        floor = max(sample.worst[term] for sample in samples)
        if floor == math.inf:
            refusals.append("a result is NaN, infinite or inexact where it must not be")
            continue
        # The worst of sound errors varies from seed to seed, so tightening leaves more room.
        least = min(max(3 * floor, LEAST_NTOL), TABLE_NTOL) if tighten else TABLE_NTOL
        value = _rounded_up(max(ABOVE_FLOOR * floor, least if term == "ntol" else 1e-300))
        proposal = Proposal(term, value, floor, _ceiling(samples, term), gap)
        if term == "ntol" and floor <= TABLE_NTOL:  # it passes as it is
            return proposal
        # Just beyond the table, only the rare worst element fails, and that is never even.
        slight = term == "ntol" and floor < min(8 * TABLE_NTOL, proposal.ceiling / 64)
        if not proposal.fits:
            refusals.append(
                f"it needs {term}={floor:.3g}, and a gross fault {proposal.ceiling:.3g}"
            )
        elif not slight and (why := _uneven(samples, term, floor)):
            refusals.append(why)
        else:
            return proposal
    return refusals[0]
