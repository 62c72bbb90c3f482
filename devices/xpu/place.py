"""The simulated device as a place."""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from opharness import Arithmetic, Place
from opharness.devices.xpu.arithmetic import MATMUL_MODES, VECTOR
from opharness.devices.xpu.device import Device
from opharness.devices.xpu.faults import FAULTS
from opharness.devices.xpu.memory import ALLOCATORS, Block, Leak
from opharness.devices.xpu.support import TABLES, read_table
from opharness.devices.xpu.tensor import Shape, Tensor
from opharness.dtypes import DTYPES, FLOATS, Array, DType
from opharness.errors import UsageError, unknown

if TYPE_CHECKING:
    from opharness import Case

_STORED = ("float32", "float16", "int64", "int32", "int8", "uint8", "bool")
CHIP_DTYPES = {1: _STORED, 2: (*_STORED, "bfloat16")}


def _check(option: str, value: object, valid: Collection[object]) -> None:
    if value not in valid:
        raise unknown(f"xpu {option}", value, map(str, valid))


class Xpu(Place):
    """`docs/xpu.md` explains the options."""

    name = "xpu"
    on_matrix_unit: Collection[str] = (
        "matmul", "linear", "attention", "conv2d", "conv3d", "conv2d_transpose", "conv3d_transpose",
    )  # fmt: skip
    """The ops whose kernels multiply in the matmul mode."""

    def __init__(
        self,
        generation: int = 1,
        matmul: str = "int16",
        allocator: str = "direct",
        memory: int = 4096,
        fault: str = "none",
        table: str = "",
    ) -> None:
        _check("generation", generation, TABLES)
        _check("matmul mode", matmul, MATMUL_MODES)
        _check("allocator", allocator, ALLOCATORS)
        _check("fault", fault, FAULTS)
        if memory <= 0:
            raise UsageError(f"xpu memory must be a positive number of MiB, not {memory}")
        self.generation, self.matmul, self.allocator = generation, matmul, allocator
        self.dtypes = CHIP_DTYPES[generation]
        self.table = read_table(Path(table) if table else TABLES[generation])
        if table:
            self._check_table()
        self.device = Device(memory << 20, self.dtypes, MATMUL_MODES[matmul], FAULTS[fault])
        self._outside: list[tuple[str, set[Block]]] = []
        """For each `setup` in force: the allocator's mode before it, and the unfreed blocks."""

    def _check_table(self) -> None:
        from opharness.registry import find_op

        for op, dtypes in self.table.items():
            possible = set(find_op(op).dtypes) & set(self.dtypes)
            for dtype in dtypes:
                _check(f"dtype for {op}", dtype, possible)

    def to_device(self, array: Array) -> Tensor:
        return self.device.upload(array)

    def to_host(self, tensor: Tensor) -> Array:
        return self.device.read(tensor)

    def empty(self, shape: Shape, dtype: DType) -> Tensor:
        return self.device.empty(shape, dtype)

    def write(self, tensor: Tensor, array: Array) -> None:
        self.device.write(tensor, array)

    def view(self, buffer: Tensor, shape: Shape, strides: Shape, offset: int) -> Tensor:
        return buffer.view(shape, strides, offset)

    def synchronize(self) -> None:
        self.device.synchronize()

    def setup(self) -> None:
        self._outside.append((self.device.memory.mode, set(self.device.unfreed)))
        self.device.memory.mode = self.allocator

    def teardown(self) -> None:
        device, (mode, older) = self.device, self._outside.pop()
        try:
            device.synchronize()
        finally:
            leaked = device.unfreed - older
            device.unfreed -= leaked
            for block in leaked:
                block.free()
            device.memory.mode = mode
        if leaked:
            size = sum(block.size for block in leaked)
            raise Leak(f"leak: {size} bytes in {len(leaked)} blocks from malloc were never freed")

    def find_kernel(self, op: str, dtype: str) -> Callable[..., Any] | None:
        """A kernel that was registered on the class, or else what the support table promises."""
        from opharness.devices.xpu.kernels import KERNELS
        from opharness.registry import find_op

        if registered := super().find_kernel(op, dtype):
            return registered
        forward = op.removesuffix("_grad")
        if dtype not in self.table.get(forward, ()):
            return None
        if op != forward and not (dtype in FLOATS and find_op(forward).wrt):
            return None

        def missing(*inputs: Any, **attrs: Any) -> NoReturn:
            raise NotImplementedError(f"the support table lists {forward}, but {op} has no kernel")

        return KERNELS.get(op, missing)

    def _arithmetic_used(self, op: str) -> Arithmetic:
        return self.device.matmul if op.removesuffix("_grad") in self.on_matrix_unit else VECTOR

    def arithmetic(self, op: str, dtype: str) -> Arithmetic:
        return self._arithmetic_used(op) if self.device.fault.declares_matmul else VECTOR

    def excludes(self, case: Case) -> str | None:
        dtypes = {array.dtype for array in case.arrays.values()}
        dtypes.add(DTYPES.get(case.attrs.get("dtype", ""), DTYPES[case.dtype]))
        if lacking := dtypes - self.device.dtypes:
            return f"generation {self.generation} has no {min(map(str, lacking))}"
        if self._arithmetic_used(case.op.name).quantised_bits:
            factors = (x for label, x in case.arrays.items() if label not in ("bias", "mask"))
            if not all(np.isfinite(x).all() for x in factors):
                return f"matmul={self.matmul} takes finite factors only"
        return None

    def versions(self) -> dict[str, str]:
        return {"generation": str(self.generation), "matmul": self.matmul}
