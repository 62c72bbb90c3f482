"""`check_kernel`: guards, evidence, shrinking, saved cases, and users' own ops."""

import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import scipy.special
from numpy.lib.stride_tricks import as_strided

import opharness
from opharness import CheckFailed, UsageError, check_kernel
from opharness.cases.generate import generate
from opharness.checking.saved import load
from opharness.devices.cpu import Cpu
from opharness.registry import find_op


def failure(op, kernel, **options):
    with pytest.raises(CheckFailed) as caught:
        check_kernel(op, kernel, **options)
    return str(caught.value)


def smallest(message):
    return load(Path(re.search(r"case='(.*?)'", message)[1])).case


def test_a_right_kernel_gets_a_report():
    report = check_kernel("tanh", np.tanh, dtypes=["FP32", np.float64], level="quick")
    assert [result.dtype for result in report.results] == ["float32", "float64"]
    assert report.cases > 50 and "passed" in repr(report)


def test_cases_are_fixed_by_their_seed_and_have_distinct_ids():
    def drawn(seed):
        cases = generate(find_op("matmul_grad"), "float32", "quick", seed)
        return [(case.id, [x.tobytes() for x in case.arrays.values()]) for case in cases]

    assert drawn(0) == drawn(0) != drawn(1)
    assert len({name for name, _ in drawn(0)}) == len(drawn(0))


@pytest.mark.parametrize("name", ["relu", "add", "sum", "matmul"])
def test_an_id_names_nan_if_and_only_if_the_case_has_one(name):
    for case in generate(find_op(name), "float32"):
        has_nan = any(np.isnan(x).any() for x in case.arrays.values())
        assert has_nan == ("+nan" in case.id), case.id


def test_no_following_call_has_a_window_of_padding_only():
    op = find_op("max_pool3d")
    sequels = [case.sequel() for case in generate(op, "bfloat16") if case.then]
    assert len(sequels) > 5
    for case in sequels:
        assert np.isfinite(op(case.inputs["x"].astype(float), **case.attrs)).all(), case.id


def test_attrs_pins_and_where_filters():
    seen = []

    def softmax(x, axis):
        seen.append((axis, x.flags.c_contiguous))
        return scipy.special.softmax(x, axis) if x.size else x.copy()

    check_kernel(
        "softmax", softmax, level="quick", attrs={"axis": -1}, where=lambda c: c.contiguous
    )
    assert set(seen) == {(-1, True)}


def writes_to_its_input(x):
    x *= 2
    return np.tanh(x / 2)


def overruns(x, out):
    out[...] = np.tanh(x)
    as_strided(out.reshape(-1), (out.size + 1,), (out.itemsize,))[-1] = 0


def skips_the_last(x, out):
    out.reshape(-1)[: max(x.size - 1, 0)] = np.tanh(x).reshape(-1)[:-1]


def reads_past_the_end(x):
    beyond = as_strided(x, (2,), (x.size * x.itemsize,))[1] if x.flags.c_contiguous else 0
    return np.tanh(x) + 0 * beyond


def reuses_its_output(x, buffers={}):  # noqa: B006
    return np.tanh(x, out=buffers.setdefault(x.shape, np.empty(x.shape, x.dtype)))


def caches_by_address(x, cache={}):  # noqa: B006
    key = (x.ctypes.data, x.shape, x.strides)
    if cache.get("key") != key or cache["x"] is not x:
        cache.update(key=key, x=x, y=np.tanh(x))
    return cache["y"].copy()


def races(x, rng=np.random.default_rng(0)):  # noqa: B008
    return np.tanh(x) + np.float32(x.size > 8 and rng.random() < 0.2)


def raises(x):
    return np.tanh(x.reshape(x.shape[0], -1)).reshape(x.shape)


def rounds_to_bfloat16(x):
    return np.tanh(x).astype(ml_dtypes.bfloat16).astype(x.dtype) if x.size > 99 else np.tanh(x)


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (writes_to_its_input, "input x was changed by the kernel"),
        (
            overruns,
            "output out was overrun: the kernel wrote 1 elements out of bounds, past its end",
        ),
        (skips_the_last, "hold the poison"),
        (reads_past_the_end, "hold the poison"),
        (reuses_its_output, "a later call changed the output of an earlier one"),
        (caches_by_address, "this is the next call, in the same buffers"),
        (races, "differs between runs"),
        (raises, "the kernel raised IndexError"),
        (rounds_to_bfloat16, "errors are the size of bfloat16 rounding"),
    ],
)
def test_guards_and_evidence(kernel, words):
    assert words in failure("tanh", kernel)


@pytest.mark.parametrize(("dtype", "words"), [("bfloat16", "bfloat16"), ("float16", "float16 or")])
@pytest.mark.parametrize("name", ["tanh", "multiply", "sum", "softmax", "matmul", "layer_norm"])
def test_rounding_is_named_though_the_first_failing_case_is_tiny(name, dtype, words):
    right = Cpu().find_kernel(name, "float32")

    def kernel(*inputs, **attrs):
        return right(*inputs, **attrs).astype(dtype).astype("float32")

    assert f"errors are the size of {words}" in failure(name, kernel)


def test_a_layout_bug_is_shrunk_and_named():
    def add(x, y):
        return x + (y.ravel("K").reshape(y.shape) if y.flags.f_contiguous and y.ndim == 2 else y)

    message = failure("add", add)
    assert re.search("only with a (transposed|reversed-axes) `y`", message)
    assert smallest(message).shapes["y"] == (2, 2)


def test_a_bug_with_one_tensor_as_both_operands_is_named_and_run_again():
    def multiply(x, y):
        return x * np.abs(y) if np.shares_memory(x, y) else x * y

    message = failure("multiply", multiply)
    assert "only with a shared `y`" in message
    (path,) = Path(".opharness/cases").iterdir()
    assert "y:shared" in failure("multiply", multiply, case=path)


def test_a_tail_bug_is_shrunk_saved_and_run_again():
    def exp(x):
        y = np.exp(x)
        if x.ndim and x.shape[-1] > 64:
            y[..., x.shape[-1] // 64 * 64 :] = -1
        return y

    message = failure("exp", exp)
    assert re.search(r"only the last \d+ of \d+ (columns|elements)", message)
    assert smallest(message).inputs["x"].size == 65
    (path,) = Path(".opharness/cases").iterdir()
    assert "1 of 65 elements" in failure("exp", exp, case=path)
    assert check_kernel("exp", np.exp, case=str(path)).cases == 1
    with pytest.raises(UsageError, match="a case of exp, not of tanh"):
        check_kernel("tanh", np.tanh, case=path)


@pytest.mark.parametrize("seed", range(6))
def test_shrinking_finds_the_least_size_that_fails(seed):
    least = int(np.random.default_rng(seed).integers(3, 3000))

    def tanh(x):
        return np.tanh(x) + np.float32(x.ndim and x.shape[-1] >= least)

    case = smallest(failure("tanh", tanh, seed=seed))
    assert case.inputs["x"].size == least and not case.layouts


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 cut off", b"\x80\x04N.", None])
def test_a_damaged_or_foreign_case_file_is_refused(content, command):
    np.savez("case.npz", header=np.array([{}], object))
    if content is not None:
        Path("case.npz").write_bytes(content)
    with pytest.raises(UsageError, match="not a saved case"):
        load(Path("case.npz"))


def test_a_result_that_overflows_must_be_infinite():
    assert "3.40282347e+38, reference" in failure(
        "exp", lambda x: np.minimum(np.exp(x), np.finfo(x.dtype).max), where=lambda c: c.finite
    )


def test_truncation_shows_as_bias():
    def exp(x):
        return (np.exp(x.astype("float32")).view("uint32") >> 16).astype("uint16").view(x.dtype)

    assert "biased toward zero" in failure("exp", exp, dtypes="bf16", where=lambda c: c.finite)


def test_errors_that_each_pass_fail_together_by_their_rms():
    def tanh(x):
        return (np.tanh(x.astype("float64")) * (1 + 18 * 2.0**-24)).astype(x.dtype)

    assert "RMS error" in failure("tanh", tanh)


def test_small_integers_must_sum_exactly():
    def total(x, axis, keepdims):
        return np.sum(x, axis, keepdims=keepdims) * np.float32(1 + 2**-20)

    def long(case, values):
        x = case.inputs["x"]
        return case.values == values and x.size > 400 * np.size(x.sum(case.attrs["axis"])) > 0

    check_kernel("sum", total, where=lambda case: long(case, "positive"))
    assert "outside the tolerance" in failure("sum", total, where=lambda case: long(case, "ints"))


def test_cases_that_could_not_tell_fail_the_op():
    assert "vacuous" in failure("tanh", np.tanh, atol=10, rtol=0, where=lambda case: case.finite)


def test_in_place_must_equal_out_of_place():
    right = opharness.places.require_place("cpu").find_kernel("batch_norm", "float32")

    def batch_norm(x, scale, bias, mean, variance, out, **attrs):
        out[1][...] = 0  # before `mean` is read
        for buffer, y in zip(out, right(x, scale, bias, mean, variance, **attrs)):
            buffer[...] = y

    assert "only in place (mean_out over mean" in failure("batch_norm", batch_norm, level="quick")


def test_an_index_that_wraps_shows_past_the_given_size():
    def relu(x):
        flat = x.reshape(-1)
        index = np.arange(flat.size) % 2**21
        return np.maximum(flat[index], 0).reshape(x.shape)

    check_kernel("relu", relu, level="quick")
    assert "repeated" in failure("relu", relu, level="quick", elements=2**21)
    with pytest.raises(UsageError, match="GiB"):
        check_kernel("relu", relu, level="quick", elements=2**45)


def test_the_case_is_named_when_a_kernel_kills_the_process():
    script = """
import os, numpy as np, opharness
opharness.check_kernel("tanh", lambda x: os.abort() if x.size > 9 else np.tanh(x))
"""
    died = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert re.search(r"the process died in tanh output on cpu, float32, case x=\d", died.stderr)


def swiglu(x, gate, *, beta=1.0):
    return x * gate / (1 + np.exp(-beta * gate))


def swiglu_grad(g, x, gate, *, beta):
    s = scipy.special.expit(np.float32(beta) * gate)
    return g * gate * s, g * x * s * (1 + np.float32(beta) * gate * (1 - s))


def opaque_swiglu(x, gate, *, beta=1.0):
    return swiglu(np.float64(x), np.float64(gate), beta=beta)


@pytest.mark.parametrize("reference", [swiglu, opaque_swiglu])
def test_a_users_op_gets_cases_noise_and_a_gradient(reference):
    name, options = opharness.op(reference).name, {"level": "quick"}
    check_kernel(name, lambda x, gate, beta: x * gate * scipy.special.expit(beta * gate), **options)
    check_kernel(f"{name}_grad", swiglu_grad, **options)
    assert "beta" in failure(name, lambda x, gate, beta: swiglu(x, gate), **options)
    wrong = failure(f"{name}_grad", lambda *xs, beta: swiglu_grad(*xs, beta=beta)[::-1], **options)
    assert "x_grad" in wrong


def test_a_users_op_may_relate_its_shapes_and_bound_its_inputs():
    @opharness.op(shapes="... k, k n", domains={"x": (0, None)})
    def log_linear(x, w):
        return np.log(x) @ w

    assert check_kernel(log_linear, lambda x, w: np.log(x) @ w, level="quick").cases > 20
    assert "out:" in failure(log_linear, lambda x, w: np.log(x)[..., :3] @ w[:3], level="quick")


def picked_loss(z, label):
    z = np.asarray(z, np.float64)
    return scipy.special.logsumexp(z, axis=-1) - z[np.arange(len(label)), label]


def picked_loss_grad(g, z, label):
    return g[:, None] * (scipy.special.softmax(z, -1) - (label[:, None] == np.arange(z.shape[1])))


def test_indexing_and_scipy_are_followed():
    labels = {"label": lambda rng, shape, sizes: rng.integers(sizes["n"], size=shape)}
    opharness.op(shapes="b n, b", domains=labels)(picked_loss)
    report = check_kernel("picked_loss_grad", picked_loss_grad, level="quick")
    assert "by differences" not in repr(report)


@pytest.mark.parametrize("subscripts", ["...k,nk->...n", "bk,nk->nb"])
def test_einsum_is_followed(subscripts):
    @opharness.op(shapes=f"{'...' if '.' in subscripts else 'b'} k, n k")
    def gated(x, w):
        return np.tanh(np.einsum(subscripts, x, w))

    assert "probed" not in repr(check_kernel(gated, gated.reference, level="quick"))


def test_a_users_integer_attribute_is_varied_and_an_integer_result_may_round_either_way():
    @opharness.op
    def to_bytes(x, *, axis=-1):
        return np.rint(x / (np.abs(x).max(axis, keepdims=True) + 1e-30) * 127).astype(np.int8)

    def kernel(x, axis):
        x = x.astype("float32")
        return np.rint(x * (127 / (np.abs(x).max(axis, keepdims=True) + np.float32(1e-30)))).astype(
            "int8"
        )

    check_kernel(to_bytes, kernel, dtypes="bf16")
    assert "only with axis=" in failure(to_bytes, lambda x, axis: kernel(x, -1))


def test_an_own_op_whose_fixed_size_is_past_the_grid_gets_cases():
    def centred(x):
        return x - x.mean(-1, keepdims=True)

    op = opharness.op(shapes="... 4096")(centred)
    assert opharness.check_kernel(op, centred, level="quick").cases
