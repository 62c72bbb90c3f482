"""A group of local processes that each run a kernel on one place, and talk over pipes.

Every message goes through the parent, in rounds of one from each rank. So the parent sees at once
when the ranks disagree about a collective, and which rank is late.
"""

import faulthandler
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, wraps
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

import numpy as np

from opharness.case import Case
from opharness.checking.launch import Kernel, Launcher, Wrong
from opharness.checking.staging import upload
from opharness.dtypes import Array, widen
from opharness.errors import Unsupported
from opharness.lifetime import end_forks_with_this_process
from opharness.place import Place, active, defines
from opharness.places import require_place

START_SECONDS = 120
"""For a rank to import its place's libraries, or to shut them down."""


class _Abandoned(BaseException):
    """Another rank declined the case, so a collective will never complete."""


@dataclass(frozen=True)
class Group:
    """What a place's own `all_reduce` knows about the ranks."""

    rank: int
    size: int
    _ask: Callable[[str, Any], Any] = field(repr=False)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in rank order. All ranks must call it; values are pickled."""
        values: list[Any] | None = self._ask("gather", value)
        if values is None:
            raise _Abandoned
        return values


class _Process:
    def __init__(self, environment: Mapping[str, str]) -> None:
        (ours, their_end), (their_start, our_end) = os.pipe(), os.pipe()
        self.incoming = Connection(ours, writable=False)
        self.outgoing = Connection(our_end, readable=False)
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `kill`
        paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
        self.child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(their_start), str(their_end)],
            stdin=subprocess.PIPE,
            stdout=self.log,
            stderr=self.log,
            pass_fds=(their_start, their_end),
            env={**os.environ, "PYTHONPATH": paths, **environment},
            process_group=0,
        )
        os.close(their_start)
        os.close(their_end)

    def last_words(self) -> str:
        """How it ended and what it printed. If it still runs, SIGUSR1 ends it with its stack."""
        if not self.incoming.poll():
            self.child.send_signal(signal.SIGUSR1)
        with suppress(subprocess.TimeoutExpired):
            self.child.wait(2)
        self.log.seek(0)
        return self.log.read().decode(errors="replace")[-4000:].rstrip()

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.child.pid, signal.SIGKILL)  # with whatever its kernel has started
        self.child.communicate()
        for end in (self.incoming, self.outgoing, self.log):
            end.close()


class Processes:
    """The parent's side. Any failure ends all of the processes, and raises `Wrong`."""

    def __init__(self, place: Place, size: int) -> None:
        # A place that has its own process has it for these variables; a rank needs no second one.
        self.ranks = [_Process(getattr(place, "variables", {})) for _ in range(size)]
        self.ask([(place.spec or place, rank, size) for rank in range(size)], START_SECONDS)

    def ask(self, requests: Sequence[Any], seconds: float) -> list[Any]:
        """Send each rank its request, serve their collectives, and return their answers."""
        try:
            answers = self._round(dict(enumerate(requests)), seconds)
            while all(kind == "gather" for kind, _ in answers):
                values = [value for _, value in answers]
                answers = self._round(dict.fromkeys(range(len(values)), values), seconds)
            waiting = [rank for rank, (kind, _) in enumerate(answers) if kind == "gather"]
            reasons = [value for kind, value in answers if kind == "unsupported"]
            if reasons:
                self._round(dict.fromkeys(waiting), seconds)
            elif waiting:
                self._fail("hang", waiting, "waits in a collective that another rank never joined")
        except BaseException:
            self.kill()
            raise
        if reasons:
            raise Unsupported(reasons[0])
        return [value for _, value in answers]

    def _round(self, messages: Mapping[int, Any], seconds: float) -> list[tuple[str, Any]]:
        for rank, message in messages.items():
            with suppress(BrokenPipeError):  # reading finds that it died
                self.ranks[rank].outgoing.send(message)
        late: dict[Any, int] = {self.ranks[rank].incoming: rank for rank in messages}
        answers, deadline = {}, time.monotonic() + seconds
        while late:
            ready: list[Any] = wait(list(late), deadline - time.monotonic())
            if not ready:
                self._fail("hang", late.values(), f"gave no answer in {seconds:g} s")
            for pipe in ready:
                rank = late.pop(pipe)
                try:
                    kind, value = answers[rank] = pipe.recv()
                except (EOFError, OSError):
                    self._fail("crash", [rank], "died with status {status}")
                if kind == "wrong":
                    raise Wrong(value[0], f"rank {rank}: {value[1]}")
        return [answers[rank] for rank in messages]

    def _fail(self, kind: str, ranks: Iterable[int], what: str) -> NoReturn:
        lines = []
        for rank in ranks:
            words = self.ranks[rank].last_words()
            lines += [f"rank {rank} {what.format(status=self.ranks[rank].child.returncode)}", words]
        raise Wrong(kind, "\n".join(filter(None, lines)))

    def kill(self) -> None:
        while self.ranks:
            self.ranks.pop().kill()

    def close(self) -> None:
        """Let each rank tear its place down, which may find a leak."""
        if self.ranks:
            self.ask([None] * len(self.ranks), START_SECONDS)
        self.kill()


def _host_all_reduce(place: Place, tensor: Any, group: Group) -> Any:
    place.synchronize()
    parts = group.gather(np.asarray(place.to_host(tensor)))
    if len({(part.shape, part.dtype) for part in parts}) > 1:
        sent = ", ".join(f"{part.dtype} {part.shape}" for part in parts)
        raise ValueError(f"the ranks gave all_reduce different tensors: {sent}")
    return upload(place, np.array(np.sum([widen(part) for part in parts], 0), parts[0].dtype))


def _run_shard(
    place: Place, group: Group, case: Case, targets: Mapping[str, Any], forward: Mapping[str, Any]
) -> dict[str, Array]:
    function = place.find_kernel(case.op.name, case.dtype)
    assert function is not None
    reduce = place.all_reduce if defines(place, "all_reduce") else partial(_host_all_reduce, place)

    @wraps(function)
    def joined(*inputs: Any, **attrs: Any) -> Any:
        try:
            return function(*inputs, **attrs, all_reduce=lambda tensor: reduce(tensor, group))
        except Unsupported:
            raise
        except Exception as error:
            raise Wrong(type(error).__name__, traceback.format_exc().rstrip()) from None

    with np.errstate(all="ignore"):
        return Launcher(Kernel(case.op, joined, place), case).call(targets, forward)


def _die_with_parent() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def serve(incoming: Connection, outgoing: Connection) -> None:
    """A rank's life."""

    def ask(kind: str, value: Any) -> Any:
        outgoing.send((kind, value))
        return incoming.recv()

    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False, chain=True)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    end_forks_with_this_process()
    for pipe in (incoming, outgoing):
        os.set_inheritable(pipe.fileno(), False)
    spec, rank, size = incoming.recv()
    place, group = require_place(spec), Group(rank, size, ask)
    answer: tuple[str, Any] = ("done", None)
    with active(place):
        while request := ask(*answer):
            try:
                answer = "done", _run_shard(place, group, *request)
            except (Unsupported, _Abandoned) as declined:
                answer = "unsupported", str(declined)
            except Wrong as wrong:
                answer = "wrong", (wrong.kind, wrong.message)
    outgoing.send(("done", None))


if __name__ == "__main__":
    from opharness import rank_processes  # so that `Group` is the class that adapters import

    rank_processes.serve(
        Connection(int(sys.argv[1]), writable=False), Connection(int(sys.argv[2]), readable=False)
    )
