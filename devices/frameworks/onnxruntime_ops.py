"""Our ops as ONNX nodes. Each kernel's first parameter, `node`, runs one in ONNX Runtime."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper

from opharness import Unsupported
from opharness.devices.frameworks.framework import Kernel
from opharness.devices.frameworks.spelling import (
    Pairs,
    Shape,
    axes,
    channels_second,
    fixed,
    needs,
    pads_once,
    with_axis,
)
from opharness.dtypes import DTYPES, EVERY, Array
from opharness.models.onnx_names import SAME

OPSET, IR_VERSION = 23, 11


@dataclass(frozen=True)
class Runner:
    provider: str
    threads: int
    """0 lets ONNX Runtime choose."""

    def __call__(self, op_type: str, *inputs: Array, outputs: int = 1, **attrs: Any) -> Any:
        while inputs[-1] is None:
            inputs = inputs[:-1]
        types = tuple(None if x is None else x.dtype for x in inputs)
        session = _session(self, op_type, types, outputs, tuple(attrs.items()))
        feed = {f"x{i}": np.asarray(x, order="C") for i, x in enumerate(inputs) if x is not None}
        results = session.run(None, feed)
        return results[0] if outputs == 1 else tuple(results)

    def read_provider_options(self) -> dict[str, str]:
        """The options that the provider's sessions get, with their defaults."""
        session = _session(self, "Relu", (DTYPES["float32"],), 1, ())
        return dict(session.get_provider_options()[self.provider])


@lru_cache(maxsize=16)
def _session(
    runner: Runner, op_type: str, types: tuple[Any, ...], outputs: int, attrs: tuple[Any, ...]
) -> Any:
    """A model of one node, which takes inputs of any shapes."""
    names = [f"x{i}" if kind is not None else "" for i, kind in enumerate(types)]
    results = [f"y{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, **dict(attrs))],
        op_type,
        [
            helper.make_tensor_value_info(name, _type(kind), None)
            for name, kind in zip(names, types)
            if kind is not None
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
    )
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = runner.threads, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if runner.provider != "CPUExecutionProvider":
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, [runner.provider], enable_fallback=False
    )
    if session.get_providers()[0] != runner.provider:
        raise Unsupported(f"{runner.provider} did not start")
    return session


def _type(dtype: Any) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def _ints(values: Any) -> Array:
    return np.array(values, np.int64, ndmin=1)


def _plain(op_type: str, **renamed: str) -> Kernel:
    """The op with our inputs. `renamed` gives, for each of its attributes, our name."""
    return lambda node, *inputs, **attrs: node(
        op_type, *inputs, **{theirs: attrs[ours] for theirs, ours in renamed.items()}
    )


def _matmul(node: Runner, x: Array, y: Array, transpose_x: bool, transpose_y: bool) -> Array:
    if x.ndim == y.ndim == 2 and (transpose_x or transpose_y):
        return node("Gemm", x, y, transA=int(transpose_x), transB=int(transpose_y))
    pairs = ((x, transpose_x), (y, transpose_y))
    return node("MatMul", *(t.mT if flag and t.ndim > 1 else t for t, flag in pairs))


def _linear(node: Runner, x: Array, weight: Array, bias: Array) -> Array:
    rows = x.reshape(np.prod(x.shape[:-1], dtype=int), x.shape[-1])
    return node("Gemm", rows, weight, bias).reshape(*x.shape[:-1], weight.shape[1])


def _reduction(op_type: str, *, widens: bool = False) -> Kernel:
    def kernel(node: Runner, x: Array, axis: Any, keepdims: bool) -> Array:
        named = None if axis is None else _ints(axis)
        return node(op_type, _summable(node, x) if widens else x, named, keepdims=int(keepdims))

    return kernel


def _summable(node: Runner, x: Array) -> Array:
    """Our sums and products of integers are int64."""
    return node("Cast", x, to=_type(DTYPES["int64"])) if x.dtype == np.int32 else x


def _position(op_type: str) -> Kernel:
    def kernel(node: Runner, x: Array, axis: int | None, keepdims: bool) -> Array:
        if axis is None:
            return node(op_type, x.reshape(-1)).reshape((1,) * x.ndim * keepdims)
        return node(op_type, x, axis=axis, keepdims=int(keepdims))

    return kernel


def _split(node: Runner, x: Array, sections: int | Shape, axis: int) -> list[Array]:
    if isinstance(sections, int):
        sections = (x.shape[axis] // sections,) * sections
    parts = node("Split", x, _ints(sections), outputs=len(sections), axis=axis)
    return list(parts) if len(sections) > 1 else [parts]


def _tile(node: Runner, x: Array, repeats: Shape) -> Array:
    x = x.reshape((1,) * (len(repeats) - x.ndim) + x.shape)
    return node("Tile", x, _ints((1,) * (x.ndim - len(repeats)) + repeats))


def _cast(node: Runner, x: Array, dtype: str) -> Array:
    needs(dtype in EVERY and dtype != "bfloat16", "a result that NumPy has a dtype for")
    return node("Cast", x, to=_type(DTYPES[dtype]))


def _scattering(reduction: str) -> Kernel:
    def kernel(node: Runner, x: Array, index: Array, updates: Array, axis: int) -> Array:
        lined_up = index.reshape(-1, *(1,) * (x.ndim - axis % x.ndim - 1))
        spots = np.broadcast_to(lined_up, updates.shape)
        return node("ScatterElements", x, spots, updates, axis=axis, reduction=reduction)

    return kernel


def _take_along_axis(node: Runner, x: Array, index: Array, axis: int) -> Array:
    needs(with_axis(x.shape, axis, ()) == with_axis(index.shape, axis, ()), "an index of x's shape")
    return node("GatherElements", x, index, axis=axis)


def _pads(paddings: Pairs) -> Shape:
    """All that come before, then all that come after."""
    return tuple(width for side in zip(*paddings) for width in side)


def _pad(node: Runner, x: Array, paddings: Pairs, mode: str, value: float) -> Array:
    pads_once(x.shape, paddings, mode)
    return node("Pad", x, _ints(_pads(paddings)), np.array(value, x.dtype), mode=mode)


def _windowed(op_type: str) -> Kernel:
    def kernel(node: Runner, *inputs: Array, paddings: Pairs, **attrs: Any) -> Array:
        if "exclusive" in attrs:
            attrs["count_include_pad"] = not attrs.pop("exclusive")
        names = {"groups": "group", "kernel_size": "kernel_shape"}
        attrs = {names.get(name, name): value for name, value in attrs.items()}
        return node(op_type, *inputs, pads=_pads(paddings), **attrs)

    return kernel


def _resize(node: Runner, x: Array, size: Shape, mode: str, align_corners: bool) -> Array:
    linear = "align_corners" if align_corners else "half_pixel"
    return node(
        "Resize",
        *(x, None, None, _ints(x.shape[:2] + size)),
        mode=mode,
        nearest_mode="floor",
        coordinate_transformation_mode="asymmetric" if mode == "nearest" else linear,
    )


def _or_full(parameter: Array, shape: Any, value: int, x: Array) -> Array:
    return np.full(shape, value, x.dtype) if parameter is None else parameter


def _over_last_axes(op_type: str) -> Kernel:
    def kernel(node: Runner, x: Array, scale: Array, *bias: Array, **attrs: Any) -> Array:
        axis = attrs["begin_norm_axis"]
        scale = _or_full(scale, x.shape[axis:], 1, x)
        return node(op_type, x, scale, *bias, axis=axis, epsilon=attrs["epsilon"])

    return kernel


def _instance_norm(node: Runner, x: Array, scale: Array, bias: Array, **attrs: Any) -> Array:
    x, back = channels_second(x, attrs["data_layout"], np.moveaxis)
    affine = _or_full(scale, x.shape[1], 1, x), _or_full(bias, x.shape[1], 0, x)
    return back(node("InstanceNormalization", x, *affine, epsilon=attrs["epsilon"]))


def _attention(node: Runner, q: Array, k: Array, v: Array, mask: Array, **attrs: Any) -> Array:
    needs(q.size, "a query")
    if mask is not None:
        mask = np.broadcast_to(mask, (*mask.shape[:-2], q.shape[2], k.shape[2]))
    return node("Attention", q, k, v, mask, is_causal=int(attrs["causal"]), scale=attrs["scale"])


def _quantize(node: Runner, x: Array, scale: Array, zero_point: Array, axis: int) -> Array:
    needs(x.dtype == scale.dtype, "x and the scale in one dtype")
    zero_point = np.zeros(scale.shape, np.int8) if zero_point is None else zero_point
    return node("QuantizeLinear", x, scale, zero_point, axis=axis)


KERNELS: dict[str, Kernel] = {
    **{ours: _plain(theirs) for theirs, ours in SAME.items()},
    "leaky_relu": _plain("LeakyRelu", alpha="negative_slope"),
    "elu": _plain("Elu", alpha="alpha"),
    "hardsigmoid": _plain("HardSigmoid", alpha="slope", beta="offset"),
    "softplus": fixed(_plain("Softplus"), beta=1),
    "gelu": lambda node, x, approximate: node(
        "Gelu", x, approximate="tanh" if approximate else "none"
    ),
    "clip": lambda node, x, min, max: node(
        "Clip", x, *(None if bound is None else np.array(bound, x.dtype) for bound in (min, max))
    ),
    "fmod": lambda node, x, y: node("Mod", x, y, fmod=1),
    "add_n": lambda node, xs: node("Sum", *xs),
    "sum": _reduction("ReduceSum", widens=True),
    "prod": _reduction("ReduceProd", widens=True),
    "mean": _reduction("ReduceMean"),
    "max": _reduction("ReduceMax"),
    "min": _reduction("ReduceMin"),
    "logsumexp": _reduction("ReduceLogSumExp"),
    "argmax": _position("ArgMax"),
    "argmin": _position("ArgMin"),
    "cumsum": lambda node, x, axis: node("CumSum", _summable(node, x), np.array(axis, np.int64)),
    "softmax": _plain("Softmax", axis="axis"),
    "log_softmax": _plain("LogSoftmax", axis="axis"),
    "reshape": lambda node, x, shape: node("Reshape", x, _ints(shape), allowzero=1),
    "transpose": lambda node, x, perm: node(
        "Transpose", x, perm=tuple(axis % x.ndim for axis in perm) if perm else None
    ),
    "squeeze": lambda node, x, axis: node(
        "Squeeze", x, None if axis is None else _ints(axes(axis, x.ndim))
    ),
    "unsqueeze": lambda node, x, axis: node("Unsqueeze", x, _ints(axis)),
    "expand": lambda node, x, shape: node("Expand", x, _ints(shape)),
    "tile": _tile,
    "tril": lambda node, x, diagonal: node("Trilu", x, np.array(diagonal, np.int64), upper=0),
    "concat": lambda node, xs, axis: node("Concat", *xs, axis=axis),
    "split": _split,
    "slice": lambda node, x, **window: node(
        "Slice", x, *(_ints(window[name]) for name in ("starts", "ends", "axes", "steps"))
    ),
    "pad": _pad,
    "cast": _cast,
    "gather": _plain("Gather", axis="axis"),
    "take_along_axis": _take_along_axis,
    "scatter": _scattering("none"),
    "scatter_add": _scattering("add"),
    "topk": lambda node, x, k, axis, largest: node(
        "TopK", x, _ints(k), outputs=2, axis=axis, largest=int(largest)
    ),
    "matmul": _matmul,
    "linear": _linear,
    **dict.fromkeys(("conv2d", "conv3d"), _windowed("Conv")),
    **dict.fromkeys(("conv2d_transpose", "conv3d_transpose"), _windowed("ConvTranspose")),
    **dict.fromkeys(("max_pool2d", "max_pool3d"), _windowed("MaxPool")),
    **dict.fromkeys(("avg_pool2d", "avg_pool3d"), _windowed("AveragePool")),
    "interpolate": _resize,
    "layer_norm": _over_last_axes("LayerNormalization"),
    "rms_norm": _over_last_axes("RMSNormalization"),
    "instance_norm": _instance_norm,
    "attention": _attention,
    "quantize": _quantize,
    "dequantize": _plain("DequantizeLinear", axis="axis"),
}
