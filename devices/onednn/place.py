"""The place itself. oneDNN is loaded only when one is made."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import wraps
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from opharness import Arithmetic, Case, Unavailable, UsageError
from opharness.devices.host import HostPlace
from opharness.devices.onednn.domain import get_exclusion_reason
from opharness.devices.onednn.known_failures import OVERRIDES, list_known_failures
from opharness.devices.onednn.table import KERNELS
from opharness.devices.onednn.tensor import Tensor
from opharness.errors import unknown

if TYPE_CHECKING:
    from opharness.devices.onednn.primitives import Call

ISAS = ("sse41", "avx2", "avx512_core")


def _check_isa(isa: str | None) -> None:
    if isa not in (None, *ISAS):
        raise unknown("onednn isa", isa, ISAS)


def _load() -> Any:
    try:
        import_module(f"{__package__}._binding")
    except ModuleNotFoundError:
        note = Path(__file__).with_name("unbuilt.txt")
        why = note.read_text() if note.exists() else "run `pip install` to build it"
        raise Unavailable(f"the oneDNN binding was not built: {why}") from None
    except ImportError as error:
        raise Unavailable(f"the oneDNN binding does not load: {error}") from None
    return import_module(f"{__package__}.kernels")


class OneDnn(HostPlace):
    """`isa` picks oneDNN's code path; the default is the best one that the CPU has.

    `threads` does not follow the number of cores or workers, because it sets the order of sums.
    """

    name = "onednn"
    array_type = Tensor
    overrides = OVERRIDES

    def __init__(self, isa: str | None = None, threads: int = 1) -> None:
        if not 1 <= threads <= 256:
            raise UsageError(f"onednn: threads must be from 1 to 256, not {threads}")
        _check_isa(isa)
        self._library = _load()
        self.isa, self.threads = self._library.isa(), threads
        self.version: tuple[int, ...] = tuple(self._library.dnnl.version())
        if isa == "sse41" and self.version >= (3, 14):
            raise Unavailable("oneDNN has no SSE4.1 code from version 3.14 on")
        if isa not in (None, self.isa):
            raise Unavailable(f"oneDNN cannot use {isa} here: it runs {self.isa} in this process")
        self.dtypes = self._library.native_dtypes()
        self.known_failures = list_known_failures(self.isa, self.version)
        self.last_call: Call | None = None

    @classmethod
    def environment(cls, options: Mapping[str, str]) -> Mapping[str, str]:
        """oneDNN fixes its ISA on first use."""
        if "isa" not in options:
            return {}
        _check_isa(options["isa"])
        return {"ONEDNN_MAX_CPU_ISA": options["isa"].upper()}

    def to_device(self, array: Any) -> Any:
        tensor = self.empty(array.shape, array.dtype)
        self.write(tensor, array)
        return tensor

    def to_host(self, tensor: Any) -> Any:
        if not isinstance(tensor, (np.ndarray, np.generic)):
            raise TypeError(f"a onednn kernel returns host arrays, not {type(tensor).__name__}")
        return np.asarray(tensor)

    def find_kernel(self, op: str, dtype: str) -> Callable[..., Any] | None:
        registered, function = super().find_kernel(op, dtype), KERNELS.get((op, dtype))
        if registered or function is None or dtype not in self.dtypes:
            return registered

        @wraps(function)  # the harness reads `out` and `outputs` off the signature
        def run(*inputs: Any, out: Any, **attrs: Any) -> Any:
            self.last_call = self._library.Call(self.threads)
            self._library.launch(self.last_call, op, function, inputs, attrs, out)
            return out

        return run

    def own_arithmetic(self, op: str, dtype: str) -> Arithmetic:
        """With channels last, the gradients of overlapping windows are added up in the output."""
        return Arithmetic(accumulator=dtype if "pool" in op and op.endswith("_grad") else None)

    def excludes(self, case: Case) -> str | None:
        return get_exclusion_reason(case, self.isa)

    def teardown(self) -> None:
        self.last_call = None

    def implementation(self) -> str | None:
        return self._library.implementation(self.last_call) if self.last_call else None

    def versions(self) -> dict[str, str]:
        return {"onednn": ".".join(map(str, self.version)), "isa": self.isa}
