"""Matrix products. A `dot` multiplies two stacks of matrices."""

import math

import numpy as np

from benchmarks.sound.arithmetic import (
    Array,
    Kernel,
    Total,
    blocks,
    chunks,
    pairwise,
    rounded,
    unbroadcast,
)


def blas(a: Array, b: Array) -> Array:
    return np.ascontiguousarray(a) @ np.ascontiguousarray(b)


def split_k(a: Array, b: Array) -> Array:
    return sum(blas(p, q.mT) for p, q in zip(chunks(a, 8), chunks(b.mT, 8)))


def summed_products(a: Array, b: Array, total: Total = pairwise) -> Array:
    """Round each product, then sum; a few rows at a time, to bound the memory."""
    products = (
        math.prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
        * math.prod(a.shape[-2:])
        * b.shape[-1]
    )
    columns = np.ascontiguousarray(b.mT)[..., None, :, :]
    slabs = chunks(a.mT, 1 + products // 2**21)
    return np.concatenate([total(slab.mT[..., None, :] * columns) for slab in slabs], axis=-2)


def fused(a: Array, b: Array) -> Array:
    """Chains of up to 256 fused multiply-adds, emulated in float64, then the sum of the chains."""
    steps = max(1, min(a.shape[-1], 256))
    p = blocks(a.astype(np.float64), steps)[..., :, None, :, :]
    q = blocks(b.mT.astype(np.float64), steps)[..., None, :, :, :]
    chains = np.zeros((), a.dtype)
    for k in range(steps):
        chains = (p[..., k] * q[..., k] + chains).astype(a.dtype)
    return pairwise(chains)


def matrices(x: Array, y: Array, transpose_x: bool, transpose_y: bool) -> tuple[Array, Array]:
    """Views of the operands as (..., M, K) and (..., K, N)."""
    a = x[None] if x.ndim == 1 else x.mT if transpose_x else x
    b = y[:, None] if y.ndim == 1 else y.mT if transpose_y else y
    return a, b


@rounded
def matmul(
    x: Array, y: Array, *, transpose_x: bool = False, transpose_y: bool = False, dot: Kernel = blas
) -> Array:
    product = dot(*matrices(x, y, transpose_x, transpose_y))
    return product.squeeze(tuple(axis for axis, v in ((-2, x), (-1, y)) if v.ndim == 1))


@rounded
def matmul_grad(
    g: Array,
    x: Array,
    y: Array,
    *,
    transpose_x: bool = False,
    transpose_y: bool = False,
    dot: Kernel = blas,
    total: Total = pairwise,
) -> tuple[Array, Array]:
    a, b = matrices(x, y, transpose_x, transpose_y)
    g = g.reshape(*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    da, db = unbroadcast(dot(g, b.mT), a, total), unbroadcast(dot(a.mT, g), b, total)
    return (da.mT if transpose_x else da).reshape(x.shape), (db.mT if transpose_y else db).reshape(
        y.shape
    )
