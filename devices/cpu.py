"""The `cpu` place: NumPy arrays, and the kernels that it shares with `cuda`."""

from typing import Any

import numpy as np

from opharness.devices import xla
from opharness.devices.array_kernels import Namespace, register_all
from opharness.devices.host import HostPlace


class Cpu(HostPlace):
    name = "cpu"
    refuses_invalid = True
    takes_tensor_attrs = True
    known_failures = xla.list_known_failures()

    def to_device(self, array: Any) -> Any:
        return array

    def to_host(self, tensor: Any) -> Any:
        if not isinstance(tensor, (np.ndarray, np.generic)):
            raise TypeError(f"a cpu kernel returns NumPy arrays, not {type(tensor).__name__}")
        return tensor

    def compile(self, program: Any) -> Any:
        return xla.compile_with_xla(program)

    def versions(self) -> dict[str, str]:
        return {"numpy": np.__version__}


register_all(Cpu, Namespace("numpy", special="scipy.special"))
