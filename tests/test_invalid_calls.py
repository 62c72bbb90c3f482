"""What a place opts in to: refusing invalid calls, and taking attributes as tensors."""

from collections import defaultdict
from contextlib import suppress

import numpy as np
import pytest

from opharness import Place
from opharness.cases.generate import generate
from opharness.checking.check import Job, run_check
from opharness.checking.refusal import check_invalid
from opharness.devices.cpu import Cpu
from opharness.ops import catalogue
from opharness.registry import find_op

REFUSING = [name for name, op in catalogue().items() if op.invalid]
WITH_TENSOR_ATTRS = [
    full
    for name, op in catalogue().items()
    if op.tensor_attrs
    for full in ([name, f"{name}_grad"] if op.wrt else [name])
]


def job(name, kernel=None, **settings):
    """On a place like `cpu`, with this kernel for the op."""
    op, place = find_op(name), type("Chip", (Cpu,), settings)
    if kernel:
        place.kernel(name)(kernel)
    return Job(op, op.usual_dtype, place(), folder=None)


def cpu_kernel(name):
    return Cpu().find_kernel(name, find_op(name).usual_dtype)


@pytest.mark.parametrize("name", REFUSING)
def test_cpu_refuses_and_a_kernel_that_swallows_the_error_fails(name):
    refusing = check_invalid(job(name), 0)
    assert (refusing.check, refusing.status) == ("invalid", "passed"), refusing.message
    assert refusing.cases > 0

    last = []

    def lenient(*inputs, **attrs):
        with suppress(ValueError, IndexError):
            last[:] = [cpu_kernel(name)(*inputs, **attrs)]
        return last[0]

    result = check_invalid(job(name, lenient), 0)
    assert result.status == "failed"
    assert "accepted the invalid call" in result.message


def wrapping_axis(x, *, axis):
    return np.cumsum(x, axis % x.ndim)


def clamping_index(x, index, *, axis):
    n = x.shape[axis]
    return np.take(x, np.clip(index, -n, n - 1), axis)


def resizing_operand(x, y):
    try:
        return x + y
    except ValueError:
        return x + np.resize(y, x.shape)


@pytest.mark.parametrize(
    ("name", "kernel", "spoilt"),
    [
        ("cumsum", wrapping_axis, "bad-axis"),
        ("gather", clamping_index, "index-of-"),
        ("add", resizing_operand, "-shape"),
    ],
)
def test_each_kind_of_invalid_call_is_tried(name, kernel, spoilt):
    result = check_invalid(job(name, kernel), 0)
    assert result.status == "failed"
    assert spoilt in result.case


def test_kernel_that_always_raises_has_refused_nothing():
    def broken(x, y):
        raise ValueError("no device")

    result = check_invalid(job("add", broken), 0)
    assert (result.status, result.cases) == ("unsupported", 0)


@pytest.mark.parametrize("opts_in", [True, False])
def test_the_check_runs_only_on_a_place_that_opts_in(pytester, opts_in):
    pytester.syspathinsert()
    pytester.makepyfile(
        lenient_chip=f"""
        import opharness

        class Chip(opharness.Place):
            name = "chip"
            refuses_invalid = {opts_in}
            def to_device(self, array): return array
            def to_host(self, tensor): return tensor

        @Chip.kernel("cumsum")
        def cumsum(x, *, axis): return x.cumsum(axis % x.ndim)
        """,
        test_cumsum="""
        import opharness

        class TestCumsum(opharness.OpTest):
            op_type = "cumsum"
            dtypes = ("float32",)
        """,
    )
    result = pytester.runpytest_subprocess("--place=lenient_chip:Chip", "--op-level=quick", "-v")
    outcomes = result.parseoutcomes()
    assert (outcomes["passed"], outcomes.get("failed", 0)) == (1, int(opts_in))
    assert ("accepted the invalid call" in result.stdout.str()) == opts_in


def forms_seen(name, **settings):
    """For each attribute, whether a kernel got it as a tensor, as a plain value, or both."""
    forms = defaultdict(set)

    def spy(*inputs, **attrs):
        for key, value in attrs.items():
            if value is not None:
                forms[key].add("tensor" if isinstance(value, np.ndarray) else "plain")
        return cpu_kernel(name)(*inputs, **attrs)

    work = job(name, spy, **settings)
    result = run_check(work, generate(work.op, work.dtype, "quick"))
    assert result.status == "passed", result.message
    return forms


@pytest.mark.parametrize("name", WITH_TENSOR_ATTRS)
def test_cpu_gets_declared_attributes_both_ways_and_others_plain(name):
    declared = find_op(name).tensor_attrs
    forms = forms_seen(name)
    assert {key for key in forms if "tensor" in forms[key]} == set(declared)
    assert all("plain" in seen for seen in forms.values())


def test_tensor_attributes_need_opting_in():
    assert not Place.takes_tensor_attrs
    assert forms_seen("reshape", takes_tensor_attrs=False) == {"shape": {"plain"}}


def test_kernel_that_misreads_a_tensor_attribute_fails():
    def scale(x, *, scale, **attrs):
        return cpu_kernel("scale")(x, scale=scale if isinstance(scale, float) else 1.0, **attrs)

    work = job("scale", scale)
    result = run_check(work, generate(work.op, work.dtype, "quick"))
    assert result.status == "failed"
    assert "scale:tensor" in result.case
