"""Activations, and the other elementwise ops that have attributes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opharness import ops
from opharness.cases.draw import Draw
from opharness.cases.shapes import MODEL_PLANES, Choose, attributes, pointwise
from opharness.declare import Function, Op, declare, require
from opharness.dtypes import FLOATS, NUMBERS, Array
from opharness.ops.ties import limit_or_nan, subgradient
from opharness.ops.unary import special
from opharness.tracing.symbol import cancelled, stored

expit, ndtr = special("expit"), special("ndtr")
ROOT_2_BY_PI, CUBIC = math.sqrt(2 / math.pi), 0.044715


def activation(
    grad: Function, decomposition: Function, choose: Choose | None = None, **fields: Any
) -> Callable[[Function], Op]:
    def add(reference: Function) -> Op:
        return declare(
            pointwise(choose=choose, effort=300, models=MODEL_PLANES[2:5]),
            grad=grad,
            decomposition=decomposition,
            elementwise=True,
            nearest_grad=subgradient(reference.__name__),
            **fields,
        )(reference)

    return add


@activation(
    lambda g, x: ops.where(x > 0, g, 0.0),
    lambda x: ops.maximum(x, 0),
    exact=True,
    dtypes=(*FLOATS, "int32", "int8"),
)
def relu(x: Array) -> Array:
    return np.maximum(x, 0)


@activation(
    lambda g, x, negative_slope: ops.where(x > 0, g, g * negative_slope),
    lambda x, negative_slope: ops.where(x > 0, x, x * negative_slope),
    attributes(negative_slope=(0.01, 0.2, 1.5, -0.5)),
)
def leaky_relu(x: Array, *, negative_slope: float = 0.01) -> Array:
    return np.where(x > 0, x, negative_slope * x)


@activation(
    lambda g, x, out, alpha: ops.where(x > 0, g, g * (out + alpha)),
    lambda x, alpha: ops.where(x > 0, x, ops.expm1(x) * alpha),
    attributes(alpha=(1.0, 0.5, 1.6732632)),
)
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(x))


@activation(lambda g, x, out: g * out * (1.0 - out), lambda x: 1.0 / (1.0 + ops.exp(-x)))
def sigmoid(x: Array) -> Array:
    return expit(x)


def _silu_grad(g: Array, x: Array) -> Array:
    gate = stored(ops.sigmoid(x))
    return g * gate * (1.0 + x * (1.0 - gate))


@activation(_silu_grad, lambda x: x * ops.sigmoid(x), nearest=limit_or_nan)
def silu(x: Array) -> Array:
    """`x * sigmoid(x)`."""
    return x * expit(x)


def _softplus(x: Array, beta: float) -> Array:
    return ops.maximum(x, 0.0) + ops.log1p(ops.exp(-abs(x * beta))) / beta


@activation(
    lambda g, x, beta: g * ops.sigmoid(x * beta), _softplus, attributes(beta=(1.0, 0.5, 1.7))
)
def softplus(x: Array, *, beta: float = 1.0) -> Array:
    """`log(1 + exp(beta * x)) / beta`, with no threshold."""
    require(beta > 0, "beta must be positive")
    return np.logaddexp(0, beta * x) / beta


def _mish_grad(g: Array, x: Array) -> Array:
    gate = ops.tanh(ops.softplus(x))
    return g * (gate + x * ops.sigmoid(x) * (1.0 - gate * gate))


@activation(_mish_grad, lambda x: x * ops.tanh(ops.softplus(x)), nearest=limit_or_nan)
def mish(x: Array) -> Array:
    """`x * tanh(softplus(x))`."""
    return x * np.tanh(np.logaddexp(0, x))


def _gelu_gate(x: Array, approximate: bool) -> Array:
    """Between -1 and 1."""
    if approximate:
        return ops.tanh((x + x * x * x * CUBIC) * ROOT_2_BY_PI)
    return ops.erf(x * math.sqrt(0.5))


def _gelu_grad(g: Array, x: Array, approximate: bool) -> Array:
    gate = _gelu_gate(x, approximate)
    if approximate:
        slope = (1.0 - gate * gate) * (1.0 + x * x * (3 * CUBIC)) * ROOT_2_BY_PI
    else:
        slope = ops.exp(x * x * -0.5) * ROOT_2_BY_PI
    return g * 0.5 * (1.0 + gate + x * slope)


@activation(
    _gelu_grad,
    lambda x, approximate: x * 0.5 * (1.0 + _gelu_gate(x, approximate)),
    attributes(approximate=(False, True)),
    nearest=limit_or_nan,
)
def gelu(x: Array, *, approximate: bool = False) -> Array:
    """`x * Phi(x)`, or the form with tanh."""
    return x * (expit(2 * ROOT_2_BY_PI * (x + CUBIC * x * x * x)) if approximate else ndtr(x))


def _hardsigmoid_grad(g: Array, x: Array, slope: float, offset: float) -> Array:
    line = x * slope + offset
    return ops.where(line > 0, ops.where(line < 1, g * slope, 0.0), 0.0)


@activation(
    _hardsigmoid_grad,
    lambda x, slope, offset: ops.clip(x * slope + offset, min=0.0, max=1.0),
    attributes(slope=(1 / 6, 0.2, 0.5), offset=(0.5, 0.25)),
)
def hardsigmoid(x: Array, *, slope: float = 1 / 6, offset: float = 0.5) -> Array:
    """`clip(slope * x + offset, 0, 1)`."""
    return np.clip(slope * x + offset, 0, 1)


@activation(
    lambda g, x: ops.where(x < -3, 0.0, ops.where(x > 3, g, g * (x / 3.0 + 0.5))),
    lambda x: x * ops.hardsigmoid(x),
    nearest=limit_or_nan,
)
def hardswish(x: Array) -> Array:
    """`x * clip(x + 3, 0, 6) / 6`."""
    return x * (np.clip(x + 3, 0, 6) / 6)


def _clip_bounds(d: Draw) -> None:
    # Bounds that the dtype holds: on which side of 0.1 its rounded value lies is a convention.
    whole = d.dtype not in FLOATS
    low = d.attr("min", (0, None, 1) if whole else (-1.0, None, 0.0, 0.5))
    zero = () if low is not None and low >= 0 else (0 if whole else 0.0,)
    d.attr("max", ((3, None, 2) if whole else (1.0, None, 6.0, 0.75)) + zero)


def _clip(x: Array, min: float | None, max: float | None) -> Array:
    x = x if min is None else ops.maximum(x, min)
    return ops.assign(x) if max is None else ops.minimum(x, max)


def _clip_grad(g: Array, x: Array, min: float | None, max: float | None) -> Array:
    g = g if min is None else ops.where(x < min, 0.0, g)
    return g if max is None else ops.where(x > max, 0.0, g)


@activation(
    _clip_grad, _clip, _clip_bounds, exact=True, dtypes=NUMBERS, tensor_attrs=("min", "max")
)
def clip(x: Array, *, min: float | None = None, max: float | None = None) -> Array:
    require(min is None or max is None or min <= max, "min must not be above max")
    return x if min is None and max is None else np.clip(x, min, max)


def _scale(x: Array, scale: float, bias: float, bias_after_scale: bool) -> Array:
    y = stored(x * scale) + bias if bias_after_scale else stored(x + bias) * scale
    return cancelled(stored(y, bias if bias_after_scale else bias * scale), bias * scale)


@activation(
    lambda g, x, scale, **_: g * scale,
    _scale,
    attributes(scale=(1.0, 0.3, -2.0), bias=(0.0, 1.0, -0.7), bias_after_scale=(True, False)),
    tensor_attrs=("scale",),
)
def scale(
    x: Array, *, scale: float = 1.0, bias: float = 0.0, bias_after_scale: bool = True
) -> Array:
    """`scale * x + bias`, or `scale * (x + bias)`."""
    return scale * x + bias if bias_after_scale else scale * (x + bias)
