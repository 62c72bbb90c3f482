"""Streams and events. Work runs as late as it may, and in the least helpful order that the
waits allow, so a missing wait gives stale data every time.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from opharness.devices.xpu.memory import DeviceError


@dataclass(frozen=True)
class Event:
    """A point in time: how many jobs each stream has finished by then."""

    scheduler: Scheduler
    counts: Mapping[Stream, int]

    @property
    def reached(self) -> bool:
        return all(stream.finished >= count for stream, count in self.counts.items())

    def synchronize(self) -> None:
        """Make the host wait for this point. Work that it does not depend on stays queued."""
        self.scheduler.run(self.counts)


@dataclass(frozen=True)
class _Job:
    ticket: int
    after: Event
    work: Callable[[], object]


class Stream:
    """A queue of work that runs in order. Only events order it against other streams."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.jobs: deque[_Job] = deque()
        self.finished = 0
        self._awaited: dict[Stream, int] = {}

    def enqueue(self, work: Callable[[], object]) -> None:
        """Call a host function, after all that this stream has been given so far."""
        self.jobs.append(_Job(next(self.scheduler.tickets), self.record(), work))
        self.scheduler.busy.add(self)

    def record(self) -> Event:
        """The event that is reached when all that this stream has been given so far is done."""
        if self._awaited:
            self._awaited = {s: count for s, count in self._awaited.items() if s.finished < count}
        return Event(self.scheduler, {**self._awaited, self: self.finished + len(self.jobs)})

    def wait(self, event: Event) -> None:
        """Hold back later work on this stream until the event is reached."""
        for stream, count in event.counts.items():
            self._awaited[stream] = max(count, self._awaited.get(stream, 0))

    def synchronize(self) -> None:
        if self.scheduler.busy:
            self.record().synchronize()


class Scheduler:
    """Runs the streams of one device."""

    def __init__(self) -> None:
        self.tickets = itertools.count()
        self.busy: set[Stream] = set()
        self._running = False

    def run(self, counts: Mapping[Stream, int]) -> None:
        """Of the jobs that are free to start, the one that was queued last goes first."""
        if self._running:
            raise DeviceError("queued work cannot wait for the device that runs it")
        while due := [stream for stream, count in counts.items() if stream.finished < count]:
            ready = (stream for stream in due if stream.jobs[0].after.reached)
            stream = max(ready, key=lambda stream: stream.jobs[0].ticket)
            self._running = True
            try:
                with np.errstate(all="ignore"):
                    stream.jobs[0].work()
            except BaseException:
                self.cancel()
                raise
            finally:
                self._running = False
            stream.jobs.popleft()
            stream.finished += 1
            if not stream.jobs:
                self.busy.discard(stream)

    def run_all(self) -> None:
        self.run({stream: stream.finished + len(stream.jobs) for stream in self.busy})

    def cancel(self) -> None:
        """Drop all queued work, as a device does after an error."""
        while self.busy:
            stream = self.busy.pop()
            stream.finished += len(stream.jobs)
            stream.jobs.clear()
