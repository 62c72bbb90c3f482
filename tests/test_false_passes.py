"""Twelve ways in which other harnesses have passed wrong kernels, or failed right ones."""

import numpy as np
import pytest

import opharness
from opharness import CheckFailed

CHIP = "test_it:Chip"


def chip(op, kernel):
    return f"""
        class Chip(Cpu):
            name = "chip"
        Chip.kernel("{op}")({kernel})
    """


def test_an_all_zero_softmax_gradient_fails(run_tests):
    source = """
        class TestIt(OpTest):
            op_type = "softmax"
            def test_grad(self):
                self.inputs = {"X": self.rng.standard_normal((4, 7)).astype(self.dtype)}
                self.check_grad(["X"], "Out")
    """
    wrong = chip("softmax_grad", "lambda g, x, axis: (np.zeros_like(x),)")
    run_tests(wrong + source, place=f"cpu,{CHIP}").assert_outcomes(passed=1, failed=1)


def test_a_sign_flipped_relu_gradient_fails_at_any_size(run_tests):
    source = """
        class TestIt(OpTest):
            op_type = "relu"
            @pytest.mark.parametrize("n", [1000, 1024, 100_000])
            def test_grad(self, n):
                self.inputs = {"X": self.rng.standard_normal(n).astype(self.dtype)}
                self.check_grad(["X"], "Out")
    """
    wrong = chip("relu_grad", "lambda g, x: (-g * (x > 0),)")
    run_tests(wrong + source, place=CHIP).assert_outcomes(failed=3)


def test_garbage_outputs_fail_in_float16(run_tests):
    result = run_tests("""
        class TestIt(OpTest):
            op_type, dtypes = "tanh", ["float16"]
            def setUp(self):
                self.inputs = {"X": self.rng.standard_normal(9).astype(self.dtype)}
                self.outputs = {"Out": self.rng.standard_normal(9).astype(self.dtype)}
            def test_output(self):
                self.check_output()
    """)
    result.assert_outcomes(failed=1)
    assert "9 of 9 elements are outside the tolerance" in result.text


def test_a_test_that_no_place_can_run_is_not_green(run_tests):
    source = """
        class Chip(opharness.Place):
            to_device = to_host = staticmethod(np.asarray)
        class TestIt(OpTest):
            op_type, dtypes = "relu", ["float32"]
    """
    result = run_tests(source, place=CHIP)
    result.assert_outcomes(skipped=2)
    assert result.ret == 1 and "place chip checked nothing" in result.text
    assert {record["status"] for record in result.records} == {"unsupported"}


def test_the_callers_rtol_is_kept(run_tests):
    source = """
        class TestIt(OpTest):
            op_type, dtypes, atol, rtol = "exp", ["float64"], 1e-3, 1e-3
            inputs = {"X": np.linspace(0, 1, 8)}
            def test_loose(self):
                self.check_output()
            def test_tight(self):
                self.check_output(atol=0, rtol=1e-12)
    """
    result = run_tests(chip("exp", "lambda x: np.exp(x) * (1 + 5e-6)") + source, place=CHIP)
    result.assert_outcomes(passed=1, failed=1)
    assert "atol=0 rtol=1e-12 ntol=0" in result.text and "then the call" in result.text


def test_an_output_of_the_wrong_dtype_fails():
    with pytest.raises(CheckFailed, match="dtype float64, expected float32"):
        opharness.check_kernel("tanh", lambda x: np.tanh(x.astype("float64")))


def test_a_given_upstream_gradient_is_used_on_both_sides(run_tests):
    run_tests("""
        class TestIt(OpTest):
            op_type = "square"
            inputs = {"X": np.float32([1, 2, 3])}
            def test_rule(self):
                self.check_grad(["X"], "Out", user_defined_grad_outputs=[np.float32([5, 0, -1])])
            def test_given(self):
                g = {"user_defined_grad_outputs": [np.float32([5, 0, -1])]}
                self.check_grad(["X"], "Out", user_defined_grads=[np.float32([10, 0, -6])], **g)
                with pytest.raises(opharness.CheckFailed):
                    self.check_grad(["X"], "Out", user_defined_grads=[np.float32([2, 4, 6])], **g)
    """).assert_outcomes(passed=2)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_an_all_zero_softmax_over_long_rows_fails(dtype):
    with pytest.raises(CheckFailed, match="the wrong elements are zero"):
        opharness.check_kernel(
            "softmax",
            lambda x, axis: np.zeros(x.shape, x.dtype),
            dtypes=[dtype],
            where=lambda case: case.inputs["x"].shape[case.attrs["axis"]] > 4096 and case.finite,
        )


def test_broadcasting_hides_no_shape_and_nan_matches_nothing_else():
    with pytest.raises(CheckFailed, match="shape"):
        opharness.assert_close(np.ones((3, 1)), np.ones(3))
    with pytest.raises(CheckFailed, match="shape"):
        opharness.check_kernel("sum", lambda x, axis, keepdims: x.sum(axis, keepdims=True))
    for pair in ([1.0, np.nan], [np.nan, 1.0], [np.inf, -np.inf], [1e308, np.inf]):
        with pytest.raises(CheckFailed):
            opharness.assert_close(*pair, atol=1e300, rtol=1)


def test_an_op_is_covered_only_once_it_has_run_and_passed(run_tests):
    source = """
        class TestFails(OpTest):
            op_type, dtypes = "exp", ["float32"]
        class TestPasses(OpTest):
            op_type, dtypes = "relu", ["float32"]
        @pytest.mark.skip
        class TestSkipped(OpTest):
            op_type = "tanh"
        class TestChecksNothing(OpTest):
            op_type = "sin"
            def test_nothing(self):
                pass
    """
    result = run_tests(chip("exp", "lambda x: x + 1") + source, place=CHIP)
    assert "chip: 1 of 2 ops passed" in result.text
    assert {record["op"] for record in result.records} == {"exp", "relu"}


def test_no_cases_is_never_a_pass(run_tests):
    with pytest.raises(CheckFailed, match="no case ran"):
        opharness.check_kernel("relu", lambda x: x, where=lambda case: False)
    result = run_tests("class TestIt(OpTest):\n    op_type = 'relu'", "--op-case=no such case")
    assert result.ret == 1 and result.parseoutcomes().keys() == {"skipped"}


def test_no_global_state_leaks_from_a_failing_test(run_tests):
    source = """
        import random
        MODES = []
        class Chip(Cpu):
            name = "chip"
            def setup(self):
                MODES.append("direct")
            def teardown(self):
                MODES.pop()
        def state():
            return random.getstate(), np.random.get_state()[1].tolist(), list(MODES)
        def test_before():
            global BEFORE
            BEFORE = state()
        class TestIt(OpTest):
            op_type = "relu"
            def test_fails(self):
                assert MODES == ["direct"]
                random.seed(1), np.random.seed(1)
                raise RuntimeError("on purpose")
        class TestSetUpFails(TestIt):
            def setUp(self):
                raise RuntimeError("on purpose")
        def test_after():
            assert state() == BEFORE
    """
    result = run_tests(source, place=CHIP)
    result.assert_outcomes(passed=2, failed=2)
    assert all("on purpose" in record["message"] for record in result.records)
