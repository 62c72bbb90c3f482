"""Checking each node of a program on a place, with the reference's inputs for that node."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from opharness.case import Case, main_dtype
from opharness.checking.check import CASE_FOLDER, Job, run_check
from opharness.checking.expect import rounded_reference
from opharness.checking.launch import Wrong, blamed
from opharness.checking.saved import Saved, save
from opharness.config import Config
from opharness.dtypes import Array, is_float
from opharness.errors import InvalidCall, UsageError
from opharness.place import Place, active
from opharness.programs.graph import Node
from opharness.programs.program import Program
from opharness.results import FAILURES, Result
from opharness.slots import leaves
from opharness.worker import Worker, WorkerDied

SHRUNK = 3
"""How many wrong nodes are shrunk: the first of each op. The others are saved as they are."""
SHAPE_OPS = ("reshape", "squeeze", "unsqueeze")
"""They compute nothing, so a place needs no kernel for them."""


@dataclass(frozen=True)
class Checked:
    nodes: tuple[tuple[Node, Result], ...]
    """In the order in which they run."""
    skipped_ops: Collection[str] = ()
    """The ops that the user left out."""

    @property
    def wrong(self) -> list[tuple[Node, Result]]:
        return [(node, result) for node, result in self.nodes if result.status in FAILURES]

    @property
    def unchecked_ops(self) -> list[str]:
        """The ops of the compute nodes that did not run, although they were not left out."""
        names = {
            node.op.name
            for node, result in self.nodes
            if not result.cases and result.status not in FAILURES
        }
        return sorted(names - {*self.skipped_ops, *SHAPE_OPS})

    @property
    def clean(self) -> bool:
        return not (self.wrong or self.unchecked_ops) and any(r.cases for _, r in self.nodes)


def _job(case: Case, place: Place, config: Config) -> Job:
    """An op without a kernel is checked as its decomposition."""
    op, job = case.op, Job(case.op, case.dtype, place, config, whole=False)
    if op.decomposition and not place.find_kernel(op.name, case.dtype):
        return replace(job, check="rev_comp" if op.forward else "fw_comp")
    return job


def _check_node(case: Case, shrink: bool, place: Place, config: Config) -> Result:
    """Each node has a set-up and tear-down of its own, so that a leak is attributed to it."""
    job, result = _job(case, place, config), None
    job = job if shrink else replace(job, folder=None)
    with ExitStack() as undo:
        try:
            with blamed("the place's set-up"):
                undo.enter_context(active(job.place))
            result = run_check(job, [case])
            with blamed("the place's tear-down"):
                undo.close()
        except Wrong as wrong:
            if result is None or result.status not in FAILURES:
                return Result(*job.key, "failed", message=wrong.message)
    return result


def _with_saved_case(result: Result, job: Job, case: Case) -> Result:
    try:
        path = save(Saved(case, job.place.spec or job.place.label, result.check), CASE_FOLDER)
    except OSError as error:
        return replace(result, message=f"{result.message}\n  the case could not be saved: {error}")
    return replace(result, saved=str(path))


def _says_nothing(outputs: Mapping[str, Any]) -> bool:
    """Once NaN has spread through a model, any kernel passes."""
    first = next(iter(leaves(outputs).values()))
    return bool(is_float(first) and first.size and np.isnan(first).all())


def check_model(
    program: Program,
    feed: Mapping[str, Array],
    place: Place,
    config: Config,
    skipped_ops: Collection[str] = (),
) -> Checked:
    """Judge every node that the outputs need, in a worker. A value is kept until its last use."""
    results: list[tuple[Node, Result]] = []
    shrunk: set[str] = set()
    worker = Worker(place.spec)

    def step(node: Node, inputs: dict[str, Any]) -> Mapping[str, Any]:
        try:
            outputs = rounded_reference(node.op, inputs, node.attrs)
        except InvalidCall as error:
            raise UsageError(f"the inputs are not valid at {node!r}: {error}") from None
        dtype = main_dtype(node.op, inputs, node.attrs)
        case = Case(node.op, dtype, inputs, node.attrs, values="model", repeat=False)
        job = _job(case, place, config)
        if (is_skipped := node.op.name in skipped_ops) or _says_nothing(outputs):
            why = "left out with --skip-op" if is_skipped else "the reference is all NaN"
            result = Result(*job.key, "unsupported", message=why)
        else:
            shrink = len(shrunk) < SHRUNK and node.op.name not in shrunk
            try:
                result = worker.call(job.key, partial(_check_node, case, shrink))
            except WorkerDied as death:
                result = death.result
        if result.status in FAILURES:
            shrunk.add(node.op.name)
            result = result if result.saved else _with_saved_case(result, job, case)
        results.append((node, result))
        bar.update()
        return outputs

    total = len(program.needed(program.outputs))
    with closing(worker), tqdm(desc=place.label, total=total, unit="node", mininterval=0.5) as bar:
        program.evaluate(program.checked_feed(feed), step)
    return Checked(tuple(results), skipped_ops)
