"""Faults in the gradients of reductions."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.faults.registry import fault
from benchmarks.faults.seen.mistakes import as_dense, extents, without_tail
from benchmarks.sound import reductions as sound
from benchmarks.sound.arithmetic import Array, Axis, blocks, count, pairwise, rounded, two_pass


@fault("sum_grad", "attribute")
def sum_grad_tiles_upstream_whatever_the_axis(bug: bool, g: Array, x: Array, **attrs: Any) -> Any:
    if bug and not attrs["keepdims"]:
        return (np.resize(g, x.shape),)
    return sound.sum_grad(g, x, **attrs)


@fault("sum_grad", "layout")
def sum_grad_ignores_strides_of_upstream(bug: bool, g: Array, x: Array, **attrs: Any) -> Any:
    return sound.sum_grad(as_dense(g) if bug else g, x, **attrs)


@fault("mean_grad", "attribute", narrow=True)
@rounded
def mean_grad_divides_by_first_listed_axis(
    bug: bool, g: Array, x: Array, *, axis: Axis, keepdims: bool
) -> Any:
    n = count(x, axis[0] if bug and isinstance(axis, tuple) else axis)
    return (sound.sum_grad(g, x, axis=axis, keepdims=keepdims)[0] / n,)


@fault("mean_grad", "threshold", dtype="float16")
@rounded
def mean_grad_overflows_count_in_half(bug: bool, g: Array, x: Array, **attrs: Any) -> Any:
    n = count(x, attrs["axis"])
    return (sound.sum_grad(g, x, **attrs)[0] / (np.float16(n) if bug else n),)


@fault("prod_grad", "gradient")
def prod_grad_divides_product_by_element(bug: bool, g: Array, x: Array, **attrs: Any) -> Any:
    wrong = sound.reduction_grad(lambda t: t.prod(-1, keepdims=True) / t)
    return (wrong if bug else sound.prod_grad)(g, x, **attrs)


@fault("prod_grad", "gradient")
@rounded
def prod_grad_assumes_at_most_one_zero(bug: bool, g: Array, x: Array, **attrs: Any) -> Any:
    (dx,) = sound.prod_grad(g, x, **attrs)
    if bug:
        dx = np.where(x == 0, sound.prod_grad(g, np.where(x == 0, 1, x), **attrs)[0], dx)
    return (dx,)


@fault("max_grad", "gradient")
def max_grad_gives_every_tie_the_whole(bug: bool, g: Array, x: Array, **attrs: Any) -> Any:
    wrong = sound.reduction_grad(lambda t: t == t.max(-1, keepdims=True))
    return (wrong if bug else sound.max_grad)(g, x, **attrs)


@fault("max_grad", "empty")
def max_grad_scatters_into_dirty_memory(
    bug: bool, g: Array, x: Array, *, out: Any, **attrs: Any
) -> Any:
    (dx,) = sound.max_grad(g, x, ties="first", **attrs)
    np.copyto(out[0], dx, where=dx != 0 if bug else True)
    return out


@fault("min_grad", "values")
@rounded
def min_grad_finds_minimum_with_a_tolerance(bug: bool, g: Array, x: Array, **attrs: Any) -> Any:
    low = sound.min_(x, axis=attrs["axis"], keepdims=True)
    return sound.min_grad(g, np.where(bug & (x - low < 1e-6), low, x), **attrs)


@fault("min_grad", "gradient", narrow=True)
def min_grad_counts_ties_per_block(bug: bool, g: Array, x: Array, **attrs: Any) -> Any:
    def slope(t: Array) -> Any:
        hit = t == t.min(-1, keepdims=True)
        ties = np.repeat(blocks(hit, 256).sum(-1), 256, axis=-1)[..., : t.shape[-1]]
        return hit / np.maximum(ties, 1)

    split = count(x, attrs["axis"]) > 256
    return (sound.reduction_grad(slope) if bug and split else sound.min_grad)(g, x, **attrs)


@fault("logsumexp_grad", "values")
def logsumexp_grad_does_not_shift(bug: bool, g: Array, x: Array, **attrs: Any) -> Any:
    wrong = sound.reduction_grad(lambda t: np.exp(t) / pairwise(np.exp(t))[..., None])
    return (wrong if bug else sound.logsumexp_grad)(g, x, **attrs)


@fault("var_grad", "attribute")
def var_grad_ignores_correction(
    bug: bool, g: Array, x: Array, *, correction: float, **attrs: Any
) -> Any:
    return sound.var_grad(g, x, correction=0 if bug else correction, **attrs)


@fault("var_grad", "tail", narrow=True)
def var_grad_mean_skips_tail_of_many_short_rows(bug: bool, g: Array, x: Array, **attrs: Any) -> Any:
    before, n, _ = extents(x, attrs["axis"])
    total = without_tail(4) if bug and before >= 256 and 4 < n <= 32 else pairwise
    return sound.var_grad(g, x, moments=partial(two_pass, total=total), **attrs)
