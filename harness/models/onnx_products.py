"""ONNX's matrix products, in catalogue ops."""

import math

from opharness import ops
from opharness.declare import require
from opharness.dtypes import Array
from opharness.models.compose import (
    Rules,
    in_floats,
    reshape,
    supported,
)

rule = Rules()


@rule("MatMul")
def _matmul(x: Array, y: Array) -> Array:
    return in_floats(ops.matmul, x, y)


@rule("Gemm")
def _gemm(
    a: Array, b: Array, c: Array = None, alpha: float = 1.0, beta: float = 1.0, transA: int = 0,
    transB: int = 0,
) -> Array:  # fmt: skip
    plain = alpha == beta == 1 and not transA and (b.constant or not transB)
    if plain and c is not None and c.shape == (b.shape[1 - transB],):
        return ops.linear(a, b.T if transB else b, c)
    y = ops.matmul(a, b, transpose_x=bool(transA), transpose_y=bool(transB))
    y = y if alpha == 1 else ops.scale(y, scale=alpha)
    if c is None or beta == 0:
        return y
    return y + (c if beta == 1 else ops.scale(c, scale=beta))


def _arranged(x: Array, letters: str, order: str) -> Array:
    """Sum the axes whose letters are not in `order`, and put the others in that order."""
    if extra := tuple(i for i, letter in enumerate(letters) if letter not in order):
        x, letters = ops.sum(x, axis=extra), "".join(c for c in letters if c in order)
    return x if letters == order else ops.transpose(x, perm=tuple(map(letters.index, order)))


def _contracted(x: Array, left: str, y: Array, right: str, kept: str) -> tuple[Array, str]:
    """Two operands as one batched matmul."""
    batch = "".join(c for c in left if c in right and c in kept)
    inner = "".join(c for c in left if c in right and c not in kept)
    rows = "".join(c for c in left if c not in right and c in kept)
    columns = "".join(c for c in right if c not in left and c in kept)
    x, y = _arranged(x, left, batch + rows + inner), _arranged(y, right, batch + inner + columns)
    b, m, k = len(batch), len(batch + rows), len(batch + inner)
    product = in_floats(
        ops.matmul,
        reshape(x, (*x.shape[:b], math.prod(x.shape[b:m]), math.prod(x.shape[m:]))),
        reshape(y, (*y.shape[:b], math.prod(y.shape[b:k]), math.prod(y.shape[k:]))),
    )
    shape = (*product.shape[:b], *x.shape[b:m], *y.shape[k:])
    return reshape(product, shape), batch + rows + columns


@rule("Einsum")
def _einsum(*xs: Array, equation: str) -> Array:
    sources, arrow, result = equation.replace(" ", "").partition("->")
    terms = sources.split(",")
    hidden = [
        x.ndim - len(term.replace("...", "")) if "..." in term else 0 for x, term in zip(xs, terms)
    ]
    dots = "0123456789"[: max(hidden)]  # a letter for each axis that "..." stands for
    if not arrow:
        once = (c for c in sources if c.isalpha() and sources.count(c) == 1)
        result = "..." + "".join(sorted(once))
    terms = [term.replace("...", dots[len(dots) - n :]) for term, n in zip(terms, hidden)]
    result = result.replace("...", dots)
    require([x.ndim for x in xs] == list(map(len, terms)), "the equation does not fit the inputs")
    supported(all(len(set(term)) == len(term) for term in terms), "a diagonal")
    x, letters = xs[0], terms[0]
    for i in range(1, len(xs)):
        x, letters = _contracted(x, letters, xs[i], terms[i], result + "".join(terms[i + 1 :]))
    return _arranged(x, letters, result)
