"""How sums round: along axes, at indices, and of products."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opharness.dtypes import Array
from opharness.tracing.noise import Noisy, Precision, Step
from opharness.tracing.rounding import total

Axes = tuple[int, ...]


def lanes(x: Array, axes: Axes) -> Array:
    """A view with the given axes last."""
    return x.transpose(*(i for i in range(x.ndim) if i not in axes), *axes)


def _sample(x: Array, axes: Axes, count: int = 16) -> Array:
    """Scattered terms of each sum, sorted along the last axis."""
    extents = [x.shape[axis] for axis in axes]
    spots = (_SCATTER[:count] * math.prod(extents)).astype(np.intp)
    return np.sort(lanes(x, axes)[(..., *np.unravel_index(spots, extents))], axis=-1)


_SCATTER = np.arange(1, 129) * (5**0.5 - 1) / 2 % 1


def drift(terms: Array, axes: Axes, magnitude: Array, u: float) -> Array:
    """The error that grows with n, not its root, when the additions of a sum all round one way.

    That happens to terms that repeat, or differ by much less than an ulp of the total, and to
    terms too small to move the total at all. A sample of each sum tells how common they are.
    """
    n = math.prod(terms.shape[axis] for axis in axes)
    if n <= 64:
        return 0.0
    sample = _sample(terms, axes)
    sample[~np.isfinite(sample)] = 0
    step = np.reshape(magnitude, (*sample.shape[:-1], 1)) * u
    size = np.abs(sample)
    alike = (np.diff(sample) <= step / 8) & (size[..., 1:] > 0)
    each_time = np.minimum((size[..., 1:] * alike).max(-1), step[..., 0] / 4)
    repeated = (alike.sum(-1) / 15) ** 2 * each_time
    if not sample.all():  # among zeros, as behind a mask, the sample may miss a term that repeats
        sizes = np.abs(terms)
        peak = sizes.max(axes, keepdims=True)
        share = (sizes == peak).mean(axes)
        repeated = np.fmax(
            repeated, share**2 * np.fmin(peak.reshape(share.shape), step[..., 0] / 4)
        )
    lost = (size * (size < step)).sum(-1) / 16
    return (n * (repeated + lost)).reshape(np.shape(magnitude))


def creep(size: Array, n: Array, u: float) -> Array:
    """The drift that any long sum may have, from alike terms too few for a sample to show."""
    return size * ((n > 4096) * n * (u / 32))


def repeating(precision: Precision, n: Array, magnitude: Array) -> Array:
    """For sums with a broadcast input, an error whose allowance is that of the worst order.

    Their terms repeat in patterns of every kind. Such a case is there for its strides, and a wrong
    stride makes far larger errors.
    """
    return magnitude * (n * precision.u / 8) if precision.broadcast else 0.0


def carried(x: Noisy, add: Callable[[Array], Array]) -> Array:
    """The error that a sum inherits from its terms.

    Errors of the accumulator's size simply add up. Those of a narrower dtype would then drown a
    long sum, so they add as independent errors, plus one relative error that all terms share.
    """
    if x.error is None:
        return None
    error = x.spread
    if x.precision.storage.roundoff <= x.precision.u:
        return add(error)
    return np.sqrt(add(error * error)) + np.abs(add(np.copysign(error, x.value)))


def _largest_prefix(terms: Array, axes: Axes) -> Array:
    """The size of a sum on its way, if its positive terms come before its negative ones."""
    first = min(axis for axis in axes if terms.shape[axis] > 1)
    if others := tuple(axis for axis in axes if axis != first):
        terms = np.add.reduce(terms, others, keepdims=True)
    n = terms.shape[first]
    blocks = np.add.reduceat(terms, np.arange(0, n, -(-n // 16)), first)
    return np.abs(np.cumsum(blocks, first)).max(first, keepdims=True)


def _run_length(terms: Array, axes: Axes) -> int:
    """How often a broadcast repeats each term of a sum. Equal terms round the same way."""
    turned = (terms.swapaxes(axis, 0) for axis in axes)
    return math.prod(len(x) for x in turned if (x[0] == x[-1]).all())


def summed(x: Noisy, axes: Axes, *, integers_exact: bool) -> Array:
    """The error of a sum over some axes, in any order of addition, with those axes kept."""

    def add(terms: Array) -> Array:
        return np.add.reduce(terms, axis=axes, keepdims=True)

    terms, n = x.value, math.prod(x.value.shape[axis] for axis in axes)
    if n <= 1 or terms.dtype != np.float64:
        return carried(x, add)
    if axes not in x.sums:
        x.sums[axes] = _addition_error(terms, axes, n, x.precision)
    own, most = x.sums[axes]
    if integers_exact and x.error is None and _may_be_whole(terms, axes):
        whole = np.logical_and.reduce(terms == np.rint(terms), axis=axes, keepdims=True)
        own = np.where(whole & (most * x.precision.u < 1), 0.0, own)
    if x.error is not None and n > 16 and x.precision.storage.roundoff > x.precision.u:
        # Equal terms were stored with equal errors, which those of the other sign need not cancel.
        sample = _sample(terms, axes)
        equal = ((np.diff(sample) == 0) & (sample[..., 1:] != 0)).mean(-1).reshape(own.shape)
        own = own + add(x.spread) * equal**2 / 2
    return total(own, carried(x, add))


def _addition_error(terms: Array, axes: Axes, n: int, precision: Precision) -> tuple[Array, Array]:
    """What the n additions of each sum lose, and a bound on the sum of its terms' sizes."""
    if precision.given and n > 64:
        size = _largest_prefix(terms, axes)
    else:
        size = np.abs(np.add.reduce(terms, axes, keepdims=True))
    every = list(range(terms.ndim))
    squares = np.einsum(terms, every, terms, every, [i for i in every if i not in axes])
    norm = np.sqrt(squares).reshape(size.shape)
    runs = _run_length(terms, axes) if precision.given and len(axes) > 1 else 1
    most, u = norm * math.sqrt(n), precision.u
    walk = (size + norm) * (math.sqrt(n * max(runs / 16, 1)) * u)
    slide = drift(terms, axes, most, u)
    if n > 2048:
        slide = np.fmax(slide, _few_values(terms, axes).reshape(size.shape) * most * (n * u / 8))
    return walk + slide + creep(size, n, u) + repeating(precision, n, most), most


def _few_values(terms: Array, axes: Axes) -> Array:
    """For sums that go round k values, `1 / sqrt(k)`: each value rounds in a way of its own.

    Where one value stands out among many, its share.
    """
    sample = _sample(terms, axes, 128)
    repeated, common = (
        ((sample[..., lag:] == sample[..., :-lag]) & (sample[..., lag:] != 0)).mean(-1)
        for lag in (1, 16)
    )
    distinct = 1 + np.count_nonzero(np.diff(sample), axis=-1)
    return np.asarray(np.maximum(repeated / np.sqrt(distinct), common))


def _may_be_whole(terms: Array, axes: Axes) -> bool:
    """Whether the first term of any sum is a whole number."""
    first = lanes(terms, axes)[(..., *[0] * len(axes))]
    return bool((first == np.rint(first)).any())


def scattered(x: Noisy, add: Callable[[Array], Array]) -> Array:
    """The error of sums of any lengths, made by the linear function `add` with weights of 1."""
    terms, u = x.value, x.precision.u
    count = add(np.ones(terms.shape))
    norm, root = np.sqrt(add(terms * terms)), np.sqrt(count)
    size = np.abs(add(terms))
    long = x.precision.given and count.max(initial=0) > 8192  # the terms may be sorted
    own = ((np.fmax(size, add(np.abs(terms)) / 8) if long else size) + norm) * root * u
    if count.max(initial=0) > 64:
        alike = np.maximum(_repeats(terms) ** 2, _all_alike(size, norm * root))
        in_runs = (terms == np.roll(terms, 1, -1)) & (terms != 0)  # only some lanes may be constant
        alike = np.fmax(alike, (add(in_runs.astype(np.float64)) / count) ** 2)
        if x.precision.given:  # the terms may go round a few values
            alike = np.fmax(alike, size / (norm * root) / 2)
        own = own + (count > 64) * count * root * norm * (u / 4 * alike)
    own = own + creep(size, count, u) + repeating(x.precision, count, norm * root)
    whole = x.error is None and _whole(terms)
    return total(
        np.where((count <= 1) | (whole & (norm * root * u < 1)), 0.0, own), carried(x, add)
    )


def _all_alike(size: Array, most: Array) -> Array:
    """Whether a sum has the largest size that its norm allows: then its terms are near-equal."""
    return size > 0.99 * most


def _whole(x: Array) -> bool:
    return bool((x.flat[:8] % 1 == 0).all() and (x == np.rint(x)).all())


def _repeats(x: Array) -> float:
    """The share of a tensor's values that repeat, from a sample."""
    if x.size == 0:
        return 0.0
    sample = _sample(x.reshape(1) if x.ndim == 0 else x, tuple(range(max(x.ndim, 1))))
    return float(np.mean((np.diff(sample) <= np.abs(sample[1:]) * 2.0**-12) & (sample[1:] != 0)))


def _operand_error(x: Noisy, precision: Precision) -> Array:
    """A factor's error once the place has cut it to the precision that it multiplies in."""
    arithmetic, error = precision.arithmetic, x.error
    if arithmetic.operand_bits and 2.0**-arithmetic.operand_bits > precision.storage.roundoff:
        error = total(error, np.abs(x.value) * 2.0**-arithmetic.operand_bits)
    if arithmetic.quantised_bits:
        peak = np.abs(x.value).max(initial=0)
        error = total(error, (x.value != 0) * (peak * 2.0**-arithmetic.quantised_bits))
    return error


def _cut_alike(x: Array, spread: Array, times: Any, other: Array, precision: Precision) -> Array:
    """Equal factors are cut by equal amounts, which add up in full and not as a root."""
    bits = precision.arithmetic.operand_bits
    if precision.arithmetic.quantised_bits or not bits:
        # The amounts depend on the kernel's exact scale, so the allowance covers the worst case.
        return times(spread, np.abs(other)) / 3
    fraction, exponent = np.frexp(x)
    lost = np.ldexp(np.rint(fraction * 2.0**bits), exponent - bits) - x
    return np.abs(times(np.nan_to_num(lost), other))


def _finite_squares(x: Array) -> Array:
    squares = np.asarray(x * x)
    np.copyto(squares, 0, where=~np.isfinite(squares))
    return squares


def products(
    step: Step,
    product: Callable[[Array, Array], Array],
    n: int,
    out: Any,
    *,
    integers_exact: bool = True,
) -> Array:
    """The error of `out`, sums of n products of the first two inputs, such as a matmul."""
    x, y = step.inputs[:2]
    if out.dtype != np.float64:
        return None
    u, root = step.u, math.sqrt(n)
    norm = np.sqrt(product(_finite_squares(x.value), _finite_squares(y.value)))
    size, alike = np.abs(out), 0.0
    if n > 64:
        shares = _repeats(x.value), _repeats(y.value)
        repeats = math.prod(shares) ** 2
        alike = np.maximum(repeats, _all_alike(size, norm * root))
        if step.precision.given and n > 8192:  # the terms may be sorted, or go round a few values
            size = np.fmax(size, product(np.abs(x.value), np.abs(y.value)) / 8)
            alike = np.maximum(alike, math.sqrt(repeats))
        # Where one factor has few values, some lanes of the other may be constant.
        if step.precision.own or (n > 1024 and max(shares) > 0.5):
            alike = np.fmax(alike, (size / (norm * root)) ** 2)
    error = (size + norm * (1 + alike * (n / 4))) * (root * u)
    if step.precision.broadcast or n > 4096:
        error += creep(size, n, u) + repeating(step.precision, n, norm * root)
    x_error, y_error = _operand_error(x, step.precision), _operand_error(y, step.precision)
    if (
        integers_exact
        and x_error is None
        and y_error is None
        and _whole(x.value)
        and _whole(y.value)
    ):
        return np.where(norm * root * u < 1, 0.0, error)

    def inherited(factor: Noisy, factor_error: Array, times: Any, other: Array) -> Array:
        spread = np.broadcast_to(factor_error, factor.shape)
        narrow = step.precision.storage.roundoff > u or factor_error is not factor.error
        if not narrow:
            return times(spread, np.abs(other))
        independent = np.sqrt(times(spread * spread, other * other))
        error = independent + np.abs(times(np.copysign(spread, factor.value), other))
        if factor_error is factor.error:
            return error
        return np.maximum(error, _cut_alike(factor.value, spread, times, other, step.precision))

    if x_error is not None:
        error = error + inherited(x, x_error, product, y.value)
    if y_error is not None:
        error = error + inherited(y, y_error, lambda a, b: product(b, a), x.value)
    return error
