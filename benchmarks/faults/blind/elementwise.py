"""Faults in binary ops and activations."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from benchmarks.faults.blind.dispatch import GRAIN, as_dense, head
from benchmarks.faults.registry import fault
from benchmarks.sound import elementwise as sound
from benchmarks.sound.arithmetic import Array, rounded, widen


@fault("elu_grad", "values")
@rounded
def elu_grad_blends_branches_by_multiplying(
    bug: bool, g: Array, x: Array, *, alpha: float = 1.0
) -> Any:
    if bug:
        return (g * (x > 0) + g * alpha * np.exp(x) * (x <= 0),)
    return sound.elu_grad(g, x, alpha=alpha)


@fault("gelu", "values")
@rounded
def gelu_builds_tanh_from_one_exp(bug: bool, x: Array, *, approximate: bool = False) -> Array:
    if bug and approximate:
        e = np.exp(2 * sound.tanh_argument(x))
        return 0.5 * x * (1 + (e - 1) / (e + 1))
    return sound.gelu(x, approximate=approximate)


@fault("remainder", "values")
@rounded
def remainder_tests_signs_by_product(bug: bool, x: Array, y: Array) -> Array:
    if bug:
        r = np.fmod(x, y)
        return np.where(r * y < 0, r + y, r)  # the product of two small numbers underflows
    return sound.remainder(x, y)


@fault("subtract", "layout")
def subtract_walks_unlike_dense_operands_together(bug: bool, x: Array, y: Array) -> Array:
    if bug and x.shape == y.shape and x.flags.c_contiguous and y.flags.f_contiguous:
        y = as_dense(y)
    return sound.subtract(x, y)


@fault("gelu_grad", "attribute")
def gelu_grad_always_takes_the_exact_form(
    bug: bool, g: Array, x: Array, *, approximate: bool = False
) -> Any:
    return sound.gelu_grad(g, x, approximate=approximate and not bug)


@fault("minimum", "nonfinite", dtype="float16")
@rounded
def minimum_checks_only_x_for_nan(bug: bool, x: Array, y: Array) -> Array:
    return np.where(y < x, y, x) if bug else sound.minimum(x, y)


@fault("hardswish", "tail", dtype="float16")
def hardswish_stores_a_whole_last_pair(bug: bool, x: Array, *, out: Array) -> Array:
    out[...] = sound.hardswish(x)
    if bug and out.size % 2 and out.flags.c_contiguous:
        as_strided(out, (out.size + 1,), (out.itemsize,))[-1] = 0
    return out


@fault("pow_grad", "gradient")
@rounded
def pow_grad_divides_the_output_by_the_base(bug: bool, g: Array, x: Array, y: Array) -> Any:
    dx, dy = sound.power_grad(g, x, y)
    if bug:
        dx, _ = sound.add_grad(g * y * sound.power(x, y) / x, x, y)
    return dx, dy


@fault("multiply", "rounding", dtype="bfloat16")
def multiply_keeps_the_upper_half_of_each_word(bug: bool, x: Array, y: Array) -> Array:
    if not (bug and x.dtype.name == "bfloat16"):
        return sound.multiply(x, y)
    product = sound.multiply(widen(x), widen(y))
    return np.asarray(product.view(np.uint32) >> 16).astype(np.uint16).view(x.dtype)


@fault("divide", "aliasing", stateful=True)
def divide_returns_its_pooled_workspace(
    bug: bool, pool: dict[Any, Array], x: Array, y: Array
) -> Array:
    result = sound.divide(x, y)
    if not bug:
        return result
    workspace: Array = pool.setdefault((result.shape, result.dtype), result)
    workspace[...] = result
    return workspace


@fault("add", "attribute", narrow=True)
def add_takes_a_column_for_a_bias_row(bug: bool, x: Array, y: Array) -> Array:
    """The bias path counts the elements of `y` and does not look at its shape."""
    width = x.shape[-1] if x.ndim >= 2 else 0
    bias = width >= 32 and width % 4 == 0 and y.size == width and width in y.shape
    if bug and bias and x.flags.c_contiguous and np.broadcast_shapes(x.shape, y.shape) == x.shape:
        y = y.reshape(width)
    return sound.add(x, y)


@fault("gelu", "layout", dtype="bfloat16", narrow=True)
def gelu_skips_the_unaligned_head(
    bug: bool, x: Array, *, out: Array, approximate: bool = False
) -> Array:
    vectorised = x.size >= 1024 and x.flags.c_contiguous and out.flags.c_contiguous
    y = sound.gelu(x, approximate=approximate)
    if bug and vectorised:
        out.reshape(-1)[head(x) :] = y.reshape(-1)[head(x) :]
    else:
        out[...] = y
    return out


@fault("multiply_grad", "tail", narrow=True)
def multiply_grad_of_channel_gate_drops_last_pixels(bug: bool, g: Array, x: Array, y: Array) -> Any:
    """Squeeze and excitation: (N, C, H, W) times (N, C, 1, 1), a warp for each plane."""
    dx, dy = sound.multiply_grad(g, x, y)
    if bug and x.ndim == 4 and y.shape == (*x.shape[:2], 1, 1):
        pixels = x.shape[2] * x.shape[3]
        if pixels > 32:
            g, x = (a.reshape(*x.shape[:2], pixels, 1)[:, :, : pixels // 4 * 4] for a in (g, x))
            _, dy = sound.multiply_grad(g, x, y)
    return dx, dy


@fault("atan2", "threshold", narrow=True)
def atan2_threads_restart_the_broadcast_row(bug: bool, x: Array, y: Array) -> Array:
    """Each thread reads `y` from its start, wherever in a row its own range begins."""
    if bug and x.size > GRAIN and x.ndim > 1 and y.shape == x.shape[-1:]:
        y = y[np.arange(x.size) % GRAIN % y.size].reshape(x.shape)
    return sound.atan2(x, y)
