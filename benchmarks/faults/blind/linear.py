"""Faults in matrix products."""

import math
from typing import Any

import numpy as np

from benchmarks.faults.blind.dispatch import as_dense, head, stored
from benchmarks.faults.registry import fault
from benchmarks.sound import linear as sound
from benchmarks.sound.arithmetic import Array


def sizes(
    x: Array, y: Array, transpose_x: bool = False, transpose_y: bool = False
) -> tuple[int, int, int, int]:
    """Batch, M, N and K."""
    a, b = sound.matrices(x, y, transpose_x, transpose_y)
    batch = math.prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    return batch, a.shape[-2], b.shape[-1], a.shape[-1]


@fault("matmul", "empty")
def matmul_returns_early_when_k_is_zero(
    bug: bool, x: Array, y: Array, *, out: Array, **flags: bool
) -> Array:
    if not (bug and 0 in (x.size, y.size)):
        out[...] = sound.matmul(x, y, **flags)
    return out


@fault("matmul", "cache", stateful=True)
def matmul_keeps_packed_weights_by_address(
    bug: bool, packed: dict[Any, Array], x: Array, y: Array, **flags: bool
) -> Array:
    if bug and y.ndim == 2:
        key = y.ctypes.data, y.shape, y.strides, y.dtype
        if key not in packed:
            packed.clear()
        y = packed.setdefault(key, y.copy())
    return sound.matmul(x, y, **flags)


@fault("matmul", "tail", narrow=True)
def matmul_split_k_drops_the_remainder(bug: bool, x: Array, y: Array, **flags: bool) -> Array:
    batch, m, n, k = sizes(x, y, **flags)
    if bug and batch == 1 and 8 <= min(m, n) <= max(m, n) <= 64 and k >= 1024:
        k -= k % 8
    return sound.matmul(x, y, dot=lambda a, b: sound.blas(a[..., :k], b[..., :k, :]), **flags)


@fault("matmul", "rounding", dtype="float16", narrow=True)
def matmul_tensor_cores_accumulate_in_half(bug: bool, x: Array, y: Array, **flags: bool) -> Array:
    def fragments(a: Array, b: Array) -> Array:
        total = np.zeros((), a.dtype)
        for i in range(0, k, 16):
            total = stored(total + sound.blas(a[..., i : i + 16], b[..., i : i + 16, :]), x.dtype)
        return total

    _, m, n, k = sizes(x, y, **flags)
    eligible = min(m, n) >= 16 and k >= 256 and m % 8 == n % 8 == k % 8 == head(x) == head(y) == 0
    return sound.matmul(x, y, dot=fragments if bug and eligible else sound.blas, **flags)


@fault("matmul", "layout", dtype="bfloat16", narrow=True)
def matmul_folds_a_permuted_batch_into_rows(bug: bool, x: Array, y: Array, **flags: bool) -> Array:
    """A linear layer on (batch, time, K) whose memory is time-major."""
    folded = x.ndim == 3 and y.ndim == 2 and not flags.get("transpose_x") and x.shape[-1] >= 16
    if bug and folded and x.swapaxes(0, 1).flags.c_contiguous:
        x = as_dense(x)
    return sound.matmul(x, y, **flags)


@fault("matmul", "tail", narrow=True)
def matmul_corner_tile_overwrites_earlier_panels(
    bug: bool, x: Array, y: Array, **flags: bool
) -> Array:
    """A 6 by 16 micro-kernel over panels of 256; the tile ragged both ways ignores beta."""

    def packed(a: Array, b: Array) -> Array:
        c, i, j, p = sound.blas(a, b), m - m % 6, n - n % 16, (k - 1) // 256 * 256
        c[..., i:, j:] = sound.blas(a[..., i:, p:], b[..., p:, j:])
        return c

    _, m, n, k = sizes(x, y, **flags)
    large = min(m, n) > 64 and k > 0
    return sound.matmul(x, y, dot=packed if bug and large else sound.blas, **flags)


@fault("matmul_grad", "gradient", narrow=True)
def matmul_grad_of_shared_keys_counts_one_head(
    bug: bool, g: Array, x: Array, y: Array, **flags: bool
) -> Any:
    """Multi-query attention: a batch stride of 0 makes the heads overwrite one another."""
    dx, dy = sound.matmul_grad(g, x, y, **flags)
    shared = x.ndim == y.ndim == 4 and x.shape[0] == y.shape[0] > 1 and y.shape[1] == 1 < x.shape[1]
    if bug and shared and min(y.shape[2:]) >= 16:
        _, dy = sound.matmul_grad(g[:, -1:], x[:, -1:], y, **flags)
    return dx, dy
