"""The `onnxruntime` place: each kernel is a model of one node, on one execution provider."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opharness import Arithmetic, Unavailable
from opharness.devices.frameworks.framework import Framework, threads_per_worker
from opharness.devices.frameworks.onnxruntime_quirks import QUIRKS
from opharness.devices.gpu import TF32_BITS, is_matrix_product, is_tf32_available
from opharness.dtypes import EVERY, Array
from opharness.errors import unknown

_SUFFIX = "ExecutionProvider"


class OnnxRuntime(Framework):
    """Its tensors are contiguous NumPy arrays."""

    name = library_name = "onnxruntime"
    dtypes = tuple(name for name in EVERY if name != "bfloat16")  # a session's feed cannot hold it
    has_autograd = False
    quirks = QUIRKS
    refusal = (
        r"NOT_IMPLEMENTED : .{0,120}|Type '\S+' of input parameter .{0,80} is invalid"
        r"|fallback to CPU EP has been explicitly disabled|\w+ data type is not supported with \w+"
    )

    def __init__(self, provider: str = "cpu") -> None:
        short = provider.lower().removesuffix(_SUFFIX.lower())
        super().__init__()
        known = {p.removesuffix(_SUFFIX).lower(): p for p in self.library.get_all_providers()}
        if short not in known:
            raise unknown("onnxruntime provider", short, known)
        if known[short] not in self.library.get_available_providers():
            raise Unavailable(f"this build of ONNX Runtime has no {known[short]}")
        self.select_quirks(short)
        node = self.ops.Runner(known[short], threads_per_worker() or 0)
        self.table = {name: partial(kernel, node) for name, kernel in self.ops.KERNELS.items()}
        self.provider = known[short]
        self.uses_tf32 = is_tf32_available() and (
            short == "tensorrt"  # its builder has TF32 on, and the provider has no option for it
            or (short == "cuda" and node.read_provider_options().get("use_tf32") != "0")
        )

    def own_arithmetic(self, op: str, dtype: str) -> Arithmetic:
        arithmetic = super().own_arithmetic(op, dtype)
        if self.uses_tf32 and is_matrix_product(op) and dtype != "float64":
            return replace(arithmetic, operand_bits=TF32_BITS)
        return arithmetic

    def versions(self) -> dict[str, str]:
        tf32 = "on" if self.uses_tf32 else "off"
        return super().versions() | {"provider": self.provider, "tf32": tf32}

    def to_device(self, array: Array) -> Any:
        return array

    def to_host(self, tensor: Any) -> Array:
        if not isinstance(tensor, (np.ndarray, np.generic)):
            raise TypeError(
                f"an onnxruntime kernel returns NumPy arrays, not {type(tensor).__name__}"
            )
        return np.asarray(tensor)
