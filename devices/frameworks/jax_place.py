"""The `jax` place: JAX's functions under `jax.jit`, on its default device."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any

import numpy as np

from opharness import Arithmetic, Linearization, Program, Unavailable
from opharness.declare import Op
from opharness.devices import xla
from opharness.devices.frameworks.framework import Framework, Kernel, threads_per_worker
from opharness.devices.frameworks.jax_quirks import QUIRKS
from opharness.devices.gpu import TF32_BITS, get_worker_limit, is_matrix_product, is_tf32_available
from opharness.dtypes import Array
from opharness.errors import one_line


class Jax(Framework):
    """64-bit types are on during a test. Its arrays have no strides, so there are no layouts."""

    name = library_name = "jax"
    shapes = 12
    quirks = QUIRKS
    refusal = (
        r"(NotImplementedError:|UNIMPLEMENTED:|Algorithm not supported) .{0,120}"
        r"|The precision \S+ is not supported.{0,120}"
    )

    def __init__(self) -> None:
        if threads := threads_per_worker():
            os.environ.setdefault("PJRT_NPROC", str(threads))  # read when the back end starts
        xla.disable_preallocation()
        super().__init__()
        try:
            self.device = self.library.devices()[0]
        except (RuntimeError, AssertionError) as error:  # JAX_PLATFORMS names a missing back end
            raise Unavailable(f"jax has no device: {one_line(error)[:200]}") from None
        self.select_quirks(self.device.platform)
        if self.device_type == "cpu":
            self.known_failures = [*self.known_failures, *xla.list_known_failures()]
        elif memory_bytes := (self.device.memory_stats() or {}).get("bytes_limit"):
            self.workers = get_worker_limit(memory_bytes)
        self.table = self.ops.KERNELS
        self._jitted: dict[str, Kernel] = {}
        self._modes: list[Any] = []

    def setup(self) -> None:
        self._modes.append(self.library.enable_x64(True))
        self._modes[-1].__enter__()

    def teardown(self) -> None:
        self._jitted.clear()  # and with them, what was compiled
        self._modes.pop().__exit__(None, None, None)

    def to_device(self, array: Array) -> Any:
        with self.library.enable_x64(True):
            return self.library.device_put(array)

    def to_host(self, tensor: Any) -> Array:
        if not isinstance(tensor, self.library.Array):
            raise TypeError(f"a jax kernel returns JAX arrays, not {type(tensor).__name__}")
        return np.asarray(tensor)

    def adapted(self, op: Op, dtype: str, function: Kernel) -> Kernel:
        """As in the user's own process, 64-bit types are off unless the call has some."""
        wide = (op.forward or op).name in _WITH_64_BITS or dtype in ("float64", "int64", "int32")

        @wraps(function)
        def kernel(*inputs: Any, **attrs: Any) -> Any:
            sizes = [x.dtype.itemsize for x in self.library.tree.leaves(inputs)]
            with self.library.enable_x64(wide or 8 in sizes):
                return function(*inputs, **attrs)

        return super().adapted(op, dtype, kernel)

    def staged(self, op: Op, kernel: Kernel) -> Kernel:
        if op.name not in self._jitted:
            self._jitted[op.name] = self.library.jit(
                lambda *inputs, **attrs: kernel(*inputs, **attrs), static_argnames=tuple(op.attrs)
            )
        return self._jitted[op.name]

    def linearize(self, function: Kernel, inputs: list[Any]) -> Linearization:
        from opharness.devices.frameworks.jax_autograd import linearize

        return linearize(function, inputs)

    def compile(self, program: Program) -> Callable[..., Any]:
        return xla.compile_with_xla(program, self.device_type)

    def broken(self) -> bool:
        try:
            np.asarray(self.library.device_put(np.float32(0)) + 1)
        except (RuntimeError, ValueError):
            return True
        return False

    def _get_matmul_precision(self) -> str:
        return str(self.library.config.jax_default_matmul_precision or "default")

    def _get_operand_bits(self) -> int | None:
        """The significant bits that a float32 operand keeps under the current matmul precision."""
        precision = self._get_matmul_precision()
        if precision not in _REDUCED_ON_TPU or self.device_type == "cpu":
            return _ALGORITHMS.get(precision)
        if self.device_type == "tpu":
            return _REDUCED_ON_TPU[precision]
        major = str(getattr(self.device, "compute_capability", "")).partition(".")[0]
        return TF32_BITS if major.isdigit() and is_tf32_available(int(major)) else None

    def read_arithmetic(self, op: str, dtype: str) -> Arithmetic:
        is_affected = is_matrix_product(op) and dtype != "float64"
        bits = self._get_operand_bits() if is_affected else None
        return Arithmetic(flush_to_zero=True, operand_bits=bits)

    def disable_default_reduced_precision(self) -> AbstractContextManager[None]:
        if self.device_type == "cpu" or self.library.config.jax_default_matmul_precision:
            return nullcontext()
        context: AbstractContextManager[None] = self.library.default_matmul_precision("highest")
        return context

    def versions(self) -> dict[str, str]:
        precision = self._get_matmul_precision()
        return super().versions() | {"device": self.device.device_kind, "matmul": precision}


_REDUCED_ON_TPU = {"default": 8, "bfloat16": 8, "high": 16, "tensorfloat32": 16}
"""Operand bits by matmul precision. On a GPU each of these means TF32, and on a CPU float32."""
_ALGORITHMS = {
    "BF16_BF16_F32": 8,
    "BF16_BF16_F32_X3": 16,
    "F16_F16_F32": 11,
    "TF32_TF32_F32": TF32_BITS,
    "TF32_TF32_F32_X3": 22,
}
"""Operand bits by the name of a dot algorithm, on any device."""
_WITH_64_BITS = ("argmax", "argmin", "sort", "topk", "cast")
