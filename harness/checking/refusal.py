"""The check `invalid`: a place that opts in must refuse the calls that the reference refuses."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from opharness.case import Case
from opharness.cases.generate import generate
from opharness.checking import crash
from opharness.checking.check import Job, no_kernel
from opharness.checking.expect import expect, reference
from opharness.checking.failure import failure_text, heading
from opharness.checking.launch import Launcher, Wrong
from opharness.declare import Op
from opharness.errors import InvalidCall, Unsupported
from opharness.place import Arithmetic
from opharness.results import Result, Status


def invalid_cases(op: Op, dtype: str, seed: int) -> Iterator[tuple[Case, Case]]:
    """Small valid cases, each with a spoilt copy that the reference refuses."""
    plain = (case for case in generate(op, dtype, "quick", seed) if not case.variant)
    for valid in islice(plain, 12):
        for spoilt in (case for spoil in op.invalid for case in spoil(valid)):
            try:
                reference(op, spoilt.inputs, spoilt.attrs)
            except InvalidCall:
                yield valid, spoilt


def check_invalid(job: Job, seed: int) -> Result:
    key, subject = job.key._replace(check="invalid"), job.subject()
    if subject is None:
        return no_kernel(key, job.op)
    known = job.known_failures(key)
    counts: Counter[str] = Counter()
    reasons: dict[str, None] = {}
    for valid, case in invalid_cases(job.op, job.dtype, seed):
        if not job.where(case):
            continue
        targets = expect(valid, Arithmetic())
        with np.errstate(all="ignore"), crash.running(key, case):
            try:  # a kernel that raises on the valid call too has refused nothing
                Launcher(subject.kernel, valid).call(targets, {})
            except (Wrong, Unsupported):
                counts["unsupported"] += 1
                continue
            counts["cases"] += 1
            with suppress(Unsupported):
                try:
                    Launcher(subject.kernel, case).call(targets, {})
                    kind, flaw = "values", "the kernel returned a result; it should have raised"
                except Wrong as wrong:
                    if wrong.public_kind == "exception":
                        continue
                    kind, flaw = wrong.public_kind, wrong.message
                covering = [e.reason for e in known if e.covers(case) and e.excuses(kind, "")]
                if not covering:
                    head = f"{heading(key, job.op)} accepted the invalid call {case.id}"
                    message = failure_text(head, [flaw])
                    kinds = {kind: {"cases": [case.id], "outputs": []}}
                    status: Status = "crashed" if kind == "crash" else "failed"
                    fields: dict[str, Any] = {"message": message, "case": case.id, "kinds": kinds}
                    return Result(*key, status, counts["cases"], **fields)
                counts["known"] += 1
                reasons.update(dict.fromkeys(covering))
    if not counts["cases"]:
        return Result(*key, "unsupported", message=f"{heading(key, job.op)}: no invalid call ran")
    return Result(
        *key,
        "known_failure" if reasons else "passed",
        counts["cases"],
        message="; ".join(reasons),
        known=counts["known"],
        unsupported=counts["unsupported"],
    )
