"""Statistical tests for random ops.

Each rejects a right generator with probability below `ALPHA`, by a bound that holds at every
sample size. An op uses at most four, on at most three calls of a case: below 1e-9 for the case.
"""

import math
from collections.abc import Callable

import numpy as np

from opharness.dtypes import Array

ALPHA = 8e-11
_SURPRISE = math.log(2 / ALPHA)


def wrong_rate(hits: Array, p: float) -> str | None:
    """Chernoff's bound on the share of independent events of probability p."""
    if not hits.size:
        return None
    share = hits.mean()
    pairs = ((share, p), (1 - share, 1 - p))
    divergence = sum(a * math.log(a / b) if b else math.inf for a, b in pairs if a)
    if hits.size * divergence > _SURPRISE:
        return f"the rate is {share:.4g} over {hits.size} elements, and should be {p:.4g}"
    return None


def wrong_distribution(
    x: Array, cdf: Callable[[Array], Array], slack: Callable[[Array], Array]
) -> str | None:
    """The Dvoretzky-Kiefer-Wolfowitz bound, for values that rounding has moved by up to `slack`."""
    if not (n := x.size):
        return None
    x = np.sort(x, axis=None)
    below = np.arange(n) / n
    gap = max((below + 1 / n - cdf(x + slack(x))).max(), (cdf(x - slack(x)) - below).max())
    if gap > (limit := math.sqrt(_SURPRISE / (2 * n))):
        return f"the distribution of {n} values is off by {gap:.3g} (limit {limit:.3g})"
    return None


def wrong_spread(z: Array, slack: float) -> str | None:
    """The Laurent-Massart bound on the RMS of standard normal values, moved by up to `slack`."""
    if not z.size:
        return None
    t = _SURPRISE / z.size
    low, high = math.sqrt(max(1 - 2 * math.sqrt(t), 0)), math.sqrt(1 + 2 * math.sqrt(t) + 2 * t)
    if not low - slack <= (rms := math.sqrt(np.mean(z * z))) <= high + slack:
        return f"the spread of {z.size} values is {rms:.4g} times what it should be"
    return None


def outlier(z: Array, slack: float) -> str | None:
    """The union bound on the largest of standard normal values, moved by up to `slack`."""
    if z.size and (far := np.abs(z).max()) > math.sqrt(2 * (_SURPRISE + math.log(z.size))) + slack:
        return f"one of {z.size} values lies {far:.3g} standard deviations from the mean"
    return None


def repeats(hits: Array, p: float, slack: float = 0) -> str | None:
    """Azuma's bound on the correlation of events with themselves, at every distance.

    `slack` is how far rounding may have moved their probability from p.
    """
    n = hits.size
    if n < 64:
        return None
    length = 1 << (2 * n - 1).bit_length()
    spectrum = np.fft.rfft(hits.ravel() - p, length)
    sums = np.fft.irfft(spectrum * spectrum.conj(), length)[1:n]
    pairs = np.arange(n - 1, 0, -1)
    limit = max(p, 1 - p) * (np.sqrt(pairs * (_SURPRISE + math.log(n)) / 2) + pairs * slack)
    lag = int((np.abs(sums) / limit).argmax())
    if abs(sums[lag]) > limit[lag]:
        return f"the draw repeats itself: elements {lag + 1} apart are correlated"
    return None
