"""Paddle's legacy convolutions, pools, norms, embeddings and losses, in catalogue ops."""

from collections.abc import Callable
from itertools import cycle
from typing import Any

from opharness import ops
from opharness.dtypes import Array
from opharness.models.compose import (
    Rules,
    as_matrix,
    cast,
    move_axis,
    reshape,
    same_padding,
    supported,
    widened,
    windowed,
)
from opharness.models.paddle_call import Call

rule = Rules()


def _layout(c: Call) -> str:
    name = c("data_format", None) or c("data_layout", "NCHW")
    return "NHWC" if name.endswith("C") else "NCHW"


def _channels_second(c: Call, x: Array, function: Callable[[Array], Array]) -> Array:
    if _layout(c) == "NCHW":
        return function(x)
    return move_axis(function(move_axis(x, -1, 1)), 1, -1)


def _paddings(c: Call, x: Array, kernel: Any) -> Any:
    algorithm = c("padding_algorithm", "EXPLICIT")
    if algorithm == "SAME":
        supported(max(c("dilations", (1,))) == 1, "SAME with dilations")
        return same_padding(x.shape[2:], kernel, c("strides"))
    return 0 if algorithm == "VALID" else c("paddings", 0)


def _conv_attrs(c: Call, x: Array) -> dict[str, Any]:
    attrs = {name: c(name, 1) for name in ("strides", "dilations", "groups")}
    return attrs | {"paddings": _paddings(c, x, c.Filter.shape[2:])}


@rule("conv2d", "depthwise_conv2d", "conv3d")
def _conv(c: Call) -> Any:
    def conv(x: Array) -> Array:
        return windowed("conv{}d", x, c.Filter, c.Bias, **_conv_attrs(c, x))

    return {"Output": _channels_second(c, c.Input, conv)}


@rule("conv2d_transpose", "depthwise_conv2d_transpose", "conv3d_transpose")
def _conv_transpose(c: Call) -> Any:
    supported(not c("output_size", ()), "output_size")

    def conv(x: Array) -> Array:
        attrs = _conv_attrs(c, x) | {"output_padding": c("output_padding", ()) or 0}
        return windowed("conv{}d_transpose", x, c.Filter, c.Bias, **attrs)

    return {"Output": _channels_second(c, c.Input, conv)}


@rule("pool2d", "pool3d")
def _pool(c: Call) -> Array:
    def pool(x: Array) -> Array:
        size, kernel = x.shape[2:], c("ksize")
        if c("global_pooling", False):
            attrs = {"kernel_size": size}
        elif c("adaptive", False):
            supported(not any(n % k for n, k in zip(size, kernel)), "adaptive with uneven windows")
            attrs = {"kernel_size": tuple(n // k for n, k in zip(size, kernel))}
        else:
            attrs = {"kernel_size": kernel, "strides": c("strides", 1)}
            attrs |= {"paddings": _paddings(c, x, kernel), "ceil_mode": c("ceil_mode", False)}
        if c("pooling_type") == "max":
            return windowed("max_pool{}d", x, **attrs)
        supported(c("pooling_type") == "avg", f"type {c('pooling_type')}")
        return windowed("avg_pool{}d", x, exclusive=c("exclusive", True), **attrs)

    return _channels_second(c, c.X, pool)


def _interpolate(c: Call, mode: str) -> Array:
    corners = c("align_corners", True)
    usual = not corners if mode == "nearest" else corners or c("align_mode", 1) == 0
    supported(usual and c.Scale is None, "this alignment, or a tensor for the scale")

    def resize(x: Array) -> Array:
        size = c("size", None) or (c("out_h", 0), c("out_w", 0))
        if min(size) <= 0:
            size = tuple(n * scale for n, scale in zip(x.shape[2:], cycle(c("scale"))))
            supported(all(n == int(n) for n in size), "a scale that gives a fractional size")
        return ops.interpolate(x, size=tuple(map(int, size)), mode=mode, align_corners=corners)

    return _channels_second(c, c.X, resize)


rule["nearest_interp_v2"] = lambda c: _interpolate(c, "nearest")
rule["bilinear_interp_v2"] = lambda c: _interpolate(c, "linear")


@rule("batch_norm")
def _batch_norm(c: Call) -> Any:
    results = ops.batch_norm(
        c.X, c.Scale, c.Bias, c.Mean, c.Variance,
        momentum=c("momentum", 0.9),
        epsilon=c("epsilon", 1e-5),
        is_test=c("is_test", False) and not c("trainable_statistics", False),
        use_global_stats=c("use_global_stats", False),
        data_layout=_layout(c),
    )  # fmt: skip
    return dict(zip(("Y", "MeanOut", "VarianceOut", "SavedMean", "SavedVariance"), results))


def _moments(rows: Array) -> dict[str, Array]:
    return {"Mean": ops.mean(widened(rows), axis=-1), "Variance": ops.var(widened(rows), axis=-1)}


@rule("layer_norm")
def _layer_norm(c: Call) -> Any:
    x, axis = c.X, c("begin_norm_axis", 1)
    parameters = (p if p is None else reshape(p, x.shape[axis:]) for p in (c.Scale, c.Bias))
    y = ops.layer_norm(x, *parameters, epsilon=c("epsilon", 1e-5), begin_norm_axis=axis)
    return {"Y": y, **_moments(as_matrix(x, axis))}


@rule("group_norm")
def _group_norm(c: Call) -> Any:
    attrs = {"groups": c("groups"), "epsilon": c("epsilon", 1e-5), "data_layout": _layout(c)}
    x = c.X if _layout(c) == "NCHW" else move_axis(c.X, -1, 1)
    rows = reshape(x, (x.shape[0], c("groups"), -1))
    return {"Y": ops.group_norm(c.X, c.Scale, c.Bias, **attrs), **_moments(rows)}


@rule("instance_norm")
def _instance_norm(c: Call) -> Any:
    epsilon, moments = c("epsilon", 1e-5), _moments(as_matrix(c.X, 2))
    return {
        "Y": ops.instance_norm(c.X, c.Scale, c.Bias, epsilon=epsilon),
        "SavedMean": moments["Mean"],
        "SavedVariance": ops.rsqrt(moments["Variance"] + epsilon),
    }


@rule("dropout")
def _dropout(c: Call) -> Any:
    """`downgrade_in_infer` scales by 1 - p at inference, and not at all in training."""
    p, training = c("dropout_prob", 0.5), not c("is_test", False)
    y, mask = ops.dropout(c.X, p=p, seed=c.seed, training=training)
    if c("dropout_implementation", "downgrade_in_infer") != "upscale_in_train":
        y = ops.scale(y, scale=1 - p)
    return {"Out": y, "Mask": cast(mask, "uint8")}


def _embedding(c: Call, index: Array) -> Array:
    padding = c("padding_idx", -1)
    return ops.embedding(index, c.W, padding_idx=None if padding == -1 else padding)


rule["lookup_table"] = lambda c: _embedding(c, reshape(c.Ids, c.Ids.shape[:-1]))
rule["lookup_table_v2"] = lambda c: _embedding(c, c.Ids)


@rule("softmax_with_cross_entropy")
def _cross_entropy(c: Call) -> Any:
    supported(c("use_softmax", True), "use_softmax=False")
    logits, axis = c.Logits, c("axis", -1)
    if c("soft_label", False):
        loss = -ops.sum(c.Label * ops.log_softmax(logits, axis=axis), axis=axis)
    else:
        label = ops.squeeze(c.Label, axis=axis) if c.Label.ndim == logits.ndim else c.Label
        attrs = {"axis": axis, "ignore_index": c("ignore_index", -100), "reduction": "none"}
        loss = ops.cross_entropy(logits, label, **attrs)
    return {"Loss": ops.unsqueeze(loss, axis=axis), "Softmax": ops.softmax(logits, axis=axis)}
