"""Faults in matrix products."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from benchmarks.faults.blind.dispatch import VECTOR_BYTES, as_dense, dense, head
from benchmarks.faults.fresh.loads import next_rows, pitched
from benchmarks.faults.registry import fault
from benchmarks.faults.seen.mistakes import State, accumulating_in, address
from benchmarks.faults.tuned.paths import gemm_sizes
from benchmarks.faults.unseen.memory import column_major
from benchmarks.sound import linear as sound
from benchmarks.sound.arithmetic import Array

TILE = 32


def _problem(x: Array, y: Array, attrs: dict[str, Any]) -> tuple[int, int, int, int]:
    """Batch, M, N and K."""
    return gemm_sizes(x, y, attrs.get("transpose_x", False), attrs.get("transpose_y", False))


@fault("matmul", "layout", dtype="float16", narrow=True)
def matmul_counts_the_pitch_in_whole_vectors(bug: bool, x: Array, y: Array, **attrs: Any) -> Array:
    """The aligned kernel checks the pointer and the width of `x`, but not its pitch."""
    tiled = min(_problem(x, y, attrs)[1:]) >= 16
    if bug and tiled and pitched(x) and head(x) == 0 and x.shape[-1] % 8 == 0:
        pitch = x.strides[-2] // VECTOR_BYTES * VECTOR_BYTES
        x = as_strided(x, strides=(*x.strides[:-2], pitch, x.itemsize))
    return sound.matmul(x, y, **attrs)


@fault("matmul", "aliasing", narrow=True)
def matmul_of_an_operand_with_itself_fills_one_triangle(
    bug: bool, x: Array, y: Array, **attrs: Any
) -> Array:
    """A matrix times its own transpose goes to the symmetric routine, and is not mirrored."""
    out = sound.matmul(x, y, **attrs)
    if bug and x.ndim == y.ndim == 2 and len(out) >= 16 and address(x) == address(y):
        a, b = sound.matrices(
            x, y, attrs.get("transpose_x", False), attrs.get("transpose_y", False)
        )
        if (a.shape, a.strides) == (b.T.shape, b.T.strides):
            return np.triu(out)
    return out


@fault("matmul", "tail", narrow=True)
def matmul_swizzle_takes_the_last_group_for_full(
    bug: bool, x: Array, y: Array, **attrs: Any
) -> Array:
    """Tiles are dealt in groups of four rows; in a shorter last group, late columns get none."""
    out = sound.matmul(x, y, **attrs)
    _, m, n, _ = _problem(x, y, attrs)
    if bug and m > 4 * TILE and n > TILE:
        (groups, left), across = divmod(-(-m // TILE), 4), -(-n // TILE)
        row, column = np.ogrid[: m - groups * 4 * TILE, :n]
        unreached = column // TILE * 4 + row // TILE >= left * across
        out[..., groups * 4 * TILE :, :][..., unreached] = 0
    return out


@fault("matmul", "nonfinite", dtype="float16", narrow=True)
def matmul_masks_the_depth_tail_of_one_operand(
    bug: bool, x: Array, y: Array, **attrs: Any
) -> Array:
    """`x` runs on into its next row against zeros of `y`, which is harmless only if finite."""

    def dot(a: Array, b: Array) -> Array:
        return sound.blas(a, b) + (next_rows(a)[..., : -k % TILE] * 0).sum(-1, keepdims=True)

    batch, m, n, k = _problem(x, y, attrs)
    if bug and batch and min(m, n) >= 16 and k > TILE and dense(x) and not attrs.get("transpose_x"):
        attrs["dot"] = dot
    return sound.matmul(x, y, **attrs)


@fault("matmul", "tail", dtype="float64", narrow=True)
def matmul_edge_table_has_no_five_row_kernel(bug: bool, x: Array, y: Array, **attrs: Any) -> Array:
    """Rows go six at a time, and a remainder of five is sent to the kernel for four."""
    out = sound.matmul(x, y, **attrs)
    _, m, n, k = _problem(x, y, attrs)
    if bug and m > 6 and m % 6 == 5 and min(n, k) >= 8:
        out[..., -1, :] = 0
    return out


@fault("matmul", "race", narrow=True, stateful=True)
def matmul_pipeline_drains_without_waiting(
    bug: bool, state: State, x: Array, y: Array, **attrs: Any
) -> Array:
    """On every other launch, one tile's last stage still holds the copy from two steps before."""

    def dot(a: Array, b: Array) -> Array:
        stale = b.copy()
        stale[..., -TILE:, :TILE] = b[..., -3 * TILE : -2 * TILE, :TILE]
        product = sound.blas(a, b)
        product[..., :TILE, :] = sound.blas(a[..., :TILE, :], stale)
        return product

    _, m, n, k = _problem(x, y, attrs)
    if bug and min(m, n) >= 64 and k >= 256:
        state["late"] = not state.get("late", True)
        if state["late"]:
            attrs["dot"] = dot
    return sound.matmul(x, y, **attrs)


@fault("matmul", "layout", dtype="float64", narrow=True)
def matmul_long_dot_takes_one_increment_for_both(
    bug: bool, x: Array, y: Array, **attrs: Any
) -> Array:
    """The call for two long vectors passes the increment of a dense `x` twice."""
    if bug and _problem(x, y, attrs)[:3] == (1, 1, 1) and x.size >= 128 and dense(x):
        y = as_dense(y)
    return sound.matmul(x, y, **attrs)


@fault("matmul", "cache", narrow=True, stateful=True)
def matmul_plan_key_omits_the_order_of_y(
    bug: bool, state: State, x: Array, y: Array, **attrs: Any
) -> Array:
    """A tuned plan is kept by shapes and flags, and remembers how its first `y` was stored."""
    tuned = y.ndim == 2 and min(_problem(x, y, attrs)[1:]) >= 32
    if bug and tuned and (dense(y) or column_major(y)):
        key = x.shape, y.shape, attrs.get("transpose_x", False), attrs.get("transpose_y", False)
        y = y.ravel("K").reshape(y.shape, order=state.setdefault(key, "C" if dense(y) else "F"))
    return sound.matmul(x, y, **attrs)


@fault("matmul", "tail", dtype="bfloat16", narrow=True)
def matmul_shallow_update_rounds_depth_to_a_power_of_two(
    bug: bool, x: Array, y: Array, **attrs: Any
) -> Array:
    """A large output of depth up to 8 takes the nearest unrolled kernel below: 1, 2, 4 or 8."""
    _, m, n, k = _problem(x, y, attrs)
    if bug and min(m, n) >= 48 and 1 <= k <= 8:
        depth = 1 << (k.bit_length() - 1)
        attrs["dot"] = lambda a, b: sound.blas(a[..., :depth], b[..., :depth, :])
    return sound.matmul(x, y, **attrs)


@fault("matmul", "threshold", narrow=True)
def matmul_packs_only_the_first_column_panel(bug: bool, x: Array, y: Array, **attrs: Any) -> Array:
    """The flag that says `y` is packed stays set from one panel of 4096 columns to the next."""
    _, m, n, k = _problem(x, y, attrs)
    if bug and n > 4096 and min(m, k) >= 4:
        attrs["dot"] = lambda a, b: sound.blas(a, b[..., np.arange(n) % 4096])
    return sound.matmul(x, y, **attrs)


@fault("matmul_grad", "empty", stateful=True)
def matmul_grad_of_no_rows_returns_the_last_weight_gradient(
    bug: bool, state: State, g: Array, x: Array, y: Array, **attrs: Any
) -> Any:
    """An empty upstream returns early, and the gradient of `y` is a recycled block."""
    dx, dy = sound.matmul_grad(g, x, y, **attrs)
    if bug and g.size == 0:
        dy = np.resize(state.get("block", dy), dy.shape).astype(dy.dtype)
    elif bug and dy.size:
        state["block"] = dy.ravel()[:4096].copy()
    return dx, dy


@fault("matmul_grad", "rounding", dtype="bfloat16", narrow=True)
def matmul_grad_adds_each_sample_into_the_stored_gradient(
    bug: bool, g: Array, x: Array, y: Array, **attrs: Any
) -> Any:
    """For a shared operand, a large batch is a loop of products that add to the 16-bit result."""
    if bug and _problem(x, y, attrs)[0] >= 64 and min(x.ndim, y.ndim) == 2:
        attrs["total"] = accumulating_in(g.dtype)
    return sound.matmul_grad(g, x, y, **attrs)


@fault("matmul_grad", "layout", narrow=True)
def matmul_grad_stores_a_column_major_gradient_as_dense(
    bug: bool, g: Array, x: Array, y: Array, **attrs: Any
) -> Any:
    """The gradient of a large column-major weight is computed in its order, but not labelled so."""
    dx, dy = sound.matmul_grad(g, x, y, **attrs)
    if bug and y.ndim == 2 and min(y.shape) >= 32 and column_major(y):
        dy = dy.ravel("F").reshape(dy.shape)
    return dx, dy
