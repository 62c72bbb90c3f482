"""The pytest hooks around each `OpTest` item."""

from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from opharness.checking.crash import TRAIL
from opharness.errors import CheckFailed, UsageError
from opharness.place import Place
from opharness.testing import isolation
from opharness.testing.running import RunningTest
from opharness.testing.session import Session
from opharness.testing.targets import Target

_RUNNING = pytest.StashKey[RunningTest]()
_TIMER = pytest.StashKey[ExitStack]()


class Items:
    def __init__(self, session: Session) -> None:
        self.session = session

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Function) -> Generator[None, Any, Any]:
        target = item.callspec.params.get("op_target") if hasattr(item, "callspec") else None
        if not isinstance(target, Target):
            return (yield)
        running = item.stash[_RUNNING] = RunningTest(self.session, item, target)
        with ExitStack() as stack:
            if isinstance(target.place, Place):
                if self.session.guarded and target.place.workers:
                    stack.enter_context(isolation.turn(target.place.name, target.place.workers))
                if seconds := running.time_limit(target.place):
                    item.add_marker(pytest.mark.timeout(seconds))
            return (yield)

    @pytest.hookimpl(optionalhook=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> bool | None:
        if not (self.session.guarded and _RUNNING in item.stash):
            return None
        item.stash[_TIMER] = isolation.start_timer(settings.timeout)
        return True

    @pytest.hookimpl(optionalhook=True)
    def pytest_timeout_cancel_timer(self, item: pytest.Item) -> None:
        if _TIMER in item.stash:
            item.stash[_TIMER].close()

    @pytest.hookimpl(wrapper=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        if _RUNNING not in pyfuncitem.stash:
            return (yield)
        with pyfuncitem.stash[_RUNNING].around(pyfuncitem.instance):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if _RUNNING not in item.stash:
            return (yield)
        running, error = item.stash[_RUNNING], call.excinfo.value if call.excinfo else None
        if isinstance(error, (CheckFailed, UsageError)):  # the message says it all
            item.repr_failure = lambda *args, **kwargs: str(error)  # type: ignore[method-assign]
        report = yield
        place = running.target.place
        if call.when == "setup" and place:  # in case the worker dies
            vars(report)["op_item"] = {**running.key._asdict(), "rerun": running.command()}
        if report.failed and not place:
            vars(report)["op_error"] = f"{item.nodeid} failed: {error}"
        if call.when == "call" or report.failed:
            results = running.settled(report, error)
            records = vars(report)["op_results"] = [vars(result) for result in results]
            if (
                self.session.guarded
                and report.failed
                and isinstance(place, Place)
                and place.broken()
            ):
                if TRAIL.path:
                    isolation.retire(records)
                item.session.shouldfail = f"this process can no longer use {place.label}"
            if TRAIL.path:  # the worker may be on another machine
                files = [Path(result.saved) for result in results if result.saved]
                vars(report)["op_files"] = {f.name: f.read_bytes() for f in files if f.exists()}
        return report
