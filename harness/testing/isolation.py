"""What keeps one check from spoiling others: a worker's time limit, its last notes, and turns.

A worker leaves what the controller must know of its end in files beside its trail. One on another
machine sends it instead.
"""

import faulthandler
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import quote

from opharness.checking.crash import FIELDS, TRAIL

SECONDS = {"quick": 60, "default": 300, "deep": 1800}
"""The time limit of one item, if nothing else sets it."""


def new_trail() -> str:
    return os.path.join(tempfile.gettempdir(), f"opharness-{os.urandom(8).hex()}")


def _files(trail: str) -> dict[str, Path]:
    return {
        "case": Path(trail),
        **{kind: Path(f"{trail}.{kind}") for kind in ("stacks", "results")},
    }


def take_notes(trail: str) -> dict[str, str]:
    """What a worker has left, by kind. Its files are removed."""
    files = {kind: path for kind, path in _files(trail).items() if path.exists()}
    notes = {kind: path.read_text(errors="replace") for kind, path in files.items()}
    for path in files.values():
        path.unlink()
    return notes


def start_timer(seconds: float) -> ExitStack:
    """End the process after so long, from a C thread: a hung kernel may hold the GIL."""
    cancel = ExitStack()
    stacks = cancel.enter_context(_files(TRAIL.path)["stacks"].open("w")) if TRAIL.path else None
    faulthandler.dump_traceback_later(seconds, file=stacks or TRAIL.stderr or 2, exit=True)
    cancel.callback(faulthandler.cancel_dump_traceback_later)
    return cancel


def retire(records: list[dict[str, Any]]) -> NoReturn:
    """End a worker whose device is broken, so that xdist starts another. It leaves its results."""
    assert TRAIL.path
    if TRAIL.relay:
        TRAIL.relay({"results": json.dumps(records)})
    else:
        _files(TRAIL.path)["results"].write_text(json.dumps(records))
    os._exit(1)


def post_mortem(notes: Mapping[str, str], key: Mapping[str, str]) -> list[dict[str, Any]]:
    """The results of the item in which a worker ended. `key` is what that item was taken for."""
    if "results" in notes:
        return list(json.loads(notes["results"]))
    line = notes.get("case", "").partition("\n")[0]
    record = {"case": "", **key, **dict(zip(FIELDS, line.split("\t") if "\t" in line else ()))}
    limit, _, stack = notes.get("stacks", "").partition("\n")
    what = f"timed out {limit.removeprefix('Timeout ').rstrip('!')}" if limit else "crashed"
    where = f"on case {record['case']}" if record["case"] else "in no case that is known"
    head = "{op} {check} on {place}, {dtype}".format(**record)
    frames = stack.strip().split("\n\n")[-1].splitlines()[1:4]  # the main thread comes last
    message = "\n".join([f"{head} {what} {where}", *frames])
    return [{**record, "status": "timed_out" if limit else "crashed", "message": message}]


@contextmanager
def turn(device: str, workers: int) -> Iterator[None]:
    """Wait until fewer than so many processes use a device. A lock ends with its process."""
    import fcntl

    stem = Path(tempfile.gettempdir(), f"opharness-{os.getuid()}-{quote(device, safe='')}")
    with ExitStack() as stack:
        files = [stack.enter_context(open(f"{stem}.{i}.lock", "a")) for i in range(workers)]
        for file in files:
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
        else:
            fcntl.flock(files[os.getpid() % workers], fcntl.LOCK_EX)
        yield
