"""`check_kernel` and `replay`: checks that run outside an `OpTest`."""

import os
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from inspect import signature
from pathlib import Path
from typing import Any

from opharness.case import Case
from opharness.checking.check import Job, run_check
from opharness.checking.gradients import GradientCheck, describe_omission
from opharness.checking.huge import check_huge
from opharness.checking.launch import Kernel
from opharness.checking.memo import Memo
from opharness.checking.saved import Saved, load
from opharness.config import load_config
from opharness.declare import Op
from opharness.dtypes import FLOATS, dtype_name
from opharness.errors import CheckFailed, UsageError
from opharness.place import Place, active, defines
from opharness.places import parse_spec, registered, require_place
from opharness.registry import find_op
from opharness.results import FAILURES, Result
from opharness.rules import id_matches
from opharness.tolerance import Layer


@dataclass(frozen=True)
class Report:
    """What `check_kernel` ran: one result for each dtype and check."""

    results: tuple[Result, ...]
    omissions: tuple[str, ...] = ()
    """The gradients that were not checked, and why."""

    @property
    def cases(self) -> int:
        return sum(result.cases for result in self.results)

    def __repr__(self) -> str:
        return "\n".join([*map(str, self.results), *self.omissions])


def dtypes_of(op: Op, dtypes: Any) -> list[str]:
    """The names of dtypes that an op has, from one dtype or several."""
    several = isinstance(dtypes, Iterable) and not isinstance(dtypes, str)
    names = list(dict.fromkeys(map(dtype_name, dtypes if several else [dtypes])))
    for name in names:
        if name not in op.dtypes:
            raise op.no_dtype(name)
    if not names:
        raise UsageError("dtypes is empty, so nothing would be checked")
    return names


def _check_signature(kernel: Kernel) -> None:
    op = kernel.op
    try:
        signature(kernel.function).bind(*op.inputs, **dict.fromkeys([*op.attrs, *kernel.keywords]))
    except TypeError as error:
        parameters = ", ".join([*op.inputs, *(f"{name}=..." for name in op.attrs)])
        raise UsageError(f"a {op.name} kernel is called as f({parameters}): {error}") from None
    except ValueError:  # a builtin without a signature
        pass


def check_kernel(
    op: str | Op,
    kernel: Callable[..., Any],
    *,
    dtypes: Any = None,
    place: str | Place | type[Place] = "cpu",
    seed: int = 0,
    level: str = "default",
    attrs: Mapping[str, Any] | None = None,
    where: Callable[[Case], bool] | None = None,
    case: str | os.PathLike[str] | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    ntol: float | None = None,
    elements: int | None = None,
    narrow: bool = False,
    grad: bool | None = None,
) -> Report:
    """Check a forward or backward kernel on an op's generated cases.

    Raises CheckFailed, with the smallest failing case, if the kernel is wrong or no case ran.

    Args:
        dtypes: By default float32, or the op's first dtype if it has no float32.
        attrs: Attributes that every case gets.
        where: Only the cases that it accepts are run.
        case: The file of a saved case, or the id of a generated one, to run alone.
        elements: Also run one case with more than so many elements, such as 2**31.
        narrow: Allow the narrower intermediate values that the place declares for its own kernel.
        grad: True if the gradient must be checked through the place's autograd, False if it is
            not. By default it is checked unless the kernel never has a backward.
    """
    __tracebackhide__ = True
    op, device = find_op(op), require_place(place)
    if not callable(kernel):
        raise UsageError(f"the kernel must be a function, not {type(kernel).__name__}")
    if grad is not None and not isinstance(grad, bool):
        raise UsageError(f"grad must be True, False or None, not {grad!r}")
    if grad and not (op.wrt or op.forward):
        raise UsageError(f"grad=True, but {op.name} has no gradient")
    pinned = op.plain_attrs(attrs or {})
    layer = Layer.of("the call", atol=atol, rtol=rtol, ntol=ntol)
    config, function = load_config(Path.cwd()), device.compile_function(kernel)
    job = Job(op, op.usual_dtype, device, config, function, (layer,), narrow=narrow)
    config.check_op_names(all_defined=False)
    _check_signature(Kernel(op, kernel, device))
    results: list[Result] = []
    omissions: list[str] = []

    def cases(job: Job) -> Iterable[Case]:
        drawn = job.generated(level, seed, pinned)
        return (one for one in drawn if case is None or id_matches(one.id, str(case)))

    with active(device):
        if isinstance(case, os.PathLike) or str(case).endswith(".npz"):
            results += _check_saved(job, load(Path(str(case)), op), grad)
        else:
            usual = [d for d in (op.usual_dtype, *op.dtypes) if d in device.dtypes] or op.dtypes
            for dtype in dtypes_of(op, usual[0] if dtypes is None else dtypes):
                job = replace(job, dtype=dtype, where=where or job.where, whole=case is None)
                results += _check_dtype(job, cases, grad, omissions)
                if elements and _has_passing_case(results[-1]):
                    results.append(check_huge(job, elements, seed, pinned))
                if results[-1].status in FAILURES:
                    break
    last = results[-1]
    if last.status in FAILURES:
        there = "" if place == "cpu" else f"place={device.spec or device.label!r}, "
        again = f"\n  rerun: check_kernel({op.name!r}, kernel, {there}case={last.saved!r})"
        raise CheckFailed(last.message + (again if last.saved else ""))
    idle = [result for result in results if not _has_passing_case(result)]
    if len(idle) == len(results) or (idle and case is None):
        hint = "\n  declare the kernel's domain with where= or attrs=" * bool(idle[0].unsupported)
        prefix = "no case passed; known failures: " * (idle[0].status == "known_failure")
        raise CheckFailed(prefix + idle[0].message + hint)
    if grad and omissions:
        raise CheckFailed(f"{omissions[0]} (grad=True)")
    return Report(tuple(result for result in results if result not in idle), tuple(omissions))


def _has_passing_case(result: Result) -> bool:
    return result.status in ("passed", "known_failure") and result.cases > result.known


def _run_with_hint(job: Job, cases: Iterable[Case]) -> Result:
    result = run_check(job, cases)
    own = replace(job, narrow=True).arithmetic
    if "values" not in result.kinds or own == job.arithmetic:
        return result
    hint = (
        f"\n  {job.place.label}'s own {job.op.name} has {own.accumulator or 'coarser'} intermediate"
        " values; narrow=True allows yours the same"
    )
    return replace(result, message=result.message + hint)


def _check_dtype(
    job: Job, cases: Callable[[Job], Iterable[Case]], grad: bool | None, omissions: list[str]
) -> list[Result]:
    """The kernel's result and then its gradient's. What is not checked goes to `omissions`."""
    is_differentiable = bool(job.op.wrt) and job.dtype in FLOATS
    if is_differentiable and grad is not False and defines(job.place, "linearize"):
        job = replace(job, memo=Memo())  # the forward cases run again in training mode
    result = _run_with_hint(job, cases(job))
    if not is_differentiable or result.status in FAILURES:
        return [result]
    if grad is False:
        omissions.append(describe_omission(job, "grad=False"))
        return [result]
    if job.whole and not _has_passing_case(result):
        return [result]
    check = GradientCheck(job, cases, _run_with_hint)
    gradient = check.check()
    omissions += check.omissions
    return [result, gradient] if gradient else [result]


def _prepare_replay(job: Job, saved: Saved) -> Job:
    return replace(
        job,
        check="" if job.function else saved.check,
        dtype=saved.case.dtype,
        layers=(*saved.layers, *job.layers),
        unchecked=saved.unchecked,
        whole=False,
        folder=None,
    )


def _check_saved(job: Job, saved: Saved, grad: bool | None) -> list[Result]:
    """A saved case on a user's kernel: also in training mode or, if it is a gradient's, as that."""
    job, case = _prepare_replay(job, saved), saved.case
    if case.op is job.op:
        result = _run_with_hint(job, [case])
        if result.status in FAILURES or grad is False or not job.op.wrt or job.dtype not in FLOATS:
            return [result]
        failure = GradientCheck(
            job, lambda job: [] if job.op.forward else [case], _run_with_hint
        ).check()
        return [failure if failure and failure.status in FAILURES else result]
    if (gradient := GradientCheck(job, lambda _: [], _run_with_hint).replay(case)) is None:
        raise UsageError(f"the saved case is one of {case.op.name}, not of {job.op.name}")
    return [gradient]


def replay(path: Path, spec: str | None = None) -> Result:
    """Run a saved case on a place's own kernel; by default on the place where it failed."""
    device = require_place(spec) if spec else None  # an adapter may define the case's op
    saved = load(path)
    if device is None:
        if not saved.place:
            raise UsageError(
                "it failed on your own kernel: give it to check_kernel as case=, or name a --place"
            )
        # Importing a module because a file says so would run code from that file.
        if parse_spec(saved.place)[0] not in registered():
            raise UsageError(f"name the place to run it on: --place {shlex.quote(saved.place)}")
        device = require_place(saved.place)
    with active(device):
        job = Job(saved.case.op, saved.case.dtype, device, load_config(Path.cwd()))
        return run_check(_prepare_replay(job, saved), [saved.case])
