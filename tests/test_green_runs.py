"""A run that has no result is not green, and it leaves no damage or process behind."""

import io
import os
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest

from opharness import UsageError
from opharness.cli import main
from opharness.results import Key
from opharness.tuning.entries import write_entries

CHIP = """
import concurrent.futures, ctypes, multiprocessing, os, pathlib, time
import numpy as np, opharness, pytest
from opharness.devices.cpu import Cpu

class Chip(Cpu):
    name = "chip"

class Isolated(Chip):
    environment = classmethod(lambda cls, options: {"CHIP_ISOLATED": "1"})

@Chip.kernel("relu")
def call_exit(x):
    ctypes.CDLL(None).exit(0)

@Chip.kernel("abs")
def skip_large(x):
    return np.abs(x) + 1 if x.size < 100 else pytest.importorskip("missing_module")

@Chip.kernel("exp")
def crash_with_pool(x):
    pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    pool.submit(int).result()
    os.abort()

@Chip.kernel("cos")
def quote_statuses(x):
    raise RuntimeError("the compiler died with status 1 from pytest-timeout")

@Chip.kernel("tanh")
def hang(x):
    pathlib.Path(f"worker-{os.getpid()}").touch()
    time.sleep(600)
"""
ONE_CHECK = ("--op-level=quick", "--op-dtype=float32", "-k", "test_output")
WRONG_CLASS = """
class {name}(opharness.OpTest):
    def setUp(self):
        self.op_type = "relu"
        self.inputs, self.outputs = {{"X": np.float32([-1, 2])}}, {{"Out": np.float32([0, {y}])}}
    def test_it(self):
        self.check_output()
"""


@pytest.fixture(autouse=True)
def _write_chip(_own_folder):
    Path("chip.py").write_text(CHIP)


def run_python(*arguments):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    "arguments",
    [
        ("-m", "opharness", "run", "--place=chip:Chip", "--op-type=relu", *ONE_CHECK),
        ("-c", "from chip import *; opharness.check_kernel('relu', call_exit)"),
    ],
)
def test_a_kernel_that_calls_c_exit_fails_the_process(arguments):
    process = run_python(*arguments)
    assert process.returncode == 1 and "died in relu output" in process.stderr


def test_c_exit_after_a_check_keeps_its_status():
    check = "opharness.check_kernel('abs', lambda x: abs(x), level='quick')"
    script = f"import ctypes, opharness; {check}; ctypes.CDLL(None).exit(7)"
    assert run_python("-c", script).returncode == 7


@pytest.mark.parametrize(
    ("op", "place", "workers", "words"),
    [
        ("abs", "Chip", "-n0", "1 FAILED"),
        ("cos", "Chip", "-n0", "1 FAILED"),
        ("exp", "Chip", "-n1", "1 CRASHED"),
        ("exp", "Isolated", "-n0", "1 CRASHED"),
    ],
)
def test_the_status_is_that_of_what_happened(command, op, place, workers, words):
    options = (f"--place=chip:{place}", f"--op-type={op}", workers, *ONE_CHECK)
    process = command("run", *options, timeout=100)
    assert process.returncode == 1 and words in process.stdout


@pytest.mark.parametrize(("y", "status"), [(2, 0), (5, 1)])
def test_unittest_main_runs_op_tests(y, status):
    source = "import unittest, numpy as np, opharness" + WRONG_CLASS.format(name="TestRelu", y=y)
    Path("test_main.py").write_text(f"{source}if __name__ == '__main__':\n    unittest.main()")
    assert run_python("test_main.py").returncode == status


def test_a_complete_base_runs_and_an_abstract_one_does_not(run_tests):
    source = (
        WRONG_CLASS.format(name="ReluTest", y=5)
        + """
class SmallReluTest(ReluTest):
    pass
class Base(opharness.OpTest):
    op_type = "relu"
    def setUp(self):
        self.inputs = {"X": self.x}
class Derived(Base):
    x = np.float32([1, 2])
"""
    )
    run_tests(source).assert_outcomes(failed=2, passed=2, skipped=2)


def test_a_class_that_would_not_be_collected_is_refused(run_tests):
    source = WRONG_CLASS.format(name="TestRelu", y=5) + WRONG_CLASS.format(name="TestRelu", y=2)
    result = run_tests(source)
    assert result.ret and "defines TestRelu twice" in result.text
    result = run_tests("class TestIt(OpTest):\n    op_type = 'abs'\n    def __init__(self): pass")
    assert result.ret and "no class with __init__" in result.text


def test_a_skip_in_the_tear_down_does_not_cancel_a_failure(run_tests):
    tear_down = "    def tearDown(self):\n        pytest.skip('no device')"
    run_tests(WRONG_CLASS.format(name="TestRelu", y=5) + tear_down).assert_outcomes(failed=1)


@pytest.mark.parametrize(
    "lines",
    [
        "dtype, inputs = np.float16, {'X': np.float32([1])}",
        "dtypes = ['float16']\n    def setUp(self): self.dtype = np.float32",
    ],
)
def test_an_item_checks_the_dtype_in_its_name(run_tests, lines):
    result = run_tests(f"class TestIt(OpTest):\n    op_type = 'relu'\n    {lines}", "-k", "output")
    result.assert_outcomes(failed=1)
    assert "float32 in the float16 run" in result.text


def test_an_undeclared_dtype_is_shown(run_tests):
    source = "class TestIt(OpTest):\n    op_type, inputs = 'relu', {'X': np.float64([1])}"
    assert "PASSED in float64" in run_tests(source, "-v", "-k", "output").text


def test_attrs_are_not_shared(run_tests):
    source = """
        class TestFirst(OpTest):
            op_type, inputs = "softmax", {"X": np.zeros((2, 4), "float32")}
            def setUp(self):
                self.attrs["axis"] = 0
        class TestSecond(TestFirst):
            def setUp(self):
                assert not self.attrs
    """
    run_tests(source, "-k", "output").assert_outcomes(passed=2)


def test_op_report_refuses_to_replace_another_page(command):
    Path("index.html").write_text("user content")
    process = command("run", "--op-type=abs", "--op-report=.", *ONE_CHECK)
    assert process.returncode == 4 and Path("index.html").read_text() == "user content"


def test_tune_leaves_a_file_with_a_syntax_error_untouched():
    path, text = Path("opharness.toml"), '[[known_failure]]\nreason = "open\n[[known_failure]]\n'
    path.write_text(text)
    with pytest.raises(UsageError, match="nothing was written"):
        write_entries(path, {Key("tanh", "output", "cpu", "float32"): {"ntol": 8.0}})
    assert path.read_text() == text


def is_running(process_id):
    state = subprocess.run(["ps", "-o", "stat=", "-p", process_id], capture_output=True).stdout
    return state[:1] not in (b"", b"Z")


def test_the_workers_of_tune_end_with_it():
    options = ["--place=chip:Chip", "--op-type=tanh", "--op-dtype=float32"]
    with subprocess.Popen([sys.executable, "-m", "opharness", "tune", *options]) as process:
        while process.poll() is None and not any(Path().glob("worker-*")):
            time.sleep(0.05)
        process.terminate()
    workers = [path.name.removeprefix("worker-") for path in Path().glob("worker-*")]
    deadline = time.monotonic() + 30
    while any(map(is_running, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert workers and not any(map(is_running, workers))


@pytest.mark.parametrize(
    "words", ["replay huge.npz", "replay deep.npz", "report deep.json", "tune --place=cpu"]
)
def test_a_huge_or_deeply_nested_file_gets_one_line(words, capsys):
    header = io.BytesIO()
    fields = {"descr": "<u4", "fortran_order": False, "shape": (10**7, 10**7)}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile("huge.npz", "w") as archive:
        archive.writestr("header.npy", header.getvalue())
    nested = "[" * 200_000
    np.savez("deep.npz", header=np.array(nested))
    Path("deep.json").write_text(nested)
    Path("opharness.toml").write_text(f"own_ops = {nested}")
    assert main(words.split()) == 4 and len(capsys.readouterr().err.splitlines()) == 1
