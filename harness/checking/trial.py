"""One case on one kernel: the call, its repeats, and the verdict on each."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from opharness.case import Case
from opharness.checking import crash
from opharness.checking.expect import Target, expect, rounded_reference
from opharness.checking.judge import Judge, Observer, Score
from opharness.checking.known import KnownFilter
from opharness.checking.launch import Kernel, Launcher, Wrong
from opharness.checking.memo import Memo
from opharness.checking.staging import same_bits
from opharness.dtypes import FORMATS, INTEGERS, Array, widen
from opharness.errors import Unsupported, UsageError
from opharness.place import Arithmetic
from opharness.results import Key
from opharness.rules import KnownFailure
from opharness.slots import each, leaves, refill
from opharness.tolerance import EXACT, TABLE, Layer, Tolerance, stack_on_exact, stacked


@dataclass(frozen=True)
class Subject:
    """A kernel, and the terms on which it is judged."""

    kernel: Kernel
    key: Key
    arithmetic: Arithmetic
    layers: tuple[Layer, ...] = ()
    unchecked: tuple[str, ...] = ()
    """Outputs that are not compared."""
    admits: Callable[[Case], bool] = lambda case: True
    """Whether the harness may run a case that it derived itself: a sequel, or a smaller one."""
    forward: Kernel | None = None
    """For the gradient of a random op, the forward kernel whose draw it must follow."""
    observer: Observer | None = None
    known_failures: tuple[KnownFailure, ...] = ()

    def tolerance(self, target: Target) -> Tolerance:
        if (
            target.dtype not in FORMATS
            and self.key.dtype not in INTEGERS
            and target.dtype.itemsize > 1
        ):
            return EXACT  # a float tolerance is not meant for indices
        if target.dtype == np.bool_:
            return EXACT
        if target.exact:
            return stack_on_exact(self.layers)
        return stacked(TABLE[target.dtype], self.layers)


@contextmanager
def _noting(note: str) -> Iterator[None]:
    try:
        yield
    except Wrong as wrong:
        wrong.notes.append(note)
        raise


class Trial:
    """Runs cases. Consecutive cases with the same inputs share one reference."""

    def __init__(self, subject: Subject, memo: Memo | None = None) -> None:
        self.subject, self.kernel, self.memo = subject, subject.kernel, memo
        self._last: tuple[Judge, Mapping[str, Any]] | None = None

    @property
    def judge(self) -> Judge | None:
        """The judge of the last case, unless that failed before it had one."""
        return self._last[0] if self._last else None

    def run(self, case: Case, known: KnownFilter | None = None) -> Score:
        """Raise `Wrong` for a failure that is not known, and `Unsupported` for a declined case."""
        known, score = known or KnownFilter(self.subject.known_failures, case), Score()
        with np.errstate(all="ignore"), crash.running(self.subject.key, case), known:
            last = self._last[0].case if self._last else None
            same = last is not None and last.inputs is case.inputs and last.attrs is case.attrs
            # A forward kernel may draw in the order of memory, so each layout has its own mask.
            if not same or (case.op.forward and case.op.forward.audit):
                self._last = None  # frees its memory first
                self._last = self._prepare(case, case)
            assert self._last is not None
            judge, forward = self._last
            optional = [f"{name}_grad" for name in case.no_grad_set]
            launcher = Launcher(self.kernel, case)
            first = launcher.call(judge.targets, forward)
            score = judge.score(first, optional, known.excuse)
            if case.repeat:
                with suppress(Unsupported):
                    self._sequel(launcher, case, first)
                launcher.rewrite(case)
                with _noting("differs between runs: an earlier call with these inputs was right"):
                    again = launcher.call(judge.targets, forward)
                    judge.score(again, optional, known.excuse)
                if self.kernel.op.audit and not _all_same(first, again):
                    raise Wrong("seed", "two calls with the same seed gave different draws")
            if self.kernel.op.in_place and "out" in self.kernel.keywords and not case.layouts:
                pairs = ", ".join(f"{out} over {x}" for out, x in self.kernel.op.in_place.items())
                with _noting(f"only in place ({pairs})"):
                    outputs = launcher.call(judge.targets, forward, in_place=True)
                    judge.score(outputs, (), known.excuse)
        return score

    def _prepare(self, case: Case, source: Case) -> tuple[Judge, Mapping[str, Any]]:
        """The judge of `source` or of its sequel, and the forward outputs if they are asked for."""
        op, wants_outputs = case.op.forward, "outputs" in self.kernel.keywords
        outputs: Mapping[str, Any] = {}
        drawn = None
        if op is not None and (wants_outputs or op.audit):
            inputs = {name: case.inputs[name] for name in op.inputs}
            outputs = rounded_reference(op, inputs, case.attrs)
            if op.audit:
                outputs = self._drawn(replace(case, op=op, inputs=inputs, given={}), outputs)
                drawn = op.packed(each(widen, outputs))
        subject, arithmetic = self.subject, self.subject.arithmetic
        make = partial(expect, case, arithmetic, drawn)
        if self.memo and drawn is None and case.recipe:
            if case.dtype != "float16":  # the accumulator's floor is as high
                arithmetic = replace(arithmetic, flush_to_zero=False)
            targets = self.memo.targets(source, (case is source, arithmetic), make)
        else:
            targets = make()
        judge = Judge(case, targets, subject.tolerance, subject.unchecked, subject.observer)
        return judge, outputs if wants_outputs else {}

    def _drawn(self, case: Case, example: Mapping[str, Any]) -> Mapping[str, Any]:
        """The random op's outputs that its backward kernel must agree with."""
        if self.subject.forward is None:
            if "outputs" not in self.kernel.keywords:
                name = self.kernel.op.name
                raise UsageError(f"a {name} kernel that is checked alone must take `outputs`")
            return example
        wanted = each(lambda x: Target(x, x.dtype), example)
        outputs = Launcher(self.subject.forward, case).call(wanted, {})
        if each(np.shape, outputs) != each(np.shape, leaves(example)):
            raise Wrong("outputs", "the forward kernel gave outputs of the wrong shape")
        return refill(example, outputs)

    def _sequel(self, launcher: Launcher, case: Case, first: Mapping[str, Array]) -> None:
        """A near-identical call, which must be right and leave the first call's outputs alone."""
        sequel = case.sequel()
        if sequel is None or not self.subject.admits(sequel):
            return
        known = KnownFilter(self.subject.known_failures, sequel)
        if any(set(entry.kinds) != {"values"} for entry in known.covering):
            return  # it may leave the buffers in any state
        judge, forward = self._prepare(sequel, case)
        launcher.rewrite(sequel)
        earlier = launcher.tensors
        before = launcher.fetch(earlier)  # an output may be a view of an input
        change = (
            ", ".join(f"{k}={v}" for k, v in (case.then or {}).items()) or "its values reversed"
        )
        with _noting(
            f"the case itself passed; this is the next call, in the same buffers with {change}"
        ):
            outputs = launcher.call(judge.targets, forward)
            judge.score(outputs, [f"{name}_grad" for name in case.no_grad_set], known.excuse)
        if not _all_same(before, launcher.fetch(earlier)):
            raise Wrong("alias", "a later call changed the output of an earlier one")
        if case.op.audit and "seed" in (case.then or {}) and _all_same(first, outputs):
            assert self.judge is not None
            examples = zip(leaves(self.judge.targets).values(), leaves(judge.targets).values())
            if max(np.count_nonzero(a.value != b.value) for a, b in examples) > 64:
                raise Wrong("seed", "two seeds gave the same draw")


def _all_same(a: Mapping[str, Array], b: Mapping[str, Array]) -> bool:
    return a.keys() == b.keys() and all(same_bits(a[label], b[label]) for label in a)
