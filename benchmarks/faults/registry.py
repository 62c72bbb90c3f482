"""The record of a planted fault, and the decorator that files one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

Kernel = Callable[..., Any]
Kind = Literal[
    "values", "layout", "threshold", "attribute", "nonfinite", "tail", "gradient",
    "rounding", "race", "empty", "cache", "aliasing", "state",
]  # fmt: skip


@dataclass(frozen=True)
class Fault:
    """A kernel whose first parameter, `bug`, switches one mistake on."""

    op: str
    kind: Kind
    dtype: str
    narrow: bool
    body: Kernel
    stateful: bool

    @property
    def name(self) -> str:
        return self.body.__name__

    @property
    def group(self) -> str:
        """The folder that the fault is filed under."""
        return self.body.__module__.split(".")[-2]

    def kernel(self, *, bug: bool) -> Kernel:
        """A new copy of the kernel, with or without its mistake."""
        return partial(self.body, bug, {}) if self.stateful else partial(self.body, bug)


FAULTS: list[Fault] = []


def fault(
    op: str, kind: Kind, *, dtype: str = "float32", narrow: bool = False, stateful: bool = False
) -> Callable[[Kernel], Kernel]:
    """File a fault. A narrow one sits on one dispatch path.

    A stateful kernel takes a second parameter, a dict that lasts from call to call.
    """

    def file(body: Kernel) -> Kernel:
        FAULTS.append(Fault(op, kind, dtype, narrow, body, stateful))
        return body

    return file
