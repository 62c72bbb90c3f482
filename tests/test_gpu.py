"""What only a GPU can show. Without one, every test here is skipped."""

import subprocess
import sys

import pytest

from opharness import CheckFailed, Unavailable, check_kernel
from opharness.dtypes import DTYPES
from opharness.place import active
from opharness.places import require_place
from tests.cuda_examples import raw_relu


@pytest.fixture
def place():
    try:
        return require_place("cuda")
    except Unavailable as error:
        pytest.skip(str(error))


def test_a_raw_kernel_passes(place):
    assert check_kernel("relu", raw_relu(place.cupy), place=place, level="quick").cases


def test_an_overrun_of_the_kernels_own_allocation_is_caught(place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CheckFailed, match="past the end"):
        check_kernel("relu", raw_relu(place.cupy, bound="n + 1"), place=place, level="quick")


def test_a_triton_kernel_passes(place):
    torch, triton = pytest.importorskip("torch"), pytest.importorskip("triton")
    tl = globals()["tl"] = triton.language  # Triton resolves a kernel's names among the globals

    @triton.jit
    def negate(x, y, n):
        i = tl.program_id(0) * 128 + tl.arange(0, 128)
        tl.store(y + i, -tl.load(x + i, mask=i < n), mask=i < n)

    def negative(x):
        x, y = x.copy(), place.cupy.empty(x.shape, x.dtype)
        if x.size:
            pointers = (torch.as_tensor(t.reshape(-1), device="cuda") for t in (x, y))
            negate[(triton.cdiv(x.size, 128),)](*pointers, x.size)
        return y

    assert check_kernel("negative", negative, place=place, level="quick").cases


@pytest.fixture
def torch(place):
    return pytest.importorskip("torch")


def test_a_bfloat16_torch_tensor_keeps_its_dtype(place, torch):
    tensor = torch.tensor([[1.5, 2], [3, -4]], dtype=torch.bfloat16, device="cuda").T
    with active(place):
        array = place.to_host(tensor.requires_grad_())
    assert array.dtype == DTYPES["bfloat16"] and array.tolist() == [[1.5, 3], [2, -4]]


def test_a_torch_kernel_passes_on_the_cuda_place_in_bfloat16(place, torch):
    def tanh(x):
        return torch.tanh(torch.from_dlpack(x))

    assert check_kernel("tanh", tanh, place=place, dtypes="bfloat16", level="quick").cases


def test_synchronize_waits_for_a_side_stream(place, torch):
    side_stream = torch.cuda.Stream()
    with active(place):
        with torch.cuda.stream(side_stream):
            torch.cuda._sleep(10**9)
        assert not side_stream.query()
        place.synchronize()
        assert side_stream.query()


def test_a_users_convolution_is_held_to_float32(torch):
    convolve = require_place("torch:device=cuda").table["conv2d"]

    def convolve_in_tf32(*inputs, **attrs):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
            return convolve(*inputs, **attrs).detach()

    options = {"place": "torch:device=cuda", "level": "quick", "where": lambda case: case.finite}
    assert check_kernel("conv2d", convolve, **options).cases
    with pytest.raises(CheckFailed, match="narrow=True"):
        check_kernel("conv2d", convolve_in_tf32, **options)
    assert check_kernel("conv2d", convolve_in_tf32, narrow=True, **options).cases


def test_a_users_jax_matmul_is_held_to_float32(place):
    jax = pytest.importorskip("jax")
    jax_place = require_place("jax")
    if jax_place.device_type != "gpu":
        pytest.skip("this JAX has no GPU back end")
    jax_place.shapes = 6
    options = {
        "place": jax_place,
        "level": "quick",
        "attrs": {"transpose_x": False, "transpose_y": False},
    }
    assert check_kernel("matmul", lambda x, y, **_: x @ y, **options).cases
    with pytest.raises(CheckFailed, match="narrow=True"):
        check_kernel(
            "matmul", lambda x, y, **_: jax.numpy.matmul(x, y, precision="default"), **options
        )


def test_a_sticky_error_breaks_the_torch_place(torch):
    script = """
import contextlib, torch
from opharness.place import active
from opharness.dtypes import DTYPES
from opharness.place import active
from opharness.places import require_place
place = require_place("torch:device=cuda:0")
with active(place):
    assert not place.broken()
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device="cuda")[torch.tensor([5], device="cuda")].cpu()
    assert place.broken()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
