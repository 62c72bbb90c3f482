"""`opharness tune`: what it admits, what it refuses, and how it writes."""

from pathlib import Path

import numpy as np
import pytest
import scipy.special

from opharness import check_kernel
from opharness.checking.check import Job
from opharness.config import load_config
from opharness.places import require_place
from opharness.registry import find_op
from opharness.results import Key
from opharness.tuning.entries import write_entries
from opharness.tuning.measure import survey
from opharness.tuning.propose import Proposal, propose
from tests.test_ci import CHIP


def bits(y, count, rounding=np.rint):
    fraction, exponent = np.frexp(y.astype("float64"))
    return np.ldexp(rounding(fraction * 2**count) / 2**count, exponent).astype(y.dtype)


def tanh16(x):
    return bits(np.tanh(x), 16)


def proposal(op, kernel=None, place="cpu", level="default"):
    job = Job(find_op(op), "float32", require_place(place), function=kernel)
    return propose([survey(job, level, seed) for seed in range(2)])


def test_a_tanh_good_to_16_bits_is_admitted_and_holds_on_fresh_seeds(command):
    Path("chips.py").write_text(
        "from opharness.devices.cpu import Cpu\nfrom tests.test_tune import tanh16\n"
        "class Chip(Cpu):\n    name = 'chip'\nChip.kernel('tanh', ['float32'])(tanh16)\n"
    )
    Path("tests").symlink_to(Path(__file__).parent)
    options = ("--place=chips:Chip", "--op-type=tanh", "--op-dtype=float32", "--seeds=2")
    Path("opharness.toml").write_text('[[tolerance]]\nop="tanh"\natol=0.1\nrtol=0.1\nreason="old"')
    tuned = command("tune", *options, "--write")
    assert tuned.returncode == 0, tuned.stdout
    _, output, grad = load_config(Path.cwd()).overrides
    assert output.atol < 1e-30 and output.rtol < 1e-7  # the old entry does not linger
    assert 64 < output.ntol < 256 and grad.ntol < 6 and "gross fault" in output.reason
    for seed in range(100, 120):
        check_kernel("tanh", tanh16, seed=seed, ntol=output.ntol)
    assert command("tune", *options, "--check").returncode == 0
    loose = Path("opharness.toml").read_text().replace(f"ntol = {output.ntol:g}", "ntol = 5000")
    idle = '\n[[tolerance]]\nop = "floor"\ncheck = "grad"\nntol = 9\nreason = "none"\n'
    Path("opharness.toml").write_text(loose + idle)
    checked = command("tune", *options, "--check")
    assert checked.returncode == 1
    assert "far looser than needed" in checked.stdout and "(none) matches nothing" in checked.stdout


def test_a_refusal_shows_the_case_and_writes_nothing(command):
    options = ("--place=xpu:fault=drop-tail", "--op-type=tanh", "--op-dtype=float32")
    refused = command("tune", *options, "--op-level=quick", "--seeds=1", "--write")
    assert refused.returncode == 1 and not Path("opharness.toml").exists()
    assert "REFUSED" in refused.stdout and "opharness replay" in refused.stdout


def test_a_crash_a_hang_or_a_lost_device_costs_only_its_own_proposal(command):
    Path("chips.py").write_text(CHIP)
    options = ("--place=chips:Chip", "--op-type=log,sin,abs,tanh", "--op-dtype=float32")
    tuned = command("tune", *options, "--op-level=quick", "--seeds=2", "--write")
    assert tuned.returncode == 1 and tuned.stdout.count("REFUSED") == 3, tuned.stdout
    assert "log output on chip, float32 crashed on case x=" in tuned.stdout
    assert "sin output on chip, float32 timed out (0:00:03) on case x=" in tuned.stdout
    written = {(entry.op, entry.check) for entry in load_config(Path.cwd()).overrides}
    assert written >= {("tanh", "output"), ("tanh", "grad"), ("log", "grad"), ("sin", "grad")}


def test_it_tightens_too():
    assert proposal("sqrt", np.sqrt).value < 4


def softmax16(x, axis):
    return bits(scipy.special.softmax(x, axis) if x.size else x, 16)


@pytest.mark.parametrize(
    ("op", "kernel", "term", "level"),
    [
        ("exp", lambda x: bits(np.exp(x), 16, np.trunc), "ntol", "default"),
        ("tanh", lambda x: np.rint(np.tanh(x) * 2**16) / 2**16, "atol", "default"),
        ("softmax", softmax16, "ntol", "quick"),
        ("add", lambda x, y: bits(x + y, 14), "ntol", "quick"),
    ],
)
def test_an_even_loss_of_bits_is_admitted(op, kernel, term, level):
    found = proposal(op, kernel, level=level)
    assert isinstance(found, Proposal) and found.term == term, found
    assert found.floor < found.value < found.ceiling


def off_where(condition):
    return lambda x: np.tanh(x) * np.where(condition(x), np.float32(1.0001), np.float32(1))


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (off_where(lambda x: x.size > 5000), "not with tensors of up to"),
        (off_where(lambda x: not x.flags.c_contiguous), "come with other layouts"),
        (
            off_where(lambda x: np.arange(x.size).reshape(x.shape) >= x.size // 8 * 8),
            "large errors",
        ),
        (off_where(lambda x: x < -0.5), "confined"),
        (lambda x: np.nan_to_num(np.tanh(x)), "NaN"),
        (lambda x: np.tanh(x) * np.float32(1.01), "gross fault"),
        (lambda x: np.tanh(x / 2), "gross fault"),
    ],
)
def test_errors_that_look_like_a_bug_are_refused(kernel, words):
    assert words in proposal("tanh", kernel)


@pytest.mark.parametrize(
    "fault", ["drop-tail", "stride", "missing-wait", "overrun", "unwritten-output", "stale-cache"]
)
@pytest.mark.parametrize("op", ["tanh", "softmax"])
def test_the_xpus_logic_faults_are_refused(op, fault):
    assert isinstance(proposal(op, place=f"xpu:fault={fault}", level="quick"), str)


def test_writing_keeps_comments_order_and_line_ends():
    before = (
        '\ufeff# ours\r\n[[tolerance]]\r\nop = "exp" # fast\r\nplace = "p"\r\ndtype = "FP32"\r\n'
        'check = "output"\r\natol = 1\r\nreason = "old"\r\n\r\n'
        '# why\r\n[[known_failure]]\r\nop = "relu"\r\nreason = "NaN"\r\n'
    )
    path = Path("opharness.toml")
    path.write_bytes(before.encode())
    keys = [Key(op, "output", "p", "float32") for op in ("exp", "log")]
    write_entries(path, {key: {"ntol": 12.0, "reason": "new"} for key in keys})
    after = path.read_bytes().decode()
    assert after.startswith('\ufeff# ours\r\n[[tolerance]]\r\nop = "exp" # fast\r\n')
    assert "# why\r\n[[known_failure]]" in after and "\n" not in after.replace("\r\n", "")
    write_entries(path, {keys[0]: {"ntol": 12.0, "reason": "new"}})
    assert path.read_bytes().decode() == after
    entries = load_config(Path.cwd()).overrides
    assert [(e.op, e.atol, e.ntol) for e in entries] == [("exp", None, 12), ("log", None, 12)]
