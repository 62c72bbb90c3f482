"""The dtypes, their names and their limits."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from opharness.errors import unknown

type Array = Any
"""A NumPy array, or a place's or a tracer's stand-in for one."""
type DType = np.dtype[Any]

FLOATS = ("float64", "float32", "float16", "bfloat16")
SIGNED = ("int64", "int32", "int8")
INTEGERS = (*SIGNED, "uint8")
NUMBERS = (*FLOATS, *INTEGERS)
EVERY = (*NUMBERS, "bool")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")

DTYPES: dict[str, DType] = {
    name: np.dtype(getattr(ml_dtypes, name, name)) for name in (*EVERY, *FLOAT8)
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_ALIASES = {
    "fp64": "float64", "f64": "float64", "double": "float64", "fp32": "float32", "f32": "float32",
    "fp16": "float16", "f16": "float16", "half": "float16", "bf16": "bfloat16",
}  # fmt: skip


@dataclass(frozen=True)
class Format:
    """The limits of a floating-point dtype."""

    roundoff: float
    tiny: float
    subnormal: float
    largest: float


def _format(dtype: DType) -> Format:
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return Format(
        float(info.eps) / 2, float(info.tiny), float(info.smallest_subnormal), float(info.max)
    )


FORMATS = {DTYPES[name]: _format(DTYPES[name]) for name in (*FLOATS, *FLOAT8)}


def dtype_name(dtype: Any) -> str:
    """Our name for a dtype given as a NumPy type or as text, such as `FP16` or `bf16`."""
    if isinstance(dtype, str):
        text = dtype.strip().lower()
        name = _ALIASES.get(text, text)
    else:
        name = _NAMES.get(dtype) or np.dtype(dtype).name
    if name not in DTYPES:
        raise unknown("dtype", name, DTYPES)
    return name


def is_float(array: Array) -> bool:
    return array.dtype in FORMATS


@cache
def _every_float16() -> Array:
    with np.errstate(invalid="ignore"):
        return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float64)


def widen(array: Array) -> Array:
    """Floats as float64; integers and booleans as they are."""
    if array.dtype == np.float16 and array.size > 512:  # NumPy's cast is slow on subnormals
        return _every_float16().take(array.view(np.uint16))
    return array.astype(np.float64, copy=False) if array.dtype in FORMATS else array
