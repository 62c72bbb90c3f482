"""Reductions, scans and the softmax family."""

import math
from typing import Any

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from opharness.devices.array_kernels.table import KERNELS, Array, Kernel, Xp, check, kernel


def _as_rows(x: Array, axis: Any) -> tuple[Array, list[int], tuple[int, ...]]:
    """x as a matrix with one reduction in each row, the order of its axes, and the reduced ones."""
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    order = [i for i in range(x.ndim) if i not in axes] + sorted(axes)
    lengths = [x.shape[i] for i in order]
    cut = x.ndim - len(axes)
    rows = x.transpose(order).reshape(math.prod(lengths[:cut]), math.prod(lengths[cut:]))
    return rows, order, axes


def reduction(name: str, forward: Kernel, slopes: Kernel | None = None) -> None:
    """`forward(xp, rows)` gives a value for each row, and `slopes(xp, rows)` its derivatives."""

    def run(xp: Xp, x: Array, axis: Any, keepdims: bool, **attrs: Any) -> Array:
        rows, _, axes = _as_rows(x, axis)
        shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i not in axes]
        return forward(xp, rows, **attrs).reshape(shape)

    def backward(xp: Xp, g: Array, x: Array, axis: Any, keepdims: bool, **attrs: Any) -> Array:
        assert slopes is not None
        rows, order, _ = _as_rows(x, axis)
        dx = g.reshape(len(rows), 1) * slopes(xp, rows, **attrs) if x.size else rows
        inverse = [order.index(i) for i in range(x.ndim)]
        return dx.reshape([x.shape[i] for i in order]).transpose(inverse)

    KERNELS[name] = run
    if slopes:
        KERNELS[f"{name}_grad"] = backward


def _others_product(xp: Xp, rows: Array) -> Array:
    one = xp.ones_like(rows[:, :1])
    before = xp.cumprod(xp.concatenate([one, rows[:, :-1]], 1), 1)
    return before * xp.cumprod(xp.concatenate([one, rows[:, :0:-1]], 1), 1)[:, ::-1]


def _extreme(name: str, rows: Array) -> Array:
    check(rows.shape[1], f"there is no {name} of nothing")  # CuPy allows it if there are no rows
    return getattr(rows, name)(1)


def _first(name: str) -> Kernel:
    """The first position of the extreme value, or of NaN."""
    return lambda xp, rows: ((rows == _extreme(name, rows)[:, None]) | (rows != rows)).argmax(1)


def _winner(name: str) -> Kernel:
    return lambda xp, rows: xp.arange(rows.shape[1]) == _first(name)(xp, rows)[:, None]


def _lowered(xp: Xp, x: Array, axis: int) -> tuple[Array, Array]:
    """x less its peak, and that peak. An infinite one, or that of an empty axis, counts as 0."""
    peak = x.max(axis, keepdims=True) if x.shape[axis] else x.sum(axis, keepdims=True)
    peak = xp.where(xp.isinf(peak), 0, peak)
    return x - peak, peak


def _logsumexp(xp: Xp, rows: Array) -> Array:
    z, peak = _lowered(xp, rows, 1)
    return xp.log(xp.exp(z).sum(1)) + peak[:, 0]


def _centred(rows: Array) -> Array:
    return rows - rows.sum(1, keepdims=True) / max(rows.shape[1], 1)


@kernel("softmax")
def softmax(xp: Xp, x: Array, axis: int) -> Array:
    e = xp.exp(_lowered(xp, x, axis)[0])
    return e / e.sum(axis, keepdims=True)


reduction("sum", lambda xp, rows: rows.sum(1), lambda xp, rows: xp.ones_like(rows))
reduction(
    "mean",
    lambda xp, rows: rows.sum(1) / rows.shape[1],
    lambda xp, rows: xp.ones_like(rows) / rows.shape[1],
)
reduction("prod", lambda xp, rows: rows.prod(1), _others_product)
reduction("max", lambda xp, rows: _extreme("max", rows), _winner("max"))
reduction("min", lambda xp, rows: _extreme("min", rows), _winner("min"))
reduction("argmax", _first("max"))
reduction("argmin", _first("min"))
reduction("any", lambda xp, rows: rows.any(1))
reduction("all", lambda xp, rows: rows.all(1))
reduction("logsumexp", _logsumexp, lambda xp, rows: softmax(xp, rows, 1))
reduction(
    "var",
    lambda xp, rows, correction: (
        xp.square(_centred(rows)).sum(1) / max(rows.shape[1] - correction, 0)
    ),
    lambda xp, rows, correction: 2 * _centred(rows) / max(rows.shape[1] - correction, 0),
)


@kernel("cumsum")
def cumsum(xp: Xp, x: Array, axis: int) -> Array:
    return xp.cumsum(x, normalize_axis_index(axis, x.ndim))


@kernel("cumsum_grad")
def cumsum_grad(xp: Xp, g: Array, x: Array, axis: int) -> Array:
    return xp.flip(xp.cumsum(xp.flip(g, axis), axis), axis)


@kernel("softmax_grad")
def softmax_grad(xp: Xp, g: Array, x: Array, axis: int) -> Array:
    y = softmax(xp, x, axis)
    return y * (g - (g * y).sum(axis, keepdims=True))


@kernel("log_softmax")
def log_softmax(xp: Xp, x: Array, axis: int) -> Array:
    z = _lowered(xp, x, axis)[0]
    return z - xp.log(xp.exp(z).sum(axis, keepdims=True))


@kernel("log_softmax_grad")
def log_softmax_grad(xp: Xp, g: Array, x: Array, axis: int) -> Array:
    return g - softmax(xp, x, axis) * g.sum(axis, keepdims=True)
