"""Faults on one dispatch path: matrix products."""

from typing import Any

import numpy as np

from benchmarks.faults.blind.dispatch import as_dense, stored
from benchmarks.faults.registry import fault
from benchmarks.faults.tuned.paths import filled, gemm_sizes, transposed
from benchmarks.sound import linear
from benchmarks.sound.arithmetic import Array, rounded


@fault("matmul", "tail", dtype="float32", narrow=True)
@rounded
def matmul_single_row_drops_end_of_k(
    bug: bool, x: Array, y: Array, *, transpose_x: bool = False, transpose_y: bool = False
) -> Array:
    """The matrix-vector path steps through K in eights and has no remainder."""
    _, m, n, k = gemm_sizes(x, y, transpose_x, transpose_y)
    if bug and m == 1 and n >= 64 and k >= 256 and k % 8:
        x = filled(x, -2 if transpose_x and x.ndim > 1 else -1, k - k % 8)
    return linear.matmul(x, y, transpose_x=transpose_x, transpose_y=transpose_y)


@fault("matmul", "race", dtype="float32", narrow=True)
@rounded
def matmul_split_k_clears_output_after_first_slice(
    bug: bool, x: Array, y: Array, *, transpose_x: bool = False, transpose_y: bool = False
) -> Array:
    """The output is zeroed while the first of eight slices is already adding to it."""
    batch, m, n, k = gemm_sizes(x, y, transpose_x, transpose_y)
    if bug and batch == 1 and 16 <= m <= 64 and 16 <= n <= 64 and k >= 2048:

        def late_clear(a: Array, b: Array) -> Array:
            return linear.blas(a[..., k // 8 :], b[..., k // 8 :, :])

        return linear.matmul(x, y, transpose_x=transpose_x, transpose_y=transpose_y, dot=late_clear)
    return linear.matmul(x, y, transpose_x=transpose_x, transpose_y=transpose_y)


@fault("matmul", "rounding", dtype="float16", narrow=True)
@rounded
def matmul_tensor_core_tiles_accumulate_in_half(
    bug: bool, x: Array, y: Array, *, transpose_x: bool = False, transpose_y: bool = False
) -> Array:
    """The aligned path picks the instruction with a half-precision accumulator."""
    _, m, n, k = gemm_sizes(x, y, transpose_x, transpose_y)
    if bug and min(m, n) >= 32 and k >= 512 and m % 8 == n % 8 == k % 8 == 0:

        def in_half(a: Array, b: Array) -> Array:
            total = np.zeros((), a.dtype)
            for i in range(0, k, 8):
                total = stored(total + a[..., i : i + 8] @ b[..., i : i + 8, :], np.float16)
            return total

        return linear.matmul(x, y, transpose_x=transpose_x, transpose_y=transpose_y, dot=in_half)
    return linear.matmul(x, y, transpose_x=transpose_x, transpose_y=transpose_y)


@fault("matmul", "layout", dtype="float32", narrow=True)
@rounded
def matmul_folds_permuted_batch_into_rows(
    bug: bool, x: Array, y: Array, *, transpose_x: bool = False, transpose_y: bool = False
) -> Array:
    """A stack times one matrix becomes a single product, whatever the strides of the stack."""
    batch, m, _, k = gemm_sizes(x, y, transpose_x, transpose_y)
    foldable = x.ndim >= 3 and y.ndim == 2 and not transpose_x and x.strides[-1] == x.itemsize
    if bug and foldable and batch > 1 and batch * m >= 64 and k >= 16:
        x = as_dense(x)
    return linear.matmul(x, y, transpose_x=transpose_x, transpose_y=transpose_y)


@fault("matmul", "attribute", dtype="float32", narrow=True)
@rounded
def matmul_batched_double_transpose_misses_square_operand(
    bug: bool, x: Array, y: Array, *, transpose_x: bool = False, transpose_y: bool = False
) -> Array:
    """With both flags set, the order of `y` is guessed from its shape."""
    batch, _, n, k = gemm_sizes(x, y, transpose_x, transpose_y)
    if bug and transpose_x and batch > 1 and y.ndim > 1 and n == k >= 32:
        transpose_y = False
    return linear.matmul(x, y, transpose_x=transpose_x, transpose_y=transpose_y)


@fault("matmul", "threshold", dtype="bfloat16", narrow=True)
@rounded
def matmul_large_tiles_miss_the_corner(
    bug: bool, x: Array, y: Array, *, transpose_x: bool = False, transpose_y: bool = False
) -> Array:
    """The right and bottom edges have kernels, but the tile where they meet has none."""
    _, m, n, k = gemm_sizes(x, y, transpose_x, transpose_y)
    out = linear.matmul(x, y, transpose_x=transpose_x, transpose_y=transpose_y)
    if bug and min(m, n) > 128 and m % 64 and n % 64 and k >= 32:
        out[..., -(m % 64) :, -(n % 64) :] = 0
    return out


@fault("matmul", "nonfinite", dtype="float32", narrow=True)
@rounded
def matmul_tiny_batched_loop_skips_zero_factors(
    bug: bool, x: Array, y: Array, *, transpose_x: bool = False, transpose_y: bool = False
) -> Array:
    """The plain loop skips a zero of `x`, and with it a NaN or an infinity of `y`."""
    batch, m, n, k = gemm_sizes(x, y, transpose_x, transpose_y)
    if bug and batch >= 16 and 0 < m * n * k < 400:

        def skipping(a: Array, b: Array) -> Array:
            left = a[..., None]
            return np.where(left == 0, 0, left * b[..., None, :, :]).sum(-2)

        return linear.matmul(x, y, transpose_x=transpose_x, transpose_y=transpose_y, dot=skipping)
    return linear.matmul(x, y, transpose_x=transpose_x, transpose_y=transpose_y)


@fault("matmul", "rounding", dtype="float32", narrow=True)
@rounded
def matmul_aligned_batches_truncate_to_tf32(
    bug: bool, x: Array, y: Array, *, transpose_x: bool = False, transpose_y: bool = False
) -> Array:
    """The aligned batched path cuts its operands to ten bits of mantissa."""
    batch, m, n, k = gemm_sizes(x, y, transpose_x, transpose_y)
    if bug and batch > 1 and min(m, n, k) >= 64 and n % 4 == k % 4 == 0:
        x, y = (
            (v.view(np.int32) & -8192).view(np.float32) if v.itemsize == 4 else v for v in (x, y)
        )
    return linear.matmul(x, y, transpose_x=transpose_x, transpose_y=transpose_y)


@fault("matmul", "cache", dtype="float32", narrow=True, stateful=True)
def matmul_packed_weights_keyed_by_address(
    bug: bool,
    state: dict[Any, Any],
    x: Array,
    y: Array,
    *,
    transpose_x: bool = False,
    transpose_y: bool = False,
) -> Array:
    """Weights packed for a few rows are reused when the same buffer comes back."""
    _, m, n, k = gemm_sizes(x, y, transpose_x, transpose_y)
    if bug and y.ndim == 2 and 2 <= m <= 16 and min(n, k) >= 64:
        key = (y.ctypes.data, y.shape, y.strides, y.dtype)
        if state.get("key") != key:
            state.update(key=key, packed=y.copy(), source=y)
        y = state["packed"]
    return linear.matmul(x, y, transpose_x=transpose_x, transpose_y=transpose_y)


@fault("matmul", "layout", dtype="float16", narrow=True)
def matmul_aligned_path_takes_width_for_leading_dimension(
    bug: bool, x: Array, y: Array, *, transpose_x: bool = False, transpose_y: bool = False
) -> Array:
    """The gap between the rows of `y` is not passed on."""
    _, m, n, k = gemm_sizes(x, y, transpose_x, transpose_y)
    if bug and m >= 8 and min(n, k) >= 32 and n % 8 == 0 and y.strides[-1] == y.itemsize:
        y = as_dense(y)
    return linear.matmul(x, y, transpose_x=transpose_x, transpose_y=transpose_y)


@fault("matmul", "empty", dtype="float32", narrow=True)
@rounded
def matmul_blas_path_returns_early_on_empty_k(
    bug: bool, x: Array, y: Array, *, transpose_x: bool = False, transpose_y: bool = False
) -> Array:
    """Only the loop for small products clears its output first."""
    _, m, n, k = gemm_sizes(x, y, transpose_x, transpose_y)
    out = linear.matmul(x, y, transpose_x=transpose_x, transpose_y=transpose_y)
    if bug and k == 0 and min(m, n) >= 16:
        out[...] = np.nan
    return out


@fault("matmul_grad", "gradient", dtype="float32", narrow=True)
@rounded
def matmul_grad_shared_transposed_weight_keeps_last_batch(
    bug: bool, g: Array, x: Array, y: Array, *, transpose_x: bool = False, transpose_y: bool = False
) -> tuple[Array, ...]:
    """The loop over the batch overwrites the gradient of the weight."""
    batch, m, n, k = gemm_sizes(x, y, transpose_x, transpose_y)
    dx, dy = linear.matmul_grad(g, x, y, transpose_x=transpose_x, transpose_y=transpose_y)
    if bug and y.ndim == 2 and transpose_y and batch >= 4 and min(m, k) >= 16:
        a, _ = linear.matrices(x, y, transpose_x, transpose_y)
        dy = g.reshape(batch, m, n)[-1].T @ a.reshape(batch, m, k)[-1]
    return dx, dy


@fault("matmul_grad", "layout", dtype="bfloat16", narrow=True)
def matmul_grad_weight_product_misreads_transposed_upstream(
    bug: bool, g: Array, x: Array, y: Array, *, transpose_x: bool = False, transpose_y: bool = False
) -> tuple[Array, ...]:
    """A transposed upstream gradient flips the flag of the first product only."""
    _, m, n, k = gemm_sizes(x, y, transpose_x, transpose_y)
    dx, dy = linear.matmul_grad(g, x, y, transpose_x=transpose_x, transpose_y=transpose_y)
    if bug and min(m, n) >= 32 and k >= 16 and transposed(g):
        _, dy = linear.matmul_grad(
            as_dense(g), x, y, transpose_x=transpose_x, transpose_y=transpose_y
        )
    return dx, dy


@fault("matmul_grad", "threshold", dtype="float16", narrow=True)
@rounded
def matmul_grad_tall_input_drops_last_slab(
    bug: bool, g: Array, x: Array, y: Array, *, transpose_x: bool = False, transpose_y: bool = False
) -> tuple[Array, ...]:
    """The gradient of a small weight is summed over whole slabs of 1024 rows."""
    _, m, n, k = gemm_sizes(x, y, transpose_x, transpose_y)
    dx, dy = linear.matmul_grad(g, x, y, transpose_x=transpose_x, transpose_y=transpose_y)
    if bug and m > 2048 and m % 1024 and 8 <= n <= 128 and 8 <= k <= 128:
        _, dy = linear.matmul_grad(
            filled(g, -2, m - m % 1024), x, y, transpose_x=transpose_x, transpose_y=transpose_y
        )
    return dx, dy
