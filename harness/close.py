"""`assert_close`: the harness's comparison, for two arrays of any size."""

import math
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any

import numpy as np

from opharness.checking.compare import Bound
from opharness.checking.expect import Target
from opharness.dtypes import DTYPES, FORMATS, Array, DType, widen
from opharness.errors import CheckFailed, UsageError
from opharness.place import Arithmetic
from opharness.tolerance import EXACT, TABLE, Layer, Tolerance, stacked
from opharness.tracing.noise import Precision

BLOCK = 32768
"""Elements at a time: the temporaries stay in the processor's cache."""
_SURE = 1 - 2.0**-20


def assert_close(
    actual: Any,
    expected: Any,
    atol: float | None = None,
    rtol: float | None = None,
    *,
    ntol: float | None = None,
) -> None:
    """Raise CheckFailed unless the arrays have one shape and dtype and their elements agree.

    With both `atol` and `rtol` the rule is `|actual - expected| <= atol + rtol * |expected|`.
    Otherwise the noise is a few roundings of each element, and of a typical element.
    """
    __tracebackhide__ = True
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape:
        raise CheckFailed(f"shape {actual.shape} is not the expected {expected.shape}")
    if actual.dtype != (dtype := expected.dtype):
        raise CheckFailed(f"dtype {actual.dtype} is not the expected {dtype}")
    tolerance = _tolerance(dtype, atol, rtol, ntol)
    share, floor = _noise(expected) if tolerance.ntol else (0.0, 0.0)
    sure = (tolerance.atol + tolerance.ntol * floor, tolerance.rtol + tolerance.ntol * share)
    bad, worst = 0, None
    with np.errstate(all="ignore"):
        for start, got, due in _blocks(actual, expected):
            if _surely_within(got, due, *sure):
                continue
            error = np.abs(widen(due)) * share + floor if tolerance.ntol else None
            bound = Bound(Target(widen(due), dtype, error), tolerance)
            ratios = bound.ratios(got)
            bad += int(np.count_nonzero(ratios > 1))
            if ratios.max(initial=0) > (worst[0] if worst else 1):
                worst = ratios.max(), bound, got.copy(), ratios, start
                bound.reference = bound.reference.copy()  # the next block may reuse its memory
        if worst:
            _, bound, got, ratios, start = worst
            raise CheckFailed(bound.explain("actual", got, ratios, (actual.shape, start, bad)))


@lru_cache(256, typed=True)
def _tolerance(dtype: DType, atol: Any, rtol: Any, ntol: Any) -> Tolerance:
    if dtype not in TABLE and dtype.kind not in "iu":
        raise UsageError(f"cannot compare dtype {dtype}; valid: {', '.join(DTYPES)}")
    return stacked(TABLE.get(dtype, EXACT), [Layer.of("the call", atol=atol, rtol=rtol, ntol=ntol)])


def _noise(expected: Array) -> tuple[float, float]:
    """For values of unknown origin: a share of each, and a floor from the typical one.

    The median of a sample is typical, so that one outlier excuses nothing.
    """
    if expected.dtype not in FORMATS:
        return 0.0, 0.0
    precision = Precision.of(expected.dtype, Arithmetic())
    size = np.abs(widen(expected.flat[:: expected.size // 4096 | 1]))
    counted = np.sort(size[(size > 0) & np.isfinite(size)])
    typical = float(counted[(counted.size - 1) // 2]) if counted.size else 0.0
    return 6 * precision.u, (6 * precision.u + precision.storage.roundoff) * typical


def _blocks(actual: Array, expected: Array) -> Iterator[tuple[int, Array, Array]]:
    """Flat parts, in C order whatever the layouts, each with the position of its start."""
    if 0 < actual.size <= BLOCK:
        yield 0, actual.ravel(), expected.ravel()
        return
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    parts = np.nditer([actual, expected], flags, order="C", buffersize=BLOCK)
    for got, due in parts:
        yield parts.iterindex, got, due


@cache
def _float16_values() -> Array:
    return np.arange(65536, dtype=np.uint16).view(np.float16).astype(np.float32)


def _single(x: Array) -> Array:
    if x.dtype == np.float16 and x.size > 512:  # NumPy converts these one by one
        return _float16_values().take(x.view(np.uint16), mode="wrap")
    return x.astype(np.float32)


def _not_neighbours(got: Array, due: Array, atol: float, rtol: float) -> tuple[Array, Array]:
    """Two 16-bit blocks, less the pairs that lie so few steps apart that they surely agree.

    Steps are counted on the bits, which is several times as fast as widening them.
    """
    limits = FORMATS[due.dtype]
    share = min(rtol, atol / limits.tiny, 0.25) * _SURE  # subnormals have the steps of `tiny`
    reach = int(math.log1p(share) / math.log1p(2 * limits.roundoff))
    a, b = got.view(np.uint16), due.view(np.uint16)
    if max((a << 1).max(), (b << 1).max()) >> 1 >= np.array(np.inf, due.dtype).view(np.uint16):
        return got, due
    far = a - b + reach > 2 * reach
    return (got[far], due[far]) if np.count_nonzero(far) < far.size / 8 else (got, due)


def _surely_within(got: Array, due: Array, atol: float, rtol: float) -> bool:
    """A quick test in the arrays' own precision. What it cannot settle goes to `Bound`."""
    if due.dtype not in FORMATS:
        return bool((got == due).all())
    if due.itemsize == 2 and due.size > 4096:
        got, due = _not_neighbours(got, due, atol, rtol)
        if not due.size:
            return True
    if due.itemsize < 4:
        got, due = _single(got), _single(due)
    excess, allowed = got - due, abs(due)
    np.abs(excess, out=excess)
    allowed *= rtol * _SURE
    excess -= allowed
    return bool(excess.item(excess.argmax()) <= atol * _SURE)  # argmax finds a NaN first
