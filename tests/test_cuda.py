"""The cuda place on a stand-in for CuPy. Nothing here runs on a GPU."""

import ctypes
import shutil
import sys
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest

from opharness import CheckFailed, Unavailable, UsageError, check_kernel
from opharness.cases.generate import generate
from opharness.checking.check import Job, run_check
from opharness.checking.refusal import check_invalid
from opharness.devices.cuda import Cuda, allocator
from opharness.dtypes import DTYPES, FLOAT8
from opharness.ops import catalogue
from opharness.place import active
from opharness.registry import find_op
from tests.cuda_examples import raw_relu

cupy = pytest.importorskip("cupy")
xp = pytest.importorskip("tests.cupy_stand_in")
pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="the thread shim needs g++")


@pytest.fixture
def place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with active(stand_in := xp.StandIn()):
        yield stand_in


@pytest.mark.parametrize("name", catalogue())
def test_every_op_passes_on_the_stand_in(place, name):
    forward = find_op(name)
    for op in [forward, find_op(f"{name}_grad")] if forward.wrt else [forward]:
        # One dtype of each kind, and the first cases: the cpu suite runs these kernels in full.
        kinds = {DTYPES[d].kind: d for d in op.dtypes if d not in ("float16", *FLOAT8)}
        for dtype in kinds.values():
            job = Job(op, dtype, place, whole=False, folder=None)
            result = run_check(job, islice(generate(op, dtype, "quick"), 12))
            assert result.status == "passed", result.message
    if forward.invalid:
        result = check_invalid(Job(forward, forward.usual_dtype, place), 0)
        assert result.status == "passed", result.message


@pytest.mark.parametrize(
    ("name", "dtype", "x", "y", "right"),
    [
        ("floor_divide", "float64", 1.0, 0.1, 9),
        ("floor_divide", "float32", -1.3e-38, 1.2e-38, -2),
        ("floor_divide", "float32", -1, np.inf, -1),
        ("floor_divide", "float32", -1, 0, -np.inf),
        ("remainder", "float32", 2**40, 3, 1),
        ("remainder", "float32", 1, np.inf, 1),
        ("fmod", "int64", -(2**60) - 1, 2, -1),
    ],
)
def test_division_is_exact_where_cupys_is_not(place, name, dtype, x, y, right):
    tensors = (place.to_device(np.array([value], dtype)) for value in (x, y))
    with np.errstate(all="ignore"):
        assert place.to_host(place.find_kernel(name, dtype)(*tensors)).tolist() == [right]


def test_float8_is_counted_as_excluded(place):
    op = find_op("cast")
    assert place.find_kernel("cast", FLOAT8[0]) is None
    cases = generate(op, "float32", "quick", pinned={"dtype": FLOAT8[0]})
    result = run_check(Job(op, "float32", place), cases)
    assert result.status == "unsupported" and "no float8" in result.message


def test_the_stand_in_has_only_cupys_names():
    def names(space):
        return [name for name in vars(space) if not name.startswith("_")]

    def compare(ours, real):
        for name in names(ours):
            own, theirs = getattr(ours, name), getattr(real, name)
            if isinstance(own, (SimpleNamespace, type)):
                compare(own, theirs)

    for name in ("cuda", "random", "ndarray", "RawKernel"):
        compare(getattr(xp, name), getattr(cupy, name))
    assert xp.StandIn().label != "cuda"


@pytest.mark.parametrize(
    "call",
    [
        lambda x: xp.errstate,
        lambda x: x.tostring,
        lambda x: x + np.ones(3),
        lambda x: np.ones(3) + x,
        lambda x: np.asarray(x),
        lambda x: x.max(initial=0),
        lambda x: xp.full(3, 0, device="cpu"),
        lambda x: xp.erf(x.astype(np.float16)),
        lambda x: x.astype(DTYPES["bfloat16"]).sum(),
        lambda x: x.astype(DTYPES[FLOAT8[0]]),
        lambda x: xp.add.at(x.astype(np.int8), xp.arange(3), 1),
        lambda x: (x * np.nan).argmax(),
    ],
)
def test_the_stand_in_refuses_what_cupy_lacks(call):
    with pytest.raises((AttributeError, TypeError, ValueError)):
        call(xp.ones(3))


def test_a_users_raw_kernel_passes_and_its_overrun_is_caught(place):
    assert check_kernel("relu", raw_relu(xp), place=place, level="quick").cases
    with pytest.raises(CheckFailed, match="overrun: written past the end of a block"):
        check_kernel("relu", raw_relu(xp, bound="n + 1"), place=place, level="quick")


def test_a_result_on_the_host_is_refused(place):
    with pytest.raises(CheckFailed, match="returns device arrays"):
        check_kernel("relu", lambda x: np.maximum(x.get(), 0), place=place, level="quick")


def test_allocations_are_poisoned(place):
    assert np.isnan(xp.empty(5, np.float32).get()).all()


def test_damage_is_remembered_when_blocks_are_let_go_early(place, monkeypatch):
    monkeypatch.setattr(allocator, "_MOST_HELD", 0)
    (xp.empty(3, np.uint8).data + -1).memset_async(0, 1)
    xp.empty(1)
    with pytest.raises(RuntimeError, match="before the start of a block of 3 bytes"):
        place.synchronize()
    place.synchronize()


def test_setup_sets_the_device_stream_and_allocator_and_teardown_restores_them():
    place, state = xp.StandIn(device=1), xp.state
    with active(place):
        with active(place):
            place.find_kernel("softmax", "float32")(place.to_device(np.ones(3, "f")), axis=0)
        assert state.stream is not None and state.launches[-1] == ("forward", 1, state.stream)
        assert state.allocator == place.allocator.malloc
    assert (state.device, state.stream, state.allocator) == (0, None, None)


def test_a_sticky_error_breaks_the_place(place, monkeypatch):
    assert not place.broken()

    def illegal(x):
        monkeypatch.setattr(xp.state, "sticky", True)
        return x

    with pytest.raises(CheckFailed, match="cudaErrorIllegalAddress"):
        check_kernel("relu", illegal, place=place, level="quick")
    assert place.broken()


def test_tf32_is_declared_only_where_it_is_on(monkeypatch):
    def bits(op, dtype):
        return xp.StandIn().arithmetic(op, dtype).operand_bits

    monkeypatch.delenv("CUPY_TF32", raising=False)
    assert bits("matmul", "float32") is None
    monkeypatch.setenv("CUPY_TF32", "1")
    assert bits("matmul", "float32") == bits("conv2d_grad", "float32") == 11
    assert bits("matmul", "float64") is bits("softmax", "float32") is None
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert bits("matmul", "float32") is None


def test_versions_and_workers_follow_the_card(place):
    assert {"card": "none (stand-in)", "driver": "CUDA 13.1"}.items() <= place.versions().items()
    assert place.workers == 4


def test_a_device_that_is_not_there():
    with pytest.raises(Unavailable, match="no device 2: CUDA finds 2"):
        xp.StandIn(device=2)
    with pytest.raises(UsageError, match="0 or more"):
        xp.StandIn(device=-1)


def test_without_cupy_or_a_driver_it_is_unavailable_before_cupy_is_imported(monkeypatch):
    def missing(name):
        raise OSError(name)

    monkeypatch.setattr(ctypes, "CDLL", missing)
    monkeypatch.delitem(sys.modules, "cupy")
    with pytest.raises(Unavailable, match="no NVIDIA driver"):
        Cuda()
    assert "cupy" not in sys.modules
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(Unavailable, match="pip install cupy-cuda13x"):
        Cuda()


def test_synchronize_waits_for_the_whole_device(monkeypatch):
    synchronized = []
    monkeypatch.setattr(
        xp.Device, "synchronize", lambda device: synchronized.append(device._becomes)
    )
    xp.StandIn(device=1).synchronize()
    assert synchronized == [("device", 1)]


class ForeignTensor:
    """As a torch tensor on a GPU: its CUDA array interface gives bfloat16 as two raw bytes."""

    def __init__(self, values, requires_grad=False):
        self.values, self.requires_grad = values, requires_grad
        self.__cuda_array_interface__ = {"typestr": "<V2"}

    def detach(self):
        return ForeignTensor(self.values)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self):
        if self.requires_grad:
            raise BufferError("Can't export tensors that require gradient")
        return self.values


def test_a_foreign_bfloat16_tensor_keeps_its_dtype(place):
    values = np.array([1.5, -2], DTYPES["bfloat16"])
    array = place.to_host(ForeignTensor(values, requires_grad=True))
    assert array.dtype == values.dtype and array.tolist() == [1.5, -2]
