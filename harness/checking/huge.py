"""One case past a given number of elements, such as 2**31, where 32-bit indices wrap.

No float64 reference of that size would fit in memory. So a small case is repeated along its first
axis, and each repeat of the output is held to the small case's reference.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from opharness.archive import get_memory_bytes
from opharness.case import Case
from opharness.cases.generate import generate
from opharness.checking import crash
from opharness.checking.check import Job
from opharness.checking.expect import expect, reference
from opharness.checking.failure import failure_text, heading
from opharness.checking.judge import Judge
from opharness.checking.launch import Wrong, blamed, returned_slots
from opharness.dtypes import Array
from opharness.errors import InvalidCall, Unsupported, UsageError
from opharness.results import Result
from opharness.slots import leaves, refill


def _repeated(case: Case, times: int) -> Mapping[str, Any]:
    """The inputs, repeated along the first axis wherever that is as long as the first input's."""
    first = next(iter(case.arrays.values()))

    def tiled(x: Array) -> Array:
        along = x.ndim == first.ndim and len(x) == len(first)
        return np.tile(x, (times,) + (1,) * (x.ndim - 1)) if along else x

    return refill(case.inputs, {label: tiled(x) for label, x in case.arrays.items()})


def _tiles(job: Job, seed: int, pinned: Mapping[str, Any]) -> Iterator[Case]:
    """Cases of odd size, so that a wrapped index finds other values, whose outputs repeat too."""
    for case in generate(job.op, job.dtype, "default", seed, pinned):
        first = next(iter(case.arrays.values()), np.empty(0))
        suits = first.size > 1000 and first.size % 2
        if suits and not case.variant and case.finite and job.where(case):
            once = leaves(reference(job.op, case.inputs, case.attrs))
            try:
                twice = leaves(reference(job.op, _repeated(case, 2), case.attrs))
            except InvalidCall:
                continue
            if all(
                x.ndim
                and np.ptp(x * 1.0)
                and twice[k].shape == (2 * len(x), *x.shape[1:])
                and np.allclose(twice[k], np.concatenate([x, x]), 1e-9, 0, True)
                for k, x in once.items()
            ):
                yield case


def check_huge(job: Job, elements: int, seed: int, pinned: Mapping[str, Any]) -> Result:
    key, subject, place = job.key, job.subject(), job.place
    assert subject is not None
    with np.errstate(all="ignore"):
        tile = next(islice(_tiles(job, seed, pinned), 1), None)
    if tile is None or "outputs" in subject.kernel.keywords:
        raise UsageError(
            f"elements= needs a kernel that works row by row, which {job.op.name} does not"
        )
    times = elements // next(iter(tile.arrays.values())).size + 2
    targets = expect(tile, subject.arithmetic)
    small = [
        *tile.arrays.values(),
        *(np.empty(t.value.shape, t.dtype) for t in leaves(targets).values()),
    ]
    needed = times * (sum(x.nbytes for x in small) + max(x.nbytes for x in small))
    if needed > (memory := get_memory_bytes()):
        raise UsageError(
            f"{elements} elements need {needed / 2**30:.1f} GiB; there are {memory / 2**30:.1f}"
        )
    case = replace(tile, key=f"{tile.key}/repeated-{times}-times")
    judge, done = Judge(tile, targets, subject.tolerance, ()), 0
    try:
        with np.errstate(all="ignore"), crash.running(key, case):
            with blamed("the kernel"):
                tensors = {k: place.to_device(x) for k, x in leaves(_repeated(tile, times)).items()}
                extra: dict[str, Any] = {"place": place, "no_grad_set": frozenset()}
                if "out" in subject.kernel.keywords:
                    blank = {
                        k: place.to_device(
                            np.zeros((times * len(t.value), *t.value.shape[1:]), t.dtype)
                        )
                        for k, t in leaves(targets).items()
                    }
                    extra["out"] = job.op.packed(refill(targets, blank))
                chosen = {name: extra[name] for name in subject.kernel.keywords}
                result = subject.kernel.function(
                    *refill(tile.inputs, tensors).values(), **tile.attrs, **chosen
                )
                place.synchronize()
                del tensors
                slots = leaves(returned_slots(job.op, extra.get("out", result)))
                parts = {k: np.split(np.asarray(place.to_host(x)), times) for k, x in slots.items()}
            for done in range(times):
                judge.score({label: pieces[done] for label, pieces in parts.items()})
    except Unsupported as declined:
        return Result(*key, "unsupported", message=f"{heading(key, job.op)}: {declined}")
    except Wrong as wrong:
        head = f"{heading(key, job.op)} failed on case {case.id}, in repeat {done}"
        return Result(*key, "failed", 1, message=failure_text(head, [wrong.message]), case=case.id)
    return Result(*key, "passed", 1)
