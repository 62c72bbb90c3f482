"""One `OpTest` item as it runs: its random state, its place's set-up, and its results."""

import hashlib
import inspect
import os
import random
import shlex
import traceback
import unittest
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pytest

from opharness.case import Case
from opharness.checking.check import Job, run_check
from opharness.checking.crash import TRAIL
from opharness.checking.refusal import check_invalid
from opharness.declare import Op
from opharness.dtypes import DTYPES, dtype_name
from opharness.errors import CheckFailed, ProcessDied, UsageError
from opharness.kernel_check import dtypes_of
from opharness.place import Place, active
from opharness.places import Missing, open_place
from opharness.results import CHECKS, FAILURES, Key, Result, replay_line
from opharness.rules import id_matches
from opharness.testing import suite
from opharness.testing.isolation import SECONDS
from opharness.testing.optest import OpTest
from opharness.testing.targets import Target
from opharness.tolerance import Layer

if TYPE_CHECKING:
    from opharness.testing.session import Session


class RunningTest:
    def __init__(self, session: "Session", item: pytest.Function, target: Target) -> None:
        self.session, self.item, self.target = session, item, target
        self.name = f"{item.cls.__name__}.{item.originalname}"
        self.results: list[Result] = []
        self.only = ""
        """The one check that the test is for; otherwise it makes all that it asks for."""
        self.last = ""
        """The check that it last began."""
        self._skip = ""

    def rng(self, purpose: str = "") -> np.random.Generator:
        digest = hashlib.sha256(f"{self.session.seed} {self.name} {purpose}".encode()).digest()
        return np.random.default_rng(int.from_bytes(digest))

    @contextmanager
    def around(self, test: OpTest) -> Iterator[None]:
        """Set up a test, and undo all of it afterwards, whatever happens."""
        place = self.target.place
        if self.target.error:
            raise UsageError(self.target.error)
        if isinstance(place, Missing):
            self._unavailable(place, self.target.op, self.key.check, self.target.dtype)
            pytest.skip(self._skip)
        assert isinstance(place, Place)
        with self._keep_failures(), ExitStack() as undo:
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state())
            seed = int(self.rng("global").integers(2**32))
            random.seed(seed)
            np.random.seed(seed)
            undo.enter_context(active(place))
            test.place, test.dtype, test.rng = place, DTYPES[self.target.dtype], self.rng()
            test.level, test._running = self.session.level, self
            undo.callback(vars(test).clear)  # pytest keeps the instance, and its arrays, alive
            for name in ("inputs", "attrs", "outputs"):  # a test may assign to their items
                if isinstance(value := inspect.getattr_static(test, name), Mapping):
                    setattr(test, name, dict(value))
            self._set_up(test)
            undo.callback(test.tearDown)
            yield
        if known := [r.message for r in self.results if r.status == "known_failure"]:
            pytest.xfail(f"known failure: {'; '.join(known)}")
        if self._skip:  # only now, so that a test's later checks still run
            pytest.skip(self._skip)

    def _set_up(self, test: OpTest) -> None:
        """A base without the prefix `Test` runs only if it is complete without its subclasses."""
        cls = type(test)
        is_base = bool(cls.__subclasses__()) and not cls.__name__.startswith("Test")
        try:
            test.setUp()
        except (AttributeError, NotImplementedError) as error:
            if is_base:
                pytest.skip(f"{cls.__name__} is an abstract base: {error}")
            raise
        if is_base and not hasattr(test, "op_type"):
            test.tearDown()
            pytest.skip(f"{cls.__name__} is an abstract base: it has no op_type")

    @contextmanager
    def _keep_failures(self) -> Iterator[None]:
        """A skip, as in a tear-down, does not cancel a check that has failed."""
        try:
            yield
        except (pytest.skip.Exception, unittest.SkipTest):
            if failures := [result.message for result in self.results if result.status in FAILURES]:
                raise CheckFailed("\n".join(failures)) from None
            raise

    @property
    def key(self) -> Key:
        """What the item is taken for if it ends before it makes a check."""
        target, name = self.target, self.item.originalname
        check = next((check for check in reversed(CHECKS) if check in name), self.last or "output")
        return Key(target.op, check, target.place.label if target.place else "", target.dtype)

    def time_limit(self, place: Place) -> float | None:
        """A rule's, unless the test is marked. A guarded run has one even if nothing sets one."""
        config = self.item.config
        if self.item.get_closest_marker("timeout") or not hasattr(config.option, "timeout"):
            return None
        if seconds := self.session.config.time_limit(place, self.key):
            return seconds
        own = config.option.timeout is not None or config.getini("timeout")
        if own or "PYTEST_TIMEOUT" in os.environ or not self.session.guarded:
            return None
        return SECONDS[self.session.level]

    def _unavailable(self, place: Missing, op: str, check: str, dtype: str) -> None:
        key = Key(op, check, place.label, dtype)
        self.results.append(Result(*key, "unavailable", message=place.reason))
        self._skip = f"unavailable: {place.label}: {place.reason}"
        if self.session.strict:
            raise CheckFailed(f"{self._skip} (--op-strict)")

    def _job(self, place: Place, op: Op, dtype: str) -> Job:
        session = self.session
        if session.op_types and (op.forward or op).name not in session.op_types:
            pytest.skip("not in --op-type")  # its op_type was set too late to deselect it
        if session.dtypes and dtype not in session.dtypes:
            pytest.skip("not in --op-dtype")
        job = Job(op, dtype, place, session.config, folder=session.case_folder)
        return replace(job, whole=not session.case, survey=True)

    def check(
        self,
        where: Place | str,
        op: Op,
        dtype: str,
        source: Case | Mapping[str, Any],
        layers: Mapping[str, tuple[Layer, ...]],
        unchecked: tuple[str, ...],
    ) -> None:
        """Make the checks that `layers` names, on one case or on generated ones with attributes."""
        place = open_place(where) if isinstance(where, str) else where
        if isinstance(place, Missing):
            self._unavailable(place, (op.forward or op).name, next(iter(layers)), dtype)
            return
        if not isinstance(place, Place):
            raise UsageError(f"a place is a name or an opharness.Place, not {where!r}")
        dtypes_of(op, dtype)
        job, results = replace(self._job(place, op, dtype), unchecked=unchecked), []
        with ExitStack() as undo:
            if place is not self.target.place:
                undo.enter_context(active(place))
            for check, terms in layers.items():
                results.append(self._run(replace(job, check=check, layers=terms), source))
        self._conclude(results, place)

    def _run(self, job: Job, source: Case | Mapping[str, Any]) -> Result:
        session = self.session
        if isinstance(source, Case):
            job, cases = replace(job, whole=False), iter([source])
        else:
            job = replace(job, memo=session.memo_for(job))
            cases = job.generated(session.level, session.seed, source)
        if pattern := session.case:
            cases = (case for case in cases if id_matches(case.id, pattern))
        return run_check(job, cases)

    def check_invalid(self, op: Op, dtype: Any) -> None:
        assert isinstance(self.target.place, Place)
        job = self._job(self.target.place, op, dtype_name(dtype))
        self._conclude([check_invalid(job, self.session.seed)], self.target.place)

    def _final(self, result: Result, place: Place) -> Result:
        declined = result.unsupported or result.status == "unsupported"
        if self.session.strict and declined and result.status not in FAILURES:
            message = result.message or f"{result.unsupported} cases are unsupported"
            result = replace(result, status="failed", message=f"{message} (--op-strict)")
        if result.status not in FAILURES:
            return result
        message = f"{result.message}\n  rerun: {self.command()}"
        if not self.item.instance._op.own:
            message += replay_line(result, place)
        return replace(result, message=message)

    def _conclude(self, results: list[Result], place: Place) -> None:
        results = [self._final(result, place) for result in results]
        self.results += results
        if failures := [result.message for result in results if result.status in FAILURES]:
            raise CheckFailed("\n".join(failures))
        if all(result.status == "unsupported" for result in results):
            self._skip = f"unsupported: {results[0].message}"

    def command(self) -> str:
        """The command that runs this item again."""
        session, target = self.session, self.target
        assert target.place is not None
        config = self.item.config
        taken = config.getoption("--place", ...) is not ...  # by the project
        option = "--op-place" if taken else "--place"
        options = [option, target.place.spec, "--op-seed", str(session.seed)]
        options += ["--op-level", session.level]
        if config.pluginmanager.has_plugin(suite.__name__):
            options += ["--op-type", target.op, "--op-dtype", target.dtype]
            options += ["-k", self.name.replace(".", " and ")]
            return shlex.join(["opharness", "run", "-n", "0", *options])
        test = f"{os.path.relpath(self.item.path)}::{self.item.nodeid.partition('::')[2]}"
        return shlex.join(["pytest", test, *options])

    def settled(self, report: pytest.TestReport, error: BaseException | None) -> list[Result]:
        """The results as a phase of the item ended. A failure that the test caught is none."""
        raised = report.failed or hasattr(report, "wasxfail")
        results = [r for r in self.results if raised or r.status not in FAILURES]
        self.results = []
        if report.failed and self.target.place and not any(r.status in FAILURES for r in results):
            cause = f"{type(error).__name__}: {error}" if error else report.longrepr
            result = Result(*self.key, "failed", message=f"{self.item.nodeid}: {cause}")
            frames = traceback.walk_tb(error.__traceback__ if error else None)
            if any(
                frame.f_globals.get("__name__") == "pytest_timeout"
                and frame.f_code.co_name == "timeout_sigalrm"
                for frame, _ in frames
            ):
                case = TRAIL.interrupted.rpartition("\t")[2]
                result = replace(result, status="timed_out", case=case)
            elif isinstance(error, ProcessDied):
                result = replace(result, status="crashed")
            results.append(result)
        return [replace(result, test=self.item.nodeid) for result in results]
