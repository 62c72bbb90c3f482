"""Symbols: stand-ins for arrays that see each catalogue op applied to them.

A gradient rule or a decomposition is written once. On arrays it is a float64 reference; on
symbols it carries rounding noise (`noise.py`) or records a tape (`tape.py`). Symbols also answer
to NumPy's common functions, so that a user's plain NumPy op can be followed in the same way.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from opharness.dtypes import Array

if TYPE_CHECKING:
    from opharness.declare import Op


@cache
def _numpy_names() -> Any:
    """Imported late: it is written in catalogue ops, which are written over symbols."""
    return import_module("opharness.ops.numpy_names")


def _spelled(name: str, *, swap: bool = False) -> Callable[..., Any]:
    def method(self: Symbol, *args: Any, **kwargs: Any) -> Any:
        call = _numpy_names().call
        return call(name, *args, self) if swap else call(name, self, *args, **kwargs)

    return method


class Symbol(ABC):
    """An array under a tracer. When tracers nest, the one with the higher `level` acts first."""

    level = 0
    value: Array

    @abstractmethod
    def apply(self, op: Op, inputs: tuple[Any, ...], attrs: dict[str, Any]) -> Any:
        """The result of an op whose inputs hold this symbol."""

    @abstractmethod
    def blurred(self, size: Array, stored: bool) -> Symbol:
        """This value, after a rounding at the given size: see `stored` and `cancelled`."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> Any:
        return self.value.dtype

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "__call__" or kwargs:
            return NotImplemented
        return _spelled(ufunc.__name__)(*args)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _spelled(func.__name__)(*args, **kwargs)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a traced value cannot be turned into an array")

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        raise TypeError("a traced value has no truth value")

    __add__, __radd__ = _spelled("add"), _spelled("add", swap=True)
    __sub__, __rsub__ = _spelled("subtract"), _spelled("subtract", swap=True)
    __mul__, __rmul__ = _spelled("multiply"), _spelled("multiply", swap=True)
    __truediv__, __rtruediv__ = _spelled("divide"), _spelled("divide", swap=True)
    __pow__, __rpow__ = _spelled("power"), _spelled("power", swap=True)
    __matmul__, __rmatmul__ = _spelled("matmul"), _spelled("matmul", swap=True)
    __lt__, __gt__ = _spelled("less"), _spelled("greater")
    __le__, __ge__ = _spelled("less_equal"), _spelled("greater_equal")
    __eq__, __ne__ = _spelled("equal"), _spelled("not_equal")
    __and__, __or__ = _spelled("logical_and"), _spelled("logical_or")
    __neg__, __abs__, __invert__ = _spelled("negative"), _spelled("abs"), _spelled("logical_not")
    __getitem__ = _spelled("getitem")
    sum, mean, var, std = _spelled("sum"), _spelled("mean"), _spelled("var"), _spelled("std")
    max, min, prod, clip = _spelled("max"), _spelled("min"), _spelled("prod"), _spelled("clip")
    copy, ravel, flatten, dot = map(_spelled, ("copy", "ravel", "ravel", "dot"))
    squeeze, cumsum, take, repeat = map(_spelled, ("squeeze", "cumsum", "take", "repeat"))
    reshape, transpose = _spelled("reshape"), _spelled("transpose")
    astype, swapaxes, T = _spelled("astype"), _spelled("swapaxes"), property(transpose)


def outermost(inputs: Iterable[Any]) -> Symbol | None:
    """The symbol whose tracer acts first, if there is any among the inputs."""
    found: Symbol | None = None
    for slot in inputs:
        item: Any = outermost(slot) if type(slot) is list else slot
        if hasattr(item, "blurred") and (found is None or item.level > found.level):
            found = item
    return found


def stored(x: Array, size: Array = None) -> Array:
    """`x`, which a sound kernel may round to the tensor's dtype on the way.

    With `size`, what is rounded is a part of `x` of that size. Only the noise changes.
    """
    return x.blurred(x if size is None else size, stored=True) if isinstance(x, Symbol) else x


def cancelled(x: Array, size: Array) -> Array:
    """`x`, which a sound kernel may get as a difference of accumulator values of this size."""
    return x.blurred(size, stored=False) if isinstance(x, Symbol) else x
