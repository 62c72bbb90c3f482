"""Ops whose output dtype is an attribute: `cast` and `fill_constant`."""

import math
from typing import Any

import numpy as np

from opharness.cases.draw import Draw, Shape
from opharness.cases.invalid import bad_attr
from opharness.cases.shapes import POINTWISE, plane
from opharness.dtypes import DTYPES, EVERY, FLOAT8, FLOATS, FORMATS, Array, dtype_name, widen
from opharness.ops.shape import moving, shaped
from opharness.tracing import rounding
from opharness.tracing.noise import Step


def named_dtype(attrs: dict[str, Any]) -> dict[str, Any]:
    return attrs | {"dtype": dtype_name(attrs["dtype"])}


def from_attr(*inputs: Array, dtype: str, **_: Any) -> Any:
    return DTYPES[dtype]


def as_dtype(x: Array, dtype: str) -> Array:
    """In float64 if the dtype is a float, for the comparison to round."""
    return np.asarray(x).astype(np.float64 if DTYPES[dtype] in FORMATS else dtype)


def _target_dtype(d: Draw, shape: Shape) -> None:
    floats = FLOATS[1:] + ("float64",) * (d.dtype in FLOATS[:2])
    d.attr("dtype", floats if d.gradient else (*EVERY[1:], "float64", *FLOAT8))


def _in_range(d: Draw, x: Array) -> tuple[Array]:
    """Conversions that are defined, and that round alike in one step and through float32."""
    target = DTYPES[d.attrs["dtype"]]
    if x.dtype not in FORMATS:
        return (x % 256 if target in FORMATS and target.itemsize < 4 and x.itemsize > 1 else x,)
    wide = widen(x)
    if target.kind in "iu":
        low, high = max(np.iinfo(target).min, -(2.0**30)), min(np.iinfo(target).max, 2.0**30)
        return (np.where((wide >= low) & (wide <= high), wide, 1),)
    if target not in FORMATS or target.itemsize > x.itemsize:
        return (x,)
    if d.pick("ties", (False, False, True)):  # with one bit more than the target, half are ties
        fraction, exponent = np.frexp(wide)
        step = FORMATS[target].roundoff / 2
        wide = np.ldexp(np.trunc(fraction / step) * step, exponent)
    limit = FORMATS[target].largest if target.itemsize == 1 else np.inf  # float8 may saturate
    # A subnormal result may be flushed, but what is far below those must give 0.
    size = np.abs(wide)
    subnormal = (size < FORMATS[target].tiny) & (size > FORMATS[target].subnormal / 4)
    wide = np.where(subnormal | (size > limit), 0, wide)
    return (wide.astype(np.float32) if target.itemsize < 4 else wide,)


def _cast_noise(step: Step) -> Array:
    target = FORMATS.get(DTYPES[step.attrs["dtype"]])
    return rounding.total(step.inputs[0].error, target and np.abs(step.out) * target.roundoff)


@moving(
    shaped(_target_dtype, families=POINTWISE, mend=_in_range, effort=400),
    lambda g, x, dtype: g,
    dtypes=(*EVERY, *FLOAT8),
    float_dtypes=from_attr,
    noise=_cast_noise,
    canonical=named_dtype,
)
def cast(x: Array, *, dtype: str) -> Array:
    """Floats round to nearest even, and truncate to integers. Integers wrap."""
    return as_dtype(x, dtype)


def _constant(d: Draw, shape: Shape) -> tuple[()]:
    d.attr("shape", (shape,))
    d.attr("dtype", (d.dtype,))
    whole = {"bool": (1, 0), "int64": (1, 0, 2**53 + 1)}.get(d.dtype, (1, 0, 127))
    d.attr("value", (1.0, 0.0, -0.1, -math.inf) if d.dtype in FLOATS else whole)
    return ()


@moving(
    plane(_constant, effort=40),
    None,
    float_dtypes=from_attr,
    canonical=named_dtype,
    tensor_attrs=("shape", "value"),
    invalid=(bad_attr("shape", (2, -1)),),
)
def fill_constant(*, shape: Shape, value: float, dtype: str = "float32") -> Array:
    return as_dtype(np.full(shape, value), dtype)
