"""The `paddle` place: Paddle's CPU kernels, in dynamic mode."""

from itertools import compress, zip_longest
from typing import Any

import numpy as np

from opharness import Linearization, Unsupported
from opharness.devices.frameworks.framework import Framework, Kernel
from opharness.devices.frameworks.paddle_quirks import QUIRKS
from opharness.dtypes import DTYPES, EVERY, Array, DType, dtype_name


class Paddle(Framework):
    """Paddle runs on one thread unless OMP_NUM_THREADS says otherwise."""

    name = library_name = "paddle"
    dtypes = EVERY
    quirks = QUIRKS
    refusal = (
        r"The kernel with key .{0,120} is not registered|\(Unimplemented\).{0,120}"
        r"|only supports access to dimension 0 to 9"
    )

    def __init__(self) -> None:
        super().__init__()
        self.select_quirks("cpu")
        self.table = self.ops.KERNELS
        self._devices: list[str] = []

    def setup(self) -> None:
        self._devices.append(self.library.get_device())
        self.library.set_device("cpu")

    def teardown(self) -> None:
        self.library.set_device(self._devices.pop())

    def to_device(self, array: Array) -> Any:
        bits = array.view(np.uint16) if array.dtype == DTYPES["bfloat16"] else array
        return self.library.to_tensor(bits, place="cpu")

    def to_host(self, tensor: Any) -> Array:
        if not isinstance(tensor, self.library.Tensor):
            raise TypeError(f"a paddle kernel returns tensors, not {type(tensor).__name__}")
        array = self.library.Tensor.numpy(tensor)
        return array.view(DTYPES["bfloat16"]) if tensor.dtype == self.library.bfloat16 else array

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        if dtype_name(dtype) not in self.dtypes:  # as the result of a cast
            raise Unsupported(f"paddle cannot exchange {dtype} with NumPy")
        return self.library.empty(shape, dtype_name(dtype))

    def write(self, tensor: Any, array: Array) -> None:
        tensor.copy_(self.to_device(array), True)

    def view(
        self, buffer: Any, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
    ) -> Any:
        return self.library.as_strided(buffer, shape, strides, offset * buffer.element_size())

    def linearize(self, function: Kernel, inputs: list[Any]) -> Linearization:
        inputs = [x.detach() for x in inputs]
        for x in inputs:
            x.stop_gradient = False
        outputs, auxiliary = function(*inputs)
        connected = [not getattr(y, "stop_gradient", True) for y in outputs]

        def pull_back(upstream: list[Any]) -> list[Any]:
            sources, given = (list(compress(items, connected)) for items in (outputs, upstream))
            found = self.library.grad(sources, inputs, given, allow_unused=True) if sources else []
            pairs = zip_longest(inputs, found)
            return [self.library.zeros_like(x) if g is None else g for x, g in pairs]

        return Linearization(auxiliary, connected, pull_back)
