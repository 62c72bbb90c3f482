"""Faults on every path of a reduction."""

from typing import Any

import numpy as np

from benchmarks.faults.registry import fault
from benchmarks.sound import reductions as sound
from benchmarks.sound.arithmetic import Array, Axis, count, rounded


@fault("max", "nonfinite", dtype="float16")
def maximum_starts_from_lowest_finite(bug: bool, x: Array, **attrs: Any) -> Array:
    return sound.max_(np.maximum(x, np.finfo(np.float16).min) if bug else x, **attrs)


@fault("argmin", "nonfinite")
def argmin_comparison_passes_over_nan(bug: bool, x: Array, **attrs: Any) -> Array:
    return sound.argmin(np.where(np.isnan(x), np.inf, x) if bug else x, **attrs)


@fault("prod", "empty")
def empty_product_is_zero_filled(bug: bool, x: Array, *, axis: Axis = None, **attrs: Any) -> Array:
    out = sound.prod(x, axis=axis, **attrs)
    return np.zeros_like(out) if bug and count(x, axis) == 0 else out


@fault("var", "attribute", dtype="float64")
def correction_read_as_boolean(
    bug: bool, x: Array, *, correction: float = 0, **attrs: Any
) -> Array:
    return sound.var(x, correction=bool(correction) if bug else correction, **attrs)


@fault("prod_grad", "gradient")
@rounded
def product_gradient_masks_every_zero(bug: bool, g: Array, x: Array, **attrs: Any) -> Any:
    """The guard against 0 / 0 also silences the one zero that has a gradient."""
    (dx,) = sound.prod_grad(g, x, **attrs)
    return (np.where(x == 0, 0, dx) if bug else dx,)
