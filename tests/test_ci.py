"""Living in CI: crashes, hangs, turns at a device, interruption, shards and remote workers."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

CHIP = """
import ctypes, os, pathlib, time
import numpy as np, opharness
from opharness.devices.cpu import Cpu

class Chip(Cpu):
    name = "chip"
    time_limits = [opharness.TimeLimit(op="sin", seconds=3)]
    lost = False
    def broken(self):
        return Chip.lost
    def synchronize(self):
        if Chip.lost:
            raise RuntimeError("illegal address")

def once_large(action, function):
    return lambda x: action() if x.size > 9 else function(x)

def lose_the_device():
    Chip.lost = True

Chip.kernel("exp")(once_large(lambda: ctypes.string_at(0), np.exp))
Chip.kernel("log")(once_large(os.abort, np.log))
Chip.kernel("tan")(once_large(os.abort, np.tan))
Chip.kernel("sin")(once_large(lambda: ctypes.PyDLL(None).sleep(600), np.sin))  # holds the GIL
Chip.kernel("abs")(once_large(lose_the_device, np.abs))
Chip.kernel("cos")(lambda x: -np.cos(x))

class Apart(Chip):
    name = "apart"
    @classmethod
    def environment(cls, options):
        return {"CHIP_APART": "1"}

class Single(Cpu):
    name, workers = "single", 1
    def setup(self):
        pathlib.Path("busy").touch(exist_ok=False)
        time.sleep(0.1)
    def teardown(self):
        os.remove("busy")

class Slow(Cpu):
    name = "slow"

@Slow.kernel("tanh")
def tanh(x):
    pathlib.Path("started").touch()
    time.sleep(600)
"""
QUICK = ("run", "--op-level=quick", "--op-dtype=float32")


@pytest.fixture(autouse=True)
def _chips(_own_folder):
    Path("chips.py").write_text(CHIP)


def report(folder):
    return json.loads(Path(folder, "results.json").read_text())


def test_crashing_hanging_and_wrong_kernels_are_reported_and_the_rest_finish(command):
    options = ("--place=chips:Chip", "--op-type=exp,log,sin,cos,abs,tanh,relu", "-k", "test_output")
    run = command(*QUICK, *options, "-n1", "--op-report=out")
    results = {result["op"]: result for result in report("out")["results"]}
    assert {op: result["status"] for op, result in results.items()} == {
        "exp": "crashed",
        "log": "crashed",
        "sin": "timed_out",
        "cos": "failed",
        "abs": "failed",
        "tanh": "passed",
        "relu": "passed",
    }
    assert run.returncode == 1 and not report("out")["partial"]
    for op in ("exp", "log", "sin", "cos", "abs"):
        assert results[op]["case"].startswith("x=") and results[op]["case"] in run.stdout
    assert "no longer use the device" in results["abs"]["message"]
    assert command("draft", "out").stdout.count("run = false") == 3


def test_a_crash_of_a_places_own_process_is_a_crash_and_the_next_item_gets_another(command):
    options = ("--place=chips:Apart", "--op-type=log,abs,tanh", "-k", "test_output")
    assert command(*QUICK, *options, "-n0", "--op-report=out").returncode == 1
    lost, aborted, passed = report("out")["results"]
    assert [r["status"] for r in (lost, aborted, passed)] == ["failed", "crashed", "passed"]
    assert aborted["case"].startswith("x=") and "died with status -6" in aborted["message"]


def test_one_op_dtype_and_place_needs_no_worker_and_still_has_a_time_limit(command):
    run = command(*QUICK, "--place=chips:Chip", "--op-type=sin", "--op-seed=1", timeout=120)
    assert run.returncode == 1 and "bringing up nodes" not in run.stdout
    assert "the process died in sin output on chip, float32, case x=" in run.stdout


def test_a_path_runs_alone_with_its_conftest_and_ids_are_short(command):
    Path("own").mkdir()
    Path("own/conftest.py").write_text("import pytest\n@pytest.fixture\ndef two(): return 2")
    Path("own/test_a.py").write_text("def test_it(two): assert two == 3")
    own = command("run", "-n0", "own")
    assert "FAILED own/test_a.py::test_it - assert 2 == 3" in own.stdout
    assert "collected 1 item" in own.stdout and "warning" not in own.stdout
    suite = command(*QUICK, "-n0", "--place", "chips:Chip", "--op-type=cos", "--op-report", "own")
    assert "FAILED test_unary.py::TestCos::test_output[chip-float32]" in suite.stdout


def test_a_known_crash_is_not_run(command):
    Path("opharness.toml").write_text('[[known_failure]]\nop="exp"\nrun=false\nreason="segfaults"')
    options = ("--place=chips:Chip", "--op-type=exp,relu", "-k", "test_output")
    run = command(*QUICK, *options, "-n0")
    assert run.returncode == 0 and "1 known failure" in run.stdout


def test_a_places_limit_on_workers_is_kept(command):
    run = command(*QUICK, "--place=chips:Single", "--op-type=exp,log,sin,cos,tan,tanh", "-n2")
    assert run.returncode == 0 and "12 passed" in run.stdout


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_ctrl_c_leaves_a_valid_partial_report(command, workers):
    options = ("--place=chips:Slow", "--op-type=exp,tanh", "--op-report=out", workers)
    line = [sys.executable, "-m", "opharness", *QUICK, *options]
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with subprocess.Popen(
        line, start_new_session=True, stdout=subprocess.DEVNULL, preexec_fn=heed
    ) as run:
        while run.poll() is None and not Path("started").exists():
            time.sleep(0.05)
        os.killpg(run.pid, signal.SIGINT)
    assert run.returncode == pytest.ExitCode.INTERRUPTED and report("out")["partial"]
    assert {(r["op"], r["status"]) for r in report("out")["results"]} == {("exp", "passed")}
    merged = command("report", "out")
    assert merged.returncode == 1 and "partial" in merged.stdout


def test_serial_parallel_and_sharded_runs_give_the_same_results(command):
    options = (*QUICK, "--place=cpu,xpu", "--op-type=softmax,add,dropout,matmul")
    assert command(*options, "-n0", "--op-report=serial").returncode == 0
    assert command(*options, "-n2", "--op-report=parallel").returncode == 0
    for i in (1, 2):
        assert command(*options, "-n0", f"--op-shard={i}/2", f"--op-report=s{i}").returncode == 0
    assert command("report", "s1", "s2/results.json", "--out=merged").returncode == 0
    assert report("serial") == report("parallel") == report("merged")
    alone = command("report", "s2")
    assert alone.returncode == 1 and "shard 1/2 is missing" in alone.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [("cpu --shard=0", "from 1 to 2"), ("cpu --shard=3", "from 1 to 2"), ("cpu", "needs python3")],
)
def test_a_cell_that_cannot_run_says_why_before_it_installs(words, message):
    line = [sys.executable, Path(__file__).parents[1] / "ci/cell.py", *words.split()]
    run = subprocess.run(line, env={**os.environ, "PATH": ""}, capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (2, "") and message in run.stderr


def test_results_saved_cases_and_a_crashs_case_arrive_from_a_worker_over_a_socket(command):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = "127.0.0.1:%d" % probe.getsockname()[1]  # noqa: UP031
    Path("far").mkdir()
    Path("far/chips.py").write_text(CHIP)
    serve = [sys.executable, "-u", "-m", "execnet.script.socketserver", address]
    with subprocess.Popen(serve, cwd="far", stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            options = ("--place=chips:Chip", "--op-type=cos,tan", "--op-report=out")
            options += ("-k", "Cos or Tan and output", "--max-worker-restart=0")
            run = command(*QUICK, *options, f"--tx=socket={address}//chdir=.", timeout=120)
        finally:
            server.kill()
    crashed, failed, passed = sorted(report("out")["results"], key=lambda r: r["status"])
    assert [r["status"] for r in (crashed, failed, passed)] == ["crashed", "failed", "passed"]
    assert run.returncode == 1 and crashed["case"].startswith("x=")
    assert Path(failed["saved"]).read_bytes() == Path("far", failed["saved"]).read_bytes()
