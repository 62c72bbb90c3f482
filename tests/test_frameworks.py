"""The framework places: a sample of their kernels, their options, and autograd for users' own."""

import subprocess
import sys

import numpy as np
import pytest

from opharness import (
    Arithmetic,
    Case,
    CheckFailed,
    Unavailable,
    Unsupported,
    UsageError,
    check_kernel,
)
from opharness.checking.check import Job, run_check
from opharness.checking.staging import Staged
from opharness.devices.frameworks.framework import threads_per_worker
from opharness.dtypes import DTYPES
from opharness.ops import catalogue
from opharness.place import active
from opharness.places import require_place
from opharness.registry import find_op

LEAST_OPS = {"torch": 100, "jax": 100, "paddle": 60, "onnxruntime": 50}
SAMPLE = "tanh add sum cumsum gather concat split matmul conv2d avg_pool2d layer_norm"


def opened(name):
    pytest.importorskip(name.partition(":")[0])
    return require_place(name)


def checked(place, op, dtype="float32", where=lambda case: True):
    job = Job(find_op(op), dtype, place, where=where, folder=None)
    with active(place):
        return run_check(job, job.generated("quick", 0))


def test_loading_the_places_imports_no_framework():
    script = (
        "import sys; from opharness.places import registered\n"
        f"[registered()[name].load() for name in {[*LEAST_OPS]}]\n"
        f"assert not sys.modules.keys() & {{'onnx', *{[*LEAST_OPS]}}}"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", LEAST_OPS)
def test_a_place_has_enough_ops_and_its_quirks_name_them(name):
    place = opened(name)
    assert place.table.keys() <= catalogue().keys() and len(place.table) >= LEAST_OPS[name]
    quirks = place.quirks
    listed = [quirks.narrow, quirks.single, *(q.ops for q in quirks.bugs + quirks.conventions)]
    for op in " ".join(listed).split():
        assert "*" in op or place.find_kernel(op.partition(":")[0], "float32"), op


@pytest.mark.parametrize("op", SAMPLE.split())
@pytest.mark.parametrize("name", LEAST_OPS)
def test_a_sample_passes(name, op):
    place = opened(name)
    place.shapes = place.shapes and 3
    for kernel in (op, f"{op}_grad")[: 1 if name == "onnxruntime" else 2]:
        result = checked(place, kernel)
        assert result.status in ("passed", "known_failure"), result.message
        assert result.cases > result.known


@pytest.mark.parametrize("name", ["torch", "paddle"])
def test_a_layout_reaches_the_framework_and_shares_its_buffer(name):
    place, x = opened(name), np.arange(6, dtype="float32").reshape(2, 3)
    staged = Staged(place, x, "transposed")
    assert tuple(staged.tensor.stride()) == (1, 2)
    staged.rewrite(x + 1)
    assert np.array_equal(place.to_host(staged.tensor), x + 1)


def test_only_a_frameworks_own_refusal_is_unsupported():
    assert checked(opened("onnxruntime"), "tan", "float64").status == "unsupported"
    place = opened("torch")
    with pytest.raises(Unsupported, match="not implemented for 'Bool'"):
        place.find_kernel("abs", "float32")(place.to_device(np.ones(2, bool)))
    with pytest.raises(RuntimeError, match="must match"):
        place.find_kernel("add", "float32")(*(place.to_device(np.ones(n)) for n in (2, 3)))


@pytest.mark.parametrize(
    ("version", "has_fixed_bug"),
    [("2.13.0+cpu", True), ("2.16.0a0+git1234", False), ("2.130.0", False)],
)
def test_a_bug_is_known_until_the_release_that_fixes_it(monkeypatch, version, has_fixed_bug):
    monkeypatch.setattr(opened("torch").library, "__version__", version)
    ops = {entry.op for entry in opened("torch").known_failures}
    assert "fmod" in ops and ("elu" in ops) == has_fixed_bug


def test_a_bug_is_known_only_on_its_devices():
    def list_ops(*device):
        return {bug.ops for bug in opened("torch").__class__.quirks.select("2.16", *device).bugs}

    assert "gelu" in list_ops("cpu", "avx512") - list_ops("cpu")
    assert "fmod remainder" in list_ops("cpu") - list_ops("cuda")


def test_bad_options_are_named():
    with pytest.raises(UsageError, match="no device 'cpuu'"):
        opened("torch:device=cpuu")
    with pytest.raises(Unavailable, match="cannot use meta"):
        opened("torch:device=meta")
    with pytest.raises(UsageError, match="did you mean 'cuda'"):
        opened("onnxruntime:provider=cudda")
    with pytest.raises(Unavailable, match="no QNNExecutionProvider"):
        opened("onnxruntime:provider=qnn")
    assert opened("onnxruntime:provider=CPUExecutionProvider").device_type == "cpu"


def test_workers_share_the_cores(monkeypatch):
    monkeypatch.setenv("PYTEST_XDIST_WORKER_COUNT", "100000")
    assert threads_per_worker() == 1
    monkeypatch.delenv("PYTEST_XDIST_WORKER_COUNT")
    assert threads_per_worker() is None


def test_compiled_kernels_go_through_the_compiler_as_one_graph(monkeypatch):
    place, graphs = opened("torch:compile=true"), []
    torch, real = place.library, place.library.compile

    def backend(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda f, **options: real(f, backend=backend, **options))
    with active(place):
        for n in range(1, 12):  # more shapes than PyTorch compiles by default
            x = np.arange(n, dtype="float32")
            y = place.find_kernel("cumsum", "float32")(place.to_device(x), axis=0)
            assert np.array_equal(place.to_host(y), np.cumsum(x))
    assert len(graphs) == 11


def torch_tanh(slip):
    torch = pytest.importorskip("torch")

    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := torch.tanh(x))
            return y

        @staticmethod
        def backward(ctx, g):
            return g * (1 - ctx.saved_tensors[0] ** 2) * slip

    return lambda x: Tanh.apply(x)


def jax_tanh(slip):
    jax = pytest.importorskip("jax")
    tanh = jax.custom_vjp(lambda x: jax.numpy.tanh(x))
    tanh.defvjp(lambda x: (jax.numpy.tanh(x),) * 2, lambda y, g: (g * (1 - y * y) * slip,))
    return jax.jit(tanh)


def checks_made(op, kernel, name, level="quick", **options):
    report = check_kernel(op, kernel, place=opened(name), level=level, **options)
    return [result.check for result in report.results]


@pytest.mark.parametrize(("name", "tanh"), [("torch", torch_tanh), ("jax", jax_tanh)])
def test_a_custom_backward_is_checked_through_autograd(name, tanh):
    assert checks_made("tanh", tanh(1.0), name) == ["output", "grad"]
    with pytest.raises(CheckFailed, match="tanh_grad on"):
        checks_made("tanh", tanh(1.001), name)


def test_a_users_forward_does_not_inherit_the_places_narrow_arithmetic():
    kernel = opened("torch").table["fold"]
    overlapping = {"kernel_size": (7, 7), "strides": 1, "paddings": 3, "dilations": 1}
    options = {"dtypes": "bfloat16", "attrs": overlapping}
    with pytest.raises(CheckFailed, match="own fold has bfloat16 intermediate values; narrow=True"):
        checks_made("fold", kernel, "torch", **options)
    assert checks_made("fold", kernel, "torch", narrow=True, **options)


def torch_pow():
    return lambda x, y: x**y


def jax_erf():
    jax = pytest.importorskip("jax")
    return jax.jit(jax.lax.erf)


@pytest.mark.parametrize(
    ("name", "op", "kernel", "level"),
    [("torch", "pow", torch_pow, "default"), ("jax", "erf", jax_erf, "quick")],
)
def test_a_16_bit_backward_formula_passes_only_with_narrow(name, op, kernel, level):
    options = {
        "dtypes": "bfloat16",
        "level": level,
        "where": lambda case: case.inputs["x"].size > 64,
    }
    assert checks_made(op, kernel(), name, narrow=True, **options) == ["output", "grad"]
    with pytest.raises(CheckFailed, match=rf"(?s){op}_grad on.*narrow=True"):
        checks_made(op, kernel(), name, **options)


def test_a_kernel_registered_on_a_subclass_inherits_no_quirk():
    class Vendor(type(opened("torch"))):
        name = "vendor"

    Vendor.kernel("fmod", "bfloat16")(lambda x, y: x.fmod(y))
    place = Vendor()
    assert place.own_arithmetic("fmod_grad", "bfloat16") == Arithmetic()
    assert place.own_arithmetic("fmod_grad", "float16").accumulator == "float16"
    x, y = np.full(16, 2.0**100), np.full(16, 2.0**-40)
    for dtype, is_known in (("bfloat16", False), ("float32", True)):
        inputs = {"x": x.astype(DTYPES[dtype]), "y": y.astype(DTYPES[dtype])}
        case = Case(find_op("fmod"), dtype, inputs, {})
        assert any(entry.covers(case) for entry in place.known_failures) == is_known


def test_a_known_failure_of_the_scales_gradient_does_not_hide_another():
    place = opened("torch")
    kernel = place.find_kernel("layer_norm_grad", "bfloat16")

    def spoil_x_grad(*inputs, **attrs):
        x_grad, *others = kernel(*inputs, **attrs)
        return x_grad * np.nan, *others

    def is_covered(case):
        return any(entry.covers(case) for entry in place.known_failures)

    place.find_kernel = lambda op, dtype: spoil_x_grad
    result = checked(place, "layer_norm_grad", "bfloat16", is_covered)
    assert result.status == "failed" and result.kinds["values"]["outputs"] == ["x_grad"]


def test_a_kernel_without_a_graph_has_no_gradient_to_check():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    kernels = [
        ("torch", lambda x: torch.tanh(x.detach())),
        ("torch", lambda x: torch.as_tensor(np.tanh(x.numpy()))),
        ("torch", lambda x, out: torch.tanh(x, out=out)),
        ("jax", lambda x: jax.numpy.asarray(np.tanh(np.asarray(x)))),
    ]
    for name, kernel in kernels:
        assert checks_made("tanh", kernel, name) == ["output"]


def test_a_float32_jax_kernel_is_not_widened_by_a_numpy_constant():
    jax = pytest.importorskip("jax")
    kernel = jax.jit(lambda x: jax.numpy.log(x) / np.log(2))
    assert checks_made("log2", kernel, "jax") == ["output", "grad"]
    assert not jax.config.jax_enable_x64
