"""What ran is the code under test, and it left its inputs alone."""

import subprocess
import sys

import numpy as np
import pytest

from opharness import CheckFailed, Program, Unsupported, check_kernel, ops
from opharness.devices.cpu import Cpu
from opharness.place import Arithmetic
from opharness.places import require_place


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def check(op, kernel, place="cpu", **options):
    return check_kernel(op, kernel, place=place, level="quick", grad=False, **options)


def test_a_kernel_that_writes_its_input_and_then_declines_fails():
    def relu(x):
        if x.size > 500:
            x[...] = 7
            raise Unsupported("too large")
        return np.maximum(x, 0)

    with pytest.raises(CheckFailed, match=r"(?s)input x was changed.*declined the case"):
        check("relu", relu)


def test_a_kernel_that_takes_only_tiny_cases_does_not_pass_unless_that_is_its_domain():
    def relu(x):
        if x.size > 2:
            raise Unsupported("too large")
        return np.maximum(x, 0)

    with pytest.raises(CheckFailed, match=r"(?s)too few or too small.*where="):
        check("relu", relu)
    assert check("relu", relu, where=lambda case: case.inputs["x"].size <= 2).cases


def test_an_overrun_that_copies_the_inputs_guard_band_is_caught():
    def assign(x, *, out):
        source, target = (np.lib.stride_tricks.as_strided(t, [t.size + 1], [4]) for t in (x, out))
        target[:] = source

    with pytest.raises(CheckFailed, match="output out was overrun"):
        check("assign", assign, where=lambda case: case.contiguous and case.inputs["x"].size)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda x: x.unsqueeze_(0), "shape"),
        (lambda x: x.as_strided_(x.shape, [0] * x.ndim), "strides"),
        (
            lambda x: x.set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride()),
            "storage",
        ),
    ],
)
def test_a_change_of_an_inputs_metadata_fails(torch, change, name):
    def relu(x):
        out = torch.relu(x)
        change(x)
        return out

    with pytest.raises(CheckFailed, match=f"input x had its {name} changed"):
        check("relu", relu, "torch")


def test_a_tensor_subclass_is_judged_by_what_it_stores(torch):
    class Lazy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return function(vars(args[0])["compute"](), *args[1:], **kwargs or {})

    def make_tanh(store):
        def tanh(x):
            out = store(x).as_subclass(Lazy)
            vars(out)["compute"] = x.tanh
            return out

        return tanh

    assert check("tanh", make_tanh(torch.tanh), "torch").cases
    with pytest.raises(CheckFailed, match="outside the tolerance"):
        check("tanh", make_tanh(torch.zeros_like), "torch")


def test_a_compiled_kernel_never_runs_eagerly(torch):
    compiled_calls, calls = [], []

    def backend(graph, example_inputs):
        return lambda *inputs: compiled_calls.append(1) or graph(*inputs)

    compiled = torch.compile(lambda x: x.tanh(), backend=backend, dynamic=False)
    for size in range(1, 20):  # past the limit before the check starts
        compiled(torch.ones(size))
    compiled_calls.clear()
    check("tanh", lambda x: calls.append(1) or compiled(x), "torch")
    assert len(compiled_calls) == len(calls) > 50


def test_the_compile_option_compiles_a_users_function(torch, monkeypatch):
    def backend(graph, example_inputs):
        return lambda *inputs: [y * 2 for y in graph(*inputs)]

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **options: real(f, backend=backend, **options))
    with pytest.raises(CheckFailed, match="outside the tolerance"):
        check("tanh", lambda x: x.tanh(), "torch:compile=true")


def test_an_op_that_takes_the_cpu_fallback_is_unsupported(torch):
    """`aten::_to_cpu` stands in for the C++ fallback, which starts by calling it."""
    script = """
import pytest, torch
from opharness import Unsupported
from opharness.devices.frameworks.torch_fallback import get_monitor
with get_monitor("cpu").decline_fallback():
    torch.ones(2).tanh().cpu()
with pytest.raises(Unsupported, match="CPU fallback"), get_monitor("cpu").decline_fallback():
    torch.ops.aten._to_cpu([torch.ones(2)])
"""
    subprocess.run([sys.executable, "-c", script], check=True)


class Isolated(Cpu):
    name = "isolated"

    @classmethod
    def environment(cls, options):
        return {"OPHARNESS_TEST_ISOLATED": "1"}

    def own_arithmetic(self, op, dtype):
        return Arithmetic(operand_bits=11)

    def compile(self, program):
        return lambda feed: program.run(feed, place="cpu")


def test_a_place_in_its_own_process_keeps_its_hooks():
    place = require_place(f"{__name__}:Isolated")
    assert not isinstance(place, Isolated)
    assert place.own_arithmetic("matmul", "float32").operand_bits == 11
    x = np.float32([-1, 2])
    assert place.compile(Program.trace(lambda x: ops.relu(x), x=x))({"x": x})[0].tolist() == [0, 2]
