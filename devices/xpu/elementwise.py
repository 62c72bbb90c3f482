"""Elementwise kernels: one row of tiles through the vector unit."""

import math
from functools import partial
from typing import Any

import numpy as np

from opharness.devices.xpu.cores import Cores
from opharness.devices.xpu.patterns import (
    Formula,
    Kernel,
    copy,
    like,
    pointwise,
    sum_like,
    unchanged,
)
from opharness.devices.xpu.tensor import Tensor
from opharness.dtypes import DTYPES, Array

KERNELS: dict[str, Kernel] = {}
BOOL = DTYPES["bool"]


def unary(name: str, forward: Formula, backward: Formula | None = None, **how: Any) -> None:
    """`forward(x, **attrs)` and `backward(g, x, **attrs)` work on tiles."""
    KERNELS[name] = lambda x, **attrs: pointwise(partial(forward, **attrs), x, **how)
    if backward:
        KERNELS[f"{name}_grad"] = lambda g, x, **attrs: (
            pointwise(partial(backward, **attrs), g, x, dtype=x.dtype, **how),
        )


def _special(name: str, x: Array) -> Array:
    import scipy.special

    return getattr(scipy.special, name)(x)


def _logistic(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _logistic_slope(x: Array) -> Array:
    decay = np.exp(-np.abs(x))
    return decay / np.square(1 + decay)


def _softplus(x: Array, beta: float = 1.0) -> Array:
    return np.log1p(np.exp(np.abs(x) * -beta)) / beta + np.maximum(x, 0)


def _mish_backward(g: Array, x: Array) -> Array:
    soft = _softplus(x)
    return g * (np.tanh(soft) + x * _logistic(x) * 4 * _logistic_slope(2 * soft))


_GELU_LINEAR = math.sqrt(8 / math.pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715


def _gelu(x: Array, approximate: bool) -> Array:
    if approximate:
        return x * _logistic(x * (_GELU_LINEAR + _GELU_CUBIC * x * x))
    return x * _special("ndtr", x)


def _gelu_backward(g: Array, x: Array, approximate: bool) -> Array:
    square = x * x
    if not approximate:
        return g * (_special("ndtr", x) + x * np.exp(-0.5 * square) * (_GELU_LINEAR / 4))
    inner = x * (_GELU_LINEAR + _GELU_CUBIC * square)
    chain = _GELU_LINEAR + 3 * _GELU_CUBIC * square
    return g * (_logistic(inner) + x * _logistic_slope(inner) * chain)


def _ramp(x: Array, slope: float = 1 / 6, offset: float = 0.5) -> Array:
    return np.minimum(np.maximum(slope * x + offset, 0), 1)


def _ramp_backward(g: Array, x: Array, slope: float, offset: float) -> Array:
    level = _ramp(x, slope, offset)
    return np.where(level * (1 - level) > 0, slope * g, 0)


def _clip(x: Array, min: float | None, max: float | None) -> Array:
    return x if min is None and max is None else x.clip(min, max)


def _clip_backward(g: Array, x: Array, min: float | None, max: float | None) -> Array:
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    return np.where((low <= x) & (x <= high), g, 0)


def _scale(x: Array, scale: float, bias: float, bias_after_scale: bool) -> Array:
    return x * scale + bias if bias_after_scale else (x + bias) * scale


for _name in ("sign", "floor", "ceil"):
    unary(_name, getattr(np, _name))
unary("round", np.rint)
for _name in ("isnan", "isfinite", "logical_not"):
    unary(_name, getattr(np, _name), dtype=BOOL)

unary("negative", np.negative, lambda g, x: -g, exact=True)
unary("abs", np.abs, lambda g, x: g * np.sign(x), exact=True)
unary("square", np.square, lambda g, x: g * (x + x))
unary("reciprocal", np.reciprocal, lambda g, x: -(g / x) / x)
unary("sqrt", np.sqrt, lambda g, x: g / (2 * np.sqrt(x)))
unary("rsqrt", lambda x: 1 / np.sqrt(x), lambda g, x: g / np.sqrt(x) / (-2 * x))
unary("exp", np.exp, lambda g, x: g * np.exp(x))
unary("expm1", np.expm1, lambda g, x: g * np.exp(x))
unary("log", np.log, np.divide)
unary("log2", np.log2, lambda g, x: g / x / math.log(2))
unary("log1p", np.log1p, lambda g, x: g / (x + 1))
unary("sin", np.sin, lambda g, x: g * np.cos(x))
unary("cos", np.cos, lambda g, x: -g * np.sin(x))
unary("atan", np.arctan, lambda g, x: g / (x * x + 1))
unary("sinh", np.sinh, lambda g, x: g * np.cosh(x))
unary("cosh", np.cosh, lambda g, x: g * np.sinh(x))
unary("tanh", np.tanh, lambda g, x: g * (4 * _logistic_slope(2 * x)))
unary("erf", partial(_special, "erf"), lambda g, x: g * np.exp(-x * x) * (2 / math.sqrt(math.pi)))

unary("relu", lambda x: np.maximum(x, 0), lambda g, x: np.where(x > 0, g, 0), exact=True)
unary(
    "leaky_relu",
    lambda x, negative_slope: np.where(x > 0, x, negative_slope * x),
    lambda g, x, negative_slope: np.where(x > 0, g, negative_slope * g),
)
unary(
    "elu",
    lambda x, alpha: np.where(x > 0, x, np.expm1(x) * alpha),
    lambda g, x, alpha: np.where(x > 0, g, g * np.exp(x) * alpha),
)
unary("sigmoid", _logistic, lambda g, x: g * _logistic_slope(x))
unary("silu", lambda x: x * _logistic(x), lambda g, x: g * (_logistic(x) + x * _logistic_slope(x)))
unary("softplus", _softplus, lambda g, x, beta: g * _logistic(x * beta))
unary("mish", lambda x: x * np.tanh(_softplus(x)), _mish_backward)
unary("gelu", _gelu, _gelu_backward)
unary("hardsigmoid", _ramp, _ramp_backward)
unary(
    "hardswish",
    lambda x: x * _ramp(x),
    lambda g, x: g * (_ramp(x) + np.where(np.abs(x) < 3, x / 6, 0)),
)
unary("clip", _clip, _clip_backward, exact=True)
unary("scale", _scale, lambda g, x, scale, **_: g * scale)


def binary(name: str, function: Formula, **how: Any) -> None:
    KERNELS[name] = lambda x, y: pointwise(function, x, y, **how)


for _name in ("add", "subtract", "multiply", "divide", "pow"):
    binary(_name, getattr(np, _name))
for _name in ("maximum", "minimum"):
    binary(_name, getattr(np, _name), exact=True)
for _name in ("equal", "less", "less_equal", "logical_and", "logical_or"):
    binary(_name, getattr(np, _name), dtype=BOOL)


def _base_backward(g: Array, x: Array, y: Array) -> Array:
    return g * y * np.power(x, np.where(y == 0, 1, y) - 1)


def _exponent_backward(g: Array, x: Array, y: Array) -> Array:
    return g * np.power(x, y) * np.log(np.where(x == 0, 1, x))


def _routed(g: Tensor, to_first: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Each element's gradient goes to x or to y."""
    return (
        sum_like(x, lambda g, first: np.where(first, g, 0), g, to_first, exact=True),
        sum_like(y, lambda g, first: np.where(first, 0, g), g, to_first, exact=True),
    )


def add_n(xs: list[Tensor]) -> Tensor:
    y = like(xs[0])

    def program(cores: Cores) -> None:
        total = cores.load(xs[0])
        for x in xs[1:]:
            total += cores.load(x)
        cores.store(y, total, flush=len(xs) > 1)

    y.device.launch(program)
    return y


KERNELS.update(
    add_grad=lambda g, x, y: tuple(sum_like(t, unchanged, g, exact=True) for t in (x, y)),
    subtract_grad=lambda g, x, y: (
        sum_like(x, unchanged, g, exact=True),
        sum_like(y, np.negative, g, exact=True),
    ),
    multiply_grad=lambda g, x, y: (sum_like(x, np.multiply, g, y), sum_like(y, np.multiply, g, x)),
    divide_grad=lambda g, x, y: (
        sum_like(x, np.divide, g, y),
        sum_like(y, lambda g, x, y: x / y * -g / y, g, x, y),
    ),
    pow_grad=lambda g, x, y: (
        sum_like(x, _base_backward, g, x, y),
        sum_like(y, _exponent_backward, g, x, y),
    ),
    maximum_grad=lambda g, x, y: _routed(g, KERNELS["less_equal"](y, x), x, y),
    minimum_grad=lambda g, x, y: _routed(g, KERNELS["less_equal"](x, y), x, y),
    where=lambda condition, x, y: pointwise(np.where, condition, x, y, dtype=x.dtype, exact=True),
    where_grad=_routed,
    add_n=add_n,
    add_n_grad=lambda g, xs: ([copy(g) for _ in xs],),
)
