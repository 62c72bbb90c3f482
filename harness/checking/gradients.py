"""Checking the gradient that a place's autograd makes of a user's forward kernel."""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain

from opharness.autograd import Backward, TrainingForward
from opharness.case import Case
from opharness.checking.check import Job
from opharness.checking.expect import reference
from opharness.checking.launch import Kernel
from opharness.dtypes import is_float
from opharness.place import defines
from opharness.results import FAILURES, Result
from opharness.tracing.vjp import gradient_of, join_outputs

type Cases = Callable[[Job], Iterable[Case]]
type Run = Callable[[Job, Iterable[Case]], Result]


@dataclass
class GradientCheck:
    """The forward value in training mode, and then the gradient from each output that has one."""

    job: Job
    """That of the forward kernel."""
    get_cases: Cases
    run: Run
    omissions: list[str] = field(default_factory=list)
    """What was not checked, and why."""

    def check(self) -> Result | None:
        """The first failure or else the gradient's result; None if there is no gradient."""
        job, op, place = self.job, self.job.op, self.job.place
        assert job.function is not None
        if not defines(place, "linearize"):
            if backward := place.differentiate(op, job.function):
                return self._check_backward(replace(job, op=gradient_of(op), function=backward))
            self._omit(f"{place.label} has no autograd; check a kernel for {op.name}_grad")
            return None
        if op.audit or "out" in Kernel(op, job.function, place).keywords:
            self._omit(
                "the op is random" if op.audit else "autograd cannot follow a write to `out`"
            )
            return None
        cases = iter(self.get_cases(job))
        if (first_case := next(cases, None)) is None:  # `case=` names one of the gradient
            return self._check_from_outputs([])
        outputs = self._list_differentiable_outputs(first_case)
        training = TrainingForward(place, op, job.function, outputs)
        cases = _freeze_inputs(chain([first_case], cases), every_case=True)
        result = self.run(replace(job, function=training), cases)
        if result.status in FAILURES:
            note = "only in training mode: the kernel is right if no input requires a gradient"
            return replace(result, message=f"{result.message}\n  {note}")
        connected = [name for name in outputs if name in training.connected]
        if not connected:
            self._omit(training.reason)
            return None
        for name in outputs:
            if name not in connected:
                self._omit("it carries no autograd graph", f" from output {name}")
        for name, array in first_case.arrays.items():
            if op.own and name not in op.wrt and is_float(array):
                self._omit("its values come from a function in `domains`", f" of input {name}")
        return self._check_from_outputs(connected)

    def replay(self, case: Case) -> Result | None:
        """Run one saved case of the gradient; None if the place has no autograd."""
        self.get_cases = lambda job: [replace(case, op=job.op)]
        if not defines(self.job.place, "linearize"):
            return self.check()
        is_joined = self.job.op.own and isinstance(case.inputs["out_grad"], list)
        return self._check_from_outputs(self._find_outputs(case) if is_joined else [])

    def _find_outputs(self, case: Case) -> list[str]:
        """The outputs that carry a graph for the inputs of a gradient's case."""
        job, op = self.job, self.job.op
        assert job.function is not None
        upstream_count = len(case.inputs["out_grad"])
        case = replace(case, op=op, inputs={n: case.inputs[n] for n in op.inputs}, no_grad_set=())
        outputs = self._list_differentiable_outputs(case)
        training = TrainingForward(job.place, op, job.function, outputs)
        self.run(replace(job, function=training, unchecked=()), [case])
        is_whole = len(training.connected) == upstream_count
        return [name for name in outputs if name in training.connected or not is_whole]

    def _check_from_outputs(self, outputs: list[str]) -> Result | None:
        """By default from the first output."""
        job, op = self.job, self.job.op
        assert job.function is not None
        outputs = outputs or [op.outputs[0]]
        joined = op if outputs == [op.outputs[0]] else join_outputs(op, tuple(outputs))
        backward = Backward(job.place, op, job.function, outputs, has_backward=True)
        gradient = self._check_backward(replace(job, op=gradient_of(joined), function=backward))
        if gradient and gradient.status in FAILURES and backward.has_lost_graph:
            note = "some calls returned a result without an autograd graph, and others one with"
            return replace(gradient, message=f"{gradient.message}\n  {note}")
        return gradient

    def _check_backward(self, job: Job) -> Result | None:
        result = self.run(job, _freeze_inputs(self.get_cases(job), every_case=False))
        if result.status != "unsupported":
            return result
        self._omit(result.message)
        return None

    def _list_differentiable_outputs(self, case: Case) -> list[str]:
        """A catalogue op's later outputs are indices, masks and statistics."""
        op = self.job.op
        if not op.own:
            return [op.outputs[0]]
        outputs = reference(op, case.inputs, case.attrs)
        return [name for name, array in outputs.items() if is_float(array)]

    def _omit(self, reason: str, part: str = "") -> None:
        self.omissions.append(describe_omission(self.job, reason, part))


def describe_omission(job: Job, reason: str, part: str = "") -> str:
    key = job.key._replace(check="grad")
    return f"{key}: the gradient{part} was not checked: {reason}"


def _freeze_inputs(cases: Iterable[Case], *, every_case: bool) -> Iterator[Case]:
    """Give generated cases a subset of inputs that require no gradient, chosen by the case's id.

    With `every_case`, each may get one; otherwise those that have a frozen input get another set.
    """
    for case in cases:
        names = [n for n in (case.op.forward or case.op).wrt if case.inputs[n] is not None]
        if case.recipe and len(names) > 1 and (every_case or case.no_grad_set):
            rng = random.Random(case.id)
            frozen = rng.sample(names, rng.randrange(0 if every_case else 1, len(names)))
            case = replace(case, no_grad_set=tuple(name for name in names if name in frozen))
        yield case
