"""Where Paddle differs from the references."""

import math

import numpy as np

from opharness import Case
from opharness.devices.frameworks.quirks import (
    ELU_CANCELS,
    FINITE_BOUNDS,
    NAN_UNORDERED,
    STALLS,
    Quirk,
    Quirks,
    gap,
    has_infinity,
    has_nan,
    largest,
    nearest_in_float32,
    offset,
    reduced,
    roundoff,
    values,
)
from opharness.dtypes import Array

_WRAPS = "numbers near 2**-80 are converted to float16 as if they were 2**64 times larger"


def _window_past_the_end(case: Case) -> bool:
    attrs = case.attrs
    parts = zip(case.shapes["x"][2:], attrs["kernel_size"], attrs["strides"], attrs["paddings"])
    return bool(attrs["ceil_mode"]) and any(
        math.ceil((n + sum(p) - k) / s) * s >= n + p[0] for n, k, s, p in parts
    )


def _misread_shapes(case: Case) -> bool:
    x, y = case.shapes["x"], case.shapes["y"]
    flagged = (len(x) == 1 and case.attrs["transpose_x"]) or (
        len(y) == 1 and case.attrs["transpose_y"]
    )
    return flagged or (len(x) != len(y) and min(len(x), len(y)) > 2)


def _scale_drowned(case: Case) -> Array:
    if case.inputs["scale"] is None:
        return True
    size = np.median(np.abs(values(case))) if case.inputs["x"].size else 1
    spread = min(size / math.sqrt(case.attrs["epsilon"]), 1)
    bias = 0 if case.inputs["bias"] is None else np.abs(values(case, "bias"))
    return np.abs(values(case, "scale")) * spread <= bias / 16


def _wraps(x: Array) -> Array:
    return (np.abs(x) > 2.0**-90) & (np.abs(x) < 2.0**-77)


BUGS = (
    STALLS,
    Quirk("sqrt", "the vector loop gives NaN for infinity", has_infinity, ("float32",)),
    Quirk("relu", "NaN comes out as 0", has_nan),
    Quirk(
        "batch_norm",
        "its relu turns NaN into 0",
        lambda c: c.attrs["fuse_with_relu"] and has_nan(c),
        outputs="y",
    ),
    ELU_CANCELS,
    Quirk(
        "softplus mish mish_grad",
        "1 + exp(x) loses a small exp(x)",
        lambda c: values(c) * c.attrs.get("beta", 1) < -1,
    ),
    Quirk("silu_grad", "exp(-x) overflows", lambda c: values(c) < 8 - math.log(largest(c))),
    Quirk(
        "clip",
        "without a bound, it still clips the largest integers",
        lambda c: np.abs(values(c) / np.iinfo(c.dtype).max) > 0.999,
        ("int64", "int32"),
    ),
    Quirk(
        "equal",
        "numbers that are less than 1e-15 apart are equal",
        lambda c: (np.abs(values(c) - values(c, "y")) < 1e-15) & (values(c) != values(c, "y")),
    ),
    Quirk("var", "the variance of a scalar NaN is 0", lambda c: not c.shapes["x"] and not c.finite),
    Quirk("prod_grad", "it divides by a factor of 0", lambda c: values(c) == 0),
    Quirk(
        "argmax argmin",
        "the last finite number does not beat an infinity",
        lambda c: has_infinity(c) and np.abs(values(c)) == largest(c),
    ),
    Quirk(
        "max_grad min_grad",
        "with five or more axes, it is not written when several but not all are reduced",
        lambda c: c.inputs["x"].ndim > max(4, len(reduced(c))) and len(reduced(c)) > 1,
    ),
    Quirk("exp", _WRAPS, lambda c: _wraps(np.exp(values(c))), ("float16",)),
    Quirk("erf_grad", _WRAPS, lambda c: _wraps(np.exp(-(values(c) ** 2))), ("float16",)),
    Quirk("cast", _WRAPS, lambda c: c.attrs["dtype"] == "float16" and _wraps(values(c))),
    Quirk(
        "logsumexp softmax log_softmax mish log_softmax_grad",
        "exp(-inf) is not 0",
        has_infinity,
        composite=True,
    ),
    Quirk("logsumexp", "an infinite maximum gives NaN", has_infinity),
    Quirk(
        "softmax softmax_grad log_softmax log_softmax_grad",
        "x less its maximum is clipped at -64",
        lambda c: ~(gap(c) <= 64),
    ),
    Quirk(
        "cross_entropy cross_entropy_grad",
        "x less its maximum is clipped at -64",
        lambda c: gap(c, "logits") > 64,
    ),
    Quirk(
        "cross_entropy cross_entropy_grad",
        "without weights, the mean counts labels that a negative ignore_index ignores",
        lambda c: (
            (c.attrs["reduction"] == "mean" and c.inputs["weight"] is None)
            & (c.inputs["label"] < 0)
        ),
    ),
    Quirk(
        "matmul_grad",
        "it raises for some shapes that matmul takes",
        _misread_shapes,
        kinds="exception",
    ),
    Quirk("max_pool2d max_pool3d", "NaN and -inf never win", lambda c: ~(values(c) > -np.inf)),
    Quirk(
        "l2_normalize_grad",
        "epsilon is added to the norm",
        lambda c: (
            np.linalg.norm(values(c), axis=c.attrs["axis"]) * roundoff(c) < c.attrs["epsilon"]
        ),
    ),
    Quirk(
        "group_norm group_norm_grad",
        "the variance is the mean square less the squared mean",
        lambda c: offset(c) > 2,
        outputs="out x_grad scale_grad",
    ),
    Quirk(
        "group_norm_grad",
        "it gets x back as (y - bias) / scale, and is wrong without a scale",
        _scale_drowned,
        outputs="x_grad scale_grad",
    ),
    Quirk(
        "instance_norm_grad",
        "a scale or a bias alone gets no gradient",
        lambda c: (c.inputs["scale"] is None) != (c.inputs["bias"] is None),
        outputs="scale_grad bias_grad",
    ),
    Quirk(
        "batch_norm batch_norm_grad",
        "with one value for each channel, it returns its input",
        lambda c: c.inputs["x"].size == c.inputs["mean"].size,
    ),
    Quirk(
        "log_softmax log_softmax_grad",
        "its time grows with the square of a long last axis",
        lambda c: c.shapes["x"][c.attrs["axis"]] > 8192,
        run=False,
    ),
    Quirk(
        "max_grad min_grad",
        "its time grows with the square of the reduced length",
        lambda c: c.inputs["x"].size * math.prod(reduced(c)) > 10**7,
        run=False,
    ),
)

CONVENTIONS = (
    nearest_in_float32("interpolate interpolate_grad", lambda i, old, new: i * (old / new)),
    NAN_UNORDERED,
    FINITE_BOUNDS,
    Quirk(
        """max_pool2d max_pool3d avg_pool2d avg_pool3d
        max_pool2d_grad max_pool3d_grad avg_pool2d_grad avg_pool3d_grad""",
        "ceil_mode also adds a window that starts past the input",
        _window_past_the_end,
    ),
    Quirk(
        "interpolate interpolate_grad",
        "an axis that is resized to length 1 keeps its first element",
        lambda c: c.attrs["mode"] == "linear" and 1 in c.attrs["size"],
    ),
)

QUIRKS = Quirks(
    BUGS,
    CONVENTIONS,
    narrow="""erf_grad scale_grad gather_grad scatter_add embedding_grad take_along_axis_grad
        max_pool2d_grad max_pool3d_grad avg_pool2d_grad avg_pool3d_grad interpolate_grad""",
    single="""elu elu_grad hardsigmoid hardsigmoid_grad avg_pool2d_grad avg_pool3d_grad interpolate
        interpolate_grad layer_norm layer_norm_grad instance_norm instance_norm_grad batch_norm
        batch_norm_grad""",
)
