"""`OpTest` under pytest: items, options, tolerances, known failures and bad input."""

import shlex
from importlib.metadata import EntryPoint
from pathlib import Path
from xml.etree import ElementTree

import pytest

from opharness.cli import main
from opharness.places import registered

RELU = """
    class TestRelu(OpTest):
        op_type, dtypes = "relu", ["float32", "bf16"]
"""
NAN_LOST = """
    class Chip(Cpu):
        name = "chip"
    Chip.kernel("relu")(lambda x: np.where(x > 0, x, x.dtype.type(0)))
"""
CHIP = "test_it:Chip"


def test_each_test_place_and_dtype_is_an_item_with_a_result(run_tests):
    result = run_tests(RELU, "-v", "--junitxml=junit.xml")
    result.assert_outcomes(passed=4)
    assert "TestRelu::test_grad[cpu-bfloat16] PASSED" in result.text
    assert [(r["op"], r["check"], r["dtype"], r["status"]) for r in result.records] == [
        ("relu", check, dtype, "passed")
        for check in ("grad", "output")
        for dtype in ("bfloat16", "float32")
    ]
    assert all(record["cases"] > 20 for record in result.records)
    assert len(ElementTree.parse("junit.xml").findall(".//testcase")) == 4


def test_rng_depends_only_on_the_seed_and_the_name(run_tests):
    source = """
        class TestIt(OpTest):
            op_type, dtypes = "relu", ["float32", "float16"]
            def test_a(self):
                print("DRAW a", self.rng.random(), np.random.random())
            def test_b(self):
                print("DRAW b", self.rng.random(), np.random.random())
    """

    def draws(*options, **place):
        lines = run_tests(source, "-s", *options, **place).outlines
        return {line[line.index("DRAW") :] for line in lines if "DRAW" in line}

    both = draws(place="cpu,xpu")
    assert len(both) == 2 and draws("-k", "test_b") < both
    assert not draws("--op-seed=1") & both


def test_a_failure_says_what_where_and_how_to_see_it_again(run_tests, pytester, command):
    result = run_tests(NAN_LOST + RELU, "--op-dtype=float32", "-k", "output", place=CHIP)
    result.stdout.fnmatch_lines(
        [
            "relu on chip, float32 failed on case *+nan*",
            "  out: * of * elements are outside the tolerance",
            "  worst: out[[]*] = 0, reference nan *",
            "  tolerance: atol=0 rtol=0 ntol=0, from the table (exact)",
            "  evidence: *a NaN in the reference is lost*",
            "  * cases fail: those like *+nan*",
        ]
    )
    assert "Traceback" not in result.text
    lines = dict(
        line.strip().split(": ", 1) for line in result.records[0]["message"].split("\n")[-2:]
    )
    pytester.runpytest(*shlex.split(lines["rerun"])[1:]).assert_outcomes(failed=1)
    again = command(*shlex.split(lines["replay"])[1:])
    assert again.returncode == 1 and "reference nan" in again.stdout
    assert command("replay", result.records[0]["saved"], "--place", "cpu").returncode == 0


def test_tolerances_stack_from_the_adapter_to_the_call(run_tests):
    Path("opharness.toml").write_text(
        '[[tolerance]]\nop = "exp"\ndtype = "float32"\nrtol = 2e-6\nreason = "specific"\n'
        '[[tolerance]]\nop = "exp"\nrtol = 0.5\nreason = "general"\n'
    )
    source = """
        class Chip(Cpu):
            name = "chip"
            overrides = [opharness.Override(op="exp", atol=1e-9, reason="fast exp")]
        Chip.kernel("exp")(lambda x: np.exp(x) + 1)
        class TestIt(OpTest):
            op_type, ntol, inputs = "exp", 7, {"x": np.float32([0, 1])}
            def test_output(self):
                self.check_output(ntol=9)
    """
    text = run_tests(source, place=CHIP).text
    assert "atol=1e-09 rtol=2e-06 ntol=9, from the float32 table, then the adapter (fast" in text
    assert "(general), then opharness.toml [[tolerance]] 1 (specific), then the class" in text


def test_a_known_failure_covers_only_its_cases_and_goes_stale(run_tests):
    Path("opharness.toml").write_text(
        '[[known_failure]]\nop = "relu"\ncases = ["*+nan*"]\nreason = "NaN comes out as 0"\n'
    )
    options = ("--op-dtype=float32", "-k", "output")
    result = run_tests(NAN_LOST + RELU, *options, place=CHIP)
    result.assert_outcomes(xfailed=1)
    assert result.ret == 0 and result.records[0]["status"] == "known_failure"
    assert "chip: 0 of 1 ops passed" in result.text and "stale known" not in result.text
    worse = NAN_LOST.replace("x > 0", "x > 1")
    run_tests(worse + RELU, *options, place=CHIP).assert_outcomes(failed=1)
    assert "stale known failure: opharness.toml" in run_tests(RELU, *options).text


def test_drafted_known_failures_cover_the_failures_once_they_have_reasons(run_tests, command):
    run_tests(NAN_LOST + RELU, "-k", "output", place=CHIP).assert_outcomes(failed=2)
    draft = command("draft", "report").stdout
    assert 'cases = ["*+nan*"]' in draft
    Path("opharness.toml").write_text(draft)
    assert "reason must be a string that is not empty" in run_tests(RELU).text
    Path("opharness.toml").write_text(draft.replace('reason = ""', 'reason = "loses NaN"'))
    run_tests(NAN_LOST + RELU, "-k", "output", place=CHIP).assert_outcomes(xfailed=2)


def test_unsupported_cases_are_counted_and_fail_when_strict(run_tests):
    source = """
    class Chip(Cpu):
        name = "chip"
    @Chip.kernel("relu")
    def relu(x):
        if not x.flags.c_contiguous:
            raise opharness.Unsupported("contiguous only")
        return np.maximum(x, x.dtype.type(0))
    """
    result = run_tests(source + RELU, "-k", "output", place=CHIP)
    result.assert_outcomes(passed=2)
    assert all(record["unsupported"] for record in result.records)
    run_tests(source + RELU, "-k", "output", "--op-strict", place=CHIP).assert_outcomes(failed=2)


def test_an_adapter_that_fails_to_load_spoils_only_its_own_place(run_tests, pytester):
    pytester.makepyfile(broken="raise OSError('no libchip.so')")
    result = run_tests(RELU, place="cpu,broken:Chip")
    result.assert_outcomes(passed=4, skipped=4)
    assert result.ret == 1 and "no libchip.so" in result.text
    assert {r["status"] for r in result.records if r["place"] != "cpu"} == {"unavailable"}


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--place=cpuu", "unknown place 'cpuu'; did you mean 'cpu'?"),
        ("--place=xpu:matmull=int16", "did you mean 'matmul'?"),
        ("--op-type=sofmax", "unknown op 'sofmax'; did you mean 'softmax'?"),
        ("--op-dtype=float33", "did you mean 'float32'?"),
        ("--op-level=quik", "did you mean 'quick'?"),
        ("--op-shard=3/2", "--op-shard takes i/n"),
    ],
)
def test_a_bad_option_gets_one_line(run_tests, option, message):
    result = run_tests(RELU, option)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in result.text and "Traceback" not in result.text


BAD_TESTS = {
    "op_type = 'sofmax'": "did you mean 'softmax'?",
    "inputs = {'Y': np.float32([1])}": "unknown softmax input 'Y'; did you mean 'x'?",
    "attrs = {'axes': 0}": "did you mean 'axis'?",
    "attrs = {'axis': 3}": "invalid call of softmax",
    "outputs = {'Outt': np.float32([1])}": "did you mean 'out'?",
    "check_compiled = 'depp'": "did you mean 'deep'?",
    "op_type = 'elementwise_add'": "did you mean 'add'?",
    "atol = -1": "atol must be a finite number >= 0",
    "rtol = float('nan')": "rtol must be a finite number >= 0",
    "atoll = 1e-3": "did you mean 'atol'?",
    "cinn_atol = 1e-3": "write compiled_atol",
    "use_mkldnn = True": "run with --place onednn",
    "inputs = {'X': np.uint16([1])}": "for bfloat16 write",
}


def test_a_bad_test_fails_with_one_line(run_tests):
    base = """
class Base(OpTest):
    __test__ = False
    op_type, inputs = "softmax", {"X": np.float32([1, 2])}
    def test_output(self):
        self.check_output()
"""
    body = "class Test{}(Base):\n    __test__ = True\n    {}\n"
    result = run_tests(base + "".join(body.format(*pair) for pair in enumerate(BAD_TESTS)))
    result.assert_outcomes(failed=len(BAD_TESTS))
    assert [m for m in BAD_TESTS.values() if m not in result.text] == []
    assert ".py:" not in result.text.replace("test_it.py:", "")


def test_the_plugin_imports_nothing_heavy_in_a_project_without_op_tests(pytester):
    pytester.makepyfile("import sys\ndef test_it():\n    assert 'numpy' not in sys.modules")
    result = pytester.runpytest_subprocess("-p", "no:hypothesispytest", "-p", "no:jaxtyping")
    result.assert_outcomes(passed=1)
    assert "= opharness =" not in result.stdout.str()


def test_habits_from_unittest_and_paddle_work(run_tests):
    source = """
        import unittest
        class ConcatOpTest(OpTest):
            @classmethod
            def setUpClass(cls):
                cls.size = 3
            def setUp(self):
                self.op_type, self.dtype, self.attrs = "concat", np.float16, None
                self.assertEqual(self.size, 3)
                self.inputs = {"X": [(f"x{i}", np.ones(self.size, self.dtype)) for i in (0, 1)]}
        @unittest.skipIf(True, "no GPU")
        class TestSkipped(OpTest):
            op_type, dtypes = "floor", ["float16"]
    """
    result = run_tests(source, "--op-dtype=float16")
    result.assert_outcomes(passed=2, skipped=1)
    assert [(r["check"], r["dtype"]) for r in result.records] == [
        ("grad", "float16"),
        ("output", "float16"),
    ]


def test_a_check_that_cannot_run_hides_no_later_one(run_tests):
    source = """
    class TestIt(OpTest):
        op_type, inputs = "relu", {"X": np.float32([np.nan])}
        def test_places(self):
            for place in ("no_such_module:Chip", "test_it:Chip"):
                self.check_output_with_place(place)
    """
    run_tests(NAN_LOST + source).assert_outcomes(failed=1)


@pytest.mark.parametrize("flaw", ["op_type = 'sofmax'", "def setup_method(self): raise OSError"])
def test_a_red_run_gives_a_red_report(run_tests, flaw):
    result = run_tests(RELU + f"    class TestBad(TestRelu):\n        {flaw}")
    assert result.ret == 1 and main(["report", "report"]) == 1


@pytest.mark.parametrize("folder", [".", "deep/inside"])
def test_a_project_can_have_a_place_option_of_its_own(pytester, folder):
    own = "def pytest_addoption(parser):\n    parser.addoption('--place', default='home')"
    test = "def test_it(pytestconfig):\n    assert pytestconfig.getoption('--place') == 'home'"
    pytester.makepyfile(**{f"{folder}/conftest": own, f"{folder}/test_own": test})
    pytester.runpytest().assert_outcomes(passed=1)
    pytester.runpytest(folder, "--place", "away").stdout.fnmatch_lines(["*'away' == 'home'*"])


def test_beside_a_projects_place_option_ours_is_op_place(run_tests, pytester):
    pytester.makeconftest("def pytest_addoption(parser):\n    parser.addoption('--place')")
    options = ("--op-dtype=float32", "-k", "output", "--op-place", CHIP)
    result = run_tests(NAN_LOST + RELU, *options, place="theirs")
    result.assert_outcomes(failed=1)
    assert f"--op-place {CHIP}" in result.records[0]["message"]


def test_an_entry_points_name_is_the_places_name(run_tests, monkeypatch):
    point = EntryPoint("acme", "opharness.devices.cpu:Cpu", "opharness.places")
    monkeypatch.setitem(registered(), "acme", point)
    Path("opharness.toml").write_text('[[known_failure]]\nplace="acme"\nrun=false\nreason="r"')
    result = run_tests(RELU, "--op-dtype=float32", "-k", "output", place="cpu,acme")
    statuses = {record["place"]: record["status"] for record in result.records}
    assert statuses == {"cpu": "passed", "acme": "known_failure"}
