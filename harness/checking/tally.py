"""What the cases of one check add up to, including the verdicts that need all of them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from opharness.case import Case
from opharness.checking.compare import Bias
from opharness.checking.judge import Judge, Score
from opharness.checking.known import KnownFilter
from opharness.checking.launch import Wrong
from opharness.checking.patterns import patterns
from opharness.rules import KnownFailure


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    """By the field of `Result` that they go to."""
    worst: float = 0.0
    reasons: dict[str, None] = field(default_factory=dict)
    """Why cases were unsupported or excluded."""
    implementations: set[str] = field(default_factory=set)
    passed: list[str] = field(default_factory=list)
    failed: list[tuple[str, set[tuple[str, str]]]] = field(default_factory=list)
    """For each failing case, its id and the kind and output of each of its failures."""
    worst_failure: float = 0.0
    largest_size: int = 0
    """The most elements in an input or output of a passing case."""
    known: dict[KnownFailure, bool] = field(default_factory=dict)
    """The known failures that covered a case, and whether one of those failed."""
    _spared: Counter[KnownFailure] = field(default_factory=Counter)
    _bias: dict[str, Bias] = field(default_factory=dict)
    _told: dict[tuple[str, str], bool] = field(default_factory=dict)
    _hidden: Counter[tuple[str, str]] = field(default_factory=Counter)
    _judge: Judge | None = None
    _bias_judge: Judge | None = None
    _vacuous: bool = False
    _tolerance: str = ""

    def skip(self, kind: str, reason: str) -> None:
        self.counts[kind] += 1
        self.reasons[reason] = None

    def add_known(self, entries: Iterable[KnownFailure]) -> None:
        self.counts["known"] += 1
        self.known.update(dict.fromkeys(entries, True))

    def add_failure(self, case: Case, wrong: Wrong) -> None:
        failures = [wrong, *wrong.others]
        self.counts.update(("cases", "failed"))
        self.failed.append((case.id, {(one.public_kind, one.output) for one in failures}))
        self._measure_failures(failures)

    def _measure_failures(self, failures: Iterable[Wrong]) -> None:
        for ratios in (wrong.detail.ratios for wrong in failures if wrong.detail):
            # A NaN in one element must not hide that the finite errors have grown.
            largest = ratios.max(initial=0, where=ratios < float("inf"))
            self.worst_failure = max(self.worst_failure, float(largest))

    def group_failures(self) -> dict[str, Any]:
        """For each kind of failure: patterns for its cases, and its outputs."""
        groups: dict[str, Any] = {}
        for kind in sorted({kind for _, pairs in self.failed for kind, _ in pairs}):
            outputs = {name: {o for k, o in pairs if k == kind} for name, pairs in self.failed}
            others = [*self.passed, *(name for name in outputs if not outputs[name])]
            names = set[str]().union(*outputs.values())
            groups[kind] = {
                "cases": patterns([name for name in outputs if outputs[name]], others),
                "outputs": [] if "" in names else sorted(names),
            }
        return groups

    def add(self, case: Case, score: Score, judge: Judge | None, known: KnownFilter) -> None:
        """Count a case that passed, or that failed only as known."""
        self.counts["cases"] += 1
        if judge is not self._bias_judge:  # other layouts of one call repeat its errors
            self._bias_judge = judge
            for label, bias in score.bias.items():
                self._bias[label] = self._bias.get(label, Bias()) + bias
        if known.excused:
            self.add_known(known.confirmed)
            self._measure_failures(known.excused)
            return
        self.passed.append(case.id)
        for entry in known.covering:
            self._spared[entry] += 1
            if entry.where is None or self._spared[entry] >= 50:  # a condition is seldom exact
                self.known.setdefault(entry, False)
        self.worst = max(self.worst, score.worst)
        if judge and judge is not self._judge:
            arrays = (*case.arrays.values(), *(b.reference for b in judge.bounds.values()))
            self.largest_size = max([self.largest_size, *(array.size for array in arrays)])
            tells = judge.lazy_answers()
            for guess, told in tells.items():
                self._told[guess] = told or self._told.get(guess, False)
                if not told:
                    self._hidden[guess] += 1
                    self._tolerance = str(judge.bounds[guess[0]].tolerance)
            self._judge, self._vacuous = judge, not all(tells.values())
        self.counts["vacuous"] += self._vacuous

    def find_biases(self) -> Iterator[Wrong]:
        """The outputs whose errors, over all the cases together, are biased."""
        for label, bias in self._bias.items():
            if verdict := bias.verdict():
                yield Wrong("bias", f"{label}: {verdict}", label=label)

    def is_mostly_declined(self) -> bool:
        """Whether the kernel took under a twentieth of the cases, or only tiny ones."""
        ran, declined = self.counts["cases"], self.counts["unsupported"]
        return declined > 19 * ran or (declined > ran and 0 < self.largest_size <= 64)

    def blindness(self) -> str | None:
        """What is wrong, if no case could tell a right kernel from one that does no work."""
        for (label, guess), told in self._told.items():
            # An input has an output's shape by chance in a few cases; that shows nothing.
            if not told and self._hidden[label, guess] > 4:
                return (
                    f"the cases are vacuous: a kernel that returned {guess} as {label} would have"
                    f" passed them all\ntolerance: {self._tolerance}"
                )
        if not any(told for (_, guess), told in self._told.items() if guess == "zeros"):
            return "the cases are vacuous: a kernel that returned zeros would have passed them all"
        return None
