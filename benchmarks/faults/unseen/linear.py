"""Faults in matrix products."""

import math
from typing import Any

import numpy as np

from benchmarks.faults.blind.dispatch import as_dense, dense
from benchmarks.faults.registry import fault
from benchmarks.sound import linear as sound
from benchmarks.sound.arithmetic import Array, pairwise, rounded


def _sizes(
    x: Array, y: Array, transpose_x: bool = False, transpose_y: bool = False
) -> tuple[int, int, int, int]:
    """Batch, M, N and K."""
    a, b = sound.matrices(x, y, transpose_x, transpose_y)
    batch = math.prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    return batch, a.shape[-2], b.shape[-1], a.shape[-1]


def _over(a: Array, b: Array, start: int, stop: int) -> Array:
    """The product over one stretch of K."""
    return sound.blas(a[..., start:stop], b[..., start:stop, :])


@fault("matmul", "tail", narrow=True)
def skinny_split_drops_depth_remainder(bug: bool, x: Array, y: Array, **attrs: Any) -> Array:
    """A small output with a deep K is split eight ways, by a division that rounds down."""
    batch, m, n, k = _sizes(x, y, **attrs)
    if bug and batch == 1 and min(m, n) >= 8 and max(m, n) <= 64 and k >= 1024:
        attrs["dot"] = lambda a, b: _over(a, b, 0, k // 8 * 8)
    return sound.matmul(x, y, **attrs)


@fault("matmul", "rounding", dtype="float16", narrow=True)
def aligned_tiles_accumulate_in_half(bug: bool, x: Array, y: Array, **attrs: Any) -> Array:
    """The tensor-core kernel is instantiated with a 16-bit accumulator."""

    def dot(a: Array, b: Array) -> Array:
        total = np.zeros((), np.float16)
        for start in range(0, k, 8):
            total = (total + _over(a, b, start, start + 8)).astype(np.float16)
        return total

    _, m, n, k = _sizes(x, y, **attrs)
    if bug and min(m, n) >= 16 and k >= 256 and m % 8 == n % 8 == k % 8 == 0:
        attrs["dot"] = dot
    return sound.matmul(x, y, **attrs)


@fault("matmul", "layout", narrow=True)
def single_row_ignores_leading_dimension(bug: bool, x: Array, y: Array, **attrs: Any) -> Array:
    """The matrix-vector call passes the width of the matrix as its row pitch."""
    batch, m, n, k = _sizes(x, y, **attrs)
    pitched = y.ndim == 2 and y.strides[0] > y.strides[1] == y.itemsize
    if bug and batch == m == 1 and min(n, k) >= 16 and pitched:
        y = as_dense(y)
    return sound.matmul(x, y, **attrs)


@fault("matmul", "attribute", narrow=True)
def batch_folded_despite_transpose(bug: bool, x: Array, y: Array, **attrs: Any) -> Array:
    """A large batch against one matrix is folded into M, though `x` is stored K-major."""
    batch, m, _, k = _sizes(x, y, **attrs)
    if bug and attrs.get("transpose_x") and y.ndim == 2 and batch >= 8 and m >= 8:
        x = x.reshape(k, batch, m).transpose(1, 0, 2).reshape(x.shape)
    return sound.matmul(x, y, **attrs)


@fault("matmul", "tail", dtype="bfloat16", narrow=True)
def odd_depth_pair_padded_by_repeat(bug: bool, x: Array, y: Array, **attrs: Any) -> Array:
    """The dot instruction takes K in pairs, and packing clamps the index instead of zeroing."""
    _, m, n, k = _sizes(x, y, **attrs)
    if bug and min(m, n) >= 16 and k > 32 and k % 2:
        attrs["dot"] = lambda a, b: sound.blas(a, b) + _over(a, b, k - 1, k)
    return sound.matmul(x, y, **attrs)


@fault("matmul", "nonfinite", narrow=True)
def tiny_batched_loop_skips_zeros(bug: bool, x: Array, y: Array, **attrs: Any) -> Array:
    """The plain loop for many tiny matrices skips zero factors, and so hides NaN."""

    def dot(a: Array, b: Array) -> Array:
        left, right = a[..., :, None, :], b.mT[..., None, :, :]
        return pairwise(np.where(left == 0, 0, left * right))

    batch, m, n, k = _sizes(x, y, **attrs)
    if bug and batch > 1 and 0 < m * n * k < 400:
        attrs["dot"] = dot
    return sound.matmul(x, y, **attrs)


@fault("matmul", "tail", narrow=True)
def corner_tile_never_written(bug: bool, x: Array, y: Array, **attrs: Any) -> Array:
    """The large-tile kernel has clean-up loops for both edges, but none for their corner."""
    _, m, n, k = _sizes(x, y, **attrs)
    out = sound.matmul(x, y, **attrs)
    if bug and min(m, n) >= 128 and k >= 16:
        out[..., m // 16 * 16 :, n // 16 * 16 :] = 0
    return out


@fault("matmul", "threshold", dtype="float64", narrow=True)
def transposed_panels_overwrite_output(bug: bool, x: Array, y: Array, **attrs: Any) -> Array:
    """The packed kernel for a transposed `y` keeps beta at zero after the first panel of K."""
    _, m, n, k = _sizes(x, y, **attrs)
    if bug and attrs.get("transpose_y") and min(m, n) >= 32 and k > 256:
        attrs["dot"] = lambda a, b: _over(a, b, (k - 1) // 256 * 256, k)
    return sound.matmul(x, y, **attrs)


@fault("matmul", "cache", narrow=True, stateful=True)
def packed_weights_keyed_by_address(
    bug: bool, state: dict[str, Any], x: Array, y: Array, **attrs: Any
) -> Array:
    """For a few rows against a large matrix, the packed matrix is kept for the next call."""
    _, m, n, k = _sizes(x, y, **attrs)
    if bug and y.ndim == 2 and m <= 16 and min(n, k) >= 64:
        key = y.ctypes.data, y.shape, y.strides, y.dtype
        if state.get("key") != key:
            # Holding the source keeps the allocator from handing its address out again.
            state.update(key=key, source=y, packed=y.copy())
        y = state["packed"]
    return sound.matmul(x, y, **attrs)


@fault("matmul_grad", "gradient", narrow=True)
def shared_head_gradient_overwritten(bug: bool, g: Array, x: Array, y: Array, **attrs: Any) -> Any:
    """When the heads of each sample share `y`, each writes its gradient over the last."""
    dx, dy = sound.matmul_grad(g, x, y, **attrs)
    if bug and x.ndim == y.ndim == 4 and len(x) == len(y) > 1 and y.shape[1] == 1 < x.shape[1]:
        dy = sound.matmul_grad(g[:, -1:], x[:, -1:], y, **attrs)[1]
    return dx, dy


@fault("matmul_grad", "threshold", dtype="bfloat16", narrow=True)
def weight_gradient_drops_last_tokens(bug: bool, g: Array, x: Array, y: Array, **attrs: Any) -> Any:
    """The weight gradient of a linear layer over many tokens sums whole slices of 256."""
    batch, m, n, k = _sizes(x, y, **attrs)
    dx, dy = sound.matmul_grad(g, x, y, **attrs)
    if bug and y.ndim == 2 and batch * m >= 2048 and min(n, k) >= 8:
        kept = g.copy()
        kept.reshape(-1, n)[batch * m // 256 * 256 :] = 0
        dy = sound.matmul_grad(kept, x, y, **attrs)[1]
    return dx, dy


@fault("matmul_grad", "layout", narrow=True)
def transposed_upstream_flag_not_passed(
    bug: bool, g: Array, x: Array, y: Array, **attrs: Any
) -> Any:
    """The batched call avoids copying a transposed gradient, but tells only the first product."""
    batch, m, n, _ = _sizes(x, y, **attrs)
    dx, dy = sound.matmul_grad(g, x, y, **attrs)
    if bug and batch > 1 and min(m, n) >= 16 and not dense(g) and dense(g.mT):
        dy = sound.matmul_grad(as_dense(g), x, y, **attrs)[1]
    return dx, dy


@fault("matmul", "empty", stateful=True)
def zero_depth_leaves_output_dirty(
    bug: bool, state: dict[str, Array], x: Array, y: Array, **attrs: Any
) -> Array:
    """With nothing to multiply, the output keeps what the allocator's block last held."""
    out = sound.matmul(x, y, **attrs)
    if bug and _sizes(x, y, **attrs)[3] == 0:
        return np.resize(state.get("block", out), out.shape).astype(out.dtype)
    if bug and out.size:
        state["block"] = out.ravel()[:1024].copy()
    return out


@fault("matmul", "rounding")
@rounded
def operands_cut_to_ten_mantissa_bits(bug: bool, x: Array, y: Array, **attrs: Any) -> Array:
    """The reduced-precision tensor mode is on by default."""
    if bug and x.dtype == y.dtype == np.float32:
        x, y = (np.asarray(v.view(np.uint32) & 0xFFFFE000).view(np.float32) for v in (x, y))
    return sound.matmul(x, y, **attrs)
