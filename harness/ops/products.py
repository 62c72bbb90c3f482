"""Matrix products."""

import math
from typing import Any

import numpy as np

from opharness import ops
from opharness.cases.draw import ANY_SIZE, Draw, Shape, Strategy, Tensor
from opharness.cases.invalid import bad_shape
from opharness.cases.shapes import NONFINITE
from opharness.declare import declare, require
from opharness.dtypes import Array
from opharness.tracing import sums
from opharness.tracing.noise import Noisy, Step
from opharness.tracing.symbol import cancelled, stored

FACTORS = ("normal", "ints", "positive", "sparse", "spike", "small", "large")


def product_cost(m: int, k: int, n: int, batch: int = 1) -> float:
    return batch * (m * k + k * n + 2 * m * n + m * k * n / 100) / 2


def _operands(d: Draw, batch: int, m: int, k: int, n: int) -> tuple[Tensor, Tensor]:
    # Samples, or samples and heads.
    dims = d.split("batch", batch, d.pick("batch rank", (1, 2) if batch > 1 else (0, 0, 1)))
    ones = (1,) * len(dims)
    first, last = dims[:1] + ones[1:], ones[:1] + dims[1:]
    lean = [(), (), ones, *[first, last, dims[1:]] * (len(dims) > 1)]
    pairs = [(dims, dims)] * 4 + [(dims, part) for part in lean] + [(part, dims) for part in lean]
    pairs += [(first, last), (last, first), (dims, ()), (dims, ()), (dims, first), (dims, first)]
    tensors = []
    for name, front, free in zip(
        "xy", d.pick(f"broadcast {len(dims)}", pairs) if dims else ((), ()), (m, n)
    ):
        k_last = d.flag(f"transpose_{name}") == (name == "y")
        shape = (*front, free, k) if k_last else (*front, k, free)
        if free == 1 and not front and d.pick(f"{name} vector", (False, True)):
            shape, k_last = (k,), True
        tensors.append(Tensor(shape, (len(shape) - (1 if k_last else 2),)))
    return tensors[0], tensors[1]


def _turned(x: Array, flag: bool) -> Array:
    return np.swapaxes(x, -1, -2) if flag and x.ndim > 1 else x


def _matmul_noise(step: Step) -> Array:
    x = step.inputs[0]
    k = x.shape[-2 if step.attrs["transpose_x"] and x.ndim > 1 else -1]
    return sums.products(step, lambda a, b: step.op.reference(a, b, **step.attrs), k, step.out)


def _value(x: Array) -> Array:
    return x.value if isinstance(x, Noisy) else x


def contracted(a: Array, b: Array, batch: Shape, *, in_parts: bool = False) -> Array:
    """`a @ b.T`, summed in one go over its last axis and the batch axes that `batch` lacks.

    With `in_parts`, a kernel may store the product of each matrix before it adds them up.
    """
    rank = a.ndim - 2
    padded = (1,) * (rank - len(batch)) + batch
    summed = [axis for axis in range(rank) if padded[axis] == 1 != a.shape[axis]]
    others = [axis for axis in range(rank) if axis not in summed]

    def folded(t: Array) -> Array:
        t = ops.reshape(t, shape=(1,) * (a.ndim - t.ndim) + t.shape)
        t = ops.transpose(t, perm=(*others, rank, *summed, rank + 1))
        return ops.reshape(
            t, shape=(*t.shape[: len(others) + 1], math.prod(t.shape[len(others) + 1 :]))
        )

    result = ops.matmul(folded(a), folded(b), transpose_y=True)
    if in_parts and summed and isinstance(result, Noisy):
        parts = np.nan_to_num(_value(a) @ _value(b).mT, posinf=0, neginf=0)
        result = stored(result, np.sqrt(np.square(parts).sum(tuple(summed))))
    return ops.reshape(result, shape=batch + result.shape[-2:])


def _matmul_grad(
    g: Array, x: Array, y: Array, transpose_x: bool, transpose_y: bool
) -> tuple[Array, Array]:
    left = _turned(x, transpose_x) if x.ndim > 1 else ops.unsqueeze(x, axis=0)
    right = _turned(y, transpose_y) if y.ndim > 1 else ops.unsqueeze(y, axis=1)
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    g = ops.reshape(g, shape=(*batch, left.shape[-2], right.shape[-1]))
    dx = _turned(contracted(g, right, left.shape[:-2], in_parts=True), transpose_x)
    dy = _turned(
        contracted(_turned(g, True), _turned(left, True), right.shape[:-2], in_parts=True),
        not transpose_y,
    )
    return ops.reshape(dx, shape=x.shape), ops.reshape(dy, shape=y.shape)


@declare(
    Strategy(
        _operands,
        {"batch": ANY_SIZE, "m": ANY_SIZE, "k": ANY_SIZE, "n": ANY_SIZE},
        FACTORS,
        NONFINITE,
        cost=product_cost,
        effort=3400,
        backward=0.5,
        often_one={"batch": 5, "m": 1.3, "n": 1.3, "k": 0.5},
        models=(
            (1, 128, 768, 256),
            (12, 128, 64, 128),
            (1, 1, 1024, 1000),
            (12, 1, 64, 512),
            (1, 8, 512, 1024),
            (1, 256, 256, 256),
            (1, 4, 768, 256),
            (1, 4096, 32, 32),
            (1, 48, 4096, 48),
            (64, 16, 48, 48),
            (8, 48, 64, 48),
            (3, 192, 160, 192),
        ),
    ),
    grad=_matmul_grad,
    noise=_matmul_noise,
    invalid=(bad_shape("y"), bad_shape("y", -2), bad_shape("y", -3)),
)
def matmul(x: Array, y: Array, *, transpose_x: bool = False, transpose_y: bool = False) -> Array:
    """A transpose flag does nothing to a vector."""
    return np.matmul(_turned(x, transpose_x), _turned(y, transpose_y))


def optional(d: Draw, name: str, tensor: Tensor) -> Tensor | None:
    return d.pick(name, (None, tensor, None, tensor, tensor))


def parameter(*shape: int) -> Tensor:
    """A scale or a bias: of both signs, and at times with exact zeros."""
    return Tensor(shape, families=("normal", "normal", "halves", "ints"))


def _layer(d: Draw, m: int, k: int, n: int) -> tuple[Any, ...]:
    shape = (*d.dims("m", m), k)
    return Tensor(shape, (len(shape) - 1,)), Tensor((k, n), (0,)), optional(d, "bias", parameter(n))


def _linear(x: Array, weight: Array, bias: Array) -> Array:
    if bias is None:
        return x @ weight
    # The accumulator may start from the bias, and then not even whole numbers add up exactly.
    y = stored(cancelled(x, 0.0) @ weight)
    return cancelled(y + bias, bias * (2 * math.sqrt(x.shape[-1])))


@declare(
    Strategy(
        _layer, dict.fromkeys("mkn", ANY_SIZE), FACTORS, NONFINITE, cost=product_cost, effort=500
    ),
    decomposition=_linear,
    wrt=("x", "weight", "bias"),
    invalid=(bad_shape("weight", 0), bad_shape("bias")),
)
def linear(x: Array, weight: Array, bias: Array = None) -> Array:
    """`x @ weight + bias`, with `weight` of shape (inputs, outputs)."""
    require(weight.ndim == 2, "weight must be 2-d")
    require(bias is None or bias.shape == weight.shape[1:], "one bias for each output")
    return x @ weight + (0 if bias is None else bias)
