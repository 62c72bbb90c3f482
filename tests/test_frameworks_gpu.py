"""The framework places on stand-ins for a GPU: the libraries' real settings, and a mock card."""

import os
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from opharness import Program, ops
from opharness.place import active
from opharness.places import require_place
from opharness.programs.composite import composite_arithmetic


@pytest.fixture
def card(monkeypatch):
    """Makes `torch:device=cuda:N` available. Tensors cannot be created on it."""
    torch = pytest.importorskip("torch")
    card = SimpleNamespace(name="mock", total_memory=8 << 30, major=9, current=0, error=None)

    def create_zeros(size, device):
        if card.error:
            raise card.error
        return torch.ones(size)

    @contextmanager
    def select_device(index):
        previous, card.current = card.current, index
        yield
        card.current = previous

    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    monkeypatch.setattr(torch, "zeros", create_zeros)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (card.major, 0))
    monkeypatch.setattr(torch.accelerator, "device_index", select_device)
    return card


@pytest.fixture
def set_precision():
    """monkeypatch cannot restore these settings, which are not instance attributes."""
    with ExitStack() as restore:

        def set_fp32_precision(backend, precision):
            restore.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = precision

        yield set_fp32_precision


def test_torchs_own_kernels_declare_its_default_precision(card):
    place = require_place("torch:device=cuda")
    assert place.own_arithmetic("conv2d_grad", "float32").operand_bits == 11
    assert place.own_arithmetic("conv2d", "float64").operand_bits is None
    assert place.own_arithmetic("matmul", "float32").operand_bits is None
    assert place.own_arithmetic("linear", "bfloat16").accumulator == "bfloat16"
    assert place.own_arithmetic("softmax", "bfloat16").accumulator is None
    assert {"card": "mock", "float32 conv": "tf32"}.items() <= place.versions().items()


def test_a_users_function_runs_without_torchs_default_reduced_precision(card):
    place = require_place("torch:device=cuda")
    backends = place.library.backends

    def read_flags():
        return (
            backends.cudnn.allow_tf32,
            backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
        )

    assert place.adapted(ops.conv2d, "float32", read_flags)() == (False, False)
    assert read_flags() == (True, True)
    assert place.arithmetic("conv2d", "float32").operand_bits is None
    assert place.arithmetic("matmul", "bfloat16").accumulator is None


def test_tf32_that_a_user_requests_is_declared_if_the_card_has_it(card, set_precision, monkeypatch):
    place = require_place("torch:device=cuda")
    set_precision(place.library.backends.cuda.matmul, "tf32")
    assert place.arithmetic("attention", "float32").operand_bits == 11
    card.major = 7
    assert place.own_arithmetic("conv2d", "float32").operand_bits is None
    card.major = 9
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert place.own_arithmetic("conv2d", "float32").operand_bits is None


def test_bfloat16_operands_that_a_user_requests_on_the_cpu_are_declared(card, set_precision):
    place = require_place("torch")
    set_precision(place.library.backends.mkldnn.matmul, "bf16")
    assert place.arithmetic("matmul", "float32").operand_bits == 8


def test_torch_selects_its_device_limits_its_workers_and_sees_a_sticky_error(card):
    place = require_place("torch:device=cuda:1")
    assert place.workers == 4 and not place.broken()
    with active(place):
        assert card.current == 1
    assert card.current == 0
    card.error = RuntimeError("CUDA error: an illegal memory access was encountered")
    assert place.broken()


@pytest.fixture
def jax_place(monkeypatch):
    jax = pytest.importorskip("jax")
    device = SimpleNamespace(
        platform="gpu",
        device_kind="mock",
        compute_capability="9.0",
        memory_stats=lambda: {"bytes_limit": 6 << 30},
    )
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    monkeypatch.setattr(jax, "devices", lambda: [device])
    return require_place("jax")


def test_jax_shares_the_card(jax_place):
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false" and jax_place.workers == 3


def test_jaxs_default_tf32_is_only_for_its_own_kernels(jax_place):
    jax = jax_place.library

    def read_precision():
        return jax.config.jax_default_matmul_precision

    assert jax_place.own_arithmetic("matmul", "float32").operand_bits == 11
    assert composite_arithmetic(jax_place, "float32").operand_bits == 11
    assert jax_place.arithmetic("matmul", "float32").operand_bits is None
    assert jax_place.adapted(ops.matmul, "float32", read_precision)() == "highest"
    with jax.default_matmul_precision("highest"):
        assert jax_place.own_arithmetic("matmul", "float32").operand_bits is None
        assert jax_place.versions()["matmul"] == "highest"
    with jax.default_matmul_precision("tensorfloat32"):
        assert jax_place.arithmetic("matmul", "float32").operand_bits == 11


def test_the_cpu_place_compiles_for_the_cpu(monkeypatch):
    jax = pytest.importorskip("jax")
    platforms, list_devices = [], jax.devices
    monkeypatch.setattr(jax, "devices", lambda name: platforms.append(name) or list_devices(name))
    program = Program()
    program.outputs = [program.add(ops.exp, program.input("x", (1,), "float32"))]
    assert require_place("cpu").compile(program)({"x": np.zeros(1, "float32")})[0] == 1
    assert platforms == ["cpu"]


@pytest.mark.parametrize(("use_tf32", "operand_bits"), [("1", 11), ("0", None)])
def test_onnxruntime_declares_its_providers_tf32(monkeypatch, use_tf32, operand_bits):
    library, provider = pytest.importorskip("onnxruntime"), "CUDAExecutionProvider"
    session = SimpleNamespace(get_provider_options=lambda: {provider: {"use_tf32": use_tf32}})
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    monkeypatch.setattr(library, "get_available_providers", lambda: [provider])
    monkeypatch.setattr("opharness.devices.frameworks.onnxruntime_ops._session", lambda *_: session)
    place = require_place("onnxruntime:provider=cuda")
    assert place.own_arithmetic("conv2d", "float32").operand_bits == operand_bits
    assert place.versions()["tf32"] == ("on" if operand_bits else "off")
