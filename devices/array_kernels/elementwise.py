"""Elementwise kernels. A backward kernel with one gradient returns it bare."""

import math
from typing import Any

from opharness.devices.array_kernels.table import KERNELS, Array, Kernel, Xp, check, kernel, sum_to


def _named(name: str) -> Kernel:
    return lambda xp, *inputs: getattr(xp, name)(*inputs)


def unary(name: str, forward: Kernel | str | None = None, slope: Kernel | None = None) -> None:
    """`forward` is the namespace's function of that name or the op's; `slope` its derivative."""
    KERNELS[name] = forward if callable(forward) else _named(forward or name)
    if slope:
        KERNELS[f"{name}_grad"] = lambda xp, g, x, **attrs: g * slope(xp, x, **attrs)


def _sigmoid(xp: Xp, x: Array) -> Array:
    e = xp.exp(-xp.abs(x))
    return xp.where(x < 0, e, 1) / (1 + e)


def _softplus(xp: Xp, x: Array, beta: float = 1.0) -> Array:
    return xp.maximum(x, 0) + xp.log1p(xp.exp(-beta * xp.abs(x))) / beta


def _mish_slope(xp: Xp, x: Array) -> Array:
    t = xp.tanh(_softplus(xp, x))
    return t + x * _sigmoid(xp, x) * (1 - t) * (1 + t)


def _gelu_gate(xp: Xp, x: Array, approximate: bool) -> Array:
    if approximate:
        return _sigmoid(xp, math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))
    return xp.erfc(x * -math.sqrt(0.5)) / 2


def _gelu_slope(xp: Xp, x: Array, approximate: bool) -> Array:
    gate = _gelu_gate(xp, x, approximate)
    if approximate:
        return gate + x * gate * (1 - gate) * math.sqrt(8 / math.pi) * (1 + 0.134145 * x * x)
    return gate + x * xp.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def _clip(xp: Xp, x: Array, min: Any, max: Any) -> Array:
    x = x if min is None else xp.maximum(x, min)
    return x if max is None else xp.minimum(x, max)


def _clip_slope(xp: Xp, x: Array, min: Any, max: Any) -> Array:
    return (x >= (-math.inf if min is None else min)) & (x <= (math.inf if max is None else max))


for _name in ("sign", "floor", "ceil", "isnan", "isfinite", "logical_not"):
    unary(_name)
unary("round", "rint")
unary("abs", None, lambda xp, x: xp.sign(x))
unary("negative", None, lambda xp, x: -1)
unary("square", lambda xp, x: x * x, lambda xp, x: 2 * x)
unary("reciprocal", lambda xp, x: 1 / x, lambda xp, x: -1 / (x * x))
unary("sqrt", None, lambda xp, x: 0.5 / xp.sqrt(x))
unary("rsqrt", lambda xp, x: xp.reciprocal(xp.sqrt(x)), lambda xp, x: -0.5 / (x * xp.sqrt(x)))
unary("exp", None, lambda xp, x: xp.exp(x))
unary("expm1", None, lambda xp, x: xp.exp(x))
unary("log", None, lambda xp, x: 1 / x)
unary("log2", None, lambda xp, x: math.log2(math.e) / x)
unary("log1p", None, lambda xp, x: 1 / (1 + x))
unary("sin", None, lambda xp, x: xp.cos(x))
unary("cos", None, lambda xp, x: -xp.sin(x))
unary("tan", None, lambda xp, x: 1 / xp.square(xp.cos(x)))
unary("asin", "arcsin", lambda xp, x: 1 / xp.sqrt((1 - x) * (1 + x)))
unary("acos", "arccos", lambda xp, x: -1 / xp.sqrt((1 - x) * (1 + x)))
unary("atan", "arctan", lambda xp, x: 1 / (1 + x * x))
unary("sinh", None, lambda xp, x: xp.cosh(x))
unary("cosh", None, lambda xp, x: xp.sinh(x))
unary("tanh", None, lambda xp, x: 1 / xp.square(xp.cosh(x)))
unary("erf", None, lambda xp, x: xp.exp(-x * x) * math.sqrt(4 / math.pi))

unary("relu", lambda xp, x: xp.where(x < 0, 0, x), lambda xp, x: (x > 0).astype(x.dtype))
unary(
    "leaky_relu",
    lambda xp, x, negative_slope: xp.where(x < 0, x * negative_slope, x),
    lambda xp, x, negative_slope: xp.where(x < 0, negative_slope, 1.0).astype(x.dtype),
)
unary(
    "elu",
    lambda xp, x, alpha: xp.where(x < 0, alpha * xp.expm1(x), x),
    lambda xp, x, alpha: xp.where(x < 0, alpha * xp.exp(x), 1),
)
unary("sigmoid", _sigmoid, lambda xp, x: _sigmoid(xp, x) * _sigmoid(xp, -x))
unary(
    "silu",
    lambda xp, x: x * _sigmoid(xp, x),
    lambda xp, x: _sigmoid(xp, x) * (1 + x * _sigmoid(xp, -x)),
)
unary("softplus", _softplus, lambda xp, x, beta: _sigmoid(xp, beta * x))
unary("mish", lambda xp, x: x * xp.tanh(_softplus(xp, x)), _mish_slope)
unary("gelu", lambda xp, x, approximate: x * _gelu_gate(xp, x, approximate), _gelu_slope)
unary(
    "hardsigmoid",
    lambda xp, x, slope, offset: _clip(xp, x * slope + offset, 0, 1),
    lambda xp, x, slope, offset: slope * (xp.abs(x * slope + (offset - 0.5)) < 0.5).astype(x.dtype),
)
unary(
    "hardswish",
    lambda xp, x: x * _clip(xp, x / 6 + 0.5, 0, 1),
    lambda xp, x: xp.where(xp.abs(x) < 3, (2 * x + 3) / 6, (x > 0).astype(x.dtype)),
)
unary("clip", _clip, _clip_slope)
unary(
    "scale",
    lambda xp, x, scale, bias, bias_after_scale: (
        x * scale + (bias if bias_after_scale else bias * scale)
    ),
    lambda xp, x, scale, **_: scale,
)


def binary(name: str, forward: str | None = None, backward: Kernel | None = None) -> None:
    """`backward(xp, g, x, y)` gives both gradients before they are summed to their shapes."""
    KERNELS[name] = _named(forward or name)
    if backward:
        KERNELS[f"{name}_grad"] = lambda xp, g, x, y: tuple(
            map(sum_to, backward(xp, g, x, y), (x, y))
        )


def _pow_backward(xp: Xp, g: Array, x: Array, y: Array) -> tuple[Array, Array]:
    base = xp.where(y == 0, 0, y * x ** (y - 1))
    return g * base, g * xp.where(x == 0, 0, x**y * xp.log(x))


def _choose(xp: Xp, g: Array, first: Array) -> tuple[Array, Array]:
    return xp.where(first, g, 0), xp.where(first, 0, g)


for _name in ("floor_divide", "equal", "less", "less_equal", "logical_and", "logical_or"):
    binary(_name)
binary("add", None, lambda xp, g, x, y: (g, g))
binary("subtract", None, lambda xp, g, x, y: (g, -g))
binary("multiply", None, lambda xp, g, x, y: (g * y, g * x))
binary("divide", None, lambda xp, g, x, y: (g / y, -g * (x / y) / y))
binary("pow", "power", _pow_backward)
binary("maximum", None, lambda xp, g, x, y: _choose(xp, g, x >= y))
binary("minimum", None, lambda xp, g, x, y: _choose(xp, g, x <= y))
binary("fmod", None, lambda xp, g, x, y: (g, -g * xp.trunc(x / y)))
binary("remainder", None, lambda xp, g, x, y: (g, -g * xp.floor(x / y)))
binary("atan2", "arctan2", lambda xp, g, x, y: (g * y / (x * x + y * y), -g * x / (x * x + y * y)))

KERNELS["where"] = _named("where")


@kernel("where_grad")
def where_grad(xp: Xp, g: Array, condition: Array, x: Array, y: Array) -> tuple[Array, ...]:
    return tuple(map(sum_to, _choose(xp, g, condition), (x, y)))


@kernel("add_n")
def add_n(xp: Xp, xs: list[Array]) -> Array:
    check(all(x.shape == xs[0].shape for x in xs), "the shapes differ")
    return sum(xs[1:], xs[0])


KERNELS["add_n_grad"] = lambda xp, g, xs: [g] * len(xs)
