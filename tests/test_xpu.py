"""The xpu as a place: its options, its support tables, and the suite against its faults."""

import json

import numpy as np
import pytest

from opharness import CheckFailed, UsageError, check_kernel
from opharness.cases.generate import generate
from opharness.checking.check import Job, run_check
from opharness.devices.xpu import Leak, Xpu
from opharness.devices.xpu.faults import FAULTS
from opharness.devices.xpu.kernels import KERNELS
from opharness.place import active
from opharness.places import require_place
from opharness.registry import find_op

COMMON = ("add", "relu", "softmax", "sum", "matmul", "layer_norm")
REACH = {
    "narrow-accumulator": ("softmax", "sum", "matmul", "layer_norm", "conv2d", "add_grad"),
    "truncation": ("add", "gelu", "softmax", "sum", "matmul", "layer_norm"),
    "claims-float": ("matmul", "matmul_grad", "linear", "conv2d"),
}
NETWORKS = """
add subtract multiply divide pow sqrt rsqrt exp log erf tanh negative maximum relu gelu sigmoid sum
mean max matmul linear softmax layer_norm batch_norm conv2d max_pool2d avg_pool2d reshape transpose
unsqueeze squeeze expand concat slice gather cast where equal less less_equal
"""


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def checked(place, op, dtype="float32", level="quick"):
    place, op = require_place(place), find_op(op)
    with active(place):
        return run_check(Job(op, dtype, place, folder=None), generate(op, dtype, level))


@pytest.mark.parametrize("fault", sorted(FAULTS.keys() - {"none"}))
def test_the_suite_catches_each_fault(fault):
    dtype = "float16" if fault == "truncation" else "float32"
    faulty, sound = Xpu(fault=fault), Xpu()
    for op in REACH.get(fault, COMMON):
        # Elements that share a rounding are one sample of a bias, and level quick has too few.
        scarce = fault == "truncation" and op in ("softmax", "matmul", "layer_norm")
        result = checked(faulty, op, dtype, "default" if scarce else "quick")
        assert result.status == "failed", op
        # Only an overrun is the device's own report: no fault may be caught by a crash.
        assert ("raised" in result.message) == (fault == "overrun"), result.message
        assert checked(sound, op, dtype).status == "passed", op


@pytest.mark.parametrize("fault", ["unwritten-output", "missing-wait", "overrun", "stale-cache"])
def test_the_pool_hides_no_fault(fault):
    assert checked(f"xpu:allocator=pooled:fault={fault}", "add").status == "failed"


@pytest.mark.parametrize(
    ("fault", "op", "dtype"),
    [("truncation", "add", "bfloat16"), ("narrow-accumulator", "sum", "float16")],
)
def test_rounding_faults_are_caught_in_16_bits(fault, op, dtype):
    assert checked(f"xpu:generation=2:fault={fault}", op, dtype).status == "failed"


@pytest.mark.parametrize("mode", ["int16", "int31", "tf32", "float"])
@pytest.mark.parametrize("op", ["matmul", "conv2d_grad"])
def test_every_mode_passes_on_its_declaration(mode, op):
    place = Xpu(matmul=mode, allocator="pooled")
    assert not place.overrides
    assert not place.known_failures
    result = checked(place, op)
    assert result.status == "passed", result.message
    if op == "matmul":
        assert bool(result.excluded) == mode.startswith("int")


@pytest.mark.parametrize(("mode", "status"), [("tf32", "failed"), ("float", "passed")])
def test_only_a_false_claim_of_float_fails(mode, status):
    assert checked(f"xpu:fault=claims-float:matmul={mode}", "matmul").status == status


def test_generation_1_has_60_ops_with_gradients_and_those_of_resnet_and_bert():
    xpu = Xpu()
    assert sum(f"{op}_grad" in KERNELS for op in xpu.table) >= 60
    for op in NETWORKS.split():
        assert {"float32", "float16"} <= set(xpu.table[op])


def test_the_tables_and_the_kernels_agree():
    first, second = Xpu(), Xpu(generation=2)
    promised = {f"{op}_grad" for op in second.table if find_op(op).wrt} | second.table.keys()
    assert promised == KERNELS.keys()
    for xpu in (first, second):
        for op, dtypes in xpu.table.items():
            assert set(dtypes) <= set(find_op(op).dtypes) & set(xpu.dtypes) & set(second.table[op])


@pytest.mark.parametrize(("op", "dtype"), [("gelu_grad", "bfloat16"), ("conv3d", "float32")])
def test_checks_follow_the_generation(op, dtype):
    assert checked("xpu", op, dtype).status == "unsupported"
    assert checked("xpu:generation=2", op, dtype).status == "passed"


def test_a_table_entry_without_a_kernel_fails(tmp_path):
    (tmp_path / "chip.toml").write_text('relu = ["fp32"]\ntan = ["float32"]\n', "utf-8-sig")
    place = "xpu:table=chip.toml"
    assert checked(place, "relu").status == "passed"
    assert checked(place, "add").status == "unsupported"
    for op in ("tan", "tan_grad"):
        result = checked(place, op)
        assert result.status == "failed"
        assert f"{op} has no kernel" in result.message


def test_a_cast_to_a_missing_dtype_is_excluded():
    result = checked("xpu", "cast")
    assert (result.status, result.excluded > 0) == ("passed", True)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("fault=droptail", "did you mean 'drop-tail'"),
        ("matmul=int32", "did you mean 'int31'"),
        ("allocator=pool", "did you mean 'pooled'"),
        ("generation=3", "valid: 1, 2"),
        ("memory=0", "positive number of MiB"),
        ("table=absent.toml", "cannot read the support table"),
    ],
)
def test_a_bad_option_is_a_usage_error(option, message):
    with pytest.raises(UsageError, match=message):
        require_place(f"xpu:{option}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('rellu = ["float32"]', "did you mean 'relu'"),
        ("rellu = []", "did you mean 'relu'"),
        ('relu = ["float64"]', "dtype for relu"),
        ('relu = "float32"', "list of dtypes"),
        ("relu = [", "cannot read"),
    ],
)
def test_a_bad_table_is_a_usage_error(tmp_path, text, message):
    (tmp_path / "chip.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        require_place("xpu:table=chip.toml")


def tan(x, out):
    x.device.launch(lambda cores: cores.store(out, np.tan(cores.load(x))))


def test_a_registered_kernel_adds_to_the_table():
    class Mine(Xpu):
        pass

    Mine.kernel("tan", dtypes=["float32"])(tan)
    assert checked(Mine(), "tan").status == "passed"
    assert checked(Xpu(), "tan").status == "unsupported"
    assert "past its end" in checked(Mine(fault="overrun"), "tan").message


def test_a_kernel_that_forgets_its_tail_fails():
    def row_max(x, axis, keepdims):
        y = x.device.empty((), x.dtype)
        x.device.launch(lambda cores: cores.store(y, cores.max(cores.load(x))))
        return y

    with pytest.raises(CheckFailed, match="outside the tolerance"):
        check_kernel("max", row_max, place="xpu", attrs={"axis": None, "keepdims": False})


def test_a_kernel_that_leaks_fails():
    def leaking(x, out, place):
        place.device.malloc((4,), x.dtype)
        tan(x, out)

    with pytest.raises(Leak):
        check_kernel("tan", leaking, place="xpu", level="quick")


def test_a_faulty_and_a_sound_xpu_in_one_run(pytester):
    pytester.makepyfile(
        "from opharness import OpTest\nclass TestRelu(OpTest):\n"
        "    op_type = 'relu'\n    dtypes = ('float32',)"
    )
    places = ("--place", "xpu:fault=stale-cache", "--place", "xpu")
    run = pytester.runpytest_subprocess(*places, "--op-level", "quick", "--op-report", "report")
    results = json.loads((pytester.path / "report" / "results.json").read_text())["results"]
    assert run.ret == 1
    assert {(r["place"], r["status"]) for r in results if r["check"] in ("output", "grad")} == {
        ("xpu", "passed"),
        ("xpu:fault=stale-cache", "failed"),
    }
