"""The kernels that these faults are planted in: those of the `cpu` place."""

from types import SimpleNamespace

from opharness.devices.array_kernels.table import KERNELS
from opharness.devices.cpu import Cpu
from opharness.registry import find_op

sound = SimpleNamespace(
    **{name: Cpu().find_kernel(name, find_op(name).dtypes[0]) for name in KERNELS}
)
