"""Making sure that an `OpTest` class that is defined also runs."""

import subprocess
import sys
import unittest
from collections.abc import Iterable
from typing import Any

import pytest

from opharness.errors import UsageError

_CLASSES = "_opharness_classes"
"""In a module: its `OpTest` classes, also those whose name has been bound again."""


def register_class(cls: type) -> None:
    """Record the class in its module, and let unittest find a test there that runs it."""
    module = sys.modules.get(cls.__module__)
    if module is None or cls.__qualname__ != cls.__name__ or not hasattr(module, "__file__"):
        return
    if _CLASSES not in vars(module):
        vars(module)["_OpTests"] = _make_test_case(str(module.__file__))
    vars(module).setdefault(_CLASSES, []).append(cls)


def _make_test_case(path: str) -> type[unittest.TestCase]:
    class OpTests(unittest.TestCase):
        __test__ = False  # for pytest, which runs the classes itself

        def test_with_pytest(self) -> None:
            command = [sys.executable, "-m", "pytest", "-q", "-p", "no:unittest", path]
            process = subprocess.run(command, capture_output=True, text=True)
            if process.returncode not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
                self.fail(f"pytest {path} failed:\n{process.stdout}{process.stderr}")

    return OpTests


def check_redefinitions(items: Iterable[Any]) -> None:
    """Refuse a test class that a later one of the same name has replaced."""
    for module in {item.module for item in items if getattr(item, "module", None)}:
        classes = vars(module).get(_CLASSES, ())
        bound = {id(value) for value in vars(module).values()}
        for cls in classes:
            is_replaced = id(cls) not in bound and vars(module).get(cls.__name__) in classes
            if is_replaced and not cls.__subclasses__():
                raise UsageError(
                    f"{module.__file__} defines {cls.__name__} twice, so the first never runs"
                )
