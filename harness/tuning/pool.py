"""Running the measurements of `tune` on all cores. A crash or a hang costs only its own check."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from queue import SimpleQueue
from typing import Self

from tqdm import tqdm

from opharness.checking.check import Job, run_check
from opharness.config import Config
from opharness.place import Place, active
from opharness.registry import find_op
from opharness.results import Key, Result
from opharness.tolerance import Layer
from opharness.worker import Worker, WorkerDied

type Work[T] = Callable[[Job, str, int], T]
"""What is done with a job, at a level and a seed."""


@dataclass(frozen=True)
class Task:
    """One seed of one check."""

    key: Key
    seed: int
    layers: tuple[Layer, ...] = ()
    explain: bool = False
    """A failing case is shrunk and saved."""


def checked(job: Job, level: str, seed: int) -> Result:
    return run_check(job, job.generated(level, seed))


def _perform[T](work: Work[T], level: str, task: Task, place: Place, config: Config) -> T:
    key = task.key
    op = find_op(f"{key.op}_grad" if key.check in ("grad", "rev_comp") else key.op)
    job = Job(op, key.dtype, place, config, layers=task.layers, check=key.check)
    with active(place):
        return work(job if task.explain else replace(job, folder=None), level, task.seed)


class Pool:
    """As many workers as the place allows."""

    def __init__(self, place: Place, level: str) -> None:
        self.level = level
        self.deaths: dict[Key, str] = {}
        """The checks that crashed or hung, and on which case. They are not run again."""
        cores = os.cpu_count() or 1
        count = min(cores, place.workers or cores)
        self._threads = ThreadPoolExecutor(count)
        self._idle: SimpleQueue[Worker] = SimpleQueue()
        for _ in range(count):
            self._idle.put(Worker(place.spec, level))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        while not self._idle.empty():
            self._idle.get().close()

    def map[T](self, work: Work[T], tasks: Sequence[Task]) -> dict[Key, list[T]]:
        """The outcomes of each check that lived, in the order of its tasks."""
        outcomes = self._threads.map(partial(self._run, work), tasks)
        progress = tqdm(outcomes, work.__name__, len(tasks), leave=False, disable=None)
        found: dict[Key, list[T]] = {}
        for outcome, task in zip(progress, tasks):
            if outcome is not None:
                found.setdefault(task.key, []).append(outcome)
        return {key: own for key, own in found.items() if key not in self.deaths}

    def _run[T](self, work: Work[T], task: Task) -> T | None:
        if task.key in self.deaths:
            return None
        worker = self._idle.get()
        try:
            return worker.call(task.key, partial(_perform, work, self.level, task))
        except WorkerDied as death:
            self.deaths.setdefault(task.key, f"{death.result.message}\n  seed {task.seed}")
            return None
        finally:
            self._idle.put(worker)
