"""Matrix products, on the matrix unit."""

import math

import numpy as np

from opharness.devices.xpu.cores import Cores
from opharness.devices.xpu.patterns import Kernel, like, repeated_axes, sum_like, unchanged
from opharness.devices.xpu.tensor import Tensor
from opharness.dtypes import Array


def contract(
    y: Tensor, a: Tensor, b: Tensor, batch: int, depth: int = 1, bias: Tensor | None = None
) -> None:
    """`y[*batch, *m, *n] = sum(a[*batch, *m, *k] * b[*batch, *n, *k]) + bias`.

    There are `batch` axes in front, which broadcast, and `depth` axes to sum over.
    """

    def matrix(cores: Cores, x: Tensor) -> Array:
        tiles = cores.load(x, x.ndim - depth)
        return tiles.reshape(*x.shape[:batch], math.prod(tiles.shape[batch:-2]), *tiles.shape[-2:])

    def program(cores: Cores) -> None:
        rows = a.ndim - depth
        tiles = cores.dot(matrix(cores, a), matrix(cores, b))
        tiles = tiles.reshape(*y.shape[:rows], *tiles.shape[-2:])
        if bias is not None:
            per_row = math.prod(bias.shape[rows:]) == 1
            tiles += cores.scalars(bias.reshape(bias.shape[:rows])) if per_row else cores.load(bias)
        cores.store(y, tiles)

    y.device.launch(program)


def _swapped(x: Tensor, flag: bool = True) -> Tensor:
    return x.transpose((*range(x.ndim - 2), -1, -2)) if flag else x


def _factors(x: Tensor, y: Tensor, transpose_x: bool, transpose_y: bool) -> list[Tensor]:
    """Views of shape (*batch, m, k) and (*batch, n, k), of the same rank."""
    rank = max(x.ndim, y.ndim, 2)
    views = _swapped(x, transpose_x and x.ndim > 1), _swapped(y, not transpose_y and y.ndim > 1)
    return [view[(None,) * (rank - view.ndim)] for view in views]


def matmul(x: Tensor, y: Tensor, transpose_x: bool, transpose_y: bool) -> Tensor:
    a, b = _factors(x, y, transpose_x, transpose_y)
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"cannot multiply {x.shape} by {y.shape}")
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    out = x.device.empty((*batch, a.shape[-2], b.shape[-2]), x.dtype)
    contract(out, a, b, len(batch))
    return out[..., slice(None) if x.ndim > 1 else 0, slice(None) if y.ndim > 1 else 0]


def _factor_grad(da: Tensor, g: Tensor, b: Tensor) -> None:
    """`da = g @ b`. Batch axes along which `da` was broadcast join the sum."""
    rank = g.ndim - 2
    summed = repeated_axes(da.shape[:-2], g.shape[:-2])
    kept = [axis for axis in range(rank) if axis not in summed]
    contract(
        da[tuple(0 if axis in summed else slice(None) for axis in range(rank))],
        g.transpose((*kept, rank, *summed, rank + 1)),
        b.transpose((*kept, rank + 1, *summed, rank)),
        len(kept),
        len(summed) + 1,
    )


def matmul_grad(
    g: Tensor, x: Tensor, y: Tensor, transpose_x: bool, transpose_y: bool
) -> tuple[Tensor, Tensor]:
    dx, dy = like(x), like(y)
    a, b = _factors(x, y, transpose_x, transpose_y)
    da, db = _factors(dx, dy, transpose_x, transpose_y)
    g = g.reshape((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2]))
    _factor_grad(da, g, b)
    _factor_grad(db, _swapped(g), a)
    return dx, dy


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = x.device.empty((*x.shape[:-1], weight.shape[1]), x.dtype)
    shift = None if bias is None else bias[(None,) * (x.ndim - 1)]
    contract(y, x, weight.transpose(), 0, bias=shift)
    return y


def linear_grad(
    g: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor | None, ...]:
    dx, dweight, features_first = like(x), like(weight), (-1, *range(x.ndim - 1))
    contract(dx, g, weight, 0)
    contract(dweight, x.transpose(features_first), g.transpose(features_first), 0, x.ndim - 1)
    return dx, dweight, None if bias is None else sum_like(bias, unchanged, g, exact=True)


KERNELS: dict[str, Kernel] = {
    "matmul": matmul,
    "matmul_grad": matmul_grad,
    "linear": linear,
    "linear_grad": linear_grad,
}
