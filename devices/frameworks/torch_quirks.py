"""Where PyTorch differs from the references."""

import math
from dataclasses import replace

import numpy as np

from opharness import Case
from opharness.devices.frameworks.quirks import (
    SIXTEEN,
    Quirk,
    Quirks,
    count_rows,
    counts_past_half,
    gap,
    has_nan,
    is_empty,
    largest,
    nearest_in_float32,
    offset,
    overflows_half,
    roundoff,
    values,
)
from opharness.dtypes import EVERY


def _channels_last(case: Case, name: str = "x") -> bool:
    """Whether PyTorch is handed this input with its channels innermost."""
    return bool(case.attrs["data_layout"] == "NHWC" or name in case.layouts)


def _one_sample_or_channel(case: Case) -> bool:
    shape = case.shapes["x"]
    return 1 in (shape[0], shape[1 if case.attrs["data_layout"] == "NCHW" else -1])


def _in_no_one_format(case: Case) -> bool:
    """PyTorch has channels last from rank 4 on, and relu's gradient drops it where it is moot."""
    shape, attrs = case.shapes["x"], case.attrs
    dropped = attrs.get("fuse_with_relu") and 1 in (shape[-1], math.prod(shape[1:-1]))
    return not case.contiguous or (_channels_last(case) and (len(shape) == 3 or bool(dropped)))


def _uses_batch_statistics(case: Case) -> bool:
    return not (case.attrs.get("is_test") or case.attrs.get("use_global_stats"))


def _has_inexact_count(case: Case) -> bool:
    x = case.inputs["x"]
    count = x.size // max(case.inputs["mean"].size, 1)
    return bool(float(x.dtype.type(count)) != count)


def _queries_of_a_key(case: Case) -> int:
    return math.prod(case.shapes["q"][1:3]) // case.shapes["k"][1]


def _thinned_image(case: Case) -> bool:
    """Whether oneDNN first copies the pixels that a strided 1x1 kernel reads, of few channels."""
    _, channels, *size = case.shapes["out_grad" if "transpose" in case.op.name else "x"]
    attrs = case.attrs
    plain = case.shapes["weight"][2:] == (1, 1) and attrs["groups"] == 1
    even = not np.any(attrs["paddings"]) and not np.mod(size, attrs["strides"]).any()
    return plain and even and max(attrs["strides"]) > 1 and channels < 16


def _product_leaves(case: Case) -> bool:
    logs = np.nan_to_num(np.log2(np.abs(values(case))), posinf=0, neginf=0)
    sums = (np.maximum(side * logs, 0).sum(case.attrs["axis"]) for side in (1, -1))
    return any((total > 12).any() for total in sums)


def _norm_rounds_to_epsilon(case: Case) -> bool:
    norm, dtype = np.linalg.norm(values(case), axis=case.attrs["axis"]), case.inputs["x"].dtype
    return bool(np.any(norm.astype(dtype) == dtype.type(case.attrs["epsilon"])))


def _large_parts(case: Case) -> bool:
    g, x, y = (np.sqrt(np.nansum(values(case, name) ** 2)) for name in case.inputs)
    return bool(case.shapes["x"][:-2] != case.shapes["y"][:-2] and g * max(x, y) > 2**16)


EARLY_OVERFLOW = Quirk(
    "sinh cosh",
    "the vector loop overflows where exp does, before the result would",
    lambda c: np.abs(np.abs(values(c)) - math.log(largest(c))) < 1,
    ("float64", "bfloat16"),
)

BUGS = (
    Quirk(
        "fmod remainder",
        "the vector loop gives NaN where x / y overflows",
        lambda c: np.abs(values(c) / values(c, "y")) > largest(c) / 2,
    ),
    EARLY_OVERFLOW,
    replace(EARLY_OVERFLOW, dtypes=("float32",), releases="<2.16"),
    Quirk("erf", "it loses small values in 16 bits", lambda c: np.abs(values(c)) < 1e-3, SIXTEEN),
    Quirk(
        "gelu",
        "gelu(inf) is NaN",
        lambda c: values(c) == np.inf,
        ("float32", *SIXTEEN),
        devices=("avx512",),
    ),
    Quirk(
        "elu_grad hardswish_grad",
        "the vector loop and its tail disagree on NaN",
        has_nan,
        releases="<2.16",
    ),
    Quirk("hardsigmoid_grad", "1/6 is a float32", lambda c: True, ("float64",)),
    Quirk(
        "logsumexp_grad",
        "a large result absorbs the log of the count, so the gradients no longer add up to 1",
        lambda c: np.abs(np.nan_to_num(values(c), neginf=0)) * roundoff(c) > 0.2,
    ),
    Quirk(
        "group_norm group_norm_grad",
        "with channels last, the variance is the mean square less the squared mean",
        lambda c: _channels_last(c) and offset(c) > 2,
        outputs="out x_grad scale_grad",
    ),
    Quirk(
        "group_norm_grad",
        "it raises for a bias without a scale",
        lambda c: c.inputs["scale"] is None and c.inputs["bias"] is not None,
        releases="<2.16",
        kinds="exception",
    ),
    Quirk(
        "instance_norm instance_norm_grad",
        "it raises for an empty batch",
        is_empty,
        kinds="exception",
    ),
    Quirk(
        "instance_norm_grad",
        "for one sample, a channels-last upstream gradient is read as contiguous",
        lambda c: _one_sample_or_channel(c) and _channels_last(c, "out_grad"),
    ),
    Quirk(
        "batch_norm batch_norm_grad instance_norm_grad",
        "the variance is taken around a mean that is rounded to 16 bits",
        lambda c: _uses_batch_statistics(c) and offset(c) > 2,
        SIXTEEN,
        outputs="saved_variance x_grad scale_grad",
    ),
    Quirk(
        "batch_norm",
        "the sum of squares is divided by a count that is rounded to bfloat16",
        lambda c: _uses_batch_statistics(c) and _has_inexact_count(c),
        ("bfloat16",),
        outputs="saved_variance",
    ),
    Quirk(
        "batch_norm",
        "the running mean is updated from a mean that is rounded to 16 bits",
        lambda c: _uses_batch_statistics(c) and c.attrs["momentum"] < 0.5,
        SIXTEEN,
        outputs="mean_out",
    ),
    Quirk(
        "batch_norm_grad instance_norm_grad",
        "unless x and the upstream gradient share a dense layout, it computes in 16 bits",
        _in_no_one_format,
        SIXTEEN,
        outputs="x_grad scale_grad",
    ),
    Quirk(
        "batch_norm",
        "unless all its tensors are dense, it rounds variance + epsilon to float16",
        lambda c: _in_no_one_format(c) and values(c, "variance") + c.attrs["epsilon"] < 2**-14,
        ("float16",),
        outputs="y",
    ),
    Quirk(
        "attention_grad",
        "the gradients of k and v are summed in 16 bits, over blocks of queries",
        lambda c: _queries_of_a_key(c) > 2048,
        SIXTEEN,
        outputs="k_grad v_grad",
    ),
    Quirk(
        "conv2d_grad conv3d_grad conv2d_transpose_grad conv3d_transpose_grad",
        "with channels last and padding, part of the weight's gradient is not written",
        lambda c: (
            (not c.contiguous or 1 in c.shapes["x"][2:] + c.shapes["out_grad"][2:])
            and np.any(c.attrs["paddings"])
        ),
        ("bfloat16",),
        devices=("onednn_bfloat16",),
        outputs="weight_grad",
    ),
    Quirk(
        "conv2d_grad conv2d_transpose_grad",
        "with channels last, a strided 1x1 kernel and under 16 channels, it overruns a buffer",
        lambda c: not c.contiguous and _thinned_image(c),
        ("float32", "bfloat16"),
        run=False,
    ),
    Quirk(
        "max_pool2d max_pool3d",
        "with channels last, it raises for more elements than 8 bits count",
        lambda c: not c.contiguous and math.prod(c.shapes["x"][2:]) > 127,
        ("int8", "uint8"),
        kinds="exception",
    ),
    Quirk(
        "layer_norm_grad",
        "the gradients of scale and bias are summed in 16 bits",
        lambda c: len(c.arrays) > 2 and count_rows(c) > 2,
        SIXTEEN,
        outputs="scale_grad bias_grad",
    ),
    Quirk(
        "conv2d conv3d conv2d_transpose conv3d_transpose",
        "NaN or infinity reaches outputs that do not depend on it",
        lambda c: not c.finite,
        ("bfloat16",),
        devices=("onednn_bfloat16",),
    ),
    Quirk("dropout", "an empty mask has the dtype of x", is_empty, kinds="dtype", outputs="mask"),
    Quirk(
        "batch_norm_grad",
        "with channels last, a strided scale is read as contiguous",
        lambda c: c.layouts.get("scale", "misaligned") != "misaligned",
        outputs="x_grad",
    ),
    Quirk("batch_norm_grad", "an empty batch ends the process with SIGFPE", is_empty, run=False),
    Quirk(
        "pad pad_grad",
        "it raises for an empty result",
        lambda c: 0 in np.add(c.shapes["x"], np.sum(c.attrs["paddings"], -1, int)),
        EVERY,
        releases="<2.13",
        kinds="exception",
    ),
)

CONVENTIONS = (
    nearest_in_float32("interpolate interpolate_grad", lambda i, old, new: i * (old / new)),
    Quirk("sign", "the sign of NaN is 0", has_nan),
    Quirk(
        "l2_normalize l2_normalize_grad",
        "epsilon is rounded to float16",
        lambda c: (
            (np.linalg.norm(values(c), axis=c.attrs["axis"]) < 0.01) & (c.attrs["epsilon"] < 0.01)
        ),
        ("float16",),
    ),
    Quirk(
        "l2_normalize_grad",
        "the norm and epsilon are compared in 16 bits, where they are equal",
        _norm_rounds_to_epsilon,
        SIXTEEN,
    ),
    Quirk(
        "prod prod_grad", "a partial product leaves float16's range", _product_leaves, ("float16",)
    ),
    Quirk(
        "cross_entropy cross_entropy_grad",
        "the sum for the mean or for smoothing overflows float16",
        lambda c: (gap(c, "logits") + 8).sum() > 2**15,
        ("float16",),
    ),
    Quirk(
        "matmul_grad",
        "one matrix of a broadcast batch overflows float16",
        _large_parts,
        ("float16",),
    ),
    counts_past_half("max_grad min_grad logsumexp logsumexp_grad l2_normalize_grad"),
    overflows_half("reciprocal rsqrt tan atan multiply divide fmod remainder atan2 pow"),
)

QUIRKS = Quirks(
    BUGS,
    CONVENTIONS,
    narrow="""interpolate divide_grad:float16 reciprocal_grad:float16 var_grad take_along_axis_grad
        unfold_grad erf_grad asin_grad acos_grad fmod_grad atan2_grad avg_pool2d_grad pow_grad prod
        prod_grad tile_grad pad_grad gather_grad scatter_add embedding_grad fold max_grad min_grad
        dropout dropout_grad max_pool2d_grad max_pool3d_grad remainder_grad conv*_grad:float16
        conv*_transpose:float16""",
)
NARROW_WITHOUT_ONEDNN = "conv*_grad:bfloat16 conv*_transpose:bfloat16"
"""Where oneDNN has no bfloat16 for the CPU, these run PyTorch's own code, as float16 does."""
