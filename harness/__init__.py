"""Check op kernels and their gradients, on any place, against float64 references.

Names load on first use, so that the pytest plugin costs nothing in a project without op tests.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opharness.case import Case as Case
    from opharness.close import assert_close as assert_close
    from opharness.errors import CheckFailed as CheckFailed
    from opharness.errors import MissingBackward as MissingBackward
    from opharness.errors import Unavailable as Unavailable
    from opharness.errors import Unsupported as Unsupported
    from opharness.errors import UsageError as UsageError
    from opharness.kernel_check import check_kernel as check_kernel
    from opharness.models.load import load_model as load_model
    from opharness.place import Arithmetic as Arithmetic
    from opharness.place import Linearization as Linearization
    from opharness.place import Place as Place
    from opharness.programs.program import Program as Program
    from opharness.rules import KnownFailure as KnownFailure
    from opharness.rules import Override as Override
    from opharness.rules import TimeLimit as TimeLimit
    from opharness.testing.optest import OpTest as OpTest
    from opharness.user_op import op as op

_HOMES = {
    "Arithmetic": "place",
    "Case": "case",
    "CheckFailed": "errors",
    "KnownFailure": "rules",
    "Linearization": "place",
    "MissingBackward": "errors",
    "OpTest": "testing.optest",
    "Override": "rules",
    "Place": "place",
    "Program": "programs.program",
    "TimeLimit": "rules",
    "Unavailable": "errors",
    "Unsupported": "errors",
    "UsageError": "errors",
    "assert_close": "close",
    "check_kernel": "kernel_check",
    "load_model": "models.load",
    "op": "user_op",
}
__all__ = list(_HOMES)

# Until it has once freed a block as large as this, glibc hands each freed array of 128 KiB back to
# the kernel and faults the next one in again, which can take longer than the work on it.
bytes(31 << 20)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'opharness' has no attribute {name!r}")
    home = f"opharness.{_HOMES[name]}"
    return getattr(sys.modules.get(home) or import_module(home), name)
