"""`opharness run`, and the pytest hooks that only the shipped suite gets."""

import gc
import signal
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import pytest

from opharness.lifetime import end_forks_with_this_process

PACKAGE = "opharness.op_tests"
ALONE = pytest.StashKey[bool]()
"""The run is too small for workers, so its own process keeps their time limits."""
_PLUGINS = ("opharness", "xdist", "timeout", __name__)


class _OwnTests(Exception):
    """The options name a path. Only pytest's parser can tell one from an option's value."""


def run(options: Sequence[str]) -> int:
    """The suite, whatever the folder's pytest settings and plugins; or else the given paths."""
    common = ["--dist=worksteal", "--max-worker-restart=1000000"]
    if not any(option.partition("=")[0] == "--tx" for option in options):
        common.append("--numprocesses=auto")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a cancelled job gets its report
    end_forks_with_this_process()
    try:
        return int(pytest.main([*_suite_options(), *common, *options]))
    except _OwnTests:  # the plugins are imported by now, and pytest would warn of that
        gc.enable()
        return int(pytest.main(["-Wignore::pytest.PytestAssertRewriteWarning", *common, *options]))


def _suite_options() -> list[str]:
    spec = find_spec(PACKAGE)
    assert spec is not None and spec.origin is not None
    return [
        *("--pyargs", PACKAGE),
        f"--config-file={Path(spec.origin).with_name('suite.ini')}",
        f"--override-ini=cache_dir={Path.cwd() / '.opharness' / 'pytest'}",
        "--assert=plain",
        "--disable-plugin-autoload",
        *(word for name in _PLUGINS for word in ("-p", name)),
    ]


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(parser: pytest.Parser, args: list[str]) -> None:
    known, unknown = parser.parse_known_and_unknown_args(args)
    strays = {word for word in unknown if not word.startswith("-")}  # before pytest 9
    values = {value for option, value in pairwise(args) if option in set(unknown) - strays}
    if {*known.file_or_dir, *strays} - values - {PACKAGE}:
        raise _OwnTests
    gc.disable()  # until the tests run, nearly all that is made is made to last


def pytest_configure(config: pytest.Config) -> None:
    # Otherwise an id would start with the way from the current folder to the package.
    vars(config)["cwd_relative_nodeid"] = lambda nodeid: nodeid
    config.add_cleanup(gc.enable)


@pytest.hookimpl(tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    """No workers for one op, dtype and place, unless a report must outlive a crash."""
    option = config.option
    selections = (option.op_type, option.op_dtype, option.op_place)
    single = all(values and "," not in ",".join(values) for values in selections)
    config.stash[ALONE] = single and not (option.op_report or option.xmlpath)
    return 0 if config.stash[ALONE] else None


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop() -> None:
    gc.freeze()
    gc.enable()
