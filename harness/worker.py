"""A process that runs checks for `tune` and `model`, so that a crash or a hang costs one check."""

from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context, parent_process
from pathlib import Path
from typing import Any

from opharness.checking.crash import TRAIL
from opharness.config import Config, load_config
from opharness.lifetime import end_forks_with_this_process, exit_after
from opharness.place import Place
from opharness.places import require_place
from opharness.results import Key, Result
from opharness.testing import isolation


class WorkerDied(Exception):
    """The worker crashed or timed out."""

    def __init__(self, result: Result) -> None:
        self.result = result


def _initialize_process(trail: str) -> None:
    def wait_for_parent() -> None:
        parent = parent_process()
        assert parent is not None
        parent.join()
        isolation.take_notes(trail)

    TRAIL.path = trail
    end_forks_with_this_process()
    exit_after(wait_for_parent)


@cache
def _load_place_and_config(spec: str) -> tuple[Place, Config]:
    return require_place(spec), load_config(Path.cwd())


def _preload_place(spec: str) -> None:
    _load_place_and_config(spec)


def _execute_task[T](function: Callable[..., T], spec: str, key: Key, level: str) -> tuple[T, bool]:
    """The function's result, and whether this process has lost its device."""
    place, config = _load_place_and_config(spec)
    with isolation.start_timer(config.time_limit(place, key) or isolation.SECONDS[level]):
        return function(place, config), place.broken()


class Worker:
    """An executor of one process, since an executor gives up all its tasks when a process dies."""

    def __init__(self, spec: str, level: str = "default") -> None:
        self.spec, self.level, self.trail = spec, level, isolation.new_trail()
        self._executor: ProcessPoolExecutor | None = None

    def call[T](self, key: Key, function: Callable[[Place, Config], T]) -> T:
        """Run a picklable function, with the timeout of `key`. Raises WorkerDied."""
        try:
            if self._executor is None:
                context = get_context("spawn")
                self._executor = ProcessPoolExecutor(1, context, _initialize_process, (self.trail,))
                # An adapter may define the ops that `function` refers to.
                self._executor.submit(_preload_place, self.spec).result()
            task = self._executor.submit(_execute_task, function, self.spec, key, self.level)
            result, is_broken = task.result()
        except BrokenExecutor:
            record: dict[str, Any] = isolation.post_mortem(self.close(), key._asdict())[0]
            raise WorkerDied(Result(**record)) from None
        if is_broken:
            self.close()
        return result

    def close(self) -> dict[str, str]:
        """End the process, and return its notes. The next call starts another."""
        if self._executor:
            self._executor.shutdown()
            self._executor = None
        return isolation.take_notes(self.trail)
