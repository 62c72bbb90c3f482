"""The onednn place: which primitives run, on what memory, and in which process."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import opharness
from opharness.case import Case
from opharness.devices.onednn import OneDnn
from opharness.devices.onednn.domain import get_exclusion_reason
from opharness.devices.onednn.known_failures import has_avx512, list_known_failures
from opharness.devices.onednn.table import KERNELS
from opharness.dtypes import DTYPES
from opharness.places import open_place
from opharness.registry import find_op

dnnl = pytest.importorskip("opharness.devices.onednn._binding")

CORE = "add multiply relu gelu tanh sum mean matmul softmax layer_norm conv2d max_pool2d batch_norm"


@pytest.fixture
def place():
    return OneDnn()


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def call(place, name, *inputs, **attrs):
    """A kernel's outputs and the reference's, as tuples. The inputs keep their strides."""
    op = find_op(name)
    attrs = op.full_attrs(attrs)
    wide = [None if x is None else np.asarray(x, np.float64) for x in inputs]
    expected = tuple(op.named(op.reference(*wide, **attrs)).values())
    out = tuple(None if y is None else place.empty(y.shape, inputs[0].dtype) for y in expected)
    tensor = type(out[0])
    tensors = [None if x is None else x.view(tensor) for x in inputs]
    place.find_kernel(name, "float32")(*tensors, out=op.packed(dict(enumerate(out))), **attrs)
    return tuple(None if y is None else place.to_host(y) for y in out), expected


def check(place, name, *inputs, **attrs):
    for actual, expected in zip(*call(place, name, *inputs, **attrs), strict=True):
        if expected is not None:
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def steps(place, kind):
    return [step for step in place.last_call.steps if step.primitive.kind == kind]


def test_the_table_has_the_core_ops_and_only_allowed_dtypes(place):
    forward = {op for op, _ in KERNELS if not op.endswith("_grad")}
    assert set(CORE.split()) <= forward
    assert len(forward) >= 35
    for op in forward:
        assert not find_op(op).wrt or place.find_kernel(f"{op}_grad", "float32"), op
    assert {"float32", "int8", "uint8"} <= set(place.dtypes)
    assert place.find_kernel("add", "float64") is None


def test_numpy_cannot_compute_on_a_tensor(place):
    x = place.to_device(normal(3))
    with pytest.raises(TypeError):
        x + x
    with pytest.raises(TypeError):
        x.sum()


@pytest.mark.parametrize(
    ("op", "kind", "x", "others"),
    [
        ("tanh", "eltwise_forward", normal(6, 9)[:, :7], ()),
        ("sum", "reduction", normal(6, 9)[::2], ()),
        ("matmul", "matmul", normal(70, 90)[:, :64], (normal(64, 8),)),
        ("matmul", "matmul", normal(64, 70).T, (normal(64, 8),)),
    ],
)
def test_strided_inputs_go_in_as_strides(place, op, kind, x, others):
    check(place, op, x, *others)
    (step,) = steps(place, kind)
    source = step.arguments[dnnl.ARG_SRC]
    assert np.shares_memory(source.buffer, x)
    assert source.desc == dnnl.Desc(x.shape, dnnl.f32, [n // 4 for n in x.strides])


def test_strides_that_onednn_refuses_are_reordered(place):
    windows = np.lib.stride_tricks.sliding_window_view(normal(20), 5)
    check(place, "softmax", windows)
    check(place, "add", windows, np.broadcast_to(normal(5), windows.shape))


def test_six_axes(place):
    x = normal(2, 3, 2, 3, 2, 3).transpose(1, 0, 2, 3, 5, 4)
    check(place, "tanh_grad", x, x)
    check(place, "multiply", x, x[:1, :, :1])
    check(place, "mean", x, axis=(1, 4))


def test_convolution_runs_in_a_blocked_layout(place):
    check(place, "conv2d", normal(2, 32, 9, 9), normal(32, 32, 3, 3), normal(32))
    kinds = [step.primitive.kind for step in place.last_call.steps]
    assert kinds == ["reorder", "reorder", "convolution_forward", "reorder"]
    (step,) = steps(place, "convolution_forward")
    for arg in (dnnl.ARG_SRC, dnnl.ARG_WEIGHTS, dnnl.ARG_DST):
        assert step.arguments[arg].desc.blocks
    assert place.implementation() == step.primitive.implementation
    assert place.implementation().startswith("jit:")


BACKWARD = {
    "pooling": ("max_pool2d_grad", [(2, 3, 3, 3), (2, 3, 6, 6)], {"kernel_size": 2}),
    "batch_normalization": (
        "batch_norm_grad",
        [(4, 3, 5), (4, 3, 5), (3,), (3,), (3,), (3,)],
        {"fuse_with_relu": True},
    ),
}


@pytest.mark.parametrize("kind", BACKWARD)
def test_backward_gets_the_forward_descriptor_and_workspace(place, kind, monkeypatch):
    op, shapes, attrs = BACKWARD[kind]
    create, hints = getattr(dnnl, f"{kind}_backward"), []

    def spy(*parameters, **settings):
        hints.append(parameters[-1])
        return create(*parameters, **settings)

    monkeypatch.setattr(dnnl, f"{kind}_backward", spy)
    check(place, op, *(normal(*shape) for shape in shapes), **attrs)
    (forward,), (backward,) = steps(place, f"{kind}_forward"), steps(place, f"{kind}_backward")
    assert hints[-1] is forward.primitive
    workspace = forward.arguments[dnnl.ARG_WORKSPACE]
    assert backward.arguments[dnnl.ARG_WORKSPACE] is workspace

    gradient = np.asarray(backward.arguments[dnnl.ARG_DIFF_SRC].buffer)
    before = gradient.copy()
    workspace.buffer[...] = 0
    backward.primitive.execute({arg: memory.buffer for arg, memory in backward.arguments.items()})
    assert not np.array_equal(gradient, before)


def test_a_second_run_hits_the_primitive_cache_with_the_same_result():
    script = """
from tests.test_onednn import OneDnn, call, normal
inputs = normal(2, 16, 5, 5), normal(2, 16, 7, 7), normal(16, 16, 3, 3), normal(16)
place, results = OneDnn(), []
for _ in range(2):
    print("next run", flush=True)
    results.append([y.tobytes() for y in call(place, "conv2d_grad", *inputs)[0]])
assert results[0] == results[1]
"""
    log = subprocess.check_output(
        [sys.executable, "-c", script],
        env=os.environ | {"ONEDNN_VERBOSE": "2"},
        cwd=os.path.dirname(os.path.dirname(__file__)),
        text=True,
    )
    _, first, second = log.split("next run")
    assert "cache_miss,cpu,convolution" in first
    assert "cache_miss" not in second
    assert second.count("cache_hit,cpu,convolution") == 2


def test_empty_inputs(place):
    check(place, "sum", normal(3, 0), axis=1)
    check(place, "linear", normal(2, 0), normal(0, 3), normal(3))
    check(place, "linear_grad", normal(2, 3), normal(2, 0), normal(0, 3), normal(3))
    check(place, "matmul_grad", normal(0, 3), normal(0, 2), normal(2, 3))


def test_threads_do_not_change_what_is_right():
    place = open_place("onednn:threads=3")
    kernel = place.find_kernel("batch_norm_grad", "float32")
    assert opharness.check_kernel("batch_norm_grad", kernel, place=place, level="quick").cases


def make_case(name, dtype, values, /, **attrs):
    op = find_op(name)
    inputs = {name: np.array(x, DTYPES[dtype]) for name, x in zip(op.inputs, values)}
    return Case(op, dtype, inputs, op.full_attrs(attrs))


@pytest.mark.parametrize(
    ("op", "dtype", "inside", "outside", "attrs"),
    [
        ("relu", "float32", [[np.inf, -1]], [[np.nan, 1]], {}),
        ("add", "int8", [[100], [27]], [[100], [28]], {}),
        ("cast", "float32", [[1.25, -3]], [[1.75, -3]], {"dtype": "int8"}),
    ],
)
def test_only_cases_outside_the_domain_are_excluded(place, op, dtype, inside, outside, attrs):
    assert place.excludes(make_case(op, dtype, outside, **attrs))
    assert not place.excludes(make_case(op, dtype, inside, **attrs))


def test_accumulator_overflow_is_excluded_only_without_vnni():
    case = make_case("quantized_matmul", "int8", [[[127, 127]], [[127], [127]]])
    assert get_exclusion_reason(case, "avx512_core")
    assert not get_exclusion_reason(case, "avx10_1_512")


def test_a_known_failure_covers_only_its_cases(place):
    (entry,) = (entry for entry in place.known_failures if entry.op == "max")
    assert entry.covers(make_case("max", "float32", [[-np.inf, -np.inf]]))
    assert not entry.covers(make_case("max", "float32", [[-np.inf, 1]]))


def test_both_names_of_an_isa_have_the_same_known_failures():
    old, new = (list_known_failures(isa, (3, 13)) for isa in ("avx512_core_fp16", "avx10_1_512"))
    assert [entry.name for entry in old] == [entry.name for entry in new]
    assert len(new) > len(list_known_failures("avx2", (3, 13)))


def test_sse41_is_unavailable_from_version_3_14(monkeypatch):
    monkeypatch.setattr(dnnl, "version", lambda: (3, 14, 0))
    with pytest.raises(opharness.Unavailable, match=r"no SSE4\.1"):
        OneDnn(isa="sse41")


def test_a_matmul_operand_without_a_contiguous_axis_is_copied(place):
    x, y = normal(4, 10)[:, ::2], normal(5, 3, 2).transpose(2, 0, 1)
    check(place, "matmul", x, y)
    (step,) = steps(place, "matmul")
    assert not np.shares_memory(step.arguments[dnnl.ARG_SRC].buffer, x)
    assert not np.shares_memory(step.arguments[dnnl.ARG_WEIGHTS].buffer, y)


@pytest.mark.parametrize(
    ("spec", "message"),
    [("onednn:isa=avx3", "did you mean 'avx2'"), ("onednn:threads=0", "from 1 to")],
)
def test_a_bad_option_is_a_usage_error(spec, message):
    with pytest.raises(opharness.UsageError, match=message):
        open_place(spec)


def test_an_isa_that_onednn_does_not_reach_is_unavailable(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX512_CORE")
    monkeypatch.setattr(dnnl, "isa", lambda: "cpu_isa_avx2")
    assert "cannot use avx512_core" in open_place("onednn:isa=avx512_core").reason


def test_several_isas_in_one_run(place, pytester):
    is_available = {
        "sse41": place.version < (3, 14),
        "avx2": place.isa not in ("sse41", "avx"),
        "avx512_core": has_avx512(place.isa),
    }
    isas = [isa for isa in is_available if is_available[isa]]
    places = ",".join(f"onednn:isa={isa}" for isa in isas)
    options = f"--place {places} --op-type relu --op-level quick --op-report report -n 0"
    assert pytester.run(sys.executable, "-m", "opharness", "run", *options.split()).ret == 0
    results = json.loads((pytester.path / "report/results.json").read_text())["results"]
    found = {(r["place"], r["dtype"], r["check"]): r for r in results}
    for isa in isas:
        label = f"onednn:isa={isa}"
        assert found[label, "float32", "output"]["excluded"]
        assert found[label, "int8", "output"]["status"] == "passed"
        assert f"jit:{isa}" in found[label, "float32", "output"]["implementations"]
        narrow = "passed" if isa == "avx512_core" else "unsupported"
        assert found[label, "bfloat16", "grad"]["status"] == narrow


@pytest.mark.parametrize(
    ("layouts", "strides", "runs"),
    [({"x": "channels_last"}, 2, False), ({"x": "channels_last"}, 1, True), ({}, 2, True)],
)
def test_a_call_that_would_corrupt_the_heap_is_not_made(layouts, strides, runs):
    op, n = find_op("conv2d_grad"), 8 // strides
    arrays = normal(2, 3, n, n), normal(2, 3, 8, 8), normal(3, 3, 1, 1), None
    attrs = op.full_attrs({"strides": strides})
    case = Case(op, "float32", dict(zip(op.inputs, arrays)), attrs, layouts)
    known = [k for k in list_known_failures("avx2", (3, 2)) if k.op == op.name and k.covers(case)]
    assert all(k.run for k in known) == runs
