"""Invalid calls: ways to spoil a valid case, which an op lists in its declaration."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from opharness.case import Case

Spoiler = Callable[["Case"], Iterator["Case"]]


def _with_input(case: "Case", name: str, array: Any, what: str) -> "Case":
    return replace(case, inputs={**case.inputs, name: array}, values=what)


def bad_attr(name: str, *values: Any) -> Spoiler:
    """The attribute has one of these values."""

    def spoil(case: "Case") -> Iterator["Case"]:
        for value in values:
            yield replace(case, attrs={**case.attrs, name: value}, values=f"bad-{name}")

    return spoil


def bad_axis(name: str = "axis", *, extra: int = 0) -> Spoiler:
    """The axis is one past either end. `extra` axes are valid beyond the input's own."""

    def spoil(case: "Case") -> Iterator["Case"]:
        rank = next(iter(case.arrays.values())).ndim + extra
        if rank:
            yield from bad_attr(name, rank, -rank - 1)(case)

    return spoil


def bad_shape(name: str, axis: int = -1) -> Spoiler:
    """The input is two elements too long along an axis."""

    def spoil(case: "Case") -> Iterator["Case"]:
        slot = case.inputs[name]
        x = slot[-1] if isinstance(slot, list) else slot
        if x is not None and -x.ndim <= axis < x.ndim:
            shape = list(x.shape)
            shape[axis] += 2
            longer = np.resize(x, shape)
            spoilt = [*slot[:-1], longer] if isinstance(slot, list) else longer
            yield _with_input(case, name, spoilt, f"bad-{name}-shape")

    return spoil


def bad_index(name: str, extent: Callable[[Mapping[str, Any], Mapping[str, Any]], int]) -> Spoiler:
    """The last index is one past either end; `extent(inputs, attrs)` is the indexed length."""

    def spoil(case: "Case") -> Iterator["Case"]:
        n = extent(case.inputs, case.attrs)
        for value in (n, -n - 1) if case.inputs[name].size else ():
            index = case.inputs[name].copy()
            index.flat[-1] = value
            yield _with_input(case, name, index, f"{name}-of-{value}")

    return spoil


def empty_input(case: "Case") -> Iterator["Case"]:
    """Every axis of the input is empty."""
    name, x = next(iter(case.inputs.items()))
    yield _with_input(case, name, np.zeros((0,) * x.ndim if x.ndim else (0,), x.dtype), "empty")
