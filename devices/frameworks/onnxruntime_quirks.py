"""Where ONNX Runtime differs from the references."""

import math

import numpy as np

from opharness.devices.frameworks.quirks import (
    ELU_CANCELS,
    FINITE_BOUNDS,
    NAN_UNORDERED,
    Quirk,
    Quirks,
    has_infinity,
    has_nan,
    is_empty,
    nearest_in_float32,
    offset,
    values,
)
from opharness.dtypes import EVERY

BUGS = (
    Quirk("sign", "in float16, the sign of NaN is 0", has_nan, ("float16",)),
    Quirk(
        "sin cos",
        "it loses relative accuracy near a zero",
        lambda c: np.abs(getattr(np, c.op.name)(values(c))) < np.minimum(np.abs(values(c)) / 8, 1),
        ("float64",),
    ),
    ELU_CANCELS,
    Quirk("sigmoid", "small results have only absolute accuracy", lambda c: values(c) < -1),
    Quirk(
        "sum",
        "int64 is summed in float64",
        lambda c: np.abs(values(c).astype(float)).sum() > 2**53,
        ("int64",),
    ),
    Quirk("max min max_pool2d max_pool3d", "NaN is lost", has_nan),
    Quirk("max_pool2d max_pool3d", "-inf comes out finite", lambda c: values(c) == -np.inf),
    Quirk("logsumexp", "an infinity spoils the maximum that is subtracted", has_infinity),
    Quirk("log_softmax", "NaN does not spread along the axis", has_nan, ("float64",)),
    Quirk(
        "pad",
        "it raises for wrapping an empty tensor",
        lambda c: c.attrs["mode"] == "wrap" and is_empty(c),
        EVERY,
        kinds="exception",
    ),
)

FIXED_BUGS = (
    Quirk(
        "sum prod max min logsumexp argmax argmin",
        "for an empty input, a negative axis is ignored",
        lambda c: is_empty(c) and np.less(c.attrs["axis"] or 0, 0),
        EVERY,
        releases="<1.32",
        kinds="shape",
    ),
    Quirk("topk", "an empty input gives SIGFPE", is_empty, EVERY, run=False, releases="<1.32"),
    Quirk(
        "matmul",
        "it raises for an empty batch and a vector",
        lambda c: is_empty(c) and 1 in map(len, c.shapes.values()),
        releases="<1.32",
        kinds="exception",
    ),
    Quirk(
        "fmod",
        "int64 is divided in float64",
        lambda c: any(np.abs(x.astype(float)).max(initial=0) > 2**53 for x in c.arrays.values()),
        ("int64",),
        releases="<1.32",
    ),
    Quirk(
        "attention",
        "it raises for a mask for each head of q, if k has fewer",
        lambda c: "mask" in c.shapes and c.shapes["q"][1] != c.shapes["k"][1],
        releases="<1.32",
        kinds="exception",
    ),
    Quirk(
        "attention",
        "the result has the wrong shape",
        bool,
        ("float64",),
        releases="<1.32",
        kinds="shape exception",
    ),
    Quirk(
        "attention",
        "grouped heads give wrong values",
        lambda c: c.shapes["q"][1] > c.shapes["k"][1] > 1,
        releases="<1.32",
    ),
    Quirk(
        "attention",
        "a single query is not masked causally",
        lambda c: c.attrs["causal"] and c.shapes["q"][2] == 1,
        releases="<1.32",
    ),
    Quirk("topk", "NaN has no position in the order", has_nan, releases="<1.32"),
    Quirk("layer_norm", "the variance cancels", lambda c: offset(c) > 1, releases="<1.32"),
    Quirk("erf", "erf(NaN) is 1", has_nan, releases="<1.27"),
    Quirk(
        "layer_norm rms_norm",
        "it raises for rows of one element",
        lambda c: math.prod(c.shapes["x"][c.attrs["begin_norm_axis"] :]) == 1,
        releases="<1.27",
        kinds="exception",
    ),
    Quirk(
        "avg_pool2d avg_pool3d",
        "the padding at the end is left out of the count",
        lambda c: not c.attrs["exclusive"] and np.any(c.attrs["paddings"]),
        releases="<1.25",
    ),
)

CONVENTIONS = (
    nearest_in_float32("interpolate", lambda i, old, new: i / (new / old)),
    NAN_UNORDERED,
    FINITE_BOUNDS,
    Quirk("mean", "the mean of nothing is undefined", is_empty),
)

QUIRKS = Quirks(BUGS + FIXED_BUGS, CONVENTIONS, single="gelu layer_norm rms_norm attention")
