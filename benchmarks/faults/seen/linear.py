"""Faults in matmul. Inside a `dot`, `a` is (..., M, K) and `b` is (..., K, N)."""

import math
from functools import partial
from typing import Any

import numpy as np

from benchmarks.faults.registry import fault
from benchmarks.faults.seen.mistakes import (
    State,
    address,
    as_dense,
    chop,
    dense,
    fill,
    head,
    losing_a_block,
    up_to,
)
from benchmarks.sound import linear as sound
from benchmarks.sound.arithmetic import Array, Kernel, chunks, pairwise, rounded
from benchmarks.sound.linear import blas


def sizes(x: Array, y: Array, *, transpose_x: bool, transpose_y: bool) -> tuple[int, int, int, int]:
    """Batch, M, N and K."""
    a, b = sound.matrices(x, y, transpose_x, transpose_y)
    batch = math.prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    return batch, a.shape[-2], b.shape[-1], a.shape[-1]


def k_slice(start: int, stop: int | None) -> Kernel:
    return lambda a, b: blas(a[..., start:stop], b[..., start:stop, :])


@fault("matmul", "tail", narrow=True)
def matmul_tiled_path_drops_k_tail(bug: bool, x: Array, y: Array, **flags: Any) -> Array:
    _, m, n, k = sizes(x, y, **flags)
    tiled = min(m, n, k) >= 32
    return sound.matmul(x, y, dot=k_slice(0, k // 8 * 8) if bug and tiled else blas, **flags)


@fault("matmul", "tail", narrow=True)
def matmul_split_k_drops_remainder(bug: bool, x: Array, y: Array, **flags: Any) -> Array:
    _, m, n, k = sizes(x, y, **flags)
    split = k >= 2048 and 1 < m <= 16 and 1 < n <= 16
    return sound.matmul(x, y, dot=k_slice(0, k // 4 * 4) if bug and split else blas, **flags)


@fault("matmul", "tail", narrow=True)
def matmul_single_row_path_skips_last_columns(
    bug: bool, x: Array, y: Array, *, out: Any, **flags: Any
) -> Array:
    batch, m, n, _ = sizes(x, y, **flags)
    gemv = batch == m == 1 and n >= 128
    return fill(out, sound.matmul(x, y, **flags), n // 4 * 4 if bug and gemv else None)


@fault("matmul", "threshold")
def matmul_launches_at_most_65535_batches(
    bug: bool, x: Array, y: Array, *, out: Any, **flags: Any
) -> Array:
    _, m, n, _ = sizes(x, y, **flags)
    return fill(out, sound.matmul(x, y, **flags), 65535 * m * n if bug else None)


@fault("matmul", "threshold")
def matmul_wraps_row_index_at_15_bits(bug: bool, x: Array, y: Array, **flags: Any) -> Array:
    def wrapped(a: Array, b: Array) -> Any:
        return blas(a[..., np.arange(a.shape[-2]) % 2**15, :], b)

    return sound.matmul(x, y, dot=wrapped if bug else blas, **flags)


@fault("matmul", "rounding", narrow=True)
def matmul_uses_tf32_on_aligned_sizes(bug: bool, x: Array, y: Array, **flags: Any) -> Array:
    aligned = all(size >= 16 and size % 8 == 0 for size in sizes(x, y, **flags)[1:])
    dot = (lambda a, b: blas(chop(a, 11), chop(b, 11))) if bug and aligned else blas
    return sound.matmul(x, y, dot=dot, **flags)


@fault("matmul", "rounding", dtype="float16")
def matmul_rounds_to_half_after_each_k_tile(bug: bool, x: Array, y: Array, **flags: Any) -> Array:
    def stepwise(a: Array, b: Array) -> Any:
        tiles = chunks(a, 1 + a.shape[-1] // 16), chunks(b.mT, 1 + a.shape[-1] // 16)
        return sum(blas(p, q.mT).astype(x.dtype) for p, q in zip(*tiles))

    return sound.matmul(x, y, dot=stepwise if bug else blas, **flags)


@fault("matmul", "rounding", dtype="bfloat16")
@rounded
def matmul_truncates_to_bfloat16(bug: bool, x: Array, y: Array, **flags: Any) -> Array:
    product = sound.matmul(x, y, **flags)
    return chop(product, 8) if bug else product


@fault("matmul", "attribute", narrow=True)
def matmul_batched_path_mishandles_both_transposes(
    bug: bool, x: Array, y: Array, **flags: Any
) -> Array:
    if bug and all(flags.values()) and min(x.ndim, y.ndim) > 2:
        y = y.reshape(y.mT.shape).mT
    return sound.matmul(x, y, **flags)


@fault("matmul", "attribute", narrow=True)
def matmul_broadcasts_batches_by_modulo(bug: bool, x: Array, y: Array, **flags: Any) -> Array:
    def cyclic(a: Array, b: Array) -> Any:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return blas(a, np.resize(b, batch + b.shape[-2:]))

    return sound.matmul(x, y, dot=cyclic if bug else blas, **flags)


@fault("matmul", "layout", narrow=True)
def matmul_ignores_leading_dimension_of_weights(
    bug: bool, x: Array, y: Array, **flags: Any
) -> Array:
    row_major = y.ndim == 2 and y.strides[1] == y.itemsize
    return sound.matmul(x, as_dense(y) if bug and row_major else y, **flags)


@fault("matmul", "layout", dtype="float16", narrow=True)
def matmul_vector_loads_skip_misaligned_head(bug: bool, x: Array, y: Array, **flags: Any) -> Array:
    k = sizes(x, y, **flags)[3]
    vectorised = dense(x) and not flags["transpose_x"] and k >= 16 and k % 8 == 0
    return sound.matmul(x, y, dot=k_slice(head(x), None) if bug and vectorised else blas, **flags)


@fault("matmul", "empty")
def matmul_leaves_output_unwritten_when_k_is_zero(
    bug: bool, x: Array, y: Array, *, out: Any, **flags: Any
) -> Array:
    return out if bug and x.size == 0 else fill(out, sound.matmul(x, y, **flags))


@fault("matmul", "nonfinite")
@rounded
def matmul_skips_zero_rows_of_weights(bug: bool, x: Array, y: Array, **flags: Any) -> Array:
    def sparse(a: Array, b: Array) -> Any:
        return blas(np.where((b == 0).all(-1)[..., None, :], 0, a), b)

    return sound.matmul(x, y, dot=sparse if bug else blas, **flags)


@fault("matmul", "nonfinite")
def matmul_scales_old_output_by_zero_beta(
    bug: bool, x: Array, y: Array, *, out: Any, **flags: Any
) -> Array:
    product = sound.matmul(x, y, **flags)
    return fill(out, rounded(lambda new, old: new + 0 * old)(product, out) if bug else product)


@fault("matmul", "cache", stateful=True)
def matmul_caches_packed_weights_by_address(
    bug: bool, state: State, x: Array, y: Array, **flags: Any
) -> Array:
    key = address(y), y.shape, y.strides, y.dtype
    if not bug or state.get("key") != key:
        state.update(key=key, packed=y.copy())
    return sound.matmul(x, state["packed"], **flags)


@fault("matmul", "race", narrow=True, stateful=True)
def matmul_split_k_adds_without_atomics(
    bug: bool, state: State, x: Array, y: Array, **flags: Any
) -> Array:
    _, m, n, k = sizes(x, y, **flags)
    if bug and k >= 1024 and m * n <= 256:
        dot = partial(sound.summed_products, total=losing_a_block(state, 256))
        return sound.matmul(x, y, dot=dot, **flags)
    return sound.matmul(x, y, **flags)


@fault("matmul_grad", "gradient")
def matmul_grad_keeps_one_batch_of_broadcast_operand(
    bug: bool, g: Array, x: Array, y: Array, **flags: Any
) -> Any:
    return sound.matmul_grad(g, x, y, total=up_to(1) if bug else pairwise, **flags)


@fault("matmul_grad", "attribute", narrow=True)
def matmul_grad_does_not_transpose_weight_gradient_back(
    bug: bool, g: Array, x: Array, y: Array, **flags: Any
) -> Any:
    dx, dy = sound.matmul_grad(g, x, y, **flags)
    folded = flags["transpose_y"] and y.ndim == 2 < x.ndim
    return dx, dy.T.reshape(y.shape) if bug and folded else dy


@fault("matmul_grad", "layout")
def matmul_grad_ignores_strides_of_upstream(
    bug: bool, g: Array, x: Array, y: Array, **flags: Any
) -> Any:
    return sound.matmul_grad(as_dense(g) if bug else g, x, y, **flags)


@fault("matmul_grad", "tail", narrow=True)
def matmul_grad_drops_last_rows_of_tall_input(
    bug: bool, g: Array, x: Array, y: Array, **flags: Any
) -> Any:
    _, m, n, k = sizes(x, y, **flags)
    dx, dy = sound.matmul_grad(g, x, y, **flags)
    if bug and m >= 512 and min(n, k) >= 8:
        _, dy = sound.matmul_grad(g, x, y, dot=k_slice(0, m // 64 * 64), **flags)
    return dx, dy
