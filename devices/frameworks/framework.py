"""What the framework places share: a table of forward kernels, and autograd for the backward."""

import fnmatch
import os
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import wraps
from importlib import import_module
from typing import Any, ClassVar

from opharness import Arithmetic, Case, Place, Unavailable, Unsupported
from opharness.autograd import Backward
from opharness.checking import launch
from opharness.declare import Op
from opharness.devices.frameworks.quirks import SIXTEEN, Quirks
from opharness.errors import one_line
from opharness.registry import find_op

Kernel = Callable[..., Any]


def threads_per_worker() -> int | None:
    """This process's share of the cores under pytest-xdist; otherwise None."""
    workers = os.environ.get("PYTEST_XDIST_WORKER_COUNT")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max((cores or 1) // int(workers), 1) if workers else None


class Framework(Place):
    """A place whose kernels are those of one library."""

    library_name: ClassVar[str]
    automatic = False
    has_autograd = True
    quirks: Quirks
    refusal: ClassVar[str]
    """A pattern for the library's own errors that say it lacks a kernel."""
    table: Mapping[str, Kernel]
    device_type: str

    def __init__(self) -> None:
        try:
            self.library: Any = import_module(self.library_name)
            self.ops: Any = import_module(f"{__package__}.{self.library_name}_ops")
        except ImportError as error:
            raise Unavailable(f"{error}: install the extra `{self.library_name}`") from None

    def select_quirks(self, device_type: str, *features: str) -> None:
        """Keep the quirks of the installed release on `device_type`, such as `cpu` or `cuda`."""
        self.device_type = device_type
        self.quirks = self.quirks.select(self.library.__version__, device_type, *features)
        self.known_failures = [
            entry
            for bug in self.quirks.bugs
            for entry in bug.list_known_failures(self.name, self._is_library_kernel)
        ]

    def _is_library_kernel(self, op: str, dtype: str) -> bool:
        """False if a subclass has registered a kernel for `op`, or for its forward op."""
        return not any(Place.find_kernel(self, n, dtype) for n in (op, op.removesuffix("_grad")))

    def read_arithmetic(self, op: str, dtype: str) -> Arithmetic:
        """The arithmetic that follows from the library's current precision settings."""
        return Arithmetic()

    def disable_default_reduced_precision(self) -> AbstractContextManager[None]:
        """Within it, the library computes in reduced precision only where a user asked for that."""
        return nullcontext()

    def arithmetic(self, op: str, dtype: str) -> Arithmetic:
        with self.disable_default_reduced_precision():
            return self.read_arithmetic(op, dtype)

    def decline_cpu_fallback(self) -> AbstractContextManager[None]:
        """It raises Unsupported if, within it, the library ran an op on the host instead."""
        return nullcontext()

    def adapted(self, op: Op, dtype: str, function: Kernel) -> Kernel:
        return self._wrap_user_kernel(function)

    def _wrap_user_kernel(self, function: Kernel) -> Kernel:
        @wraps(function)
        def run_kernel(*inputs: Any, **attrs: Any) -> Any:
            with self.disable_default_reduced_precision(), self.decline_cpu_fallback():
                return function(*inputs, **attrs)

        return run_kernel

    def staged(self, op: Op, kernel: Kernel) -> Kernel:
        """One of the place's own kernels, as it is run: the place may compile it."""
        return kernel

    def find_kernel(self, op: str, dtype: str) -> Kernel | None:
        if registered := super().find_kernel(op, dtype):
            return self._wrap_user_kernel(registered)
        forward_name = op.removesuffix("_grad")
        registered = super().find_kernel(forward_name, dtype)
        kernel = registered or self.table.get(forward_name)
        if kernel is None or dtype not in self.dtypes:
            return None
        declared = find_op(op)
        if forward := declared.forward:
            has_out = registered and "out" in launch.Kernel(forward, registered, self).keywords
            if has_out or not self.has_autograd:
                return None
            kernel = Backward(self, forward, kernel, forward.outputs[:1])
        if registered:
            return self._wrap_user_kernel(kernel)
        return self._declining(self.staged(declared, kernel))

    def _declining(self, kernel: Kernel) -> Kernel:
        def run(*inputs: Any, **attrs: Any) -> Any:
            try:
                with self.decline_cpu_fallback():
                    return kernel(*inputs, **attrs)
            except Exception as error:
                if found := re.search(self.refusal, one_line(error)):
                    raise Unsupported(f"{self.name}: {found[0]}") from None
                raise

        return run

    def own_arithmetic(self, op: str, dtype: str) -> Arithmetic:
        if not self._is_library_kernel(op, dtype):
            return self.arithmetic(op, dtype)
        names, patterns = (op, f"{op}:{dtype}"), self.quirks.narrow.split()
        usual = self.read_arithmetic(op, dtype)
        if dtype in SIXTEEN and any(fnmatch.filter(names, pattern) for pattern in patterns):
            return replace(usual, accumulator=dtype)
        if dtype == "float64" and op in self.quirks.single.split():
            return replace(usual, accumulator="float32")
        return usual

    def excludes(self, case: Case) -> str | None:
        return next((quirk.reason for quirk in self.quirks.conventions if quirk.covers(case)), None)

    def versions(self) -> dict[str, str]:
        return {self.library_name: str(self.library.__version__)}
