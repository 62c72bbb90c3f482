"""ONNX's Resize: `interpolate` where that is the same thing, otherwise weighted gathers."""

import math
from typing import Any

import numpy as np

from opharness import ops
from opharness.declare import Function
from opharness.dtypes import Array
from opharness.models.compose import Rules, in_floats, known, supported

rule = Rules()
_SPOTS: dict[str, Function] = {  # of output i, from the old length n, the new one m, and the scale
    "asymmetric": lambda i, n, m, s: i / s,
    "half_pixel": lambda i, n, m, s: (i + 0.5) / s - 0.5,
    "half_pixel_symmetric": lambda i, n, m, s: (i + 0.5 - m / 2) / s + (n - 1) / 2,
    "pytorch_half_pixel": lambda i, n, m, s: (i + 0.5) / s - 0.5 if m > 1 else 0.0 * i,
    "tf_half_pixel_for_nn": lambda i, n, m, s: (i + 0.5) / s,
    "align_corners": lambda i, n, m, s: i * (n - 1) / max(m - 1, 1),
}
_ROUNDED: dict[str, Function] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda spots: np.ceil(spots - 0.5),
    "round_prefer_ceil": lambda spots: np.floor(spots + 0.5),
}


def _weights(distance: Array, mode: str, a: float) -> Array:
    d = np.abs(distance)
    if mode == "linear":
        return np.maximum(1 - d, 0)
    return np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (d - 1) * (d - 2) ** 2 * (d < 2))


def _blended(x: Array, axis: int, taps: Array, weights: Array) -> Array:
    weights = weights / weights.sum(1, keepdims=True)
    values = ops.gather(x, taps.clip(0, x.shape[axis] - 1), axis=axis)
    weights = weights.reshape(*taps.shape, *(1,) * (x.ndim - axis - 1))
    return ops.sum(values * weights, axis=axis + 1)


def _targets(x: Array, axes: Any, scales: Any, sizes: Any, policy: str) -> dict[int, Any]:
    """The new length and the scale of each axis that changes."""
    lengths = [x.shape[axis] for axis in axes]
    if not sizes:
        sizes = [math.floor(np.float32(n) * np.float32(s)) for n, s in zip(lengths, scales)]
    else:
        scales = [m / n for m, n in zip(sizes, lengths)]
        if policy != "stretch":
            scales = [{"not_larger": min, "not_smaller": max}[policy](scales)] * len(axes)
            sizes = [math.floor(n * scales[0] + 0.5) for n in lengths]
    return {a % x.ndim: (m, s) for a, m, s in zip(axes, sizes, scales, strict=True) if s != 1}


@rule("Resize")
def _resize(
    x: Array,
    roi: Array = None,
    scales: Array = None,
    sizes: Array = None,
    *,
    opset: int,
    mode: str = "nearest",
    axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    keep_aspect_ratio_policy: str = "stretch",
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> Array:
    if opset < 11:  # the second input is then the scales
        return _upsample(x, roi, mode)
    grid = coordinate_transformation_mode
    supported(grid in _SPOTS, grid)
    axes = axes or range(x.ndim)
    targets = _targets(x, axes, known(scales), known(sizes), keep_aspect_ratio_policy)
    whole = all(
        a > 1 and m > 1 and math.isclose(m, x.shape[a] * s) for a, (m, s) in targets.items()
    )
    if mode == "nearest":
        ours = (grid, nearest_mode) == ("asymmetric", "floor")
    else:
        centred = ("half_pixel", "pytorch_half_pixel", "align_corners")
        ours = mode == "linear" and grid in centred and not antialias
    if ours and whole and 3 <= x.ndim <= 5:
        size = tuple(targets.get(a, [x.shape[a]])[0] for a in range(2, x.ndim))
        corners = grid == "align_corners"
        return in_floats(ops.interpolate, x, size=size, mode=mode, align_corners=corners)
    for axis, (m, scale) in targets.items():
        n = x.shape[axis]
        spots = _SPOTS[grid](np.arange(m), n, m, scale)
        if mode == "nearest":
            nearest = _ROUNDED[nearest_mode](spots).clip(0, n - 1).astype(np.int64)
            x = ops.gather(x, nearest, axis=axis)
            continue
        narrowing = min(scale, 1) if antialias else 1
        reach = math.ceil({"linear": 1, "cubic": 2}[mode] / narrowing)
        taps = np.floor(spots).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
        weights = _weights((taps - spots[:, None]) * narrowing, mode, cubic_coeff_a)
        if exclude_outside:
            weights *= (taps >= 0) & (taps < n)
        x = in_floats(_blended, x, axis=axis, taps=taps, weights=weights)
    return x


@rule("Upsample")
def _upsample(x: Array, scales: Array, mode: str = "nearest") -> Array:
    old = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return _resize(x, None, scales, opset=11, mode=mode, **old)
