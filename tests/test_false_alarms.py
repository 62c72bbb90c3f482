"""Inputs on which a sound kernel's errors add up far more than independent ones would."""

import numpy as np
import pytest

from benchmarks.sound import SOUND
from opharness import Case
from opharness.checking.check import Job, run_check
from opharness.checking.compare import Bound
from opharness.checking.expect import Target
from opharness.devices.cpu import Cpu
from opharness.dtypes import DTYPES, dtype_name
from opharness.registry import find_op
from opharness.tolerance import TABLE
from opharness.tracing import sums


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_passes(name, kernel, *inputs, broadcast=None, **attrs):
    """`kernel` is a function, or the make of a sound one. The inputs count as generated."""
    op, dtype = find_op(name), dtype_name(inputs[0].dtype)
    if isinstance(kernel, str):
        kernel = next(s.kernel for s in SOUND if (s.op, s.make) == (name, kernel))
    layouts = {broadcast: "broadcast"} if broadcast else {}
    case = Case(op, dtype, dict(zip(op.inputs, inputs)), op.full_attrs(attrs), layouts, "normal")
    result = run_check(Job(op, dtype, Cpu(), function=kernel, whole=False, folder=None), [case])
    assert result.status == "passed", result.message


def test_a_sum_over_channels_of_opposite_sign(rng):
    g = rng.uniform(0.3, 1.7, (4, 3, 30_000)).astype("float32")
    scale = np.float32([-2, 2, 0])
    assert_passes("group_norm_grad", "sequential", g, np.zeros_like(g), scale, None)


def test_the_runs_of_a_broadcast_operand(rng):
    x = np.repeat(rng.standard_normal((50, 16, 1), "float32"), 4096, axis=2)
    assert_passes("mean", "sequential", x, broadcast="x", axis=(1, 2))


def test_one_term_that_repeats_among_zeros(rng):
    x = np.float32(rng.uniform(0.1, 1, (200, 1)) * (rng.random((200, 8195)) < 0.6))
    x[:, (sums._SCATTER[:16] * 8195).astype(int)] = 0  # where the noise takes its sample
    assert_passes("sum", "sequential", x, axis=1)


def test_a_few_stored_terms_of_both_signs(rng):
    bfloat16 = DTYPES["bfloat16"]
    g = np.tile(np.float32([1, -1]), (200, 512)).astype(bfloat16) * bfloat16.type(1.3)
    y = np.tile(rng.uniform(1, 1.02, (200, 2)) * rng.uniform(1, 2, (200, 1)), 512).astype(bfloat16)

    def stores_each_term(g, x, y):
        return (g * y).astype("float32").sum(1, keepdims=True).astype(bfloat16), g * x

    assert_passes("multiply_grad", stores_each_term, g, y[:, :1], y)


def test_a_sum_of_a_few_values_among_zeros(rng):
    values = np.float32(rng.uniform(0.1, 2, (100, 24)) * (np.arange(24) < 12))
    x = values[:, rng.integers(24, size=30_000)]
    assert_passes("sum", "sequential", x, axis=1)


def test_three_values_that_go_into_one_slot(rng):
    g = np.tile(rng.standard_normal((1, 3, 300), "float32"), (1003, 1, 1))
    x, index = np.zeros((8, 300), "float32"), np.full((1003, 3), 4)
    assert_passes("gather_grad", "in order", g, x, index, broadcast="out_grad")


@pytest.mark.parametrize(("noise", "passes"), [(1e5, True), (1e3, False)])
def test_noise_alone_may_overflow_to_either_side(noise, passes):
    float16 = DTYPES["float16"]
    bound = Bound(Target(np.ones(2), float16, np.full(2, noise)), TABLE[float16])
    assert list(bound.ratios(np.float16([np.inf, -np.inf])) <= 1) == [passes] * 2


def test_a_product_over_broadcast_runs_of_opposite_sign(rng):
    level = rng.uniform(0.5, 2, (1, 100, 1)) * [[[1]], [[-1]]]
    g, y = np.float32(level.repeat(500, 2)), np.float32(rng.uniform(0.9, 1.1, (2, 40, 500)))
    x = np.zeros((100, 40), "float32")
    assert_passes("matmul_grad", "sequential", g, x, y, broadcast="out_grad")


def test_broadcast_runs_of_opposite_sign_into_one_slot(rng):
    g = np.float32(rng.uniform(1, 1.1, (2, 1, 300)) * [[[1]], [[-1]]]).repeat(1000, 1)
    x, index = np.zeros((8, 300), "float32"), np.full((2, 1000), 4)
    assert_passes("gather_grad", "in order", g, x, index, broadcast="out_grad")


def test_a_constant_lane_among_others_into_one_slot(rng):
    g = np.float32(rng.uniform(0.5, 2, (200, 2, 1500)))
    g[::2, 1] = g[::2, 1, :1]
    x, index = np.zeros((200, 8), "float32"), np.full((2, 1500), 4)
    assert_passes("gather_grad", "in order", g, x, index, axis=1)


def test_a_long_sum_in_which_some_terms_are_nearly_equal(rng):
    x = rng.uniform(0.1, 0.4, (60, 70_000))
    x[:, ::4] = x[:, :1] * (1 + 1e-5 * rng.standard_normal((60, 17_500)))
    assert_passes("sum", "sequential", np.float32(x), axis=1)


def test_constant_lanes_against_two_values(rng):
    x = rng.standard_normal((120, 20_000), "float32")
    x[::6] = x[::6, :1]
    y = rng.choice(np.float32([7, 7, -7]), (20_000, 1))
    assert_passes("matmul", "sequential", x, y)


def test_a_product_of_equal_factors(rng):
    x = np.float32(rng.uniform(0.997, 1.003, (200, 1))).repeat(4800, 1)
    assert_passes("prod", "blocked", x, broadcast="x", axis=1)


def test_samples_that_are_all_the_same(rng):
    x = np.tile(rng.standard_normal((1, 4, 16), "float32"), (11520, 1, 1))
    inputs = np.ones_like(x), x, np.ones(4, "float32"), None
    assert_passes("group_norm_grad", "lanes", *inputs, broadcast="x", groups=4)
