"""The controller's side of a run: it gathers results from pytest's reports, and closes the run.

It is registered in every run, so it imports the rest only once there is something to report.
"""

from __future__ import annotations

from collections.abc import Generator
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from opharness.checking.crash import TRAIL
from opharness.errors import UsageError
from opharness.testing import isolation


def case_folder(config: pytest.Config) -> Path:
    """Where failing cases are saved."""
    return Path(config.option.op_report or ".opharness", "cases")


def leave_trail(config: Any) -> None:
    """On a worker: leave notes where `Ledger.pytest_configure_node` has asked for them."""
    trail = config.workerinput["op_trail"]
    if isinstance(trail, str):
        TRAIL.path = trail
    else:
        TRAIL.path, TRAIL.relay = isolation.new_trail(), trail.send
        config.add_cleanup(partial(isolation.take_notes, TRAIL.path))


class Ledger:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.run: dict[str, Any] = {}
        """The seed, level, places and shard; empty in a run without op tests."""
        self.records: list[dict[str, Any]] = []
        self.started: dict[str, dict[str, str]] = {}
        self.finished: set[str] = set()
        self.errors: list[str] = []
        """Failures that belong to no result."""
        self.error = ""
        self.problems: list[str] = []
        self.trails: dict[Any, str] = {}
        self.sent: dict[Any, dict[str, str]] = {}
        """The notes of each worker on another machine; those on this one have trails."""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.records += vars(report).get("op_results", ())
        if "op_error" in vars(report):
            self.errors.append(vars(report)["op_error"])
        if report.when not in ("setup", "call"):  # its tear-down, or its worker's death
            self.finished.add(report.nodeid)
        if "op_item" in vars(report):
            self.started[report.nodeid] = vars(report)["op_item"]
        for name, content in vars(report).pop("op_files", {}).items():
            from opharness.results import write_atomically

            write_atomically(case_folder(self.config) / Path(name).name, content)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.errors.append(f"{report.nodeid} could not be collected")

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        if node.gateway.spec.popen and not node.gateway.spec.via:
            node.workerinput["op_trail"] = self.trails[node] = isolation.new_trail()
        else:
            node.workerinput["op_trail"] = channel = node.gateway.newchannel()
            channel.setcallback(self.sent.setdefault(node, {}).update)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        output = getattr(node, "workeroutput", {})
        self.run = output.get("op_run", self.run)
        self.error = self.error or output.get("op_error", "")

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: Any) -> None:
        if crashitem not in self.started:
            return
        node, key = report.node, dict(self.started[crashitem])
        rerun = key.pop("rerun")
        notes = isolation.take_notes(self.trails[node]) if node in self.trails else self.sent[node]
        records = [{**record, "test": crashitem} for record in isolation.post_mortem(notes, key)]
        for record in records:
            if "results" not in notes:
                record["message"] += f"\n  rerun: {rerun}"
        report.longrepr = "\n".join(record["message"] for record in records)
        self.records += records

    def _write(self, results: list[Any], run: dict[str, Any]) -> None:
        if folder := self.config.option.op_report:
            from opharness.reports.files import write_report

            try:
                write_report(self.config.invocation_params.dir / folder, results, run)
            except (OSError, UsageError) as error:
                self.problems.append(f"cannot write the report in {folder}: {error}")

    def pytest_sessionstart(self) -> None:
        """If this process dies, the report of an earlier run must not stand for this one."""
        if self.run and not self.config.option.collectonly:
            self._write([], self.run | {"partial": True})

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> Generator[None, Any, Any]:
        """An item's id has the dtype that it is offered. Inputs of its own may have another."""
        status = yield
        dtypes = {record["dtype"] for record in vars(report).get("op_results", ())}
        offered = self.started.get(report.nodeid, {}).get("dtype")
        if report.passed and dtypes and offered not in dtypes and isinstance(status[2], str):
            return *status[:2], f"{status[2]} in {', '.join(sorted(dtypes))}"
        return status

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        for trail in self.trails.values():
            isolation.take_notes(trail)
        if self.error:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        status = session.exitstatus
        if not self.run or self.config.option.collectonly or status == pytest.ExitCode.USAGE_ERROR:
            self.run = {}
            return
        from opharness.reports.summary import problems
        from opharness.results import Result

        stopped = status in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR)
        self.run["partial"] = stopped or len(self.finished) < session.testscollected
        if self.errors:
            self.run["errors"] = sorted(set(self.errors))
        results = [Result(**record) for record in self.records]
        self.problems = problems(results, self.run)
        self._write(results, self.run)
        if self.problems and status == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.error:
            terminalreporter.line(f"ERROR: {self.error}", red=True)
        if self.run and (self.records or self.problems):
            from opharness.reports.summary import summary
            from opharness.results import Result

            terminalreporter.section("opharness")
            for line in summary([Result(**record) for record in self.records], self.run):
                terminalreporter.line(line)
            for problem in self.problems:
                terminalreporter.line(f"FAILED RUN: {problem}", red=True)
