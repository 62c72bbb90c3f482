"""Sync batch norm across real processes: sound kernels pass, and each kind of fault is named."""

import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from opharness import CheckFailed, UsageError
from opharness.case import Case
from opharness.checking.check import Job, run_check
from opharness.kernel_check import replay
from opharness.ranks import Ranks
from opharness.registry import find_op

FAULTY = "tests.rank_places:Faulty"


def check(ranks, name="sync_batch_norm", dtype="float32", **settings):
    """One batch of four rows, each at its own level."""
    op, rng = find_op(name), np.random.default_rng(0)
    x = rng.standard_normal((4, 30, 5)) + np.arange(4)[:, None, None]
    arrays = [rng.standard_normal(x.shape), x, *rng.uniform(0.5, 2, (4, 30))][-len(op.inputs) :]
    inputs = {name: array.astype(dtype) for name, array in zip(op.inputs, arrays)}
    job = replace(Job(op, dtype, ranks, whole=False, folder=None), **settings)
    return run_check(job, [Case(op, dtype, inputs, op.full_attrs({}))])


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def assert_none_left(folder, started):
    pids = [path.name for path in folder.iterdir()]
    assert len(pids) == started and str(os.getpid()) not in pids
    for _ in range(500):  # a signal takes a moment to arrive
        if not any(map(running, pids)):
            return
        time.sleep(0.01)
    pytest.fail("a process was left behind")


def test_three_processes_serve_every_check_and_open_no_socket(tmp_path):
    with Ranks(f"{FAULTY}:pids={tmp_path}", (1, 1, 2)) as ranks:
        for shares in ((1, 1, 2), (0, 3, 1), (0, 0, 1)):
            ranks.divide(shares)
            for name in ("sync_batch_norm", "sync_batch_norm_grad"):
                for dtype in ("float64", "bfloat16"):
                    result = check(ranks, name, dtype)
                    assert (result.status, result.implementations) == ("passed", ["3 ranks"])
        files = [f for pid in tmp_path.iterdir() for f in Path(f"/proc/{pid.name}/fd").iterdir()]
        assert files and not any("socket" in os.readlink(file) for file in files)
    assert_none_left(tmp_path, 3)


def test_averaging_means_is_caught_by_uneven_shards_and_replays(tmp_path):
    with Ranks(f"{FAULTY}:fault=mean-of-means", "1/1") as ranks:
        assert check(ranks).status == "passed"
        ranks.divide("1/3")
        result = check(ranks, folder=tmp_path)
    assert result.status == "failed" and "outside the tolerance" in result.message
    assert replay(Path(result.saved), ranks.spec).status == "failed"


@pytest.mark.parametrize(
    ("fault", "name", "words"),
    [
        ("local-grad", "sync_batch_norm_grad", "x_grad"),
        ("whole-grads", "sync_batch_norm_grad", "scale_grad"),
        ("stale-statistics", "sync_batch_norm", "mean_out"),
        ("overruns", "sync_batch_norm", "rank 1: input x was overrun"),
    ],
)
def test_a_wrong_result_in_any_rank_is_caught(fault, name, words):
    with Ranks(f"{FAULTY}:fault={fault}", "3/1") as ranks:
        result = check(ranks, name)
    assert result.status == "failed" and words in result.message


@pytest.mark.parametrize(
    ("fault", "shares", "words"),
    [
        ("raises", "3/1", ["rank 1: Traceback", "in raises", "ZeroDivisionError", "3, 1 rows"]),
        ("dies", "3/1", ["rank 1 died with status -11", "in dies"]),
        ("hangs", "3/1", ["rank 1 gave no answer in 2 s", "in hangs"]),
        ("skips-empty", "0/1", ["rank 1 waits in a collective", "in _batch_average"]),
    ],
)
def test_a_rank_that_fails_gives_its_traceback_and_none_is_left(tmp_path, fault, shares, words):
    timeout = 2 if fault == "hangs" else 60
    with Ranks(f"{FAULTY}:fault={fault}:pids={tmp_path}", shares, timeout) as ranks:
        result = check(ranks)
        assert result.status == ("crashed" if fault == "dies" else "failed") and ranks.broken()
        assert [word for word in words if word not in result.message] == [], result.message
        assert_none_left(tmp_path, 2 + (fault == "hangs"))


def test_ranks_end_when_their_parent_is_killed(tmp_path):
    spec = f"{FAULTY}:fault=hangs:pids={tmp_path}"
    script = f"from {__name__} import *; check(Ranks({spec!r}, '3/1', 600))"
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[1]) as parent:
        while parent.poll() is None and len(list(tmp_path.iterdir())) < 3:
            time.sleep(0.02)
        parent.kill()
    assert_none_left(tmp_path, 3)


def test_a_declined_case_is_unsupported_and_the_ranks_go_on(tmp_path):
    with Ranks(f"{FAULTY}:fault=declines:pids={tmp_path}", "3/1") as ranks:
        assert check(ranks).status == "unsupported"
        ranks.divide("1/1")
        assert check(ranks).status == "passed"
    assert_none_left(tmp_path, 2)


def test_a_kernel_without_the_keyword_is_unsupported(tmp_path):
    with Ranks(f"{FAULTY}:fault=alone:pids={tmp_path}") as ranks:
        result = check(ranks)
    assert result.status == "unsupported" and "no all_reduce parameter" in result.message
    assert_none_left(tmp_path, 0)


def test_an_error_in_a_ranks_teardown_fails():
    with pytest.raises(CheckFailed, match="3 blocks were leaked"):  # noqa: SIM117
        with Ranks(f"{FAULTY}:fault=leak") as ranks:
            assert check(ranks).status == "passed"


@pytest.mark.parametrize(("drops_last", "status"), [("false", "passed"), ("true", "failed")])
def test_a_places_own_all_reduce_is_used(drops_last, status):
    with Ranks("tests.rank_places:OwnAllReduce", drops_last=drops_last) as ranks:
        assert check(ranks).status == status


@pytest.mark.skipif(not shutil.which("g++"), reason="the thread shim needs g++")
def test_the_cuda_source_joins_its_ranks_on_the_stand_in():
    pytest.importorskip("cupy")
    with Ranks("tests.cupy_stand_in:StandIn") as ranks:
        for shares in ("1/3", "0/1"):
            ranks.divide(shares)
            assert check(ranks).status == check(ranks, "sync_batch_norm_grad").status == "passed"


@pytest.mark.parametrize("shares", ["1", "0/0", "1/-1", "a/b", (1.5, 2), ""])
def test_bad_shares_are_refused(shares):
    with pytest.raises(UsageError, match="two or more whole numbers"):
        Ranks("cpu", shares)
