"""Where several answers are valid: the one nearest to what a kernel gave.

These are `nearest` functions. Each takes the actual and the reference outputs, by label, then the
op's inputs and attributes. Its answer is then held to the usual tolerance.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opharness import ops
from opharness.dtypes import Array
from opharness.tracing.vjp import gradient_of

Outputs = dict[str, Array]
Nearest = Callable[..., Outputs]


def closest(actual: Array, candidates: list[Array]) -> Array:
    """The one candidate that most elements agree with: a kernel must not mix conventions."""
    return max(candidates, key=lambda c: np.isclose(actual, c, 0.02, 0, equal_nan=True).sum())


def limit_or_nan(actual: Outputs, reference: Outputs, x: Array, **_: Any) -> Outputs:
    """At -inf, `x * gate(x)` is NaN as written and 0 in the limit."""
    options = [np.where(x == -np.inf, value, reference["out"]) for value in (0.0, np.nan)]
    return {"out": closest(actual["out"], options)}


def subgradient(name: str) -> Nearest:
    """For an elementwise op: any slope between the two at a kink, and one convention at NaN."""

    def nearest(actual: Outputs, reference: Outputs, g: Array, x: Array, **attrs: Any) -> Outputs:
        def at(point: Array) -> Array:
            return gradient_of(getattr(ops, name)).reference(g, point, **attrs)[0]

        got, usual = actual["x_grad"], reference["x_grad"]
        step = np.abs(x) * 2.0**-22 + 1e-300
        left, right = at(x - step), at(x + step)
        low, high = np.min([left, right, usual], 0), np.max([left, right, usual], 0)
        kink = (high - low > np.abs(g) / 1000) & ~np.isnan(got)
        valid = np.where(kink, np.clip(got, low, high), usual)
        if (unknown := np.isnan(x)).any():
            sides = [at(np.full(x.shape, point)) for point in (-1e9, -1e-300, 0, 1e-300, 1e9)]
            options = [side[unknown] for side in (usual, *sides, g * 0, g * np.nan)]
            valid[unknown] = closest(got[unknown], options)
        return {"x_grad": valid}

    return nearest


def summed_to(shape: tuple[int, ...], terms: Array) -> Array:
    padded = (1,) * (terms.ndim - len(shape)) + shape
    return terms.sum(tuple(i for i, n in enumerate(padded) if n == 1)).reshape(shape)


def shared_by_two(wins: Callable[[Array, Array], Array]) -> Nearest:
    """For `maximum` and `minimum`: at a tie the two inputs share the gradient in any ratio."""

    def nearest(actual: Outputs, reference: Outputs, g: Array, x: Array, y: Array) -> Outputs:
        tie, valid = np.broadcast_to(x == y, g.shape), {}
        sides = {"x_grad": (x, y, "y_grad"), "y_grad": (y, x, "x_grad")}
        lead = next((label for label, side in sides.items() if side[0].shape == g.shape), None)
        for label, (own, other, _) in sides.items():
            got, sure = actual[label], np.where(wins(own, other), g, 0.0)
            low, high = np.minimum(g, 0) * tie, np.maximum(g, 0) * tie
            if lead is None:
                least, most = (summed_to(own.shape, sure + limit) for limit in (low, high))
                valid[label] = np.clip(np.nan_to_num(got), least, most)
            else:
                share = np.clip(np.nan_to_num(actual[lead]), low, high)
                valid[label] = summed_to(
                    own.shape, sure + (share if label == lead else g * tie - share)
                )
            valid[label] = _at_nan(got, np.array(valid[label]), g, own, other)
        return valid

    return nearest


def _at_nan(got: Array, valid: Array, g: Array, own: Array, other: Array) -> Array:
    """One convention for each way of being unordered; a sum over such elements is free."""
    if own.shape != g.shape:
        touched = summed_to(own.shape, np.broadcast_to(np.isnan(own + other * 0), g.shape)) > 0
        return np.where(touched, got, valid)
    for pair in ((True, False), (False, True), (True, True)):
        if (spots := (np.isnan(own) == pair[0]) & (np.isnan(other) == pair[1])).any():
            valid[spots] = closest(got[spots], [g[spots] * share for share in (0, 0.5, 1, np.nan)])
    return valid


def among_ties(
    got: Array,
    reference: Array,
    groups: Array,
    limits: tuple[Array, Array] | None = None,
    *,
    permuted: bool = False,
) -> Array:
    """For an op that selects values: tied ones may share their gradient in any way.

    `groups` has a number for each element, the same for those that tie, or -1. What they get
    together is fixed. `limits` bound what each may get; by default, all of it or, if they can only
    be `permuted`, what another of them gets.
    """
    spots = groups >= 0
    group = groups[spots]

    def together(values: Array) -> Array:
        return np.bincount(group, values)[group]

    due = reference[spots]
    if limits:
        low, high = (limit[spots] for limit in limits)
    elif permuted:
        low, high = np.full((2, groups.size), [[np.inf], [-np.inf]])
        np.minimum.at(low, group, due)
        np.maximum.at(high, group, due)
        low, high = low[group], high[group]
    else:
        low, high = together(np.minimum(due, 0)), together(np.maximum(due, 0))
    slack = (high - low) * (1e-13 + np.bincount(group)[group] * 2.0**-51)  # our own rounding
    taken = np.clip(np.nan_to_num(got[spots]), low - slack, high + slack)
    missing = together(due) - together(taken)
    missing[np.abs(missing) <= together((high - low) * 1e-13) + slack] = 0
    weight = np.where(together(np.abs(taken)) > 0, np.abs(taken), 1.0)
    valid = np.array(reference)
    shared = taken + missing * weight / together(weight)
    # What is missing is rounding only if handing it out leaves each near its limits.
    astray = np.abs(shared - np.clip(shared, low, high)) > np.maximum(-low, high) / 16
    valid[spots] = np.where(together(astray) > 0, due, shared)
    return valid
