"""The gradient that `check_kernel` takes through a framework's autograd."""

import re
from pathlib import Path

import numpy as np
import pytest

import opharness
from opharness import CheckFailed, UsageError

torch = pytest.importorskip("torch")
jax = pytest.importorskip("jax")


def check(op, kernel, place="torch", **options):
    return opharness.check_kernel(op, kernel, place=place, level="quick", **options)


def assert_fails_and_replays(op, kernel, pattern, place="torch"):
    with pytest.raises(CheckFailed, match=pattern) as failure:
        check(op, kernel, place)
    with pytest.raises(CheckFailed):
        check(op, kernel, place, case=re.search(r"case='(.*)'", str(failure.value))[1])


def make_function(forward, backward):
    """An autograd.Function that saves its inputs. Both parts get the context first."""

    def save_and_run(ctx, *inputs):
        ctx.save_for_backward(*inputs)
        return forward(ctx, *inputs)

    methods = {"forward": staticmethod(save_and_run), "backward": staticmethod(backward)}
    return type("Function", (torch.autograd.Function,), methods).apply


def make_multiply(is_forward_wrong, is_backward_wrong):
    def forward(ctx, x, y):
        return x * y + is_forward_wrong(*ctx.needs_input_grad)

    def backward(ctx, g):
        (x, y), g = ctx.saved_tensors, g * (1 + is_backward_wrong(*ctx.needs_input_grad))
        return (g * y).sum_to_size(x.shape), (g * x).sum_to_size(y.shape)

    return make_function(forward, backward)


def is_never_wrong(x, y):
    return False


def test_a_correct_function_passes_with_no_omission():
    report = check("multiply", make_multiply(is_never_wrong, is_never_wrong), grad=True)
    assert [result.check for result in report.results] == ["output", "grad"]
    assert not report.omissions


@pytest.mark.parametrize("is_wrong", [lambda x, y: x and y, lambda x, y: x and not y])
def test_the_forward_value_in_training_mode_is_compared(is_wrong):
    assert_fails_and_replays("multiply", make_multiply(is_wrong, is_never_wrong), "training mode")


@pytest.mark.parametrize("is_wrong", [lambda x, y: not x, lambda x, y: not y])
def test_the_backward_is_checked_with_each_input_frozen(is_wrong):
    assert_fails_and_replays("multiply", make_multiply(is_never_wrong, is_wrong), "no_grad_set")


def test_a_forward_rule_of_jax_is_compared():
    tanh = jax.custom_vjp(lambda x: jax.numpy.tanh(x))
    tanh.defvjp(lambda x: (x * 0 + 42, jax.numpy.tanh(x)), lambda y, g: (g * (1 - y * y),))
    assert_fails_and_replays("tanh", lambda x: tanh(x), "training mode", "jax")


@opharness.op(outputs=("out", "total", "sign"))
def add_and_tanh(x, y):
    return np.tanh(x + y), x + y, x > 0


@pytest.mark.parametrize("share", [0, 1])
def test_gradients_flow_from_every_output(share):
    def backward(ctx, out_grad, total_grad, _):
        gradient = out_grad / torch.cosh(sum(ctx.saved_tensors)) ** 2 + share * total_grad
        return gradient, gradient

    kernel = make_function(lambda ctx, x, y: (torch.tanh(x + y), x + y, x > 0), backward)
    if share:
        assert not check(add_and_tanh, kernel).omissions
    else:
        assert_fails_and_replays(add_and_tanh, kernel, r"out_grad\.1=")


@pytest.mark.parametrize(
    ("place", "tanh", "detach"),
    [("torch", torch.tanh, torch.detach), ("jax", jax.numpy.tanh, jax.lax.stop_gradient)],
)
def test_an_output_without_a_graph_is_named(place, tanh, detach):
    report = check(add_and_tanh, lambda x, y: (tanh(x + y), detach(x + y), x > 0), place)
    assert len(report.results) == 2 and "from output total was not checked" in repr(report)


@torch.library.custom_op("opharness_tests::tanh", mutates_args=())
def forward_only_tanh(x: torch.Tensor) -> torch.Tensor:
    return torch.tanh(x)


def run_pallas_tanh(x):
    from jax.experimental import pallas

    def write_tanh(x_ref, out_ref):
        out_ref[...] = jax.numpy.tanh(x_ref[...])

    out_shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pallas.pallas_call(write_tanh, out_shape, interpret=True)(x) if x.size else x


@pytest.mark.parametrize(
    ("place", "kernel"),
    [
        ("torch", lambda x: forward_only_tanh(x)),
        ("jax", run_pallas_tanh),
        ("cpu", lambda x: np.tanh(x)),
    ],
)
def test_a_kernel_that_never_has_a_backward_passes_and_says_so(place, kernel):
    lines = repr(check("tanh", kernel, place)).splitlines()
    assert len(lines) == 2 and "the gradient was not checked" in lines[1]
    with pytest.raises(CheckFailed, match="grad=True"):
        check("tanh", kernel, place, grad=True)


@pytest.mark.parametrize("large", [lambda x: torch.tanh(x.detach()), forward_only_tanh])
def test_a_graph_that_is_lost_on_large_inputs_fails(large):
    def tanh(x):
        return large(x) if x.numel() > 16 else torch.tanh(x)

    with pytest.raises(CheckFailed, match=r"without an autograd graph|other calls have a backward"):
        check("tanh", tanh)
    assert "grad=False" in repr(check("tanh", tanh, grad=False))


def test_a_backward_that_always_raises_fails():
    def raise_error(*arguments):
        raise NotImplementedError("not written")

    tanh = jax.custom_vjp(lambda x: jax.numpy.tanh(x))
    tanh.defvjp(lambda x: (jax.numpy.tanh(x), x), raise_error)
    torch_tanh = make_function(lambda ctx, x: torch.tanh(x), raise_error)
    for place, kernel in (("jax", lambda x: tanh(x)), ("torch", torch_tanh)):
        with pytest.raises(CheckFailed, match=r"(?s)tanh_grad on.*not written"):
            check("tanh", kernel, place)


def test_a_known_failure_of_the_output_leaves_the_gradient_checked():
    entry = '[[known_failure]]\nop = "relu"\ncheck = "output"\ncases = ["*+nan*"]\nreason = "NaN"'
    Path("opharness.toml").write_text(entry)
    relu = make_function(lambda ctx, x: torch.where(x > 0, x, 0), lambda ctx, g: g * 123)
    with pytest.raises(CheckFailed, match="relu_grad on"):
        check("relu", relu)


def test_a_bad_grad_argument_is_refused():
    with pytest.raises(UsageError, match="has no gradient"):
        check("isnan", lambda x: x.isnan(), grad=True)
    with pytest.raises(UsageError, match="True, False or None"):
        check("tanh", lambda x: x.tanh(), grad="no")
