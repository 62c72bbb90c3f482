"""Elementwise ops of several inputs, which broadcast."""

from functools import reduce
from typing import Any

import numpy as np

from opharness import ops
from opharness.cases.draw import Draw, Shape, Tensor
from opharness.cases.invalid import bad_shape
from opharness.cases.shapes import NONFINITE, SUMS, broadcasting, plane
from opharness.declare import Function, declare, require
from opharness.dtypes import EVERY, FLOATS, NUMBERS, Array
from opharness.ops.ties import Outputs, shared_by_two, summed_to
from opharness.tracing import rounding
from opharness.tracing.noise import Step
from opharness.tracing.rounding import library, scaled, total
from opharness.tracing.symbol import cancelled, stored


def binary(name: str, function: Function, grad: Function | None = None, **fields: Any) -> None:
    """Declare `name(x, y)`."""
    defaults = {"cases": broadcasting(), "dtypes": NUMBERS, "invalid": (bad_shape("y"),)}
    declare(name=name, grad=grad, elementwise=True, **{**defaults, **fields})(
        lambda x, y: function(x, y)
    )


def _sum_noise(step: Step) -> Array:
    error = np.abs(step.out)
    error *= step.u
    for x in step.inputs:
        if x.error is not None:
            error += x.error
    return error


def _product_noise(step: Step) -> Array:
    """Factored so that the smaller operand takes most of the work."""
    small, large = sorted(step.inputs, key=lambda x: x.value.size)
    size, slip = np.abs(small.value), 0.0 if small.error is None else small.error
    error = np.abs(large.value) * (size * step.u + slip)
    if large.error is not None:
        # Where both factors cancel to nothing, the product of their errors is all that is left.
        error += large.error * (size + 2 * slip)
    error += step.precision.accumulator.tiny
    return error


def _quotient_noise(step: Step) -> Array:
    """Two roundings, as when the kernel multiplies by a reciprocal."""
    x, y = step.inputs
    inherited = total(x.error, scaled(y, step.out))
    own = np.abs(step.out) * (2 * step.u) + step.precision.accumulator.tiny
    return own if inherited is None else own + inherited / np.abs(y.value)


def _nonzero_divisor(d: Draw, x: Array, y: Array) -> tuple[Array, Array]:
    """Floats divide by zero going forward; integers and gradients do not."""
    return x, np.where(y == 0, 3, y) if d.gradient or d.dtype not in FLOATS else y


_TUNED = broadcasting(effort=1900, backward=1)
_PLAIN = 650
"""The effort for an op that is slow in itself, whose kernels gain little from paths."""
_DIVIDING = broadcasting(mend=_nonzero_divisor, effort=_PLAIN)

binary("add", np.add, lambda g, x, y: (g, g), noise=_sum_noise, cases=_TUNED)
binary("subtract", np.subtract, lambda g, x, y: (g, -g), noise=_sum_noise)
binary(
    "multiply",
    np.multiply,
    lambda g, x, y: (stored(g * y), stored(g * x)),
    noise=_product_noise,
    cases=_TUNED,
)
binary(
    "divide",
    np.divide,
    lambda g, x, y, out: (stored(g / y), stored(-g * out / y)),
    noise=_quotient_noise,
    cases=broadcasting(mend=_nonzero_divisor),
    dtypes=FLOATS,
)
binary(
    "floor_divide",
    np.floor_divide,
    noise=lambda step: np.abs(step.out) * (2 * step.u),
    cases=_DIVIDING,
)


def _remainder_noise(step: Step) -> Array:
    x, y = step.inputs
    return total(np.abs(step.out) * step.u, x.error, scaled(y, x.value / y.value))


def _truncated(x: Array) -> Array:
    return ops.sign(x) * ops.floor(abs(x))


_MODULAR: dict[str, Any] = {"noise": _remainder_noise, "cases": _DIVIDING}
binary("fmod", np.fmod, lambda g, x, y: (g, -g * stored(_truncated(x / y))), **_MODULAR)
binary("remainder", np.remainder, lambda g, x, y: (g, -g * stored(ops.floor(x / y))), **_MODULAR)


def _atan2_grad(g: Array, x: Array, y: Array) -> tuple[Array, Array]:
    scaled_g = g / (x * x + y * y)
    return stored(scaled_g * y), stored(-scaled_g * x)


binary(
    "atan2",
    np.arctan2,
    _atan2_grad,
    noise=library(),
    cases=broadcasting(
        mend=lambda d, x, y: (x, np.where(y == 0, 3, y) if d.gradient and not x.all() else y),
        effort=_PLAIN,
    ),
    dtypes=FLOATS,
)


def _pow_grad(g: Array, x: Array, y: Array, out: Array) -> tuple[Array, Array]:
    lowered = ops.where(ops.equal(y, 0.0), 0.0, y - 1.0)
    log_base = ops.log(ops.where(ops.equal(x, 0.0), 1.0, x))
    return stored(g * y * ops.pow(x, lowered)), stored(g * out * log_base)


def _pow_noise(step: Step) -> Array:
    """As for `exp(y * log(x))`."""
    size = np.abs(step.out)
    return library()(step) + 2 * step.u * size * np.abs(np.log(size + (size == 0)))


def _pow_inputs(d: Draw, x: Shape, y: Shape) -> tuple[Tensor, Tensor]:
    if np.prod(y) == 1:  # kernels have a path for each common exponent
        exponent = d.pick("exponent", (2, 0.5, -1, 3, 1, 0, -0.5, -2, 4, 1.5, 5, -3))
        return Tensor(x), Tensor(y, make=lambda rng, shape: np.full(shape, float(exponent)))
    return Tensor(x), Tensor(y, families=("ints", "halves", "normal", "large"))


def _fair_powers(d: Draw, x: Array, y: Array) -> tuple[Array, Array]:
    """Gradients stay finite. A negative base has a real power only for a whole exponent."""
    if not d.gradient:  # at -inf and -0, a square root and C's pow differ
        signed = (np.abs(y) == 0.5).any() & ((x == 0) | np.isinf(x))
        return np.where(signed, np.abs(x), x), y
    y = np.clip(y, -4, 5 if d.dtype != "float16" else 4)
    limit = 8 if d.dtype == "float16" else 1000
    x = np.where(x == 0, x, np.sign(x) * np.clip(np.abs(x), 1 / limit, limit))
    x = x if (y == np.rint(y)).all() else np.abs(x)
    steep = (y < 1) & (y != 0)  # at a base of 0
    return np.where((x == 0) & (steep if x.shape == y.shape else steep.any()), 1, x), y


def _root_or_power(actual: Outputs, reference: Outputs, x: Array, y: Array) -> Outputs:
    """At -inf and -0, a power of 0.5 or -0.5 is what C's pow gives, or what a square root does."""
    spots = (np.abs(y) == 0.5) & ((x == -np.inf) | (x == 0))
    power, root = np.abs(x) ** y, np.where(y > 0, np.sqrt(x), 1 / np.sqrt(x))
    by_pow, by_root = (np.where(spots, value, reference["out"]) for value in (power, root))
    return {"out": np.where(actual["out"] == by_pow, by_pow, by_root)}


def _undefined_exponent_grad(
    actual: Outputs, reference: Outputs, g: Array, x: Array, y: Array
) -> Outputs:
    """There is no derivative in the exponent at a negative base, nor at 0 ** 0."""
    undefined = summed_to(y.shape, (x < 0) | ((x == 0) & (y == 0))) > 0
    return {"y_grad": np.where(undefined, actual["y_grad"], reference["y_grad"])}


binary(
    "pow",
    np.power,
    _pow_grad,
    noise=_pow_noise,
    cases=broadcasting(_pow_inputs, mend=_fair_powers, grad_specials=(), effort=_PLAIN),
    nearest=_root_or_power,
    nearest_grad=_undefined_exponent_grad,
    dtypes=FLOATS,
)


def _selecting(name: str, function: Function, wins: Function) -> None:
    def grad(g: Array, x: Array, y: Array) -> tuple[Array, Array]:
        first, second, half = wins(x, y), wins(y, x), g * 0.5
        return (
            ops.where(first, g, ops.where(second, 0.0, half)),
            ops.where(second, g, ops.where(first, 0.0, half)),
        )

    binary(name, function, grad, noise=rounding.kept, exact=True, nearest_grad=shared_by_two(wins))


_selecting("maximum", np.maximum, lambda x, y: x > y)
_selecting("minimum", np.minimum, lambda x, y: x < y)

_COMPARING: dict[str, Any] = {
    "noise": rounding.compared,
    "exact": True,
    "cases": broadcasting(effort=150, models=()),
}
binary("equal", np.equal, dtypes=EVERY, **_COMPARING)
binary("less", np.less, **_COMPARING)
binary("less_equal", np.less_equal, **_COMPARING)

_LOGICAL: dict[str, Any] = _COMPARING | {"noise": rounding.kept, "dtypes": ("bool",)}
binary("logical_and", np.logical_and, **_LOGICAL)
binary("logical_or", np.logical_or, **_LOGICAL)


def _where_noise(step: Step) -> Array:
    condition, x, y = step.inputs
    doubt = (
        scaled(condition, x.value - y.value)
        if step.out.dtype == np.float64 and condition.error is not None
        else None
    )
    if x.error is None and y.error is None:
        return doubt
    return total(np.where(condition.value, x.spread, y.spread), doubt)


@declare(
    broadcasting(lambda d, c, x, y: (Tensor(c, dtype="bool"), Tensor(x), Tensor(y)), 3, effort=200),
    grad=lambda g, condition, x, y: (ops.where(condition, g, 0.0), ops.where(condition, 0.0, g)),
    wrt=("x", "y"),
    noise=_where_noise,
    elementwise=True,
    exact=True,
    dtypes=EVERY,
    invalid=(bad_shape("y"),),
)
def where(condition: Array, x: Array, y: Array) -> Array:
    return np.where(condition, x, y)


def _addends(d: Draw, shape: Shape) -> tuple[list[Tensor]]:
    counts = (2, 1, 3, 4, 5, 9, 17) if np.prod(shape) < 2000 else (2, 3, 5)
    return ([Tensor(shape)] * d.pick("count", counts),)


def _add_n(xs: list[Array]) -> Array:
    size = reduce(ops.add, map(abs, xs))  # in any order of addition
    return cancelled(reduce(ops.add, xs), size) if xs[1:] else ops.assign(xs[0])


@declare(
    plane(
        _addends,
        families=SUMS[:3],
        specials=NONFINITE,
        cost=lambda rows, columns: 6 * rows * columns,
    ),
    grad=lambda g, xs: [g] * len(xs),
    decomposition=_add_n,
    lists=("xs",),
    dtypes=(*FLOATS, "int64", "int32"),
    invalid=(bad_shape("xs"),),
)
def add_n(xs: list[Array]) -> Array:
    """The sum of tensors of one shape."""
    require(len({x.shape for x in xs}) == 1, "add_n takes one or more tensors of one shape")
    return np.sum(xs, axis=0, dtype=xs[0].dtype)
