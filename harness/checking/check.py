"""One check: many cases on one kernel, ending in a `Result`. Every front end comes through here."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from opharness.case import Case
from opharness.cases.generate import generate
from opharness.checking.dynamo import RecompileLimit
from opharness.checking.failure import described, failure_text, heading
from opharness.checking.known import KnownFilter
from opharness.checking.launch import Kernel, Wrong, blamed
from opharness.checking.memo import Memo
from opharness.checking.patterns import patterns
from opharness.checking.saved import Saved, save
from opharness.checking.tally import Tally
from opharness.checking.trial import Subject, Trial
from opharness.config import Config
from opharness.declare import Op
from opharness.errors import Unsupported
from opharness.place import Arithmetic, Place, defines
from opharness.programs.composite import SHAPES, composite_arithmetic, composite_kernel
from opharness.results import COMPOSITE, Key, Result
from opharness.rules import KnownFailure, matching
from opharness.tolerance import Layer

CASE_FOLDER = Path(".opharness", "cases")


@dataclass(frozen=True)
class Job:
    """What to check, and on which terms."""

    op: Op
    dtype: str
    place: Place
    config: Config = field(default_factory=Config)
    function: Callable[..., Any] | None = None
    """The kernel, if it is not the place's own."""
    layers: tuple[Layer, ...] = ()
    """The tolerances of the class and the call."""
    unchecked: tuple[str, ...] = ()
    where: Callable[[Case], bool] = lambda case: True
    whole: bool = True
    """The cases are a generated set, which together must be able to tell right from wrong."""
    folder: Path | None = CASE_FOLDER
    """Where a failing case is shrunk and saved to; None for neither."""
    check: str = ""
    """One of the composite checks; by default the op's own kernel is checked."""
    survey: bool = False
    """After a failure the other cases still run, to tell which of them fail."""
    memo: Memo | None = None
    narrow: bool = False
    """`function` may compute as the place's own kernel does."""

    @property
    def key(self) -> Key:
        return Key.of(self.op, self.place, self.dtype, self.check)

    @property
    def arithmetic(self) -> Arithmetic:
        if self.check in COMPOSITE:
            return composite_arithmetic(self.place, self.dtype)
        own = self.narrow or not self.function
        declared = self.place.own_arithmetic if own else self.place.arithmetic
        return declared(self.op.name, self.dtype)

    def generated(
        self, level: str, seed: int, pinned: Mapping[str, Any] | None = None
    ) -> Iterator[Case]:
        shapes = self.place.shapes
        if self.check in COMPOSITE:
            shapes = SHAPES[level] if self.dtype == "float32" else (SHAPES[level] + 1) // 2
        refills = 9 if shapes and self.check not in COMPOSITE and level != "quick" else 0
        make = partial(generate, self.op, self.dtype, level, seed, pinned, shapes, refills)
        return self.memo.cases((self.op, repr(make.args[1:])), make) if self.memo else make()

    def save(self, case: Case) -> Path:
        assert self.folder is not None
        spec = "" if self.function else self.place.spec or self.place.label
        return save(Saved(case, spec, self.key.check, self.layers, self.unchecked), self.folder)

    def known_failures(self, key: Key) -> list[KnownFailure]:
        """Those of an adapter are about its own kernels."""
        own = self.place.known_failures if self.function is None else ()
        return matching([*own, *self.config.known_failures], key)

    def _kernel(self, op: Op) -> Kernel | None:
        function = self.place.find_kernel(op.name, self.dtype) if not self.function else None
        if self.check in COMPOSITE:
            known = (*self.place.known_failures, *self.config.known_failures)
            function = composite_kernel(op, self.place, known, compiled=self.check == "compiled")
        elif op is self.op and self.function:
            function = self.place.adapted(op, self.dtype, self.function)
        return Kernel(op, function, self.place) if function else None

    def subject(self) -> Subject | None:
        """The kernel and its terms; None if the place has no such kernel."""
        place, op, key = self.place, self.op, self.key
        kernel = self._kernel(op)
        if kernel is None or self.dtype not in place.dtypes:
            return None
        forward = self._kernel(op.forward) if op.forward and op.forward.audit else None
        overrides = [*matching(place.overrides, key), *matching(self.config.overrides, key)]
        layers = (*(override.layer for override in overrides), *self.layers)
        known = self.known_failures(key)

        def admits(case: Case) -> bool:
            crashes = any(not entry.run and entry.covers(case) for entry in known)
            return bool(self.where(case)) and not crashes and not place.excludes(case)

        terms = (self.arithmetic, layers, self.unchecked, admits, forward)
        return Subject(kernel, key, *terms, known_failures=tuple(known))


def applicable(job: Job, kernel: Kernel, cases: Iterable[Case]) -> Iterator[Case]:
    """Leave out the variants of a case that this kernel would not see as different."""
    layouts = defines(job.place, "view")
    tensor_attrs = job.place.takes_tensor_attrs and job.function is None
    shown = None
    for case in cases:
        if job.check in COMPOSITE:
            if case.variant:
                continue
            case = replace(case, layouts={}, repeat=False, then=None)
        if case.tensor_attrs and not tensor_attrs:
            continue
        if case.no_grad_set and case.recipe and "no_grad_set" not in kernel.keywords:
            continue
        if case.layouts and not layouts:
            if case.inputs is shown:
                continue
            case = replace(case, layouts={})
        shown = case.inputs
        if job.where(case):
            yield case


def run_check(job: Job, cases: Iterable[Case]) -> Result:
    """Run cases, by default until one fails that is not known to."""
    key, subject, place = job.key, job.subject(), job.place
    if subject is None:
        return no_kernel(key, job.op)
    tally = Tally()
    failure = _run_cases(job, subject, cases, tally)
    verdict = failure or _decide_verdict(job, tally, subject.known_failures)
    stale = [entry for entry, has_failed in tally.known.items() if not has_failed]
    return Result(
        **{**key._asdict(), **tally.counts, **verdict},
        worst=float(f"{tally.worst:.2g}"),
        worst_failure=float(f"{min(tally.worst_failure, 1e300):.2g}"),
        stale=[entry.name for entry in stale] if not failure else [],
        confirmed=[entry.name for entry in tally.known if entry not in stale],
        not_exercised=sorted(
            [*job.op.untried, *["guard bands", "layouts"] * (not defines(place, "view"))]
        ),
        implementations=sorted(tally.implementations),
    )


def _run_cases(job: Job, subject: Subject, cases: Iterable[Case], tally: Tally) -> dict[str, Any]:
    """The result's fields for the first failure that is not known; empty if there is none."""
    trial, place = Trial(subject, job.memo), job.place
    failure: dict[str, Any] = {}
    with RecompileLimit() as recompile_limit:
        for case in applicable(job, subject.kernel, cases):
            if reason := place.excludes(case):
                tally.skip("excluded", reason)
                continue
            known = KnownFilter(subject.known_failures, case)
            if not known.may_run:
                tally.add_known(known.covering)
                continue
            recompile_limit.lift(reset=job.whole and bool(job.function))
            try:
                score = trial.run(case, known)
                with blamed("implementation"):
                    tally.implementations.update(filter(None, [place.implementation()]))
            except Unsupported as declined:
                tally.skip("unsupported", str(declined) or "the kernel raised Unsupported")
            except Wrong as wrong:
                tally.add_failure(case, wrong)
                if not failure:
                    failure = described(subject, case, wrong, job.save if job.folder else None)
                    notes = known.explain_mismatch(wrong)
                    failure["message"] = failure_text(failure["message"], notes)
                if not job.survey or wrong.kind == "guard" or place.broken():
                    return failure | {"kinds": tally.group_failures()}
            else:
                with np.errstate(all="ignore"):
                    tally.add(case, score, trial.judge, known)
    if failure and job.whole:
        failing = failure["failing"] = patterns([name for name, _ in tally.failed], tally.passed)
        has_traits = failing[-1][0] == "*" != failing[0]
        traits = f": those like {', '.join(failing)}" if has_traits else ""
        failure["message"] += (
            f"\n  {len(tally.failed)} of {tally.counts['cases']} cases fail{traits}"
        )
    return failure and failure | {"kinds": tally.group_failures()}


def _decide_verdict(job: Job, tally: Tally, known: Sequence[KnownFailure]) -> dict[str, Any]:
    """The status and message of a check in which no single case failed."""
    head, why = heading(job.key, job.op), "; ".join(list(tally.reasons)[:3])
    if not tally.counts["cases"] + tally.counts["known"]:
        why = why or "none was selected (an id holds for one level and seed)"
        return {"status": "unsupported", "message": f"{head}: no case ran: {why}"}
    biases = []
    for bias in tally.find_biases():
        excusing = [e for e in known if e.blanket and e.excuses("values", bias.output)]
        tally.known.update(dict.fromkeys(excusing, True))
        biases += [] if excusing else [bias]
    if biases:
        message = failure_text(f"{head} failed", [biases[0].message])
        kinds = {"values": {"cases": ["*"], "outputs": sorted({bias.output for bias in biases})}}
        return {"status": "failed", "message": message, "failing": ["*"], "kinds": kinds}
    if job.whole and job.check not in COMPOSITE and tally.is_mostly_declined():
        ran, declined = tally.counts["cases"], tally.counts["unsupported"]
        counts = f"{declined} cases were declined, and the {ran} that ran are too few or too small"
        return {"status": "unsupported", "message": f"{head}: {counts}: {why}"}
    if reasons := [entry.reason for entry, has_failed in tally.known.items() if has_failed]:
        return {"status": "known_failure", "message": "; ".join(reasons)}
    if job.whole and job.check not in COMPOSITE and (flaw := tally.blindness()):
        if tally.counts["unsupported"] > tally.counts["cases"]:
            return {"status": "unsupported", "message": f"{head}: no telling case ran: {why}"}
        return {"status": "failed", "message": failure_text(f"{head} failed", [flaw])}
    return {"status": "passed", "message": job.op.caveats.get(job.op.name, "")}


def no_kernel(key: Key, op: Op) -> Result:
    return Result(
        *key, "unsupported", message=f"{key.place} has no {key.dtype} kernel for {op.name}"
    )
