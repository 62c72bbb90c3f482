"""The pytest plugin. It imports the harness only in a run that has op tests or op options."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Generator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from opharness.testing.ledger import Ledger
    from opharness.testing.session import Session

_OPTIONS: dict[str, dict[str, Any]] = {
    "--op-place": {
        "action": "append",
        "metavar": "PLACE",
        "help": "places to run on: NAME[:key=value...] or module:Class; default: all available."
        " Also spelt --place, unless the project has such an option",
    },
    "--op-type": {"action": "append", "metavar": "OP", "help": "only these ops"},
    "--op-dtype": {"action": "append", "metavar": "DTYPE", "help": "only these dtypes"},
    "--op-case": {"metavar": "ID", "help": "only the cases with this id; * stands for any text"},
    "--op-seed": {"type": int, "metavar": "N", "help": "draw other cases; default: 0"},
    "--op-level": {"metavar": "LEVEL", "help": "quick, default or deep"},
    "--op-strict": {"action": "store_true", "help": "unsupported counts as failed"},
    "--op-shard": {"metavar": "I/N", "help": "only the i-th of n equal parts of the run"},
    "--op-report": {"metavar": "DIR", "help": "write results.json, index.html and cases there"},
}
_SESSION = pytest.StashKey["Session"]()
_ERROR = pytest.StashKey[str]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opharness")
    for name, settings in _OPTIONS.items():
        group.addoption(name, **settings)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None]:
    """`--place` is not registered, so that a project can have its own. If none has, it is ours."""
    spelt_out = [re.sub(r"^--place(?==|$)", "--op-place", str(word)) for word in args]
    if spelt_out == args:
        return (yield)
    # A place's name is no path at which to look for conftest files.
    early_config.known_args_namespace.file_or_dir = parser.parse_known_args(spelt_out).file_or_dir
    yield
    unknown = parser.parse_known_and_unknown_args(args)[1]
    if any(word.partition("=")[0] == "--place" for word in unknown):
        args[:] = spelt_out
    return None


def _session(config: pytest.Config) -> Session:
    if _SESSION not in config.stash:
        from opharness.lifetime import end_forks_with_this_process, fail_on_c_exit
        from opharness.testing.items import Items
        from opharness.testing.session import Session

        config.add_cleanup((guards := ExitStack()).close)
        guards.enter_context(fail_on_c_exit())
        if hasattr(config, "workerinput"):
            end_forks_with_this_process()
        config.stash[_SESSION] = Session(config)
        config.pluginmanager.register(Items(config.stash[_SESSION]), "opharness-items")
    return config.stash[_SESSION]


def pytest_configure(config: pytest.Config) -> None:
    from opharness.errors import UsageError
    from opharness.testing.ledger import Ledger, leave_trail

    if hasattr(config, "workerinput"):
        leave_trail(config)
    else:
        config.pluginmanager.register(Ledger(config), "opharness-ledger")
        _keep_stderr(config)
    if any(config.getoption(name) not in (None, False) for name in _OPTIONS):
        try:
            _describe(config)
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None


def _keep_stderr(config: pytest.Config) -> None:
    """A crash is announced on the real standard error, which pytest is about to capture."""
    from opharness.checking.crash import TRAIL

    before, TRAIL.stderr = TRAIL.stderr, os.dup(2)

    def restore() -> None:
        assert TRAIL.stderr is not None
        os.close(TRAIL.stderr)
        TRAIL.stderr = before

    config.add_cleanup(restore)


def _describe(config: pytest.Config) -> None:
    """Tell the ledger, here or on the controller, which places the run has."""
    run = _session(config).describe()
    ledger: Ledger | None = config.pluginmanager.get_plugin("opharness-ledger")
    if ledger:
        ledger.run = run
    else:
        config.workeroutput["op_run"] = run  # type: ignore[attr-defined]


def _is_op_test(cls: object) -> bool:
    module = sys.modules.get("opharness.testing.optest")
    return module is not None and isinstance(cls, type) and issubclass(cls, module.OpTest)


def _is_runnable(cls: Any) -> bool:
    """A base that only names an op leaves it to its subclasses to say what runs."""
    from opharness.testing.targets import Plan

    plan = Plan(cls)
    return plan.own_case or (
        hasattr(cls, "op_type") and (plan.own_tests or not cls.__subclasses__())
    )


def _targets(config: pytest.Config, cls: Any, test: str) -> list[Any]:
    from opharness.errors import UsageError

    try:
        return [] if _ERROR in config.stash else _session(config).targets(cls, test)
    except UsageError as error:  # reported once, after collection
        config.stash[_ERROR] = str(error)
        return []


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, name: str, obj: Any) -> Any:
    """A test with nothing to run on makes no item. An `OpTest` needs no prefix."""
    if isinstance(collector, pytest.Module) and _is_op_test(obj):
        session = collector.config.stash.get(_SESSION, None)
        if session and session.leaves_out(obj):
            return []
        defined_here = obj.__module__ == collector.obj.__name__ and not name.startswith("_")
        if defined_here and _is_runnable(obj) and not collector.istestclass(obj, name):
            return pytest.Class.from_parent(collector, name=name)
    if not (isinstance(collector, pytest.Class) and _is_op_test(collector.obj)):
        return None
    idle = collector.funcnamefilter(name) and not _targets(collector.config, collector.obj, name)
    return [] if idle else None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if _is_op_test(metafunc.cls):
        targets = _targets(metafunc.config, metafunc.cls, metafunc.definition.name)
        ids = [f"{t.place.label}-{t.dtype}" if t.place else "invalid" for t in targets]
        metafunc.parametrize("op_target", targets, ids=ids)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None]:
    if _SESSION in config.stash:
        from opharness.errors import UsageError
        from opharness.testing.discovery import check_redefinitions

        try:
            if _ERROR not in config.stash:
                config.stash[_SESSION].check_op_names()
                check_redefinitions(items)
        except UsageError as error:
            config.stash[_ERROR] = str(error)
    if _ERROR in config.stash:
        items.clear()
        if not hasattr(config, "workeroutput"):
            raise pytest.UsageError(config.stash[_ERROR])
        config.workeroutput["op_error"] = config.stash[_ERROR]
    result = yield
    if _SESSION in config.stash:  # after -k and -m, so that the shards are even
        items[:] = config.stash[_SESSION].own_items(items)
        _describe(config)
    return result
