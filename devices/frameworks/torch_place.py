"""The `torch` place: PyTorch's kernels on any of its devices, eager or compiled."""

from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import wraps
from typing import Any

import numpy as np

from opharness import Arithmetic, Linearization, Unavailable, Unsupported, UsageError
from opharness.devices.frameworks.framework import Framework, Kernel, threads_per_worker
from opharness.devices.frameworks.torch_precision import PrecisionSettings
from opharness.devices.frameworks.torch_quirks import NARROW_WITHOUT_ONEDNN, QUIRKS
from opharness.devices.gpu import get_worker_limit
from opharness.dtypes import DTYPES, Array, DType, dtype_name
from opharness.errors import one_line

_NOT_IN_NUMPY = {"bfloat16": "int16", "float8_e4m3fn": "int8", "float8_e5m2": "int8"}
"""PyTorch exchanges these with NumPy only as integers of their size."""


class Torch(Framework):
    name = library_name = "torch"
    quirks = QUIRKS
    refusal = r"NotImplementedError: .{0,120}|\S+ not implemented for '\w+'"

    def __init__(self, device: str = "cpu", compile: bool = False) -> None:
        super().__init__()
        torch = self.library
        try:
            self.device = torch.device(device)
        except RuntimeError as error:
            raise UsageError(f"torch has no device {device!r}: {one_line(error)}") from None
        try:
            self._probe_device()
        except Exception as error:  # each back end has its own way to say so
            raise Unavailable(f"torch cannot use {device}: {one_line(error)[:200]}") from None
        features = self._detect_cpu_features() if self.device.type == "cpu" else []
        self.select_quirks(self.device.type, *features)
        if self.device.type == "cpu" and "onednn_bfloat16" not in features:
            narrow = f"{self.quirks.narrow} {NARROW_WITHOUT_ONEDNN}"
            self.quirks = replace(self.quirks, narrow=narrow)
        self.precision = PrecisionSettings(torch, self.device)
        self._device_contexts: list[ExitStack] = []
        if self.device.type == "cuda":
            properties = torch.cuda.get_device_properties(self.device)
            self.workers = get_worker_limit(properties.total_memory)
        if threads := threads_per_worker():
            torch.set_num_threads(threads)
        self.table, self.compiles = self.ops.kernels(self.device), compile
        if compile:
            self.shapes = 4
            self.table = {name: self._compiled(kernel) for name, kernel in self.table.items()}

    def _compiled(self, kernel: Kernel) -> Kernel:
        """As one graph and with no limit on recompiling, so that nothing runs eagerly instead."""
        dynamo = self.library._dynamo

        def run(*inputs: Any, **attrs: Any) -> Any:
            compiled = self.library.compile(
                lambda *tensors: kernel(*tensors, **attrs), fullgraph=True, dynamic=False
            )
            try:
                with dynamo.config.patch(recompile_limit=10**6, accumulated_recompile_limit=10**6):
                    return compiled(*inputs)
            except dynamo.exc.Unsupported as error:
                raise Unsupported(f"torch.compile: {str(error).splitlines()[0]}") from None

        return run

    def _detect_cpu_features(self) -> list[str]:
        is_present = {
            "avx512": self.library.backends.cpu.get_cpu_capability() == "AVX512",
            "onednn_bfloat16": self.library.backends.mkldnn.is_available()
            and self.library.ops.mkldnn._is_mkldnn_bf16_supported(),
        }
        return [feature for feature in is_present if is_present[feature]]

    def _probe_device(self) -> None:
        self.library.zeros(1, device=self.device).cpu()

    def broken(self) -> bool:
        try:
            self._probe_device()
        except RuntimeError:
            return True
        return False

    def setup(self) -> None:
        """Make the device current: seeding, synchronisation and Triton's launches use that one."""
        context = ExitStack()
        if self.device.type != "cpu" and self.device.index is not None:
            context.enter_context(self.library.accelerator.device_index(self.device.index))
        self._device_contexts.append(context)

    def teardown(self) -> None:
        # After a sticky error every call fails again, and must not hide the test's own failure.
        with suppress(RuntimeError):
            self._device_contexts.pop().close()
        if self.compiles:
            self.library.compiler.reset()

    def _on_host(self, array: Array) -> Any:
        name = dtype_name(array.dtype)
        bits = np.require(array, requirements="W").view(_NOT_IN_NUMPY.get(name, name))
        return self.library.from_numpy(bits).view(getattr(self.library, name))

    def to_device(self, array: Array) -> Any:
        return self._on_host(array).to(self.device)

    def _unwrap_subclass(self, tensor: Any) -> Any:
        """What a subclass stores. Its own methods could compute a result only when it is read."""
        torch = self.library
        with torch._C.DisableTorchFunctionSubclass():
            if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
                raise TypeError(
                    f"a torch kernel returns plain tensors, not {type(tensor).__name__}"
                )
            return torch.Tensor.detach(tensor)

    def to_host(self, tensor: Any) -> Array:
        if not isinstance(tensor, self.library.Tensor):
            raise TypeError(f"a torch kernel returns tensors, not {type(tensor).__name__}")
        if type(tensor) is not self.library.Tensor:
            tensor = self._unwrap_subclass(tensor)
        if tensor.device.type != self.device.type:
            raise TypeError(f"the kernel returned a tensor on {tensor.device}, not {self.device}")
        name = str(tensor.dtype).removeprefix("torch.")
        if name not in _NOT_IN_NUMPY:
            return self.library.Tensor.numpy(tensor, force=True)
        bits = (
            self.library.Tensor.detach(tensor)
            .cpu()
            .view(getattr(self.library, _NOT_IN_NUMPY[name]))
        )
        return bits.numpy().view(DTYPES[name])

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        kind = getattr(self.library, dtype_name(dtype))
        try:
            return self.library.empty(shape, dtype=kind, device=self.device)
        except TypeError as error:  # as for float64 on Apple's GPUs
            raise Unsupported(one_line(error)) from None

    def write(self, tensor: Any, array: Array) -> None:
        tensor.copy_(self._on_host(array))

    def view(
        self, buffer: Any, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
    ) -> Any:
        return buffer.as_strided(shape, strides, offset)

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            self.library.get_device_module(self.device).synchronize()

    def read_metadata(self, tensor: Any) -> dict[str, Any]:
        return {
            "shape": tuple(tensor.shape),
            "strides": tensor.stride(),
            "offset": tensor.storage_offset(),
            "dtype": tensor.dtype,
            "storage": tensor.untyped_storage()._cdata,
        }

    def linearize(self, function: Kernel, inputs: list[Any]) -> Linearization:
        from opharness.devices.frameworks.torch_autograd import linearize

        return linearize(function, inputs)

    def decline_cpu_fallback(self) -> AbstractContextManager[None]:
        if self.device.type in ("cpu", "cuda"):
            return nullcontext()
        from opharness.devices.frameworks.torch_fallback import get_monitor

        return get_monitor(self.device.type).decline_fallback()

    def compile_function(self, function: Kernel) -> Kernel:
        return wraps(function)(self._compiled(function)) if self.compiles else function

    def read_arithmetic(self, op: str, dtype: str) -> Arithmetic:
        return self.precision.get_arithmetic(op, dtype)

    def disable_default_reduced_precision(self) -> AbstractContextManager[None]:
        return self.precision.disable_defaults()

    def versions(self) -> dict[str, str]:
        torch = self.library
        hardware = {"cpu": torch.backends.cpu.get_cpu_capability()}
        if self.device.type == "cuda":
            card = torch.cuda.get_device_properties(self.device).name
            hardware = {"card": card, "cudnn": str(torch.backends.cudnn.version())}
        settings = {name: str(value) for name, value in self.precision.read_settings().items()}
        return super().versions() | hardware | settings
