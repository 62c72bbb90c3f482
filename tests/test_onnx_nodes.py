"""The references, and the translation to them, against the node tests of the `onnx` package."""

import re
import warnings
from collections import Counter
from fnmatch import fnmatchcase

import numpy as np
import pytest

import opharness
from opharness.dtypes import FORMATS, widen
from opharness.ops import catalogue

onnx = pytest.importorskip("onnx")

NO_SUCH_OP = {
    "loops and containers": "Loop Scan LinearAttention Optional* Sequence* *ToSequence",
    "recurrent layers": "GRU LSTM RNN",
    "bit operations": "Bit* Pack Unpack DequantizePacked",
    "text, images and classical learning": "ai.onnx.* ImageDecoder Regex* String* TfIdfVectorizer",
    "signal processing": "DFT STFT MelWeightMatrix",
    "detection and warping": "DeformConv GridSample MaxUnpool NonMaxSuppression RoiAlign",
    "others": "CumProd Det ReverseSequence TensorScatter Unique",
}
"""The ONNX ops that the catalogue has nothing for, by kind."""
NO_SUCH_FORM = {
    r"dtype (u?int(2|4|16)|uint(32|64)|float4\w+|float8\w+nu?z?u?|string)": "we lack the dtype",
    r"not a tensor": "we have tensors only",
    r"AveragePool \(dilations\)": "avg_pool2d and avg_pool3d have no dilations",
    r"MaxPool \(output 2\)": "max_pool2d gives no indices",
    r"(Quantize|Dequantize)Linear \((blocks|to float8)": "ours is to 8-bit integers, by channel",
    r"Einsum \(a diagonal\)": "no op reads a diagonal",
    r"Resize \(tf_crop_and_resize\)": "interpolate has no region of interest",
    r"Scatter\w+ \(reduction": "scatters only replace or add",
}
"""What else the loader may refuse, and why."""
NOT_COMPARED = {
    "test_bernoulli*": "the expected values are one draw of NumPy's generator",
    "test_training_dropout": "likewise",
    "test_training_dropout_default*": "likewise",
    "test_training_dropout_mask": "likewise",
    "test_dynamicquantizelinear": "0.5 / scale is 25.4999991, and a tie in float32: both are valid",
}


def array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def write(case, path):
    """Save a case as a model, and return its feed."""
    model, graph = case.model, case.model.graph
    for opset in model.opset_import:  # these few ops have not changed since
        opset.version = max(opset.version, 9) if not opset.domain else opset.version
    pairs = zip(graph.input, case.data_sets[0][0])
    feed = {info.name: array(x) for info, x in pairs if info.type.HasField("tensor_type")}
    if graph.node[0].op_type in ("Clip", "Gemm"):  # constants make them `clip` and `linear`
        for name in list(feed)[1:]:
            graph.initializer.append(onnx.numpy_helper.from_array(feed.pop(name), name))
    onnx.save(model, path)
    return feed


def is_listed(case, refusal):
    kind = ".".join(
        filter(None, [case.model.graph.node[0].domain, case.model.graph.node[0].op_type])
    )
    patterns = " ".join(NO_SUCH_OP.values()).split()
    lacks = refusal.partition("unsupported ops: ")[2].split(", ")
    return all(
        any(fnmatchcase(name, pattern) for pattern in patterns for name in (kind, lack))
        or any(re.search(pattern, lack) for pattern in NO_SUCH_FORM)
        for lack in lacks
    )


def difference(case, actual, expected):
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"{actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
    if actual.dtype not in FORMATS:
        return None if np.array_equal(actual, expected) else "other values"
    # ONNX rounds each step of attention to bfloat16, one unit of which exceeds its own rtol.
    stepwise = case.name.startswith("test_attention") and actual.dtype.name == "bfloat16"
    rtol = 2.0**-6 if stepwise else case.rtol
    close = np.isclose(widen(actual), widen(expected), rtol, case.atol, equal_nan=True)
    return None if close.all() else f"{np.count_nonzero(~close)} of {close.size} values differ"


def test_the_references_agree_with_every_node_test_whose_op_we_have(tmp_path):
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    counts, reached, problems, path = Counter(), set(), {}, tmp_path / "case.onnx"
    for case in cases:
        if "_expanded" in case.name:  # another case again, with its op written out in others
            counts["repeats"] += 1
            continue
        feed = write(case, path)
        try:
            program, _ = opharness.load_model(path, inputs=feed)
        except opharness.UsageError as refusal:
            counts["refused"] += 1
            if not is_listed(case, str(refusal)):
                problems[case.name] = str(refusal)
            continue
        outputs = program.reference(feed)
        if any(fnmatchcase(case.name, pattern) for pattern in NOT_COMPARED):
            counts["not compared"] += 1
            continue
        for actual, expected in zip(outputs, case.data_sets[0][1], strict=True):
            if flaw := difference(case, actual, array(expected)):
                problems[case.name] = flaw
        counts["through references" if program.nodes else "folded"] += 1
        reached |= {node.op.name for node in program.needed(program.outputs)}
    print(dict(counts))
    assert not problems
    assert counts["through references"] >= 1000
    assert len(reached & catalogue().keys()) >= 114
