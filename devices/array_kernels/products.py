"""Matrix products."""

import math

from opharness.devices.array_kernels.table import Array, Xp, kernel, sum_to


def transposed(x: Array, flag: bool = True) -> Array:
    return x.swapaxes(-1, -2) if flag and x.ndim > 1 else x


@kernel("matmul")
def matmul(xp: Xp, x: Array, y: Array, transpose_x: bool, transpose_y: bool) -> Array:
    return transposed(x, transpose_x) @ transposed(y, transpose_y)


@kernel("matmul_grad")
def matmul_grad(
    xp: Xp, g: Array, x: Array, y: Array, transpose_x: bool, transpose_y: bool
) -> tuple[Array, Array]:
    a, b = transposed(x, transpose_x), transposed(y, transpose_y)
    if y.ndim == 1:
        b, g = b[:, None], g[..., None]
    if x.ndim == 1:
        a, g = a[None], g[..., None, :]
    da, db = sum_to(g @ transposed(b), a), sum_to(transposed(a) @ g, b)
    dx, dy = transposed(da, transpose_x), transposed(db, transpose_y)
    return dx.reshape(x.shape), dy.reshape(y.shape)


@kernel("linear")
def linear(xp: Xp, x: Array, weight: Array, bias: Array) -> Array:
    return x @ weight if bias is None else x @ weight + bias.reshape(weight.shape[1])


@kernel("linear_grad")
def linear_grad(xp: Xp, g: Array, x: Array, weight: Array, bias: Array) -> tuple[Array, ...]:
    m = math.prod(x.shape[:-1])
    rows = g.reshape(m, g.shape[-1])
    return g @ weight.T, x.reshape(m, x.shape[-1]).T @ rows, None if bias is None else rows.sum(0)
