"""Programs: tracing, running, gradients and decomposition."""

import tracemalloc

import numpy as np
import pytest

import opharness
from opharness import CheckFailed, Program, Unsupported, UsageError, ops
from opharness.devices.cpu import Cpu

RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((5, 4)), RNG.standard_normal((4, 3))


def network(x, w):
    hidden = ops.gelu(x @ w)
    return ops.sum(ops.softmax(hidden) * hidden + 0.5)


def test_a_traced_program_is_typed_printable_and_runs():
    program = Program.trace(lambda x, w: ops.softmax(x @ w, axis=0) * 2, x=X, w=((4, 3), "float64"))
    assert str(program).splitlines() == [
        "program(%x: float64[5, 4], %w: float64[4, 3]):",
        "  %3: float64[] = 2.0",
        "  %1: float64[5, 3] = matmul(%x, %w)",
        "  %2: float64[5, 3] = softmax(%1, axis=0)",
        "  %4: float64[5, 3] = multiply(%2, %3)",
        "  return %4",
    ]
    e = np.exp(X @ W)
    np.testing.assert_allclose(program.run({"x": X, "w": W})[0], 2 * e / e.sum(0))


@pytest.mark.parametrize("composite", [False, True, lambda node: node.op.name == "gelu"])
def test_gradients_match_finite_differences(composite):
    program = Program.trace(network, x=X, w=W)
    gradients = program.gradients(
        program.outputs[0], [*program.inputs.values()], composite=composite
    )
    dx, dw = program.run({"x": X, "w": W}, gradients)
    u, v, h = RNG.standard_normal(X.shape), RNG.standard_normal(W.shape), 1e-6
    slope = (network(X + h * u, W + h * v) - network(X - h * u, W - h * v)) / (2 * h)
    assert (dx * u).sum() + (dw * v).sum() == pytest.approx(slope, rel=1e-7)
    kernels = {node.op.name for node in program.nodes}
    assert ("gelu_grad" in kernels) == (composite is False)
    assert ("softmax_grad" in kernels) == (composite is not True)


def test_gradients_accumulate_stop_take_seeds_and_leave_out():
    program = Program()
    x, unused, step = (program.input(name, (3,), "float64") for name in ("x", "unused", "step"))
    square = x * x
    y = square * x + ops.floor(step)
    feed, seed = {"x": np.array([1.0, 2, 3])}, np.array([1.0, 10, 100])
    dx, none, flat = program.gradients(y, [x, unused, step], seeds=seed)
    assert none is None and flat is None
    feed["step"] = feed["x"]
    assert program.run(feed, [dx])[0].tolist() == [3, 120, 2700]
    stopped, at_square = program.gradients(y, [x, square], stop=[square])
    assert [g.tolist() for g in program.run(feed, [stopped, at_square])] == [[1, 4, 9], [1, 2, 3]]
    (both,) = program.gradients([y, square], x, seeds=[None, seed])
    assert program.run(feed, [both])[0].tolist() == [5, 52, 627]


def test_composite_gradients_can_be_differentiated_again():
    program = Program.trace(lambda x: x * x * x, x=X)
    x = program.inputs["x"]
    (first,) = program.gradients(program.outputs[0], x, composite=True)
    np.testing.assert_allclose(program.run({"x": X}, program.gradients(first, x))[0], 6 * X)
    (by_kernel,) = program.gradients(program.outputs[0], x)
    with pytest.raises(UsageError, match="composite=True"):
        program.gradients(by_kernel, x)


def test_a_decomposed_program_has_only_primitives_and_the_same_result():
    x, w = X.astype("bfloat16"), W.astype("bfloat16")
    program = Program.trace(lambda x, w: ops.layer_norm(ops.linear(x, w)), x=x, w=w)
    lowered = program.decomposed()
    assert not [node for node in lowered.nodes if node.op.decomposition]
    opharness.assert_close(lowered.run({"x": x, "w": w})[0], program.run({"x": x, "w": w})[0])


def test_inferred_types_are_checked_against_what_runs():
    class Widening(Cpu):
        pass

    Widening.kernel("relu")(lambda x: x.astype("float64"))
    program = Program.trace(lambda x: ops.relu(x), x=((2,), "float32"))
    with pytest.raises(CheckFailed, match=r"gave float64\[2\] for %1: float32\[2\]"):
        program.run({"x": np.ones(2, "float32")}, place=Widening)


def test_a_missing_kernel_runs_as_a_composite_or_is_refused():
    class Bare(opharness.Place):
        to_device = to_host = staticmethod(np.asarray)

    program = Program.trace(lambda x: ops.relu(x), x=X)
    with pytest.raises(Unsupported, match="no float64 kernel for maximum"):
        program.run({"x": X}, place=Bare)
    Bare.kernel("maximum")(lambda x, y: np.maximum(x, y))
    assert (program.run({"x": X}, place=Bare)[0] == X.clip(0)).all()


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"y": X}, "unknown input 'y'; did you mean 'x'"),
        ({}, "'x' is needed"),
        ({"x": X.T}, r"%x: float64\[5, 4\] is given as float64\[4, 5\]"),
    ],
)
def test_a_bad_feed_is_named(feed, message):
    with pytest.raises(UsageError, match=message):
        Program.trace(lambda x: -x, x=X).run(feed)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x @ x, "invalid call of matmul"),
        (lambda x: ops.sum(x, 1), r"sum\(x\) is given 2 inputs; attributes go by keyword"),
        (lambda x: ops.add(x), "add needs the input 'y'"),
    ],
)
def test_an_invalid_call_is_refused_when_it_is_traced(function, message):
    with pytest.raises(UsageError, match=message):
        Program.trace(function, x=X)


@pytest.mark.parametrize("name", ["x", "1"])
def test_an_input_cannot_take_the_name_of_another_value(name):
    program = Program.trace(lambda x: -x, x=X)
    with pytest.raises(UsageError, match=f"has a value named '{name}' already"):
        program.input(name, (2,))


def test_memory_follows_the_live_values():
    def chain(x):
        for _ in range(100):
            x = x + 1.0
        return x

    x = np.zeros(100_000)
    program = Program.trace(chain, x=x)
    tracemalloc.start()
    (y,) = program.run({"x": x})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert y[0] == 100 and peak < 15 * x.nbytes
