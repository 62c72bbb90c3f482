"""The place itself: the device, its stream and allocator, and the transfers."""

import ctypes
import os
from contextlib import ExitStack, suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from opharness import Arithmetic, Case, Place, Unavailable, UsageError
from opharness.devices.array_kernels import Namespace, register_all
from opharness.devices.cuda import division, kernels
from opharness.devices.cuda.allocator import GuardingAllocator
from opharness.devices.gpu import TF32_BITS, get_worker_limit, is_matrix_product, is_tf32_available
from opharness.dtypes import EVERY, FLOAT8
from opharness.errors import one_line

KERNELS = {**division.KERNELS, **kernels.KERNELS}
"""These stand in for the array kernels of the same ops."""
_DLPACK_CUDA = (2, 13)
"""DLPack's device types for CUDA memory: plain and managed."""


class Cuda(Place):
    """Args:
    device: The card's number.
    non_blocking: The stream does not wait for the default stream, nor that one for it.
    """

    name = "cuda"
    dtypes = EVERY
    refuses_invalid = True
    takes_tensor_attrs = True

    def __init__(self, device: int = 0, non_blocking: bool = False) -> None:
        if device < 0:
            raise UsageError(f"cuda: device must be 0 or more, not {device}")
        self.cupy = self.load()
        try:
            count = self.cupy.cuda.runtime.getDeviceCount()
        except self.cupy.cuda.runtime.CUDARuntimeError as error:
            raise Unavailable(f"CuPy cannot use the driver: {error}") from None
        if device >= count:
            raise Unavailable(f"there is no device {device}: CUDA finds {count}")
        # No context is made yet: every run constructs this place, also one that never uses it.
        self.device, self.non_blocking = device, non_blocking
        self.card = self.cupy.cuda.runtime.getDeviceProperties(device)
        self.workers = get_worker_limit(self.card["totalGlobalMem"])
        is_requested = int(os.environ.get("CUPY_TF32", "0")) > 0
        self.tf32 = is_requested and is_tf32_available(self.card["major"])
        self.allocator = GuardingAllocator(self.cupy)
        self._stream: Any = None
        self._undo: list[ExitStack] = []

    def load(self) -> Any:
        """CuPy. Importing it takes half a second, so the driver is looked for first."""
        if find_spec("cupy") is None:
            raise Unavailable("CuPy is not installed: pip install cupy-cuda13x (or cupy-cuda12x)")
        driver = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"
        try:
            ctypes.CDLL(driver)
        except OSError:
            raise Unavailable(f"there is no NVIDIA driver: {driver} cannot be loaded") from None
        try:
            return import_module("cupy")
        except ImportError as error:
            raise Unavailable(f"CuPy cannot be imported: {one_line(error)}") from None

    def setup(self) -> None:
        cuda = self.cupy.cuda
        with ExitStack() as undo:
            undo.enter_context(cuda.Device(self.device))
            # One stream for all tests, because the pool keeps its free blocks by stream.
            if self._stream is None:
                self._stream = cuda.Stream(non_blocking=self.non_blocking)
            undo.enter_context(self._stream)
            undo.enter_context(cuda.using_allocator(self.allocator.malloc))
            undo.callback(self.allocator.release)
            self._undo.append(undo.pop_all())

    def teardown(self) -> None:
        # After a sticky error every call fails again, and must not hide the test's own failure.
        with suppress(self.cupy.cuda.runtime.CUDARuntimeError):
            self._undo.pop().close()

    def synchronize(self) -> None:
        """All streams: a kernel may have launched on one of its own, or on PyTorch's."""
        self.cupy.cuda.Device(self.device).synchronize()
        self.allocator.check()

    def broken(self) -> bool:
        try:
            self.cupy.cuda.Device(self.device).synchronize()
        except self.cupy.cuda.runtime.CUDARuntimeError:
            return True
        return False

    def to_device(self, array: Any) -> Any:
        tensor = self.empty(array.shape, array.dtype)
        self.write(tensor, array)
        return tensor

    def to_host(self, tensor: Any) -> Any:
        if isinstance(tensor, self.cupy.ndarray):
            return self.cupy.ndarray.get(tensor)  # not a subclass's, which could compute it
        # DLPack comes first, because the CUDA array interface has no type code for bfloat16.
        if hasattr(tensor, "__dlpack_device__") and tensor.__dlpack_device__()[0] in _DLPACK_CUDA:
            detached = tensor.detach() if getattr(tensor, "requires_grad", False) else tensor
            return self.cupy.from_dlpack(detached).get()
        if hasattr(tensor, "__cuda_array_interface__"):
            return self.cupy.asarray(tensor).get()
        raise TypeError(f"a cuda kernel returns device arrays, not {type(tensor)}")

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return self.cupy.empty(shape, dtype)

    def write(self, tensor: Any, array: Any) -> None:
        tensor.set(np.asarray(array, order="C"))

    def view(
        self, buffer: Any, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
    ) -> Any:
        size = buffer.itemsize
        start = buffer.data + offset * size
        return self.cupy.ndarray(shape, buffer.dtype, start, tuple(n * size for n in strides))

    def arithmetic(self, op: str, dtype: str) -> Arithmetic:
        """CuPy compiles with `-ftz=true`, which reaches the dtypes with float32's exponents."""
        shortened = self.tf32 and dtype != "float64" and is_matrix_product(op)
        return Arithmetic(
            flush_to_zero=dtype in ("float32", "bfloat16"),
            operand_bits=TF32_BITS if shortened else None,
        )

    def excludes(self, case: Case) -> str | None:
        return "CuPy has no float8 arrays" if case.attrs.get("dtype") in FLOAT8 else None

    def versions(self) -> dict[str, str]:
        runtime = self.cupy.cuda.runtime
        numbers = {"runtime": runtime.runtimeGetVersion(), "driver": runtime.driverGetVersion()}
        return {
            "card": self.card["name"].decode(),
            "capability": f"{self.card['major']}.{self.card['minor']}",
            "cupy": self.cupy.__version__,
            **{name: f"CUDA {n // 1000}.{n % 1000 // 10}" for name, n in numbers.items()},
            "tf32": "on" if self.tf32 else "off",
        }


register_all(Cuda, Namespace("cupy", special="cupyx.scipy.special"), KERNELS)
