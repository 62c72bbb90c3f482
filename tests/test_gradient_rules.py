"""Gradient rules against finite differences of the references, and decompositions against them.

Shapes, attributes and indices come from the generated cases. The differentiable inputs get fresh
values of moderate size, at which a difference quotient is accurate and no op has a kink.
"""

from dataclasses import replace
from functools import cache
from itertools import islice

import numpy as np
import pytest

from opharness import ops
from opharness.cases.generate import generate
from opharness.dtypes import is_float
from opharness.slots import each, leaves, refill
from opharness.tracing.tape import pullback
from opharness.tracing.vjp import gradient_of

CASES = 12
STEPS = (1e-5, 1e-6, 1e-7)
VALUES = (
    lambda rng, shape: rng.normal(0, 2, shape),
    lambda rng, shape: rng.uniform(0.1, 3, shape),
    lambda rng, shape: rng.uniform(-0.9, 0.9, shape),
)
"""The first of these that lies in an op's domain is used."""

DIFFERENTIABLE = [op for op in ops.catalogue().values() if op.wrt]
DECOMPOSED = [op for op in ops.catalogue().values() if op.decomposition]
each_op = {"ids": lambda op: op.name}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def outputs_of(op, function, inputs, attrs):
    return leaves(op.named(function(*inputs.values(), **attrs)))


@cache
def points(name):
    """Small calls of an op with finite results, as (inputs, attrs)."""
    op, rng = ops.catalogue()[name], np.random.default_rng(0)

    def tamed():
        for case in (case for seed in range(4) for case in generate(op, "float64", "quick", seed)):
            sizes = [x.size for x in case.arrays.values()]
            if case.variant or not 1 < sum(sizes) <= 2000 or not any(sizes):
                continue
            if op.wrt and case.attrs.get("dtype", "float64") != "float64":
                continue  # a cast to a narrower dtype is a staircase
            # Near a divisor of 0, the jumps of a remainder are closer together than any step.
            for values in VALUES[name in ("fmod", "remainder") :]:
                fresh = {
                    label: values(rng, x.shape)
                    for label, x in case.arrays.items()
                    if is_float(x) and label.partition(".")[0] in (op.wrt or op.inputs)
                }
                inputs = refill(case.inputs, case.arrays | fresh)
                outputs = outputs_of(op, op.reference, inputs, case.attrs).values()
                if all(np.isfinite(y).all() for y in outputs) and any(map(np.size, outputs)):
                    yield inputs, case.attrs
                    break

    return list(islice(tamed(), CASES))


def compare(function, point, weights, gradients, rng):
    """Hold the gradients of `sum(weights * function(point))` to central differences.

    Each input moves in turn, along two random directions. Returns the inputs for which a gradient
    that is 0.1% off would not have passed.
    """
    sharp = set()
    for label in [*gradients] * 2:
        x, gradient = point[label], gradients[label]
        assert np.shape(gradient) == x.shape, f"{label}: the gradient has the wrong shape"
        direction = rng.standard_normal(x.shape)
        claimed, size = np.sum(gradient * direction), np.sum(np.abs(gradient * direction))
        for h in STEPS:
            ahead, behind = (function(point | {label: x + s * direction}) for s in (h, -h))
            found = sum(np.sum(w * (ahead[k] - behind[k])) for k, w in weights.items()) / (2 * h)
            rounding = sum(np.sum(np.abs(w) * (1 + np.abs(ahead[k]))) for k, w in weights.items())
            allowed = 1e-7 * size + 1e-14 * rounding / h
            if abs(claimed - found) <= allowed:
                break
        else:
            raise AssertionError(f"{label}: the rule gives {claimed}, differences give {found}")
        if abs(claimed) / 1000 > 2 * allowed:
            sharp.add(label.partition(".")[0])
    return sharp


def random_like(arrays, rng):
    return each(lambda x: rng.standard_normal(np.shape(x)), arrays)


def upstream(op, inputs, attrs, rng):
    return random_like(op.named(op.reference(*inputs.values(), **attrs))[op.outputs[0]], rng)


def rule(op, slots, attrs):
    """The gradients, under the labels of their inputs."""
    return leaves(dict(zip(op.wrt, gradient_of(op).reference(*slots.values(), **attrs))))


def first_order(op, inputs, attrs, rng):
    g = upstream(op, inputs, attrs, rng)
    return compare(
        lambda arrays: outputs_of(op, op.reference, refill(inputs, arrays), attrs),
        leaves(inputs),
        leaves({op.outputs[0]: g}),
        rule(op, {"g": g, **inputs}, attrs),
        rng,
    )


def second_order(op, inputs, attrs, rng):
    """The rule is itself differentiated, in the upstream gradient and in the inputs."""
    slots = {"g": upstream(op, inputs, attrs, rng), **inputs}
    point = leaves(slots)
    moving = [label for label in point if label.partition(".")[0] in ("g", *op.wrt)]

    def backward(arrays):
        return rule(op, refill(slots, point | arrays), attrs)

    weights = random_like(backward({}), rng)
    gradients = pullback(
        lambda *xs: list(backward(dict(zip(moving, xs))).values()),
        [point[label] for label in moving],
        list(weights.values()),
    )
    return compare(backward, point, weights, dict(zip(moving, gradients)), rng)


@cache
def vetted(op, order):
    """The inputs whose gradient passed a test that was sharp enough to mean something."""
    rng = np.random.default_rng(1)
    return set().union(*(order(op, *point, rng) for point in points(op.name)))


@pytest.mark.parametrize("op", DIFFERENTIABLE, **each_op)
def test_rule_matches_differences(op):
    assert vetted(op, first_order) == set(op.wrt)


@pytest.mark.parametrize("op", DIFFERENTIABLE, **each_op)
def test_rule_differentiates_again(op):
    assert "g" in vetted(op, second_order)


def test_at_least_80_ops_have_a_checked_gradient():
    assert sum(vetted(op, first_order) == set(op.wrt) for op in DIFFERENTIABLE) >= 80


@pytest.mark.parametrize(
    "name",
    ["tanh", "gelu", "pow", "prod", "softmax", "layer_norm", "batch_norm", "conv2d", "attention"],
)
def test_second_order_reaches_the_curvature(name):
    op = ops.catalogue()[name]
    assert op.wrt[0] in vetted(op, second_order)


@pytest.mark.parametrize("order", [first_order, second_order])
@pytest.mark.parametrize(
    ("name", "x", "attrs"),
    [
        ("prod", [[2.0, 0.0, -3.0], [0.0, 0.0, 5.0], [0.0, 0.0, 0.0]], {"axis": 1}),
        ("var", [[1.5, 1.5, 1.5], [0.0, 1.0, 1.0]], {"axis": 1}),
        ("l2_normalize", [[0.1, -0.2], [3.0, 4.0]], {"epsilon": 0.5}),
        ("logsumexp", [[1.0, 1.0], [-2.0, -2.0]], {"axis": 1}),
        ("softmax", [[1.0, 1.0, 0.0]], {}),
        ("softplus", [0.0, 1.0], {}),
        ("mish", [0.0, 1.0], {}),
    ],
)
def test_rule_holds_at_zeros_and_ties_where_the_op_is_smooth(name, x, attrs, order):
    op = ops.catalogue()[name]
    assert order(op, {"x": np.array(x)}, op.full_attrs(attrs), np.random.default_rng(0))


WRONG_RULES = {
    "sin": lambda g, x: -g * ops.cos(x),
    "exp": lambda g, x, out: g * out * 1.0001,
    "softmax": lambda g, x, out, axis: g * out * (1.0 - out),
    "multiply": lambda g, x, y: (g * y, g * y),
    "gelu": lambda g, x, approximate: ops.gelu.grad(g, x, approximate=False),
    "cumsum": lambda g, x, axis: ops.cumsum(g, axis=axis),
}


@pytest.mark.parametrize("name", WRONG_RULES)
def test_wrong_rule_fails_at_first_order(name):
    op = replace(ops.catalogue()[name], grad=WRONG_RULES[name])
    with pytest.raises(AssertionError, match="the rule gives"):
        vetted(op, first_order)


def detached(x):
    return getattr(x, "value", x)


DETACHED_RULES = {
    "sin": lambda g, x: g * ops.cos(detached(x)),
    "sigmoid": lambda g, x, out: g * out * (1.0 - detached(out)),
}


@pytest.mark.parametrize("name", DETACHED_RULES)
def test_rule_that_takes_a_factor_for_constant_fails_only_at_second_order(name):
    op = replace(ops.catalogue()[name], grad=DETACHED_RULES[name])
    assert vetted(op, first_order) == {"x"}
    with pytest.raises(AssertionError, match="x: the rule gives"):
        vetted(op, second_order)


@pytest.mark.parametrize("op", DECOMPOSED, **each_op)
def test_decomposition_equals_reference(op):
    assert len(points(op.name)) == CASES
    for inputs, attrs in points(op.name):
        actual, expected = (
            outputs_of(op, function, inputs, attrs) for function in (op.decomposition, op.reference)
        )
        assert actual.keys() == expected.keys()
        for label, value in expected.items():
            np.testing.assert_allclose(actual[label], value, 1e-11, 1e-12, strict=True)


def test_no_module_of_the_catalogue_hides_an_op():
    assert not set(ops.FAMILIES) & set(ops.catalogue())
