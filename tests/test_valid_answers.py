"""Where several answers are valid, each passes, and their near misses still fail."""

import itertools

import numpy as np
import pytest

from opharness import check_kernel
from opharness.case import Case
from opharness.checking.check import Job, run_check
from opharness.devices.cpu import Cpu
from opharness.registry import find_op

NAN, INF = np.nan, np.inf


def floats(values):
    return np.array(values, np.float32)


def accepts(name, inputs, answer, **attrs):
    """Whether a kernel passes that gives this answer, one array for each output."""
    op = find_op(name)
    slots = dict(zip(op.inputs, map(floats, inputs), strict=True))
    case = Case(op, "float32", slots, op.full_attrs(attrs))
    outputs = [
        np.array(x, np.int64 if k == "indices" else np.float32) for k, x in zip(op.outputs, answer)
    ]
    job = Job(op, "float32", Cpu(), function=lambda *_, **__: outputs, whole=False, folder=None)
    result = run_check(job, [case])
    assert result.status == "passed" or "outside the tolerance" in result.message, result.message
    return result.status == "passed"


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("x", [[2, 1, 2, 1], [NAN, 1, NAN, 1], [0.0, INF, -0.0, INF]])
def test_sort_accepts_exactly_the_orders_that_sort(x, descending):
    values = np.sort(x)[:: -1 if descending else 1]
    passed = [
        order
        for order in itertools.product(range(4), repeat=4)
        if accepts("sort", [x], [values, order], descending=descending)
    ]
    valid = [
        order
        for order in itertools.permutations(range(4))
        if np.array_equal(np.take(x, order), values, equal_nan=True)
    ]
    assert len(valid) == 4
    assert passed == valid


def test_topk_accepts_any_of_the_values_tied_at_the_cut():
    orders = itertools.product(range(-1, 6), repeat=2)
    passed = [order for order in orders if accepts("topk", [[3, 5, 3, 1, 3]], [[5, 3], order], k=2)]
    assert passed == [(1, 0), (1, 2), (1, 4)]


def test_sort_judges_each_lane_and_its_values():
    x = [[1, 1], [1, 2]]
    assert accepts("sort", [x], [x, [[1, 0], [0, 1]]])
    assert not accepts("sort", [x], [x, [[1, 0], [1, 0]]])
    assert not accepts("sort", [x], [[[1, 1], [2, 1]], [[1, 0], [1, 0]]])


@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_arg_reductions_must_give_the_first_tie(name):
    op = find_op(name)
    case = Case(op, "float32", {"x": floats([1, 1])}, op.full_attrs({}))

    def status(index):
        job = Job(op, "float32", Cpu(), function=lambda x, **_: index, whole=False, folder=None)
        return run_check(job, [case]).status

    assert [status(np.int64(i)) for i in (0, 1)] == ["passed", "failed"]


GRADIENTS = {
    # The call, its valid gradients, and invalid ones.
    "max": (
        ("max_grad", [6, [2, 1, 2, 2]], {}),
        [[6, 0, 0, 0], [0, 0, 0, 6], [2, 0, 2, 2], [1, 0, 5, 0]],
        [[6, 0, 6, 6], [0, 0, 0, 0], [0, 6, 0, 0], [3, 0, 0, 0], [7, 0, -1, 0], [NAN, 0, 6, 0]],
    ),
    "min across lanes": (
        ("min_grad", [[2, -4], [[1, 1], [1, 1]]], {"axis": 1}),
        [[[0, 2], [-4, 0]], [[1, 1], [-2, -2]]],
        [[[-4, 0], [0, 2]], [[2, -4], [2, -4]], [[0, 0], [-1, -1]]],
    ),
    "sort": (
        ("sort_grad", [[1, 2, 4], [5, 3, 5]], {}),
        [[2, 1, 4], [4, 1, 2], [3, 1, 3]],
        [[1, 2, 4], [2, 1, 2], [4, 1, 4], [6, 1, 6], [6, 1, 0], [1, 1, 5]],
    ),
    "topk": (
        ("topk_grad", [[1, 2], [3, 5, 3, 0]], {"k": 2}),
        [[2, 1, 0, 0], [0, 1, 2, 0], [1, 1, 1, 0]],
        [[2, 1, 2, 0], [0, 1, 0, 2], [1, 2, 0, 0], [0, 1, 0, 0]],
    ),
    "max_pool": (
        ("max_pool2d_grad", [[[[[2, 4]]]], [[[[7, 7, 7, 7]]]]], {"kernel_size": (1, 2)}),
        [[[[g]]] for g in ([2, 0, 4, 0], [0, 2, 0, 4], [0, 2, 4, 0], [1, 1, 2, 2])],
        [[[[g]]] for g in ([2, 2, 4, 4], [4, 0, 2, 0], [2, 0, 0, 0], [2, 2, 2, 0], [0, 0, 3, 3])],
    ),
    "overlapping max_pool": (
        ("max_pool2d_grad", [[[[[2, 4]]]], [[[[7, 7, 7]]]]], {"kernel_size": (1, 2), "strides": 1}),
        [[[[g]]] for g in ([2, 4, 0], [0, 6, 0], [0, 2, 4], [2, 0, 4], [1, 3, 2])],
        [[[[g]]] for g in ([2, 6, 4], [0, 4, 0], [6, 0, 0], [0, 0, 6])],
    ),
    "relu": (
        ("relu_grad", [[2, 2, 2], [-1, 0, 1]], {}),
        [[0, 0, 2], [0, 1, 2], [0, 2, 2]],
        [[0, -1, 2], [0, 3, 2], [0, NAN, 2], [1, 0, 2], [0, 0, 1]],
    ),
    "relu next to its kink": (
        ("relu_grad", [[2, 2], [-1e-30, 1e-30]], {}),
        [[0, 2]],
        [[0, 0], [2, 2]],
    ),
    "relu at NaN": (
        ("relu_grad", [[2, 2], [NAN, NAN]], {}),
        [[0, 0], [2, 2], [NAN, NAN]],
        [[0, 2], [NAN, 0], [5, 5]],
    ),
    "abs": (
        ("abs_grad", [[2, 2], [0, -3]], {}),
        [[0, -2], [2, -2], [-2, -2], [0.5, -2]],
        [[2.5, -2], [NAN, -2], [0, 0]],
    ),
    "leaky_relu": (
        ("leaky_relu_grad", [[4], [0]], {"negative_slope": 0.25}),
        [[1], [2.5], [4]],
        [[0], [5]],
    ),
    "clip": (
        ("clip_grad", [[2, 2, 2], [-1, 0, 1]], {"min": -1.0, "max": 1.0}),
        [[0, 2, 0], [2, 2, 2], [1, 2, 0]],
        [[2, 0, 2], [3, 2, 0], [0, 2, -2]],
    ),
    "hardswish": (
        ("hardswish_grad", [[2, 2], [-3, 3]], {}),
        [[0, 2], [-1, 3], [-0.5, 2.5]],
        [[1, 2], [0, 1], [0, 4]],
    ),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradient_at_a_tie_or_kink(name):
    (op, inputs, attrs), valid, invalid = GRADIENTS[name]
    assert [g for g in valid + invalid if accepts(op, inputs, [g], **attrs)] == valid


@pytest.mark.parametrize("name", ["maximum_grad", "minimum_grad"])
def test_two_tied_inputs_share_the_gradient(name):
    shares = itertools.product([-1, 0, 1, 2, 3], repeat=2)
    passed = [share for share in shares if accepts(name, [2, 5, 5], share)]
    assert passed == [(0, 2), (1, 1), (2, 0)]


def test_broadcast_input_gets_what_its_ties_leave():
    inputs = [[1, 2, 4], [5, 5, 0], 5]
    assert accepts("maximum_grad", inputs, [[1, 0, 0], 6])
    assert accepts("maximum_grad", inputs, [[0.5, 1, 0], 5.5])
    assert not accepts("maximum_grad", inputs, [[1, 2, 0], 7])


@pytest.mark.parametrize("name", ["gelu", "silu", "mish", "hardswish"])
def test_gated_activation_at_minus_infinity_is_nan_or_its_limit(name):
    answers = [[0, 0], [NAN, NAN], [0, NAN], [-INF, -INF]]
    assert [accepts(name, [[-INF, -INF]], [y]) for y in answers] == [True, True, False, False]


@pytest.mark.parametrize("seed", range(6))
def test_nearest_interpolation_may_keep_its_scale_in_float32(seed):
    def interpolate(x, *, size, **_):
        for axis, new in enumerate(size, 2):
            scale = np.float32(new) / np.float32(x.shape[axis])
            x = x.take((np.arange(new, dtype="float32") / scale).astype(int), axis)
        return x

    assert check_kernel("interpolate", interpolate, attrs={"mode": "nearest"}, seed=seed).cases
