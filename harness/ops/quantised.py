"""8-bit quantisation, per tensor or per channel, as in ONNX."""

from typing import Any

import numpy as np

from opharness.cases.draw import ANY_SIZE, Draw, Shape, Strategy, Tensor
from opharness.cases.invalid import bad_shape
from opharness.cases.shapes import along_axis
from opharness.declare import declare, require
from opharness.dtypes import FLOATS, Array
from opharness.ops.products import optional, product_cost
from opharness.ops.ties import Outputs
from opharness.tracing.noise import Step

BYTES = ("int8", "uint8")


def _scales(d: Draw, name: str, shape: Shape, dtype: str | None) -> Tensor:
    """Powers of two make exact ties; other scales make inexact quotients."""
    exact = d.pick(f"{name} exact", (True, False))

    def make(rng: np.random.Generator, shape: Shape) -> Array:
        return 2.0 ** (rng.integers(-6, 1, shape) if exact else rng.uniform(-6, 0, shape))

    return Tensor(shape, make=make, dtype=dtype)


def _bytes(shape: Shape, dtype: str, *, small: bool = False) -> Tensor:
    limits = np.iinfo(dtype)
    low, high = (max(limits.min, -9), 9) if small else (limits.min, limits.max)
    return Tensor(
        shape, make=lambda rng, shape: rng.integers(low, high, shape, dtype, endpoint=True)
    )


def _parameters(
    d: Draw, shape: Shape, axis: int, scale_dtype: str | None
) -> tuple[str, Tensor, Tensor | None]:
    per = d.pick("per", ((), (shape[axis],)))
    dtype = d.pick("bytes", BYTES)
    zero_point = _bytes(per, dtype, small=d.pick("near zero", (True, False)))
    return (
        dtype,
        _scales(d, "scale", per, scale_dtype),
        zero_point if dtype == "uint8" else optional(d, "zero_point", zero_point),
    )


def _lined_up(parameter: Array, x: Array, axis: int) -> Array:
    if parameter is None or parameter.ndim == 0:
        return 0 if parameter is None else parameter.astype(np.float64)
    require(
        parameter.shape == (x.shape[axis],),
        "a scale or zero point is a scalar, or one for each channel",
    )
    return parameter.astype(np.float64).reshape(-1, *(1,) * (x.ndim - axis % x.ndim - 1))


def _saturated(steps: Array, x: Array, zero_point: Array, axis: int) -> Array:
    limits = np.iinfo(np.int8 if zero_point is None else zero_point.dtype)
    return np.clip(np.rint(steps) + _lined_up(zero_point, x, axis), limits.min, limits.max).astype(
        limits.dtype
    )


def _near_ties(
    actual: Outputs, reference: Outputs, x: Array, scale: Array, zero_point: Array, axis: int
) -> Outputs:
    """A float32 quotient next to a tie may round either way, unless the division is exact."""
    scale = _lined_up(scale, x, axis)
    slack = np.abs(x / scale) * 2.0**-22 * (np.frexp(scale)[0] != 0.5)
    low, high = (_saturated(x / scale + side * slack, x, zero_point, axis) for side in (-1, 1))
    return {"out": np.clip(actual["out"], low, high)}


_CHANNELS: dict[str, Any] = {
    "effort": 200,
    "models": (),
    "cost": lambda before, along, after: 3 * before * along * after,
}


@declare(
    along_axis(
        lambda d, shape, axis: (Tensor(shape), *_parameters(d, shape, axis, "float32")[1:]),
        families=("normal", "binary", "large"),
        specials=("inf",),
        **_CHANNELS,
    ),
    exact=True,
    nearest=_near_ties,
    dtypes=FLOATS[1:],
    invalid=(bad_shape("scale"),),
)
def quantize(x: Array, scale: Array, zero_point: Array = None, *, axis: int = 1) -> Array:
    """`round(x / scale) + zero_point`, half to even and saturating, in the zero point's dtype or
    int8. `scale` is float32: a scalar, or one for each index of `axis`.
    """
    return _saturated(x / _lined_up(scale, x, axis), x, zero_point, axis)


def _quantised(d: Draw, shape: Shape, axis: int) -> tuple[Tensor | None, ...]:
    dtype, scale, zero_point = _parameters(d, shape, axis, None)
    return _bytes(shape, dtype), scale, zero_point


def _dequantize_noise(step: Step) -> Array:
    """A kernel may scale first and subtract after."""
    x, scale, _ = step.inputs
    return (
        np.abs(step.out) * step.u
        + np.abs(x.value * _lined_up(scale.value, x, step.attrs["axis"])) * step.u
    )


@declare(
    along_axis(_quantised, **_CHANNELS),
    noise=_dequantize_noise,
    dtypes=FLOATS[1:],
    invalid=(bad_shape("scale"),),
)
def dequantize(x: Array, scale: Array, zero_point: Array = None, *, axis: int = 1) -> Array:
    """`(x - zero_point) * scale`, in the scale's dtype."""
    return (x.astype(np.float64) - _lined_up(zero_point, x, axis)) * _lined_up(scale, x, axis)


def _factors(d: Draw, m: int, k: int, n: int) -> tuple[Tensor | None, ...]:
    small = k > 16384  # the int32 accumulator must not overflow
    per = d.pick("per", ((), (n,)))
    return (
        _bytes((*d.dims("m", m), k) if m != 1 else (1, k), d.dtype),
        _bytes((k, n), "int8", small=small),
        _scales(d, "x_scale", (), "float32"),
        _scales(d, "y_scale", per, "float32"),
        optional(d, "x_zero_point", _bytes((), d.dtype)),
        d.pick("y_zero_point", (None, None, _bytes(per, "int8", small=True))),
    )


@declare(
    Strategy(_factors, dict.fromkeys("mkn", ANY_SIZE), cost=product_cost, effort=400),
    noise=lambda step: np.abs(step.out) * (3 * step.u),
    dtypes=BYTES,
    invalid=(bad_shape("y", 0), bad_shape("y_scale")),
)
def quantized_matmul(
    x: Array,
    y: Array,
    x_scale: Array,
    y_scale: Array,
    x_zero_point: Array = None,
    y_zero_point: Array = None,
) -> Array:
    """`(x - x_zero_point) @ (y - y_zero_point)` in int32, times both scales, as float32.
    Those of `y` are scalars, or one for each column.
    """
    require(x_scale.ndim == 0, "x_scale must be a scalar")
    left = x.astype(np.float64) - _lined_up(x_zero_point, x, -1)
    right = y.astype(np.float64) - _lined_up(y_zero_point, y, -1)
    return (left @ right) * x_scale * _lined_up(y_scale, y, -1)
