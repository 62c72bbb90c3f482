"""A stand-in for CuPy that computes with NumPy, and refuses at least what CuPy refuses.

Names, signatures and ufunc loops are looked up in the installed CuPy, which imports without a GPU.
Where CuPy's values are known to differ from NumPy's, this gives CuPy's. Raw kernels run through the
thread shim. `StandIn` is the cuda place on top of it, under a name of its own.
"""

import inspect
import math
import operator
import sys
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace

import cupy
import numpy as np

from opharness.devices.array_kernels import Namespace, register_all
from opharness.devices.cuda.place import KERNELS, Cuda
from opharness.dtypes import DTYPES, EVERY
from tests import thread_shim

__version__ = "stand-in"
STORABLE = {DTYPES[name] for name in EVERY} | {np.dtype(np.uint64)}
NARROW = {DTYPES["float16"], DTYPES["bfloat16"]}
"""CuPy has few routines for bfloat16, and some for float16 are in float64. Here there are none."""
ADDABLE = {np.dtype(code) for code in "ilefdIL"}
MOVES = {"astype", "copy", "reshape"}

state = SimpleNamespace(device=0, stream=None, allocator=None, sticky=False, launches=[])


def _host(value):
    """An operand for NumPy. Host arrays are not operands in CuPy."""
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, (tuple, list)):
        return type(value)(map(_host, value))
    return value._values if isinstance(value, ndarray) else value


def _device(value):
    """A result. CuPy has no scalars: it gives 0-d arrays."""
    if not isinstance(value, (np.ndarray, np.generic)):
        return value
    if value.dtype not in STORABLE:
        raise ValueError(f"Unsupported dtype {value.dtype}")
    array = object.__new__(ndarray)
    array._values = np.asarray(value)
    return array


def _refuse_narrow(name, operands):
    for x in operands:
        if isinstance(x, (tuple, list)):
            _refuse_narrow(name, x)
        elif isinstance(x, ndarray) and x.dtype in NARROW and name not in MOVES:
            raise TypeError(f"{name} of {x.dtype}")


def _flushed(x):
    """CuPy compiles with -ftz=true."""
    return x * ~(np.abs(x) < np.finfo(x.dtype).tiny) if x.dtype == np.float32 else x


def _floor_divide(x, y):
    return np.floor(x / y) if np.result_type(x, y).kind == "f" else x // y


def _fmod(x, y):
    dtype = np.result_type(x, y)
    return np.fmod(x, y) if dtype.kind == "f" else np.fmod(x * 1.0, y * 1.0).astype(dtype)


def _extreme(name, x, axis=None, keepdims=False):
    if x.shape.count(0) > 1:  # with no results to compute, an empty axis is not an error
        return x.sum(axis, x.dtype, keepdims=keepdims)
    return getattr(x, name)(axis, keepdims=keepdims)


def _argmax(x, axis=None):
    if (x != x).any():
        raise ValueError("argmax need not pick the first NaN")
    return x.argmax(axis)


DEPARTURES = {
    "floor_divide": _floor_divide,
    "remainder": lambda x, y: np.subtract(x, np.multiply(_floor_divide(x, y), y)),
    "fmod": _fmod,
    "max": partial(_extreme, "max"),
    "min": partial(_extreme, "min"),
    "argmax": _argmax,
    "take": lambda x, indices, axis=None: x.take(indices, axis, mode="wrap"),
}


@cache
def _routine(name, real, computed):
    """`computed` behind the interface of CuPy's `real`."""
    computed = DEPARTURES.get(name, computed)
    loops = getattr(real, "types", None)
    signature = inspect.signature(real) if inspect.isfunction(real) else None
    # A compiled method has its signature only as the first line of its docstring.
    declared = "" if loops else real.__doc__.partition("\n")[0]

    def call(*args, **kwargs):
        _refuse_narrow(name, args)
        if signature:
            signature.bind(*args, **kwargs)
        elif not all(f" {key}=" in declared for key in kwargs):
            raise TypeError(f"{name} does not take {', '.join(kwargs)}")
        result = computed(*_host(args), **{key: _host(x) for key, x in kwargs.items()})
        if loops is None:
            return _device(result)
        if not any(loop.endswith(result.dtype.char) for loop in loops):
            raise TypeError(f"{name} has no loop that gives {result.dtype}")
        return _device(_flushed(result))

    return call


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    if name in ("erf", "erfc"):
        import cupyx.scipy.special
        import scipy.special

        return _routine(name, getattr(cupyx.scipy.special, name), getattr(scipy.special, name))
    return _routine(name, getattr(cupy, name), getattr(np, name))


def _wrapped(key, shape):
    """CuPy wraps array indices that are out of range."""
    key = _host(key if isinstance(key, tuple) else (key,))
    if not any(isinstance(part, np.ndarray) for part in key):
        return key if ... in key else (*key, ...)
    return tuple(k % max(n, 1) if isinstance(k, np.ndarray) else k for k, n in zip(key, shape))


class ndarray:
    __array_ufunc__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        shape, dtype = np.broadcast_shapes(shape), np.dtype(dtype)
        self.data = memptr or (state.allocator or MemoryPool().malloc)(
            math.prod(shape) * dtype.itemsize
        )
        values = np.ndarray(shape, dtype, self.data._memory, self.data._offset, strides)
        self._values = _device(values)._values

    def __getattr__(self, name):
        real = getattr(cupy.ndarray, name)
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(real):
            return partial(_routine(name, real, getattr(np.ndarray, name)), self)
        return _device(getattr(self._values, name))

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __len__(self):
        return len(self._values)

    def __bool__(self):
        return bool(self._values)

    def __getitem__(self, key):
        return _device(self._values[_wrapped(key, self.shape)])

    def __setitem__(self, key, value):
        self._values[_wrapped(key, self.shape)] = _host(value)

    def __iadd__(self, other):
        self._values += _host(other)
        return self

    def get(self):
        _synchronize()
        return self._values.copy()

    def set(self, arr):
        if not isinstance(arr, np.ndarray) or (arr.shape, arr.dtype) != (self.shape, self.dtype):
            raise TypeError("set takes a NumPy array of the same shape and dtype")
        if not self._values.flags.c_contiguous:
            raise RuntimeError("Cannot set to non-contiguous array")
        self._values[...] = arr


def _operator(name, reflected=False):
    return lambda *operands: __getattr__(name)(*(operands[::-1] if reflected else operands))


for _short, _name in {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "power",
    "floordiv": "floor_divide", "mod": "remainder", "matmul": "matmul", "and": "bitwise_and",
    "or": "bitwise_or", "neg": "negative", "lt": "less", "le": "less_equal", "gt": "greater",
    "ge": "greater_equal", "eq": "equal", "ne": "not_equal",
}.items():  # fmt: skip
    setattr(ndarray, f"__{_short}__", _operator(_name))
    if hasattr(int, f"__r{_short}__"):
        setattr(ndarray, f"__r{_short}__", _operator(_name, reflected=True))


def empty(shape, dtype=float):
    return ndarray(shape, dtype)


def asarray(a):
    return a if isinstance(a, ndarray) else _device(np.array(a))


def from_dlpack(array):
    return _device(array.__dlpack__())


def add(x, y):
    return _routine("add", cupy.add, np.add)(x, y)


def _add_at(a, indices, b):
    if a.dtype not in ADDABLE:
        raise TypeError(f"cupy.add.at does not support {a.dtype}")
    np.add.at(a._values, _wrapped(indices, a.shape), _host(b))


add.at = _add_at


class RandomState:
    def __init__(self, seed=None):
        self._generator = np.random.default_rng(operator.index(seed))

    def random_sample(self, size=None):
        return _device(self._generator.random(size))

    def standard_normal(self, size=None):
        return _device(self._generator.standard_normal(size))


class RawKernel:
    def __init__(self, code, name):
        self._code, self._name = code, name

    def __call__(self, grid, block, args):
        (blocks,), (threads,), operands = grid, block, _host(args)
        if not (0 < blocks < 2**31 and 0 < threads <= 1024):
            raise CUDARuntimeError("invalid configuration")
        if not all(x.flags.c_contiguous for x in operands):
            raise TypeError("a raw kernel ignores strides")
        state.launches.append((self._name, state.device, state.stream))
        thread_shim.launch(self._code, self._name, blocks, threads, operands)


class MemoryPointer:
    def __init__(self, memory, offset):
        self._memory, self._offset, self.ptr = memory, offset, memory.ctypes.data + offset

    def __add__(self, offset):
        return MemoryPointer(self._memory, self._offset + offset)

    def memset_async(self, value, size):
        self._memory[self._offset : self._offset + size] = value


class MemoryPool:
    """It keeps nothing, and its memory is zero: any poison is the place's."""

    def malloc(self, size):
        return MemoryPointer(np.zeros(size, np.uint8), 0)

    def total_bytes(self):
        return 0


class CUDARuntimeError(RuntimeError):
    pass


def _synchronize():
    if state.sticky:
        raise CUDARuntimeError("cudaErrorIllegalAddress")


@contextmanager
def _setting(name, value):
    before = getattr(state, name)
    setattr(state, name, value)
    try:
        yield
    finally:
        setattr(state, name, before)


class _Current:
    def __enter__(self):
        vars(self).setdefault("_uses", []).append(_setting(*self._becomes))
        self._uses[-1].__enter__()

    def __exit__(self, *error):
        self._uses.pop().__exit__(None, None, None)

    def synchronize(self):
        _synchronize()


class Device(_Current):
    def __init__(self, device=None):
        self._becomes = ("device", device)


class Stream(_Current):
    def __init__(self, *, non_blocking=False):
        self._becomes = ("stream", self)


_CARD = {"name": b"none (stand-in)", "totalGlobalMem": 8 << 30, "major": 9, "minor": 0}
random = SimpleNamespace(RandomState=RandomState)
cuda = SimpleNamespace(
    Device=Device,
    Stream=Stream,
    MemoryPool=MemoryPool,
    MemoryPointer=MemoryPointer,
    using_allocator=partial(_setting, "allocator"),
    get_current_stream=lambda: state.stream or Stream(),
    runtime=SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        getDeviceCount=lambda: 2,
        getDeviceProperties=lambda device: _CARD,
        runtimeGetVersion=lambda: 13000,
        driverGetVersion=lambda: 13010,
    ),
)


class StandIn(Cuda):
    name = "stand-in"

    def load(self):
        return sys.modules[__name__]


register_all(StandIn, Namespace(__name__, special=__name__), KERNELS)
