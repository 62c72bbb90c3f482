"""What a failure's evidence shows: when it happens, where the errors lie, and their size."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from opharness.case import Case
from opharness.cases.generate import ABOUT_VALUES, redraw
from opharness.checking.judge import Mismatch
from opharness.checking.launch import Wrong
from opharness.checking.shrink import Shrinker
from opharness.checking.staging import poisoned
from opharness.dtypes import DTYPES, FORMATS, Array, is_float, widen
from opharness.errors import InvalidCall
from opharness.slots import each

_ROUNDINGS = {"bfloat16": "bfloat16", "float16": "float16 or TF32", "float32": "float32"}
_ROUNDED = "errors are the size of {} rounding"


def about_errors(wrong: Wrong, case: Case) -> Iterator[str]:
    """Where in the output the errors lie, and what they look like."""
    mismatch = wrong.detail
    if not isinstance(mismatch, Mismatch):
        return
    bad = (mismatch.ratios > (1 if wrong.kind == "values" else 0)).reshape(mismatch.actual.shape)
    yield from _regions(bad)
    actual = mismatch.actual[bad]
    if (
        actual.tobytes() == poisoned(actual.size, actual.dtype, case.poison).tobytes()
        and actual.itemsize > 1
    ):
        yield "the wrong elements hold the poison: never written, or read from out of bounds"
    elif is_float(actual):
        yield from _sizes(mismatch, bad)


def _regions(bad: np.ndarray) -> Iterator[str]:
    for axis, n in enumerate(bad.shape):
        hit = np.flatnonzero(bad.any(axis=tuple(i for i in range(bad.ndim) if i != axis)))
        names = {bad.ndim - 1: "columns", bad.ndim - 2: "rows"} if bad.ndim > 1 else {0: "elements"}
        what = names.get(axis, f"slices of axis {axis}")
        span = hit[-1] - hit[0] + 1 if hit.size else n
        # A wrong element may be right by chance, so the span need not be full.
        if n > 2 and span < n and (hit.size == span or 0.75 * span < hit.size < n / 2):
            if hit[-1] == n - 1:
                yield f"only the last {span} of {n} {what}"
            elif hit[0] == 0:
                yield f"only the first {span} of {n} {what}"


def _sizes(mismatch: Mismatch, bad: np.ndarray) -> Iterator[str]:
    actual, reference = widen(mismatch.actual), mismatch.bound.reference
    finite = np.isfinite(actual) & np.isfinite(reference)
    if not finite[bad].all():
        lost = np.isnan(reference[bad]).any()
        yield "a NaN in the reference is lost" if lost else "NaN or infinity is involved"
        return
    if not actual[bad].any():
        yield "the wrong elements are zero"
        return
    if name := _rounding(mismatch):
        yield _ROUNDED.format(_ROUNDINGS[name])


def _errors(mismatch: Mismatch) -> tuple[Array, Array, float]:
    """The finite errors, the sizes of their references, and the largest relative one."""
    actual, reference = widen(mismatch.actual), mismatch.bound.reference
    finite = np.isfinite(actual) & np.isfinite(reference)
    error, size = np.abs(actual - reference)[finite], np.abs(reference[finite])
    typical = np.median(size) if size.size else 0
    return error, size, (error / (size + typical)).max(initial=0, where=error > 0)


def _rounding(mismatch: Mismatch) -> str | None:
    """The coarser dtype whose rounding most of the errors look like."""
    error, size, relative = _errors(mismatch)
    for name in _ROUNDINGS:
        u = FORMATS[DTYPES[name]].roundoff
        coarser = u > 2 * FORMATS[mismatch.actual.dtype].roundoff
        common = error.size >= 8 and np.count_nonzero(error > size * u / 64) > error.size / 3
        if coarser and common and u / 5 < relative < 4 * u:
            return name
    return None


def about_rounding(shrinker: Shrinker) -> Iterator[str]:
    """A few or special values cannot show a kind of rounding, so try many plain ones."""
    case, first = shrinker.case, shrinker.wrong.detail
    if not (case.recipe and isinstance(first, Mismatch) and is_float(first.actual)):
        return
    with np.errstate(all="ignore"):
        relative = _errors(first)[2]
    if not 0 < relative < 4 * FORMATS[DTYPES["bfloat16"]].roundoff:
        return
    extents, cases = dict(case.recipe.extents), case.op.cases
    for axis, most in cases.extents.items():
        if cases.work(extents) < 4096:
            extents[axis] = max(extents[axis], min(12, most))
    picks = {k: n for k, n in case.recipe.picks.items() if not k.endswith(ABOUT_VALUES)}
    with suppress(InvalidCall), np.errstate(all="ignore"):
        plain = shrinker.outcome(redraw(case, replace(case.recipe, extents=extents, picks=picks)))
        second = getattr(plain, "detail", None)
        name = second and second.label == first.label and _rounding(second)
        if name and relative < 4 * FORMATS[DTYPES[name]].roundoff:
            yield _ROUNDED.format(_ROUNDINGS[name])


def about_cause(shrinker: Shrinker) -> Iterator[str]:
    """What the smallest case needs in order to fail, found by taking each thing away."""
    case = shrinker.case

    def passes(**fields: object) -> bool:
        return shrinker.outcome(replace(case, **fields)) is True  # type: ignore[arg-type]

    if any(shrinker.outcome(case) is True for _ in range(3)):
        yield "differs between runs: the same case also passes"
        return
    for label, layout in case.layouts.items():
        if passes(layouts={k: v for k, v in case.layouts.items() if k != label}):
            kind = layout if isinstance(layout, str) else "non-contiguous"
            yield f"only with a {kind.replace('_', '-')} `{label}`"
    if case.tensor_attrs and passes(tensor_attrs=()):
        yield f"only with {', '.join(case.tensor_attrs)} given as a tensor"
    if case.no_grad_set and passes(no_grad_set=()):
        yield f"only with no_grad_set={set(case.no_grad_set)}"
    if case.given:
        return
    for name, value in case.attrs.items():
        default = case.op.attrs[name]
        if (
            value != default
            and not callable(default)
            and passes(attrs={**case.attrs, name: default})
        ):
            yield f"only with {name}={value!r}: it passes with the default, {default!r}"
    if not case.finite:
        tame = each(lambda x: np.where(np.isfinite(x), x, x.dtype.type(1)), dict(case.inputs))
        if passes(inputs=tame):
            yield "only with NaN or infinity in the input"
    if any(0 in shape for shape in case.shapes.values()):
        yield "an input is empty"
