"""Writes one-op legacy programs to a folder, with the values that Paddle's executor gives.

Paddle supplies each op's default attributes, its output slots and its backward ops.
"""

import json
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle.base import core
from paddle.base.framework import OpProtoHolder

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype("float32")


def unit(*shape):
    return RNG.uniform(0.1, 0.9, shape).astype("float32")


def ints(limit, *shape):
    return RNG.integers(limit, size=shape)


def each(kinds, inputs, **attrs):
    return [(kind, inputs, attrs) for kind in kinds.split()]


X, IMAGE, VOLUME = {"X": normal(2, 3, 4)}, normal(2, 4, 7, 6), normal(1, 2, 4, 5, 4)
BOOLS = {"X": normal(2, 3) > 0, "Y": normal(2, 3) > 0}
AFFINE = {"X": IMAGE, "Scale": normal(4), "Bias": normal(4)}
STATISTICS = {**AFFINE, "Mean": normal(4), "Variance": unit(4)}
CONV = {"Input": IMAGE, "Filter": normal(4, 2, 3, 2)}
DEPTHWISE = {"Input": IMAGE, "Filter": normal(4, 1, 3, 3)}
WINDOW = {"strides": [2, 1], "paddings": [1, 0]}
CUBE = {"strides": [1, 2, 1], "paddings": [0, 1, 1], "dilations": [1, 1, 1], "groups": 1}
CASES = [
    *each("abs sign floor ceil square exp expm1 sin cos atan sinh cosh tanh erf relu", X),
    *each("sigmoid silu mish assign isnan_v2 isfinite_v2 gelu swish hard_swish relu6", X),
    *each("mean hard_sigmoid leaky_relu softplus", X),
    *each("reciprocal sqrt rsqrt log log2 log1p tan asin acos", {"X": unit(2, 3)}),
    *each("elu leaky_relu", X, alpha=0.3),
    *each("gelu", X, approximate=True),
    *each("logical_not reduce_any reduce_all", {"X": BOOLS["X"]}),
    *each("logical_and logical_or logical_xor", BOOLS),
    *each("elementwise_add elementwise_sub elementwise_mul", {**X, "Y": normal(3)}, axis=1),
    *each("elementwise_max elementwise_min elementwise_div", {**X, "Y": unit(3, 1)}),
    *each("elementwise_pow", {"X": unit(2, 3), "Y": normal(3)}),
    *each(
        "elementwise_mod elementwise_floordiv elementwise_div equal not_equal less_than "
        "less_equal greater_than greater_equal",
        {"X": ints(9, 4, 5) - 4, "Y": ints(3, 5) + 1},
    ),
    *each("softmax log_softmax", X, axis=1),
    *each("arg_max arg_min", X, axis=1, dtype=3),
    *each("reduce_sum reduce_mean reduce_max reduce_min reduce_prod", X, dim=[0, -1]),
    *each("reduce_sum", X, dim=[], reduce_all=True, keep_dim=True),
    *each("logsumexp", X, axis=[1], keepdim=True),
    *each("clip", X, min=-0.5, max=0.25),
    *each("pow", {"X": unit(3)}, factor=2.5),
    *each("scale", X, scale=2.0, bias=0.5, bias_after_scale=False),
    *each("cast", X, in_dtype=5, out_dtype=2),
    *each("cumsum", X, axis=1, exclusive=True, reverse=True),
    *each("sum", {"X": [normal(3), normal(3)]}),
    *each("concat stack", {"X": [normal(2, 3), normal(2, 3)]}, axis=1),
    *each("where", {"Condition": BOOLS["X"], "X": normal(2, 3), "Y": normal(2, 3)}),
    *each("matmul_v2", {**X, "Y": normal(5, 4)}, trans_y=True),
    *each("matmul", {**X, "Y": normal(3, 5)}, transpose_X=True, alpha=0.5),
    *each("bmm", {**X, "Y": normal(2, 4, 2)}),
    *each("mul", {**X, "Y": normal(12, 5)}),
    *each("shape", {"Input": IMAGE}),
    *each("range", {"Start": np.array([1]), "End": np.array([9]), "Step": np.array([3])}),
    *each("fill_any_like", X, value=1.5),
    *each("fill_constant", {}, shape=[2, 1], value=3.0, str_value="3", dtype=3),
    *each("assign_value", {}, shape=[2, 1], dtype=5, fp32_values=[1.5, 2.0]),
    *each("tile", X, repeat_times=[2, 1]),
    *each("flip", X, axis=[1]),
    *each("tril_triu", X, diagonal=1, lower=False),
    *each("gather", {**X, "Index": ints(3, 5)}, axis=1),
    *each("index_select", {**X, "Index": ints(3, 5)}, dim=1),
    *each("take_along_axis", {"Input": X["X"], "Index": ints(3, 2, 2, 4)}, Axis=1),
    *each("one_hot_v2", {"X": ints(4, 3)}, depth=4),
    *each("sgd", {"Param": normal(3), "LearningRate": unit(1), "Grad": normal(3)}),
    *each("reshape reshape2", X, shape=[0, -1, 2]),
    *each("transpose2", X, axis=[2, 0, 1]),
    *each("squeeze2", {"X": normal(1, 3, 1)}, axes=[1, -1]),
    *each("unsqueeze2", X, axes=[2, 0]),
    *each("flatten_contiguous_range", {"X": IMAGE}, start_axis=1, stop_axis=-2),
    *each("expand_v2", {"X": normal(3, 1)}, shape=[2, -1, 4]),
    *each("split", X, sections=[1, -1], axis=2, num=0),
    *each("slice", {"Input": IMAGE}, axes=[1, 2], starts=[1, -3], ends=[2, 99], decrease_axis=[1]),
    *each(
        "strided_slice",
        {"Input": IMAGE},
        axes=[2],
        starts=[1],
        ends=[6],
        strides=[2],
        infer_flags=[1],
    ),
    *each("pad", X, paddings=[0, 1, 2, 0, 1, 1], pad_value=0.5),
    *each("top_k_v2", X, k=2),
    *each("argsort", X, axis=1, descending=True),
    *each("conv2d conv2d_transpose", CONV, **WINDOW, groups=2, dilations=[1, 2]),
    *each("conv2d", CONV, **WINDOW, groups=2, padding_algorithm="SAME"),
    *each("conv2d", {**CONV, "Input": normal(1, 5, 5, 2)}, data_format="NHWC"),
    *each("depthwise_conv2d depthwise_conv2d_transpose", DEPTHWISE, **WINDOW, groups=4),
    *each("conv3d conv3d_transpose", {"Input": VOLUME, "Filter": normal(2, 2, 2, 3, 2)}, **CUBE),
    *each("pool2d", {"X": IMAGE}, **WINDOW, ksize=[3, 2], pooling_type="max"),
    *each("pool2d", {"X": IMAGE}, **WINDOW, ksize=[3, 2], pooling_type="avg", exclusive=False),
    *each("pool2d", {"X": IMAGE}, ksize=[2, 2], strides=[2, 2], pooling_type="avg", ceil_mode=True),
    *each("pool2d", {"X": IMAGE}, ksize=[1, 2], pooling_type="avg", adaptive=True),
    *each("pool3d", {"X": VOLUME}, ksize=[1, 1, 1], pooling_type="max", global_pooling=True),
    *each(
        "nearest_interp_v2",
        {"X": IMAGE},
        out_h=9,
        out_w=4,
        align_corners=False,
        interp_method="nearest",
    ),
    *each("bilinear_interp_v2", {"X": IMAGE}, scale=[2.0, 2.0], align_corners=False, align_mode=0),
    *each("batch_norm", STATISTICS, momentum=0.8),
    *each("batch_norm", STATISTICS, use_global_stats=True),
    *each("layer_norm", {**X, "Scale": normal(12), "Bias": normal(12)}),
    *each("group_norm", AFFINE, groups=2),
    *each("instance_norm", AFFINE),
    *each("dropout", X, dropout_prob=0.25, is_test=True),
    *each("lookup_table_v2", {"W": normal(4, 3), "Ids": ints(4, 2, 5)}, padding_idx=1),
    *each("lookup_table", {"W": normal(4, 3), "Ids": ints(4, 5, 1)}),
    *each("softmax_with_cross_entropy", {"Logits": normal(5, 4), "Label": ints(4, 5, 1)}),
    *each(
        "softmax_with_cross_entropy",
        {"Logits": normal(1, 4), "Label": np.float32([[0.1, 0.2, 0.3, 0.4]])},
        soft_label=True,
    ),
]
SCRATCH = ("XShape", "ReserveSpace", "Mask")
FORWARD_ONLY = ("matmul", "pad", "lookup_table", "dropout")
"""Paddle no longer runs these legacy backward ops; dropout's is random."""
IN_PLACE = {"MeanOut": ["in_Mean0"], "VarianceOut": ["in_Variance0"], "MasterParamOut": []}
CODES = {"bool": 0, "int32": 2, "int64": 3, "float32": 5}


def build(kind, inputs, attrs, seed=None):
    """The program, its feed and its results; given a seed, with the backward ops."""
    desc, feed = core.ProgramDesc(), {}
    block = desc.block(0)

    def variable(name, x=None):
        made = block.var(name.encode())
        made.set_type(core.VarDesc.VarType.DENSE_TENSOR)
        made.set_dtype(core.VarDesc.VarType(CODES["float32" if x is None else x.dtype.name]))
        if x is not None:
            made.set_shape(x.shape)
            feed[name] = x
        return name

    def finish(op):
        for name in op.output_arg_names():
            variable(name)
        op.check_attrs()
        op.infer_var_type(block)
        op.infer_shape(block)

    proto, op = OpProtoHolder.instance().get_op_proto(kind), block.append_op()
    op.set_type(kind)
    for slot in (slot.name for slot in proto.inputs):
        given = inputs.get(slot, [])
        arrays = given if isinstance(given, list) else [given]
        op.set_input(slot, [variable(f"in_{slot}{i}", x) for i, x in enumerate(arrays)])
    for slot in proto.outputs:
        names = [f"{slot.name}{i}" for i in range(1 + slot.duplicable)]
        op.set_output(slot.name, IN_PLACE.get(slot.name, names))
    for name, value in attrs.items():
        op._set_attr(name, value)
    finish(op)
    results = [name for name in op.output_arg_names() if name[:-1] not in SCRATCH]
    if "use_global_stats" in attrs:  # Paddle leaves the saved statistics unset
        results = ["Y0"]
    fixed = {name for name, x in feed.items() if x.dtype != np.float32}
    fixed |= {"in_Label0", "in_Mean0", "in_Variance0"}
    if (
        seed
        and kind not in FORWARD_ONLY
        and feed.keys() - fixed
        and core.has_non_empty_grad_op_maker(kind)
    ):
        for backward in core.get_grad_op_desc(op, fixed, [])[0]:
            for name in backward.input_arg_names():
                if name == "XShape0@GRAD":
                    backward.set_input("XShape@GRAD", [])
                elif name.endswith("@GRAD"):
                    variable(name, normal(*seed[name.removesuffix("@GRAD")].shape))
            (copy := block.append_op()).copy_from(backward)
            finish(copy)
            results += [name for name in copy.output_arg_names() if name != "@EMPTY@"]
    return desc, feed, results


def run(desc, feed, results):
    for name, x in feed.items():
        op = desc.block(0)._prepend_op()
        op.set_type("data")
        op.set_output("out", [name])
        for key, value in {"name": name, "dtype": CODES[x.dtype.name], "place": 0}.items():
            op._set_attr(key, value)
        op._set_int64s_attr("shape", x.shape)
    for name in results:  # an item of a list cannot be fetched itself
        op = desc.block(0).append_op()
        op.set_type("assign")
        op.set_input("X", [name])
        op.set_output("Out", [f"copy of {name}"])
        desc.block(0).var(f"copy of {name}".encode()).set_type(core.VarDesc.VarType.DENSE_TENSOR)
        op.infer_var_type(desc.block(0))
        op.infer_shape(desc.block(0))
    program, values = paddle.pir.translate_to_pir_with_param_map(desc)
    fetch = [values[f"copy of {name}"][-1] for name in results]
    copies = {name: x.copy() for name, x in feed.items()}
    copies["XShape0"] = feed.get("in_X0")  # the translation asks for it, as x's shape
    arrays = paddle.static.Executor().run(program, copies, fetch, scope=core.Scope())
    return dict(zip(results, arrays))


def main(folder):
    paddle.enable_static()
    paddle.disable_signal_handler()  # with it, a crash hangs
    for number, case in enumerate(CASES):
        forward = run(*build(*case))
        floats = any(x.dtype == np.float32 for x in forward.values())
        desc, feed, results = build(*case, seed=forward if floats else None)
        (folder / f"{number}.pdmodel").write_bytes(desc.serialize_to_string())
        np.savez(folder / f"{number}.feed.npz", **feed)
        np.savez(folder / f"{number}.npz", **run(desc, feed, results))
    (folder / "kinds.json").write_text(json.dumps([kind for kind, _, _ in CASES]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
