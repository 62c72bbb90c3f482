"""Real models, node by node on each place: `python -m benchmarks.models`.

Needs huggingface_hub and safetensors, and the extra `onnxruntime`. Each check runs the real
command in a process of its own, so that its time and peak memory are its own.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import opharness
from opharness.checking.expect import rounded_reference
from opharness.models.feed import completed
from opharness.place import active
from opharness.places import require_place
from opharness.programs.execute import run_node
from opharness.reports.summary import table

PLACES = ("cpu", "xpu", "onednn")
SECONDS, GIGABYTES = 120, 4
AGREEMENT = {"reference": 1e-4, "cpu": 1e-4, "onednn": 1e-4, "xpu": 1e-2}
"""The largest difference from ONNX Runtime's output, over that output's largest element. The xpu
multiplies in int16, which keeps 15 bits of a tensor's largest value."""


@dataclass(frozen=True)
class Subject:
    name: str
    path: Path
    dims: Mapping[str, int]
    fault: str
    """One of the xpu's."""
    culprit: str
    """The first node that uses the faulty part."""

    @property
    def faulty(self) -> str:
        return f"xpu:fault={self.fault}"


def resnet18(weights: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    """The graph of timm's ResNet-18, with its batch norms as nodes."""
    nodes = []

    def node(kind, name, *inputs, **attrs):
        nodes.append(helper.make_node(kind, inputs, [name], name, **attrs))
        return name

    def conv_norm(x, conv, norm, stride):
        pads = [weights[f"{conv}.weight"].shape[-1] // 2] * 4
        x = node("Conv", conv, x, f"{conv}.weight", strides=[stride] * 2, pads=pads)
        parameters = (f"{norm}.{p}" for p in ("weight", "bias", "running_mean", "running_var"))
        return node("BatchNormalization", norm, x, *parameters)

    x = node("Relu", "act1", conv_norm("image", "conv1", "bn1", 2))
    x = node("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{i}.{j}" for i in range(1, 5) for j in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = node("Relu", f"{block}.act1", conv_norm(x, f"{block}.conv1", f"{block}.bn1", stride))
        y = conv_norm(y, f"{block}.conv2", f"{block}.bn2", 1)
        if stride == 2:
            x = conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = node("Relu", f"{block}.act2", node("Add", f"{block}.add", x, y))
    x = node("Flatten", "flatten", node("GlobalAveragePool", "pool", x))
    node("Gemm", "fc", x, "fc.weight", "fc.bias", transB=1)
    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", 3, 224, 224])],
        [helper.make_tensor_value_info("fc", onnx.TensorProto.FLOAT, ["batch", 1000])],
        [numpy_helper.from_array(x, name) for name, x in weights.items() if x.ndim],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 15)], ir_version=8)


def subjects(folder: Path) -> list[Subject]:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    minilm = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    onnx.save(resnet18(weights), resnet := folder / "resnet18.onnx")
    return [
        Subject(
            "MiniLM",
            minilm,
            {"batch_size": 2, "sequence_length": 128},
            "narrow-accumulator",
            "/embeddings/LayerNorm/ReduceMean",
        ),
        Subject(
            "ResNet-18",
            resnet,
            {"batch": 2},
            "claims-float",
            "conv1",
        ),
    ]


def command(subject: Subject, place: str, folder: Path) -> tuple[int, str, list[str]]:
    """The exit code and output of `opharness model`, and what it cost."""
    dims = [f"--dim={name}={size}" for name, size in subject.dims.items()]
    words = [sys.executable, "-m", "opharness", "model", subject.path, "--place", place, *dims]
    start = time.monotonic()
    with (folder / "errors").open("w") as errors:
        child = subprocess.Popen(
            words,
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        )
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    code = child.returncode = os.waitstatus_to_exitcode(status)
    seconds, gigabytes = time.monotonic() - start, usage.ru_maxrss * 1024 / 1e9
    cost = [f"{seconds:.1f}", f"{usage.ru_utime + usage.ru_stime:.1f}", f"{gigabytes:.2f}"]
    return code, output if code in (0, 1) and output else (folder / "errors").read_text(), cost


def final_output(program: opharness.Program, feed: Mapping, name: str) -> tuple[np.ndarray, int]:
    """The whole model on a place, and how many nodes that it lacks came from the reference."""
    if name == "reference":
        return program.reference(feed)[0], 0
    place, lacking = require_place(name), []

    def step(node, inputs):
        try:
            return run_node(place, node, inputs)
        except opharness.Unsupported:
            lacking.append(node)
            return rounded_reference(node.op, inputs, node.attrs)

    with active(place):
        return program.evaluate(feed, step)[0], len(lacking)


def disagreements(subject: Subject) -> Iterator[tuple[str, float, int]]:
    program, _ = opharness.load_model(subject.path, dims=subject.dims)
    feed = completed(program, {}, 0)
    (theirs,) = onnxruntime.InferenceSession(subject.path).run(None, feed)
    for name in AGREEMENT:
        ours, lacking = final_output(program, feed, name)
        yield name, float(np.abs(ours - theirs).max() / np.abs(theirs).max()), lacking


def main() -> int:
    rows, missed = [["model", "place", "wall s", "CPU s", "peak GB", "verdict"]], []
    with tempfile.TemporaryDirectory() as name:
        models = subjects(folder := Path(name))
        for subject in models:
            for place in (*PLACES, subject.faulty):
                code, output, cost = command(subject, place, folder)
                print(f"== {subject.name} on {place}\n{output}", flush=True)
                named = f"first wrong node: {subject.culprit} " in output
                right = code == 1 and named if place == subject.faulty else code == 0
                if not right or float(cost[0]) > SECONDS or float(cost[2]) > GIGABYTES:
                    missed.append(f"{subject.name} on {place}")
                rows.append(
                    [subject.name, place, *cost, output.splitlines()[-1].partition(": ")[2]]
                )
        print("\n".join(table(rows)), "\n\ndifference from ONNX Runtime, over its largest element:")
        for subject in models:
            for place, share, lacking in disagreements(subject):
                note = f" (nodes that it lacks, taken from the reference: {lacking})" * bool(
                    lacking
                )
                print(f"{subject.name}, {place}: {share:.1e}{note}")
                if not share <= AGREEMENT[place]:
                    missed.append(f"the output of {subject.name} on {place}")
    print(f"missed: {'; '.join(missed)}" if missed else "all targets are met")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
