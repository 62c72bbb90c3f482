"""The CUDA C kernels without a GPU: compiled by NVRTC, and run on the host by the thread shim."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from opharness.cases.generate import generate
from opharness.checking.check import Job, run_check
from opharness.devices.cuda import kernels, launch
from opharness.place import active
from opharness.registry import find_op
from tests import thread_shim

FILES = sorted({path.stem for path in Path(launch.__file__).parent.glob("*.cu")} - {"common"})
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="the thread shim needs g++")


@pytest.fixture
def place():
    pytest.importorskip("cupy")
    from tests.cupy_stand_in import StandIn

    with active(stand_in := StandIn()):
        yield stand_in


def checked(place, name, dtype):
    op = find_op(name)
    return run_check(Job(op, dtype, place, folder=None), generate(op, dtype, "quick"))


@pytest.mark.parametrize("dtype", launch.REALS)
@pytest.mark.parametrize("file", FILES)
def test_nvrtc_compiles_every_kernel(file, dtype):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    source = launch.source(file, dtype)
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), f"{file}.cu".encode(), 0, [], [])
    options = [b"--std=c++17", b"-ftz=true", b"-arch=sm_90"]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert (status, log.strip(b"\0")) == (nvrtc.nvrtcResult.NVRTC_SUCCESS, b"")
    binary = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, binary)
    names = thread_shim.kernel_names(source)
    assert names and all(f".text.{name}\0".encode() in binary for name in names)


@needs_compiler
@pytest.mark.parametrize("name", kernels.KERNELS)
def test_the_source_passes_on_the_host(place, name):
    place.cupy.state.launches.clear()
    for dtype in ("float64", "float32", "bfloat16"):
        result = checked(place, name, dtype)
        assert result.status == "passed", result.message
    assert {launched for launched, *_ in place.cupy.state.launches} > {"inspect"}


@needs_compiler
@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("layer_norm", "__syncthreads();  // before", "// before"),
        ("softmax", "step > 0", "step > 1"),
        ("batch_norm", "j < (length)", "j <= (length)"),
    ],
    ids=["missing-barrier", "short-tree", "overrun"],
)
def test_a_fault_in_the_source_is_caught_on_the_host(place, monkeypatch, name, right, wrong):
    source = launch.source

    def spoilt(file, dtype):
        return source(file, dtype).replace(right, wrong if file == name else right)

    monkeypatch.setattr(launch, "source", spoilt)
    monkeypatch.setattr(launch, "_kernel", launch._kernel.__wrapped__)
    assert checked(place, name, "float32").status == "failed"


@needs_compiler
def test_the_shim_refuses_wrong_arguments_and_a_divergent_barrier():
    source = (
        'extern "C" __global__ void first(long long n) { if (threadIdx.x < n) __syncthreads(); }'
    )
    with pytest.raises(RuntimeError, match="types"):
        thread_shim.launch(source, "first", 1, 4, [np.int32(4)])
    with pytest.raises(RuntimeError, match="barrier"):
        thread_shim.launch(source, "first", 1, 4, [np.int64(2)])
    thread_shim.launch(source, "first", 1, 4, [np.int64(4)])
