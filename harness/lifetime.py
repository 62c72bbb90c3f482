"""How a process that runs kernels ends: never with a false success, and without orphans.

The plugin imports this module, so it imports nothing heavy.
"""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

_guarded_process_ids: list[int] = []


@contextmanager
def fail_on_c_exit() -> Iterator[None]:
    """Within it, a call of C's `exit` ends the process with status 1, whatever its argument."""
    if os.name == "posix":
        _register_exit_handler()
    _guarded_process_ids.append(os.getpid())
    try:
        yield
    finally:
        _guarded_process_ids.pop()


@cache
def _register_exit_handler() -> None:
    import ctypes

    libc = ctypes.CDLL(None)

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # type: ignore[untyped-decorator]
    def handle_exit(_: object) -> None:
        if os.getpid() in _guarded_process_ids:
            print("opharness: exit() was called before the check had finished", file=sys.stderr)
            sys.stdout.flush()
            libc.fflush(None)
            os._exit(1)

    # The handler is its own DSO handle, under which it is removed before Python shuts down.
    libc["__cxa_atexit"](handle_exit, None, handle_exit)
    atexit.register(libc["__cxa_finalize"], handle_exit)
    atexit.register(_guarded_process_ids.clear)


def exit_after(wait: Callable[[], object]) -> None:
    """End this process as soon as `wait`, which runs in a thread, returns."""

    def wait_and_exit() -> None:
        wait()
        os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()


@cache
def end_forks_with_this_process() -> None:
    """Otherwise a forked pool outlives a crash, and keeps open the pipes that would reveal it."""
    if not hasattr(os, "register_at_fork"):
        return
    read_end, write_end = os.pipe()
    open_write_ends = [write_end]

    def watch_ancestor() -> None:
        if open_write_ends:
            os.close(open_write_ends.pop())
        exit_after(lambda: os.read(read_end, 1))

    os.register_at_fork(after_in_child=watch_ancestor)
