"""The checks `fw_comp`, `rev_comp` and `compiled`."""

from itertools import islice

import numpy as np
import pytest

from opharness import Place, Program, ops
from opharness.cases.generate import generate
from opharness.checking.check import Job, run_check
from opharness.devices.cpu import Cpu
from opharness.devices.xla import compile_with_xla, jitted
from opharness.ops import PRIMITIVES, catalogue
from opharness.programs.execute import one_call
from opharness.registry import find_op
from opharness.slots import leaves
from opharness.testing.given import forward_case, gradient_case

COMPOSITES = [op for op in catalogue().values() if op.decomposition]


class OnlyPrimitives(Place):
    to_device = to_host = staticmethod(np.asarray)

    def find_kernel(self, op, dtype):
        return Cpu().find_kernel(op, dtype) if op in PRIMITIVES else None


def test_the_documented_primitives_are_those_that_composites_need():
    used = set()
    for op in (find_op(op.name + suffix) for op in COMPOSITES for suffix in ("", "_grad")):
        cases = (case for case in generate(op, "float16", "quick") if not case.variant)
        for case in islice(cases, 14):
            program, _ = one_call(op, case.inputs, case.attrs, lambda op: True)
            used |= {node.op.name for node in program.needed(program.outputs)}
    assert used == set(PRIMITIVES)


def test_a_place_with_only_primitives_runs_composites_and_is_reported_so(run_tests):
    source = """
        from tests.test_composite import OnlyPrimitives
        class TestIt(OpTest):
            op_type, dtypes, check_prim = "layer_norm", ["float16"], True
    """
    result = run_tests(source, place="test_it:OnlyPrimitives")
    assert {record["check"]: record["status"] for record in result.records} == {
        "output": "unsupported",
        "grad": "unsupported",
        "fw_comp": "passed",
        "rev_comp": "passed",
    }
    assert "0 of 1 ops passed, and 1 more as composites" in result.text


def test_each_check_has_its_own_tolerances(run_tests):
    source = """
        class Chip(Cpu):
            name = "chip"
        Chip.kernel("exp")(lambda x: np.exp(x) + np.float32(1e-3))
        class TestIt(OpTest):
            op_type, inputs = "softmax", {"X": np.float32([0, 1, 2])}
            def test_strict(self):
                self.check_output(check_prim=True, compiled_atol=1)
            def test_loose(self):
                self.check_output(check_prim=True, fw_comp_atol=0.01)
    """
    result = run_tests(source, place="test_it:Chip")
    result.assert_outcomes(passed=1, failed=1)
    assert "softmax (fw_comp) on chip, float32 failed" in result.text
    assert [r["status"] for r in result.records if r["check"] == "output"] == ["passed"] * 2


def batch_norm_cases(layout, dtype):
    rng = np.random.default_rng(0)
    channels = 16 if layout == "NCHW" else 8
    inputs = dict(zip(ops.batch_norm.inputs[1:], rng.uniform(0.5, 2, (4, channels)).astype(dtype)))
    inputs["x"] = rng.standard_normal((16, 16, 16, 8)).astype(dtype)
    case = forward_case(ops.batch_norm, inputs, {"data_layout": layout}, "test")
    return case, gradient_case(case, rng, None)


def check(case, name, place):
    return run_check(Job(case.op, case.dtype, place, check=name, whole=False, folder=None), [case])


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_batch_norm_passes_decomposed_and_compiled(layout, dtype):
    forward, backward = batch_norm_cases(layout, dtype)
    checks = [
        (forward, "fw_comp"),
        (backward, "rev_comp"),
        (forward, "compiled"),
        (backward, "compiled"),
    ]
    assert [check(case, name, Cpu()).status for case, name in checks] == ["passed"] * 4


def test_an_output_that_is_also_an_intermediate_must_survive():
    class Forgetful(Cpu):
        def compile(self, program):
            nodes = program.needed(program.outputs)
            read = {value.name for node in nodes for value in leaves(node.inputs).values()}
            run = compile_with_xla(program)
            kept = [value.name not in read for value in program.outputs]
            return lambda feed: [y * keep for y, keep in zip(run(feed), kept)]

    result = check(batch_norm_cases("NCHW", "float32")[1], "compiled", Forgetful())
    assert result.status == "failed" and "bias_grad: 16 of 16 elements" in result.message


def test_xla_fuses_the_primitives():
    x = np.ones((64, 64), "float32")
    program = Program.trace(lambda x: ops.gelu(x, approximate=True), x=x).decomposed()
    entry = jitted(program).lower({"x": x}).compile().as_text().partition("ENTRY")[2]
    assert len(program.nodes) > 6
    assert entry.count(" fusion(") == 1 and " tanh(" not in entry and " multiply(" not in entry


def test_a_place_without_a_compiler_is_unsupported_and_not_run_on_the_cpu():
    result = check(batch_norm_cases("NCHW", "float32")[0], "compiled", OnlyPrimitives())
    assert result.status == "unsupported" and "has no compiler" in result.message
