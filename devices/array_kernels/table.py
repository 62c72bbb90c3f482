"""The table of kernels, and what turns one into a place's: widening, and the final rounding."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from opharness import Place
from opharness.declare import Op
from opharness.dtypes import DTYPES, FORMATS
from opharness.registry import find_op
from opharness.slots import each

type Array = Any
type Xp = Any
"""The array namespace: NumPy, CuPy, or a `Namespace` of either."""
Kernel = Callable[..., Any]
Shape = tuple[int, ...]

KERNELS: dict[str, Kernel] = {}
"""By op name. Each takes the array namespace, then the op's inputs and attributes."""


class Namespace:
    """An array module and its special functions, imported on first use."""

    def __init__(self, module: str, special: str) -> None:
        self._module, self._special = module, special

    def __getattr__(self, name: str) -> Any:
        home = self._special if name in ("erf", "erfc") else self._module
        setattr(self, name, getattr(import_module(home), name))
        return getattr(self, name)


def kernel(*names: str) -> Callable[[Kernel], Kernel]:
    def add(function: Kernel) -> Kernel:
        KERNELS.update(dict.fromkeys(names, function))
        return function

    return add


def check(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)


def sum_to(g: Array, x: Array) -> Array:
    """A gradient in the shape of the input that was broadcast."""
    extra = g.ndim - x.ndim
    axes = (*range(extra), *(extra + i for i, n in enumerate(x.shape) if n == 1))
    return g if g.shape == x.shape else g.sum(axes).reshape(x.shape)


def _widened(x: Array) -> Array:
    return x.astype(np.float32) if x.dtype in FORMATS and x.itemsize < 4 else x


def _plain(value: Any) -> Any:
    """An attribute may arrive as an array of the namespace."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_plain, value)) if isinstance(value, list) else value


def _float_dtypes(op: Op, inputs: dict[str, Any], attrs: dict[str, Any]) -> list[Any]:
    """What each output is rounded to, if it is a float."""
    dtypes = {
        name: (x[0] if isinstance(x, list) else x).dtype
        for name, x in inputs.items()
        if x is not None
    }
    if op.forward:
        return [dtypes.get(name) for name in op.forward.wrt]
    floats = [dtype for dtype in dtypes.values() if dtype in FORMATS] or [None]
    first = DTYPES[attrs["dtype"]] if "dtype" in attrs else floats[0]
    return [first, *[floats[-1]] * (len(op.outputs) - 1)]


def _rounded(xp: Xp, dtype: Any, y: Array) -> Array:
    if dtype == np.float16 and y.dtype == np.float32 and y.size > 1024:
        # NumPy takes forty times as long over a subnormal result, unless that is exact.
        size = xp.abs(y)
        if (small := (size < 2.0**-14) & (size > 0)).any():
            y = xp.where(small, xp.rint(y * 2.0**24) * 2.0**-24, y)
    return y.astype(dtype if y.dtype in FORMATS else y.dtype, order="C")


def _lifted(op: Op, function: Kernel, xp: Xp) -> Kernel:
    def run(*inputs: Any, **attrs: Any) -> Any:
        attrs = {name: _plain(value) for name, value in attrs.items()}
        result = function(xp, *each(_widened, inputs), **attrs)
        dtypes = _float_dtypes(op, dict(zip(op.inputs, inputs)), attrs)
        slots = result if len(op.outputs) > 1 else (result,)
        outputs = tuple(
            each(partial(_rounded, xp, dtype), slot)
            for slot, dtype in zip(slots, dtypes, strict=True)
        )
        return outputs if len(outputs) > 1 or op.forward else outputs[0]

    def on_a_rank(*inputs: Any, all_reduce: Any = None, **attrs: Any) -> Any:
        """The harness offers `all_reduce` only to a kernel that names it."""
        return run(*inputs, all_reduce=all_reduce, **attrs)

    return on_a_rank if op.name.startswith("sync_") else run


def register_all(place: type[Place], xp: Xp, own: Mapping[str, Kernel] | None = None) -> None:
    """Give a place every kernel. Those in `own` stand in for the table's."""
    for name, function in {**KERNELS, **(own or {})}.items():
        place.kernel(name)(_lifted(find_op(name), function, xp))
