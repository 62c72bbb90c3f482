"""Naming the case on which a kernel killed the process.

What is running stands in a mapped file. A pytest-xdist controller reads the file of a worker that
died. In any other process a small watcher does, and prints it when its pipe closes.
This module is imported by the plugin, so it imports nothing heavy.
"""

from __future__ import annotations

import atexit
import mmap
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opharness.case import Case
    from opharness.results import Key

FIELDS = ("op", "check", "place", "dtype", "case")
SIZE = 4096
_WATCHER = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.stdin.read()
with open(sys.argv[1], errors="replace") as file:
    note = file.readline().strip("\\0\\n")
os.remove(sys.argv[1])
if note:
    print("\\nopharness: the process died in {} {} on {}, {}, case {}".format(*note.split("\\t")),
          file=sys.stderr)
"""


class _Trail:
    """The file of this process."""

    def __init__(self) -> None:
        self.page: mmap.mmap | None = None
        self.path: str | None = None
        """The file that a controller will read. Without one, a watcher is started."""
        self.stderr: int | None = None
        """Where the watcher prints, if standard error is being captured."""
        self.relay: Callable[[dict[str, str]], None] | None = None
        """Sends to a controller on another machine, which cannot read the file."""
        self.watcher: Any = None
        self.interrupted = ""
        """The last line, if an exception ended its case."""

    def _watched(self) -> str:
        import subprocess
        import tempfile

        descriptor, name = tempfile.mkstemp(prefix="opharness-")
        os.close(descriptor)
        command = [sys.executable, "-I", "-S", "-c", _WATCHER, name]
        self.watcher = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=self.stderr
        )
        atexit.register(self.watcher.stdin.close)
        return name

    def detach(self) -> None:
        """In a forked child, which must neither write the notes nor keep the watcher waiting."""
        if self.watcher:
            self.watcher.stdin.close()
        self.page = self.path = self.relay = None

    def write(self, line: str) -> None:
        if self.page is None:
            with open(self.path or self._watched(), "w+b") as file:
                file.truncate(SIZE)
                self.page = mmap.mmap(file.fileno(), SIZE)
        data = line.encode()[: SIZE - 1] + b"\n"
        self.page[: len(data)] = data
        if self.relay:
            self.relay({"case": line})


TRAIL = _Trail()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=TRAIL.detach)


class running:
    """Within it, a death of the process is put down to this case."""

    def __init__(self, key: Key, case: Case) -> None:
        self.line = "\t".join((*key, case.id))

    def __enter__(self) -> None:
        TRAIL.write(self.line)

    def __exit__(self, kind: object, *error: object) -> None:
        TRAIL.interrupted = self.line if kind else ""
        TRAIL.write("")
