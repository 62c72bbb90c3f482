"""The references and gradient rules agree with PyTorch in float64, on our own cases."""

from dataclasses import replace

import numpy as np
import pytest

from opharness import check_kernel
from opharness.checking.check import Job, run_check
from opharness.ops import catalogue
from opharness.place import active
from opharness.places import require_place
from opharness.registry import find_op
from opharness.tolerance import Layer

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:var.*degrees of freedom")


def scale(x, *, scale, bias, bias_after_scale):
    return x * scale + bias if bias_after_scale else (x + bias) * scale


def rotary_embedding(x, cos, sin, *, interleaved):
    n = cos.shape[-1]
    pairs = x[..., : 2 * n].unflatten(-1, (n, 2) if interleaved else (2, n))
    pairs = pairs if interleaved else pairs.mT
    turned = torch.complex(*pairs.unbind(-1)) * torch.complex(cos, sin)
    turned = torch.stack([turned.real, turned.imag], -1)
    return torch.cat([(turned if interleaved else turned.mT).flatten(-2), x[..., 2 * n :]], -1)


def sync_batch_norm(*inputs, **attrs):
    modes = dict.fromkeys(("is_test", "use_global_stats", "fuse_with_relu"), False)
    return require_place("torch").table["batch_norm"](*inputs, **attrs, **modes)


WRITTEN_IN_TORCH = {
    "scale": scale,
    "add_n": lambda xs: torch.stack(xs).sum(0),
    "rotary_embedding": rotary_embedding,
    "sync_batch_norm": sync_batch_norm,
}
NOT_IN_FLOAT64 = {"quantize", "dequantize", "quantized_matmul"}
NAMES = [
    name
    for op in catalogue().values()
    if op.name not in {*WRITTEN_IN_TORCH, *NOT_IN_FLOAT64}
    for name in (op.name, f"{op.name}_grad")[: 1 + bool(op.wrt)]
]


def small(case):
    return not case.layouts and sum(x.size for x in case.arrays.values()) < 3000


def against_torch(op, **terms):
    place, dtype = require_place("torch"), "float64" if "float64" in op.dtypes else op.dtypes[0]
    job = Job(op, dtype, place, layers=(Layer.of("the test", **terms),), where=small, folder=None)
    level = "default" if "fold" in op.name else "quick"  # PyTorch has those for images only
    with active(place):
        return run_check(replace(job, whole=False), job.generated(level, 0))


@pytest.mark.parametrize("name", NAMES)
def test_the_reference_agrees_with_torch(name):
    terms = {"rtol": 1e-7} if name == "hardsigmoid_grad" else {}  # its 1/6 is a float32
    result = against_torch(find_op(name), **terms)
    assert result.status in ("passed", "known_failure"), result.message
    assert result.cases - result.known >= 2


@pytest.mark.parametrize("name", WRITTEN_IN_TORCH)
def test_an_op_that_torch_lacks_agrees_with_one_written_in_it(name):
    kernel = WRITTEN_IN_TORCH[name]
    report = check_kernel(name, kernel, place="torch", dtypes="float64", level="quick", where=small)
    assert [result.check for result in report.results] == ["output", "grad"]


def test_a_reference_that_is_slightly_off_would_show():
    op = replace(find_op("tanh"), reference=lambda x: np.tanh(x) * (1 + 1e-13))
    assert against_torch(op).status == "failed"
