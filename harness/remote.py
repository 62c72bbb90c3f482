"""A place in a process of its own, for options that must be in the environment from the start.

The harness stays in this process. The other one keeps the tensors, and runs the transfers and
kernels that it is asked for over its standard input and output.
"""

import atexit
import inspect
import itertools
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from opharness.case import Case
from opharness.errors import ProcessDied, Unavailable, Unsupported, UsageError, one_line
from opharness.lifetime import end_forks_with_this_process, exit_after
from opharness.place import Place, defines
from opharness.places import require_place
from opharness.rules import KnownFailure
from opharness.slots import each

_MEMBERS = {name: member for name, member in vars(Place).items() if not name.startswith("_")}
_DATA = [
    name
    for name, member in _MEMBERS.items()
    if not hasattr(member, "__get__") and name not in ("spec", "options", "known_failures")
]
# `Remote` defines the first four. The others take what exists only in the caller's process.
_LOCAL_METHODS = ("find_kernel", "setup", "teardown", "broken", "adapted", "compile_function",
                  "linearize", "differentiate", "all_reduce")  # fmt: skip
_METHODS = [n for n, m in _MEMBERS.items() if inspect.isfunction(m) and n not in _LOCAL_METHODS]
_RETURN_HANDLES = ("to_device", "view", "empty", "compile")


class _Number(NamedTuple):
    """A tensor or a compiled program, as the two processes name it."""

    number: int


def _swap(kind: type, change: Callable[[Any], Any], value: Any) -> Any:
    """Change each instance of a class in nested arguments."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)(_swap(kind, change, item) for item in value)
    return {k: _swap(kind, change, v) for k, v in value.items()} if type(value) is dict else value


class _Handle:
    def __init__(self, place: "Remote", name: _Number) -> None:
        self.place, self.freed, self.name = place, place._freed, name

    def __call__(self, *args: Any) -> Any:
        return self.place._ask("call", self, *args)

    def __del__(self) -> None:
        self.freed.append(self.name.number)


class Remote(Place):
    """After a crash, the next request starts another process."""

    def __init__(self, spec: str, environment: Mapping[str, str]) -> None:
        self.spec, self.variables = spec, environment
        self._child: subprocess.Popen[bytes] | None = None
        self._freed: list[int] = []
        self._set_up = 0
        data, methods, known = self._ask("describe")
        vars(self).update(data, **{name: partial(self._ask, "method", name) for name in methods})
        self.known_failures = [
            KnownFailure(**fields, where=partial(self._ask, "covers", i) if conditional else None)
            for i, (fields, conditional) in enumerate(known)
        ]
        atexit.register(self._stop)

    def find_kernel(self, op: str, dtype: str) -> Callable[..., Any] | None:
        keywords = self._ask("keywords", op, dtype)
        if keywords is None:
            return None
        kernel: Any = partial(self._ask, "kernel", op, dtype)
        named = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in keywords]
        kernel.__signature__ = inspect.Signature(named)
        return kernel  # type: ignore[no-any-return]

    def setup(self) -> None:
        self._ask("method", "setup")
        self._set_up += 1

    def teardown(self) -> None:
        try:
            self._ask("method", "teardown")
        finally:
            self._set_up -= 1

    def broken(self) -> bool:
        if self._child and self._ask("method", "broken"):
            self._stop()
        return self._child is None

    def _start(self) -> subprocess.Popen[bytes]:
        paths = os.pathsep.join(filter(None, sys.path))
        self._child = child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, self.spec],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": paths, **self.variables},
        )
        self._freed = []
        for _ in range(self._set_up):
            self._ask("method", "setup")
        return child

    def _stop(self) -> int | None:
        child, self._child = self._child, None
        if child is None:
            return None
        child.communicate()
        return child.returncode

    def _ask(self, /, *args: Any, **kwargs: Any) -> Any:
        child = self._child or self._start()
        assert child.stdin and child.stdout
        freed = [self._freed.pop() for _ in range(len(self._freed))]
        request = (freed, *_swap(_Handle, lambda handle: handle.name, (args, kwargs)))
        try:
            pickle.dump(request, child.stdin)
            child.stdin.flush()
            error, reply = pickle.load(child.stdout)
        except (EOFError, BrokenPipeError):
            raise ProcessDied(f"the place's process died with status {self._stop()}") from None
        if error:
            raise error(reply)
        return _swap(_Number, partial(_Handle, self), reply)


class _Server:
    def __init__(self, spec: str) -> None:
        self.spec, self.numbers = spec, itertools.count()
        self.tensors: dict[int, Any] = {}
        self._place: Place | None = None

    @property
    def place(self) -> Place:
        self._place = self._place or require_place(self.spec)
        return self._place

    def _kept(self, tensor: Any) -> _Number:
        self.tensors[number := next(self.numbers)] = tensor
        return _Number(number)

    def describe(self) -> Any:
        place = self.place
        known = [
            ({k: v for k, v in vars(entry).items() if k != "where"}, entry.where is not None)
            for entry in place.known_failures
        ]
        methods = [name for name in _METHODS if defines(place, name) or name == "read_metadata"]
        return {name: getattr(place, name) for name in _DATA}, methods, known

    def method(self, name: str, *args: Any) -> Any:
        result = getattr(self.place, name)(*args)
        return self._kept(result) if name in _RETURN_HANDLES else result

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

    def covers(self, index: int, case: Case) -> bool:
        return self.place.known_failures[index].covers(case)

    def keywords(self, op: str, dtype: str) -> list[str] | None:
        kernel = self.place.find_kernel(op, dtype)
        return None if kernel is None else list({*inspect.signature(kernel).parameters} - {"place"})

    def kernel(self, op: str, dtype: str, /, *inputs: Any, **attrs: Any) -> Any:
        kernel = self.place.find_kernel(op, dtype)
        assert kernel is not None
        if "place" in inspect.signature(kernel).parameters:
            attrs["place"] = self.place
        return each(self._kept, kernel(*inputs, **attrs))

    def answer(self, freed: list[int], args: Any, kwargs: Any) -> tuple[Any, Any]:
        for number in freed:
            self.tensors.pop(number, None)
        try:
            (verb, *args), kwargs = _swap(_Number, lambda n: self.tensors[n.number], (args, kwargs))
            return None, getattr(self, verb)(*args, **kwargs)
        except (Unsupported, Unavailable, UsageError) as error:
            return type(error), str(error).partition(" is unavailable: ")[2] or str(error)
        except Exception as error:
            return RuntimeError, one_line(error)


def _wait_for_exit(parent: int) -> None:
    """A kernel that hangs would never see its input close."""
    while os.getppid() == parent:
        time.sleep(1)


def serve(spec: str) -> None:
    server, replies = _Server(spec), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not get among the replies
    exit_after(partial(_wait_for_exit, os.getppid()))
    end_forks_with_this_process()
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            pickle.dump(server.answer(*pickle.load(sys.stdin.buffer)), replies)
            replies.flush()


if __name__ == "__main__":
    from opharness import remote  # the name under which the other process knows `_Number`

    remote.serve(sys.argv[1])
