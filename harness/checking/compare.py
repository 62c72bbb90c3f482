"""One output against its target: each element, their RMS, and their bias."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from opharness.checking.expect import Target
from opharness.dtypes import FORMATS, Array, widen
from opharness.tolerance import TABLE, Tolerance

RMS_SHARE = 0.375
"""The RMS error may use this share of the noise term, which is sized for the worst element."""
RMS_SAMPLES = 256


@dataclass(frozen=True)
class Bias:
    """Sums of signed errors in ulps, which add up over cases."""

    outward: float = 0.0
    upward: float = 0.0
    scale: float = 0.0
    """The allowance in force, relative to the table's."""
    count: float = 0.0
    shared: float = 0.0
    """The square of each case's noise: all its elements may share an intermediate's rounding."""

    def __add__(self, other: "Bias") -> "Bias":
        return Bias(*(a + b for a, b in zip(vars(self).values(), vars(other).values())))

    def verdict(self) -> str | None:
        """What is wrong, if the errors lean one way."""
        if self.count < 16:
            return None
        limit = 0.2 + 1.5 / math.sqrt(self.count) + 2 * math.sqrt(self.shared) / self.count
        limit *= max(self.scale / self.count, 1)
        words = ((self.outward, "toward zero", "away from zero"), (self.upward, "down", "up"))
        total, negative, positive = max(words, key=lambda row: abs(row[0]))
        if abs(total) / self.count <= limit:
            return None
        return (
            f"errors are biased {negative if total < 0 else positive} by"
            f" {abs(total) / self.count:.2f} ulp on average over {self.count:.0f} independent"
            f" elements (limit {limit:.2f}); rounding to nearest has no bias, truncation has 0.5"
        )


class Bound:
    """The values that pass as one output. Use it with floating-point warnings off."""

    def __init__(self, target: Target, tolerance: Tolerance) -> None:
        self.target, self.tolerance = target, tolerance
        self.limits = FORMATS.get(target.dtype)
        self.strict = not (tolerance.atol or tolerance.rtol or tolerance.ntol)
        value = target.value
        self.reference = widen(value.astype(target.dtype)) if target.exact or self.strict else value

    def _allowed(
        self, tolerance: Tolerance, reference: Array, error: Array, share: float = 1
    ) -> Array:
        ntol = tolerance.ntol * share
        final = self.limits.roundoff if self.limits else 0
        allowed = np.abs(reference, dtype=np.float64)
        allowed *= tolerance.rtol + ntol * final
        allowed += tolerance.atol
        if error is not None and ntol:
            allowed += ntol * error
        return allowed

    @cached_property
    def allowance(self) -> Array:
        return np.asarray(self._allowed(self.tolerance, self.reference, self.target.error))

    def ratios(self, actual: Array) -> Array:
        """Each element's error over its allowance, flat: above 1 it fails."""
        actual, reference = widen(actual).reshape(-1), self.reference.reshape(-1)
        if self.strict:
            differ = actual != reference
            if differ.any():
                differ &= (actual == actual) | (reference == reference)
            return np.where(differ, np.inf, 0.0) if differ.any() else np.zeros(0)
        allowance = self.allowance.reshape(-1)
        if self.limits:
            ratio = np.subtract(actual, reference)
            np.abs(ratio, out=ratio)
        else:  # in float64, neighbouring large integers would look equal
            high, low = np.maximum(actual, reference), np.minimum(actual, reference)
            ratio = (high.astype(np.uint64) - low.astype(np.uint64)).astype(np.float64)
        ratio /= allowance
        if not ratio.max(initial=0) <= 1:
            odd = np.flatnonzero(~(ratio <= 1))
            fine = self._excused(actual[odd], reference[odd], allowance[odd])
            ratio[odd] = np.where(fine, 0.0, np.fmin(ratio[odd], np.inf))
        return ratio

    def _excused(self, actual: Array, reference: Array, allowance: Array) -> Array:
        """Elements that the formula does not settle: NaN, infinity, overflow and underflow."""
        fine = (actual == reference) | ((actual != actual) & (reference != reference))
        if self.limits:
            edge = self.limits.largest * (1 + self.limits.roundoff / 2)
            overflows = np.isfinite(reference) & (np.sign(actual) * reference + allowance >= edge)
            fine |= overflows & np.isinf(actual)
            if self.tolerance.ntol:
                fine |= (actual == 0) & (np.abs(reference) - allowance < self.limits.tiny)
                fine |= np.isfinite(reference) & (allowance == np.inf)
        return fine

    def admits(self, guess: Array) -> bool:
        """Whether every element of a guess passes."""
        if self.limits:  # most guesses are plainly wrong in one of a few elements
            for i in range(0, guess.size, guess.size // 8 + 1):
                value, due = float(guess.item(i)), self.reference.item(i)
                slack = 0 if self.strict else self.allowance.item(i) + self.limits.tiny
                if slack < abs(value - due) < math.inf:
                    return False
        return bool(self.ratios(guess).max(initial=0) <= 1)

    def rms_excess(self, ratios: Array) -> float:
        """The RMS error over its limit; 0 where too few errors are independent to tell."""
        if min(ratios.size, self.target.samples) < RMS_SAMPLES or not self.tolerance.ntol:
            return 0.0
        if np.einsum("i,i", ratios, ratios) <= RMS_SHARE**2 * ratios.size:
            return 0.0
        tight = self._allowed(self.tolerance, self.reference, self.target.error, RMS_SHARE)
        shares = np.nan_to_num(ratios * (self.allowance / tight).reshape(-1))
        return math.sqrt(np.mean(shares * shares))

    def bias(self, actual: Array) -> Bias:
        """Signed errors of a 16-bit output, against the correctly rounded reference.

        Only distinct values count that need rounding, and that are not mostly noise.
        """
        if (
            self.limits is None
            or actual.itemsize != 2
            or not self.tolerance.ntol
            or self.target.exact
        ):
            return Bias()
        some = slice(None, None, (actual.size // 512) | 1)
        reference, first = np.unique(self.reference.flat[some], return_index=True)
        error = self.target.error.flat[some][first]
        usual = self._allowed(TABLE[actual.dtype], reference, error)
        ulp = np.ldexp(self.limits.roundoff, np.frexp(reference)[1])
        nearest = np.rint(reference / ulp) * ulp
        size = np.abs(reference)
        keep = (nearest != reference) & (usual < 40 * ulp)
        keep &= (size > self.limits.tiny) & (size < self.limits.largest / 2)
        if self.target.coarse:
            keep &= error < ulp / 8
        if not (count := np.count_nonzero(keep)):
            return Bias()
        steps = np.clip((widen(actual.flat[some][first]) - nearest)[keep] / ulp[keep], -2, 2)
        scale = self.allowance.flat[some][first][keep] / usual[keep]
        weight = min(1.0, self.target.samples / int(count))
        sums = (steps @ np.sign(reference[keep]), steps.sum(), scale.sum(), count)
        noise = np.minimum(error[keep] / ulp[keep], 1).sum() * weight
        return Bias(*(float(total * weight) for total in sums), float(noise) ** 2)  # type: ignore[call-arg]

    def explain(
        self, label: str, actual: Array, ratios: Array, whole: tuple[Any, int, int] | None = None
    ) -> str:
        """The count of bad elements, the worst one, and the tolerance.

        For a part of a tensor, `whole` has its shape, the part's start, and the count.
        """
        shape, start, bad = whole or (actual.shape, 0, np.count_nonzero(ratios > 1))
        flat = int(ratios.argmax())
        index = [int(i) for i in np.unravel_index(start + flat, shape)]
        value, reference = widen(actual).flat[flat].item(), self.reference.flat[flat].item()
        allowed = 0.0 if self.strict else self.allowance.flat[flat]
        digits = 17 if self.target.dtype == np.float64 else 9
        value_text, reference_text = (
            f"{x:.{digits}g}" if isinstance(x, float) else str(x) for x in (value, reference)
        )
        return (
            f"{label}: {bad} of {math.prod(shape)} elements are outside the tolerance\n"
            f"worst: {label}{index} = {value_text}, reference {reference_text}"
            f" (error {abs(value - reference):.3g}, allowed {allowed:.3g})\n"
            f"tolerance: {self.tolerance}"
        )
