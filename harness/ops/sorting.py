"""Ops that sort."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opharness.cases.draw import Draw, Shape, Tensor
from opharness.cases.invalid import bad_attr, bad_axis
from opharness.cases.shapes import NONFINITE, ORDER, along_axis
from opharness.declare import Op, declare, require
from opharness.dtypes import NUMBERS, Array
from opharness.ops.index import put_back
from opharness.ops.ties import Outputs, among_ties
from opharness.tracing.noise import Step


def _order(x: Array, axis: int, descending: bool) -> Array:
    """NaN is the largest value, and equal values keep their order."""
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


def _any_order(actual: Outputs, reference: Outputs, x: Array, axis: int, **_: Any) -> Outputs:
    """Any indices that lead to the right values and do not repeat."""
    index, values = actual["indices"], reference["out"]
    found = np.take_along_axis(x, np.clip(index, 0, x.shape[axis] - 1), axis)
    right = (
        ((found == values) | ((found != found) & (values != values)))
        & (index >= 0)
        & (index < x.shape[axis])
    )
    distinct = np.diff(np.sort(index, axis), axis=axis).all(axis, keepdims=True)
    return {
        "indices": np.where(right.all(axis, keepdims=True) & distinct, index, reference["indices"])
    }


def _any_tie(
    actual: Outputs, reference: Outputs, g: Array, x: Array, axis: int, **_: Any
) -> Outputs:
    rows = np.moveaxis(x, axis, -1)
    order = np.argsort(rows)
    ranked, new = np.take_along_axis(rows, order, -1), np.ones(rows.shape, bool)
    new[..., 1:] = (ranked[..., 1:] != ranked[..., :-1]) & ~np.isnan(ranked[..., :-1])
    groups = np.empty(rows.shape, np.intp)
    np.put_along_axis(groups, order, new.cumsum().reshape(rows.shape) - 1, -1)
    groups = np.moveaxis(groups, -1, axis)
    return {"x_grad": among_ties(actual["x_grad"], reference["x_grad"], groups, permuted=True)}


def _sorted_noise(step: Step) -> Array:
    (x,), axis = step.inputs, step.attrs["axis"]
    return None if x.error is None else x.spread.max(axis, keepdims=True, initial=0)


def sorting(choose: Callable[[Draw, int], object], **fields: Any) -> Callable[..., Op]:
    def build(d: Draw, shape: Shape, axis: int) -> tuple[Tensor]:
        choose(d, shape[axis])
        return (Tensor(shape, (axis,)),)

    cost = {"cost": lambda before, along, after: 6 * before * along * after}
    return declare(
        along_axis(build, families=ORDER, specials=NONFINITE, effort=200, models=(), **cost),
        outputs=("out", "indices"),
        grad=lambda g, x, out, axis, **_: put_back(g, x, out[1], axis),
        noise=_sorted_noise,
        exact=True,
        dtypes=NUMBERS,
        nearest=_any_order,
        nearest_grad=_any_tie,
        **fields,
    )


@sorting(lambda d, n: d.flag("descending"), invalid=(bad_axis(),))
def sort(x: Array, *, axis: int = -1, descending: bool = False) -> tuple[Array, Array]:
    """NaN is the largest value. Equal values may come in any order."""
    order = _order(x, axis, descending)
    return np.take_along_axis(x, order, axis), order


def _how_many(d: Draw, n: int) -> None:
    d.attr("k", [min(k, n) for k in (1, 2, 5, 33, n // 2, n, 0)])
    d.attr("largest", (True, False))


@sorting(_how_many, invalid=(bad_axis(), bad_attr("k", 99, -1)), tensor_attrs=("k",))
def topk(x: Array, *, k: int, axis: int = -1, largest: bool = True) -> tuple[Array, Array]:
    """The first k of `sort`."""
    require(0 <= k <= x.shape[axis], "k must be between 0 and the axis's length")
    order = _order(x, axis, largest).take(np.arange(k), axis)
    return np.take_along_axis(x, order, axis), order
