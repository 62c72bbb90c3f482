"""Elementwise functions of one input."""

import math
from typing import Any

import numpy as np

from opharness import ops
from opharness.cases.draw import Domain, Draw
from opharness.cases.shapes import pointwise
from opharness.declare import Function, declare
from opharness.dtypes import FLOATS, NUMBERS, SIGNED, Array
from opharness.ops.ties import subgradient
from opharness.tracing import rounding
from opharness.tracing.noise import Step
from opharness.tracing.rounding import library

POSITIVE, UNIT = Domain(0), Domain(-1, 1)
SIGNED_NUMBERS = (*FLOATS, *SIGNED)


def unary(
    name: str,
    function: Function,
    grad: Function | None = None,
    domain: Domain | None = None,
    **fields: Any,
) -> None:
    """Declare `name(x)`. By default it is as accurate as a maths library's function."""
    fields = {"noise": library(), "cases": pointwise(domain), **fields}
    declare(name=name, grad=grad, elementwise=True, **fields)(lambda x: function(x))


def special(name: str) -> Function:
    """A function of scipy.special, which is slow to import."""

    def function(*args: Array, **options: Any) -> Array:
        import scipy.special

        return getattr(scipy.special, name)(*args, **options)

    return function


def stepped(
    name: str, function: Function, distance: Function, dtypes: tuple[str, ...] = FLOATS
) -> None:
    """Declare a step function. `distance(x)` is how far x is from the nearest step."""

    def noise(step: Step) -> Array:
        (x,) = step.inputs
        if x.error is None:
            return None
        return (distance(x.value) < 2 * x.error) * (rounding.DOUBT + x.error)

    unary(name, function, noise=noise, exact=True, dtypes=dtypes)


def _to_integer(x: Array) -> Array:
    return np.abs(x - np.rint(x))


stepped("sign", np.sign, np.abs, SIGNED_NUMBERS)
stepped("floor", np.floor, _to_integer)
stepped("ceil", np.ceil, _to_integer)
stepped("round", np.rint, lambda x: 0.5 - _to_integer(x))

_SIGN_ONLY: dict[str, Any] = {"noise": rounding.kept, "exact": True, "dtypes": SIGNED_NUMBERS}
unary("negative", np.negative, lambda g, x: -g, decomposition=lambda x: x * -1, **_SIGN_ONLY)
unary(
    "abs",
    np.abs,
    lambda g, x: ops.where(x < 0, -g, ops.where(x > 0, g, 0.0)),
    decomposition=lambda x: ops.maximum(x, -x),
    nearest_grad=subgradient("abs"),
    **_SIGN_ONLY,
)

unary(
    "square",
    np.square,
    lambda g, x: g * (2.0 * x),
    decomposition=lambda x: x * x,
    noise=library(1),
    dtypes=NUMBERS,
)
unary(
    "reciprocal",
    np.reciprocal,
    lambda g, x, out: -g * out * out,
    cases=pointwise(mend=lambda d, x: (np.where(d.gradient & (x == 0), 1, x),)),
    noise=library(2),
)
unary("sqrt", np.sqrt, lambda g, x, out: g * 0.5 / out, POSITIVE, noise=library(2))
unary(
    "rsqrt",
    lambda x: 1 / np.sqrt(x),
    lambda g, x, out: -0.5 * g * out * out * out,
    POSITIVE,
    decomposition=lambda x: 1.0 / ops.sqrt(x),
    noise=library(3),
)


def _finite_slope(d: Draw, x: Array) -> tuple[Array]:
    """A gradient case stays where its factors are finite: 0 * inf is a matter of convention."""
    limit = 10 if d.dtype == "float16" else 80
    return (np.clip(x, -limit, limit) if d.gradient else x,)


_EXPONENTIAL: dict[str, Any] = {
    "noise": library(condition=1),
    "cases": pointwise(mend=_finite_slope),
}
unary("exp", np.exp, lambda g, x, out: g * out, **_EXPONENTIAL)
unary("expm1", np.expm1, lambda g, x, out: g * (out + 1.0), **_EXPONENTIAL)
unary("sinh", np.sinh, lambda g, x: g * ops.cosh(x), **_EXPONENTIAL)
unary("cosh", np.cosh, lambda g, x: g * ops.sinh(x), **_EXPONENTIAL)
unary("tanh", np.tanh, lambda g, x, out: g * (1.0 - out * out))
unary("erf", special("erf"), lambda g, x: g * (2 / math.sqrt(math.pi)) * ops.exp(-(x * x)))

unary("log", np.log, lambda g, x: g / x, POSITIVE)
unary("log2", np.log2, lambda g, x: g / (x * math.log(2)), POSITIVE)
unary("log1p", np.log1p, lambda g, x: g / (1.0 + x), Domain(-1))

unary("sin", np.sin, lambda g, x: g * ops.cos(x))
unary("cos", np.cos, lambda g, x: -g * ops.sin(x))
unary("tan", np.tan, lambda g, x, out: g * (1.0 + out * out))
unary("asin", np.arcsin, lambda g, x: g * ops.rsqrt(1.0 - x * x), UNIT)
unary("acos", np.arccos, lambda g, x: -g * ops.rsqrt(1.0 - x * x), UNIT)
unary("atan", np.arctan, lambda g, x: g / (1.0 + x * x))

unary("isnan", np.isnan, noise=rounding.exact, exact=True)
unary("isfinite", np.isfinite, noise=rounding.exact, exact=True)
unary("logical_not", np.logical_not, noise=rounding.kept, exact=True, dtypes=("bool",))
