"""Faults in gelu, elu and hardswish."""

from typing import Any

import numpy as np

from benchmarks.faults.registry import fault
from benchmarks.faults.seen.mistakes import (
    State,
    as_dense,
    chop,
    clobber,
    dense,
    fill,
    head,
    through,
)
from benchmarks.sound import elementwise as sound
from benchmarks.sound.arithmetic import Array, rounded


@fault("gelu", "attribute")
def gelu_ignores_approximate(bug: bool, x: Array, *, approximate: bool) -> Array:
    return sound.gelu(x, approximate=approximate and not bug)


@fault("gelu", "values")
@rounded
def gelu_takes_tanh_from_overflowing_exp(bug: bool, x: Array, *, approximate: bool) -> Array:
    if bug and approximate:
        e = np.exp(2 * sound.tanh_argument(x))
        return x * (e / (e + 1))
    return sound.gelu(x, approximate=approximate)


@fault("gelu", "tail", narrow=True)
def gelu_approximates_in_tail_of_long_arrays(bug: bool, x: Array, *, approximate: bool) -> Array:
    y = sound.gelu(x, approximate=approximate)
    if bug and x.size > 1024:
        body = x.size // 16 * 16
        y.flat[body:] = sound.gelu(x.flat[body:], approximate=True)
    return y


@fault("gelu", "rounding", dtype="float16")
@rounded
def gelu_truncates_to_half(bug: bool, x: Array, *, approximate: bool) -> Array:
    y = sound.gelu(x, approximate=approximate)
    return chop(y, 11) if bug else y


@fault("gelu", "cache", stateful=True)
def gelu_caches_primitive_by_shape_alone(
    bug: bool, state: State, x: Array, *, approximate: bool
) -> Array:
    return sound.gelu(x, approximate=state.setdefault(x.shape, approximate) if bug else approximate)


@fault("gelu_grad", "attribute")
def gelu_grad_is_always_exact(bug: bool, g: Array, x: Array, *, approximate: bool) -> Any:
    return sound.gelu_grad(g, x, approximate=approximate and not bug)


@fault("gelu_grad", "layout", narrow=True)
def gelu_grad_assumes_upstream_is_laid_out_like_input(
    bug: bool, g: Array, x: Array, *, approximate: bool
) -> Any:
    return sound.gelu_grad(as_dense(g) if bug and dense(x) else g, x, approximate=approximate)


@fault("elu", "values")
@rounded
def elu_cancels_near_zero(bug: bool, x: Array, *, alpha: float) -> Array:
    return np.where(x > 0, x, alpha * (np.exp(x) - 1 if bug else np.expm1(x)))


@fault("elu", "nonfinite")
@rounded
def elu_turns_nan_into_zero(bug: bool, x: Array, *, alpha: float) -> Array:
    return np.fmax(x, 0) + alpha * np.expm1(np.fmin(x, 0)) if bug else sound.elu(x, alpha=alpha)


@fault("elu", "attribute")
@rounded
def elu_selects_by_maximum_as_if_alpha_were_at_most_one(
    bug: bool, x: Array, *, alpha: float
) -> Array:
    y = sound.elu(x, alpha=alpha)
    return np.maximum(x, y) if bug else y


@fault("elu", "aliasing", stateful=True)
def elu_reuses_its_output_buffer(bug: bool, state: State, x: Array, *, alpha: float) -> Array:
    y = sound.elu(x, alpha=alpha)
    if bug and state.get("key") == (x.shape, x.dtype):
        return fill(state["buffer"], y)
    state.update(key=(x.shape, x.dtype), buffer=y)
    return y


@fault("elu_grad", "gradient")
@rounded
def elu_grad_adds_one_instead_of_alpha(
    bug: bool, g: Array, x: Array, *, alpha: float, outputs: tuple[Array, ...]
) -> Any:
    if bug:
        return sound.elu_grad_saved(g, x, outputs=outputs, alpha=1.0)
    return sound.elu_grad(g, x, alpha=alpha)


@fault("elu_grad", "values")
@rounded
def elu_grad_masks_overflowing_exp_by_multiplying(
    bug: bool, g: Array, x: Array, *, alpha: float
) -> Any:
    if bug:
        return (g * ((x > 0) + (x <= 0) * np.exp(x) * alpha),)
    return sound.elu_grad(g, x, alpha=alpha)


@fault("hardswish", "values", dtype="float16")
def hardswish_overflows_half_before_dividing(bug: bool, x: Array) -> Array:
    half = x.dtype
    wrong = rounded(lambda x: through(half, x * np.clip(x + 3, 0, 6)) / 6)
    return (wrong if bug else sound.hardswish)(x)


@fault("hardswish", "layout", narrow=True)
def hardswish_copies_misaligned_head_through(bug: bool, x: Array) -> Array:
    y = sound.hardswish(x)
    return fill(y, x, head(x)) if bug and dense(x) and x.size >= 32 else y


@fault("hardswish", "threshold")
def hardswish_lacks_grid_stride_loop(bug: bool, x: Array, *, out: Any) -> Array:
    return fill(out, sound.hardswish(x), 1024 * 256 if bug else None)


@fault("hardswish_grad", "gradient")
@rounded
def hardswish_grad_clamps_the_slope(bug: bool, g: Array, x: Array) -> Any:
    return (g * np.clip(x / 3 + 0.5, 0, 1),) if bug else sound.hardswish_grad(g, x)


@fault("hardswish_grad", "aliasing", narrow=True)
def hardswish_grad_scales_large_upstream_in_place(bug: bool, g: Array, x: Array) -> Any:
    (dx,) = sound.hardswish_grad(g, x)
    if bug and dense(g) and g.size >= 4096:
        clobber(g, dx)
    return (dx,)
