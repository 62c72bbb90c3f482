"""Where JAX differs from the references."""

import numpy as np

from opharness import Case
from opharness.devices.frameworks.quirks import (
    SIXTEEN,
    STALLS,
    Quirk,
    Quirks,
    count_rows,
    counts_past_half,
    gap,
    has_nan,
    largest,
    overflows_half,
    roundoff,
    values,
)
from opharness.dtypes import Array


def _sum_leaves(case: Case) -> bool:
    sums = np.nan_to_num(values(case), posinf=0, neginf=0).cumsum(case.attrs["axis"])
    return bool(sums.max(initial=0) - sums.min(initial=0) > 65000)


def _one_padded_window(case: Case) -> bool:
    attrs = case.attrs
    parts = zip(case.shapes["x"][2:], attrs["kernel_size"], attrs["strides"], attrs["paddings"])
    return any(n == 1 and k == s > 1 and p == (0, k - 1) for n, k, s, p in parts)


def _strides_over_narrow_image(case: Case) -> bool:
    """Whether, along a strided and padded axis, the window is as wide as the whole image."""
    attrs, (_, _, *size) = case.attrs, case.shapes["x"]
    parts = zip(case.shapes["weight"][2:], attrs["strides"], attrs["dilations"], attrs["paddings"])
    for axis, (taps, stride, dilation, padding) in enumerate(parts):
        window, length = dilation * (taps - 1) + 1, size[axis]
        if "output_padding" in attrs:  # the image is the result
            length = (length - 1) * stride + window - sum(padding) + attrs["output_padding"][axis]
        if min(taps, stride) > 1 and any(padding) and length <= window:
            return True
    return False


def _count_ties(case: Case) -> Array:
    x, axis = values(case), case.attrs["axis"]
    x = x if case.op.name == "max_grad" else -x
    return (x == x.max(axis, keepdims=True, initial=-np.inf)).sum(axis)


BUGS = (
    STALLS,
    Quirk(
        "layer_norm_grad",
        "under jit, the gradient of standardize is wrong from 4,096 rows on",
        lambda c: count_rows(c) >= 4096,
        outputs="x_grad",
        releases=">0.10.1",
    ),
    Quirk(
        "max_grad min_grad",
        "the count of equal extremes stalls in 16 bits",
        lambda c: _count_ties(c) * roundoff(c) > 1,
        SIXTEEN,
    ),
    Quirk(
        "conv2d_grad conv3d_grad conv2d_transpose conv3d_transpose",
        "with strides, padding and a window as wide as the image, XLA's simplifier aborts",
        _strides_over_narrow_image,
        run=False,
    ),
    Quirk(
        "attention_grad",
        "for heads of width 1, XLA's YNNPACK emitter may abort",
        lambda c: c.shapes["q"][3] == 1,
        ("bfloat16",),
        run=False,
    ),
    Quirk(
        "max min max_pool2d max_pool3d",
        "a large array loses NaN",
        lambda c: c.inputs["x"].size >= 4096 and has_nan(c),
        releases=">=0.10.2,<0.12.2",
    ),
    Quirk(
        "softmax_grad",
        "the square of a sum above 255 overflows, which drops a term of the gradient",
        lambda c: np.nansum(np.exp(-gap(c)), c.attrs["axis"]) > 255,
        ("float16",),
        releases="<0.12.2",
    ),
    Quirk(
        "avg_pool2d avg_pool3d",
        "in a large array, the padding after an axis of length 1 repeats its element",
        lambda c: c.inputs["x"].size >= 4096 and _one_padded_window(c),
        releases=">=0.10.2,<0.12.2",
    ),
    Quirk(
        "log1p",
        "it loses up to 8 bits near -0.4",
        lambda c: (values(c) > -0.415) & (values(c) < -0.36),
        ("float64",),
        releases="<0.12",
    ),
    Quirk(
        "conv2d conv3d",
        "NaN or infinity reaches the other groups",
        lambda c: c.attrs["groups"] > 1 and not c.finite,
        ("float64",),
    ),
)

CONVENTIONS = (
    overflows_half(
        "reciprocal rsqrt tan atan silu mish gelu multiply divide fmod remainder atan2 pow",
        summed=True,
    ),
    Quirk(
        "divide_grad",
        "y**2 or its reciprocal overflows float16",
        lambda c: np.abs(np.log2(values(c, "y") ** 2)) > 15,
        ("float16",),
    ),
    Quirk("cumsum", "a partial sum overflows float16", _sum_leaves, ("float16",)),
    counts_past_half("log_softmax log_softmax_grad logsumexp"),
    Quirk(
        "hardsigmoid_grad hardswish_grad",
        "x + 3 is rounded before it is compared with 6",
        lambda c: (values(c) < 3) & (values(c) >= 3 - 4 * roundoff(c)),
    ),
    Quirk(
        "divide",
        "a broadcast divisor is inverted first, and a subnormal reciprocal counts as 0",
        lambda c: np.isfinite(y := values(c, "y")) & (np.abs(y) > largest(c) / 4),
    ),
    Quirk(
        "remainder floor_divide",
        "a subnormal remainder counts as 0",
        lambda c: np.abs(values(c, "y")) < 1e-30,
        ("float32", "bfloat16"),
    ),
    Quirk(
        "pow_grad", "0 ** 0 has no derivative", lambda c: (values(c) == 0) & (values(c, "y") == 0)
    ),
)

QUIRKS = Quirks(
    BUGS,
    CONVENTIONS,
    narrow="""*_grad log2 mish gelu scatter_add fold avg_pool2d avg_pool3d leaky_relu
        elu:float16 silu:float16 hardsigmoid:float16 hardswish:float16 divide:float16""",
    single="attention attention_grad",
)
