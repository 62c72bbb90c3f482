"""oneDNN's bugs and its absolute errors: for which cases, and why."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from opharness import Case, KnownFailure, Override

Condition = Callable[[Case], bool]
CONVOLUTIONS = "conv2d conv3d conv2d_transpose conv3d_transpose"

_LOG_TABLE = "the generated log adds a table entry that is off by up to 6.4e-6"
OVERRIDES = tuple(
    Override(op=op, check="output", atol=atol, reason=reason)
    for op, atol, reason in (
        ("log", 8e-6, _LOG_TABLE),
        ("log_softmax", 8e-6, _LOG_TABLE),
        ("elu", 2.5e-7, "exp(x) - 1 cancels near 0"),
        ("mish", 1.5e-6, "(exp(x) + 1)**2 - 1 cancels below 0"),
        ("softplus", 2e-5, "n * log(2) + log(2**-n + exp(r)) cancels below 0"),
    )
)


def _holds(test: Callable[[Any], Any], *names: str) -> Condition:
    """Whether some element of these inputs passes a test."""
    return lambda case: any(test(case.inputs[name].astype(np.float32)).any() for name in names)


def _lane_of_infinity(sign: int) -> Condition:
    """Whether a lane holds nothing but this infinity."""

    def condition(case: Case) -> bool:
        x = case.inputs["x"].astype(np.float32)
        return bool((x == sign * np.inf).all(case.attrs["axis"]).any())

    return condition


def _pairs_with_a_neighbour(case: Case) -> bool:
    odd = case.inputs["x"].shape[1] // case.attrs["groups"] % 2
    return case.dtype == "bfloat16" and odd and _holds(np.isinf, "x")(case)


def _pairs_with_infinity(case: Case) -> bool:
    x = case.inputs["x"]
    odd = x.shape[-2 if case.attrs.get("transpose_x") and x.ndim > 1 else -1] % 2
    return case.dtype == "bfloat16" and odd and _holds(np.isinf, *list(case.inputs)[:2])(case)


def _image_shape(case: Case) -> Any:
    """That of the tensor over which a convolution's windows slide, in its backward kernel."""
    return case.inputs["out_grad" if "transpose" in case.op.name else "x"].shape


def _reads_past_one_value(case: Case) -> bool:
    single = set(_image_shape(case)[1:]) == {1}
    return case.dtype == "bfloat16" and single and max(case.attrs["strides"]) > 1


def _narrower_than_padding(case: Case) -> bool:
    narrow = any(n <= max(pair) for n, pair in zip(_image_shape(case)[2:], case.attrs["paddings"]))
    return case.dtype == "bfloat16" and narrow


def _weight_meets_only_padding(case: Case) -> bool:
    windows = case.inputs["x" if "transpose" in case.op.name else "out_grad"].shape
    sizes = zip(_image_shape(case)[2:], windows[2:], case.inputs["weight"].shape[2:])
    steps = zip(case.attrs["strides"], case.attrs["dilations"], case.attrs["paddings"])
    for (n, count, taps), (stride, dilation, (before, _)) in zip(sizes, steps):
        spots = np.add.outer(np.arange(taps) * dilation, np.arange(count) * stride) - before
        if ((spots < 0) | (spots >= n)).all(1).any():
            return case.dtype == "bfloat16"
    return False


def _thins_few_channels(case: Case) -> bool:
    """Whether the pixels that a strided 1x1 kernel reads are first copied, by whole vectors."""
    (_, channels, *size), attrs = _image_shape(case), case.attrs
    pointwise = case.shapes["weight"][2:] == (1, 1) and attrs["groups"] == 1
    thinned = max(attrs["strides"]) > 1 and not np.mod(size, attrs["strides"]).any()
    few = channels < 16 and not case.contiguous
    return pointwise and thinned and few and not np.any(attrs["paddings"])


def _has_interleaved_batch(case: Case) -> bool:
    """Whether a right-hand operand may have batch shape (1, n) with that axis not outermost."""
    rank = max(map(len, case.shapes.values()))
    shapes = (case.shapes[name] for name in ("y", "out_grad") if name in case.layouts)
    batch_shapes = (((1, 1) + shape[:-2])[-2:] for shape in shapes)
    return rank == 4 and any(first == 1 < second for first, second in batch_shapes)


def _resamples_ambiguous_layout(case: Case) -> bool:
    _, channels, *size = case.shapes["x"]
    is_one_column = size[-1] == 1 and not case.contiguous
    return channels > 1 and (set(size) == {1} or is_one_column)


def _known(isa: str, version: tuple[int, ...]) -> Iterator[tuple[str, str, Condition]]:
    below, above = (_holds(test, "x") for test in (np.isneginf, np.isposinf))
    reason = "the reference code multiplies -inf by a slope of 0, which gives NaN"
    yield "relu", reason, lambda case: below(case) and not case.contiguous
    started = "the search starts from a finite number, so the result is never this infinity"
    yield "max", started, _lane_of_infinity(-1)
    yield "min", started, _lane_of_infinity(1)
    yield "max_pool2d max_pool3d", started, below
    if version >= (3, 3):
        reason = "it ignores the strides of 4-d weights whose first axis has length 1"
        yield "matmul matmul_grad", reason, _has_interleaved_batch
    if has_avx512(isa):
        reason = "the generated code gives NaN at +inf"
        yield "gelu", reason, lambda case: above(case) and not case.attrs["approximate"]
        yield from _bfloat16(emulated=isa == "avx512_core")


def has_avx512(isa: str) -> bool:
    """oneDNN 3.13 calls `avx512_core_fp16` and its successors `avx10_1_512`, `avx10_2`, ..."""
    return isa.startswith(("avx512", "avx10"))


def _bfloat16(emulated: bool) -> Iterator[tuple[str, str, Condition]]:
    paired = "bfloat16 products go in pairs, and filling an odd length spreads NaN"
    yield "matmul linear" if emulated else "matmul", paired, _pairs_with_infinity
    yield CONVOLUTIONS, paired, _pairs_with_a_neighbour
    overread = "with strides and an image of one value, the weight gradient reads past it"
    padded = "weights that meet only padding get a gradient other than 0"
    unwritten = "for an image no wider than its padding, part of the weight gradient is not written"
    for op in CONVOLUTIONS.split():
        yield f"{op}_grad", unwritten, _narrower_than_padding
        yield f"{op}_grad", overread, _reads_past_one_value
        yield f"{op}_grad", padded, _weight_meets_only_padding


def list_known_failures(isa: str, version: tuple[int, ...]) -> list[KnownFailure]:
    found = [
        KnownFailure(
            op=op,
            check="grad" if "_grad" in op else "output",
            reason=reason,
            where=where,
            outputs=["weight_grad"] if op.startswith("conv") and "_grad" in op else (),
        )
        for ops, reason, where in _known(isa, version)
        for op in ops.split()
    ]
    reason = "with channels last, a strided 1x1 kernel and few channels, it corrupts the heap"
    found += [
        KnownFailure(op=op, check="grad", reason=reason, where=_thins_few_channels, run=False)
        for op in ("conv2d_grad", "conv2d_transpose_grad")
    ]
    if version >= (3, 3):
        reason = "for one pixel, or one channels-last column, it accesses memory out of bounds"
        entry = partial(KnownFailure, check="output", run=False)
        found.append(entry(op="interpolate", reason=reason, where=_resamples_ambiguous_layout))
    return found
