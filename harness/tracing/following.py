"""A copy of a user's function in which NumPy and SciPy let symbols through.

Most NumPy functions hand a symbol its own call. `np.asarray` and SciPy's do not, so the copy sees
stand-ins for them.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from opharness.ops.numpy_names import call
from opharness.tracing.symbol import Symbol

_MODULES = ("numpy", "scipy", "scipy.special")
_SCIPY = ("softmax", "log_softmax", "logsumexp")


class _Module:
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return _stand_in(getattr(self._module, name), "", ())


def _passing(function: Callable[..., Any], x: Any, /, *args: Any, **options: Any) -> Any:
    if isinstance(x, Symbol):
        return call(function.__name__, x, *args, **options)
    return function(x, *args, **options)


def _stand_in(value: Any, home: str, open_calls: tuple[Any, ...]) -> Any:
    special = sys.modules.get("scipy.special")
    opaque = [
        np.asarray,
        np.array,
        np.ascontiguousarray,
        *(getattr(special, n) for n in _SCIPY if special),
    ]
    if isinstance(value, ModuleType) and value.__name__ in _MODULES:
        return _Module(value)
    if any(value is function for function in opaque):
        return partial(_passing, value)
    if isinstance(value, FunctionType) and value.__module__ == home and value not in open_calls:
        return followable(value, open_calls)
    return value


def _names(code: CodeType) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def followable(function: Callable[..., Any], open_calls: tuple[Any, ...] = ()) -> Any:
    """The function, and its helpers from the same module, over the stand-ins."""
    if not isinstance(function, FunctionType):
        return function
    swap = partial(_stand_in, home=function.__module__, open_calls=(*open_calls, function))
    space = function.__globals__
    space = space | {name: swap(space[name]) for name in _names(function.__code__) & space.keys()}
    cells = tuple(CellType(swap(cell.cell_contents)) for cell in function.__closure__ or ())
    copy = FunctionType(function.__code__, space, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
