"""References against things that we did not write: Paddle's batch_norm, and mpmath."""

import itertools
import warnings

import mpmath as mp
import numpy as np
import pytest

from opharness import ops
from opharness.registry import find_op

MODES = {"training": {}, "is_test": {"is_test": True}, "global": {"use_global_stats": True}}
SHAPES = [(5, 3), (2, 3, 4), (1, 2, 3, 4), (3, 2, 1, 4, 2)]
SETTINGS = {"momentum": 0.75, "epsilon": 2.0**-10}
"""Paddle holds both as float32, so these are values that float32 has."""


@pytest.fixture(scope="module")
def paddle():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip("paddle")


def batch_inputs(shape, data_layout):
    rng = np.random.default_rng(0)
    channels = shape[1 if data_layout == "NCHW" else -1]
    return rng.normal(1, 2, shape), *rng.normal(size=(3, channels)), rng.uniform(0.5, 2, channels)


def paddle_batch_norm(paddle, inputs, attrs):
    """Its five outputs, and the tensors x, scale and bias."""
    attrs = ops.batch_norm.full_attrs(attrs)
    wrt = x, scale, bias = [paddle.to_tensor(x, stop_gradient=False) for x in inputs[:3]]
    statistics = map(paddle.to_tensor, inputs[3:])
    names = ("is_test", "momentum", "epsilon", "data_layout", "use_global_stats")
    # The public function returns y alone.
    y, *rest = paddle._C_ops.batch_norm(x, *statistics, scale, bias, *map(attrs.get, names), False)
    return [paddle.nn.functional.relu(y) if attrs["fuse_with_relu"] else y, *rest[:4]], wrt


def assert_same(theirs, ours):
    for tensor, array in zip(theirs, ours, strict=True):
        np.testing.assert_allclose(array, tensor.numpy(), 1e-12, 1e-13, strict=True)


@pytest.mark.parametrize("data_layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("mode", MODES)
def test_batch_norm_agrees_with_paddle(paddle, mode, data_layout):
    for shape, relu in itertools.product(SHAPES, [False, True]):
        attrs = {**SETTINGS, **MODES[mode], "data_layout": data_layout, "fuse_with_relu": relu}
        inputs = batch_inputs(shape, data_layout)
        theirs, wrt = paddle_batch_norm(paddle, inputs, attrs)
        # With given statistics, Paddle's CPU kernel leaves the two saved outputs unwritten.
        written = 5 if mode == "training" else 3
        assert_same(theirs[:written], ops.batch_norm(*inputs, **attrs)[:written])

        g = np.random.default_rng(1).standard_normal(shape)
        gradients = paddle.grad(theirs[0], wrt, paddle.to_tensor(g))
        assert_same(gradients, find_op("batch_norm_grad")(g, *inputs, **attrs))


@pytest.mark.parametrize("mode", ["is_test", "global"])
def test_given_statistics_are_saved_as_paddle_saves_those_of_a_batch(paddle, mode):
    x, scale, bias, mean, variance = batch_inputs((6, 3), "NCHW")
    theirs, _ = paddle_batch_norm(paddle, (x, scale, bias, mean, variance), SETTINGS)
    ours = ops.batch_norm(x, scale, bias, x.mean(0), x.var(0), **SETTINGS, **MODES[mode])
    assert_same(theirs[3:], ours[3:])


@pytest.mark.filterwarnings("ignore:When training")
@pytest.mark.parametrize("name", ["batch_norm", "sync_batch_norm"])
def test_batch_norm_has_the_defaults_of_paddles_layer(paddle, name):
    x = batch_inputs((4, 3, 2, 2), "NCHW")[0].astype(np.float32)
    layer = paddle.nn.BatchNorm2D(3)
    before = [t.numpy() for t in (layer.weight, layer.bias, layer._mean, layer._variance)]
    x /= 1000  # the spread is near epsilon
    theirs = layer(paddle.to_tensor(x)), layer._mean, layer._variance
    for tensor, array in zip(theirs, find_op(name)(x.astype(np.float64), *before)):
        np.testing.assert_allclose(array, tensor.numpy(), 1e-4)


def test_one_value_for_each_channel_follows_the_formula_unlike_paddle(paddle):
    """Paddle 3.3 copies x to y here. Two copies of the sample have the same statistics."""
    x, *parameters = batch_inputs((1, 3), "NCHW")
    theirs, _ = paddle_batch_norm(paddle, (np.repeat(x, 2, 0), *parameters), SETTINGS)
    assert_same([theirs[0][:1], *theirs[1:]], ops.batch_norm(x, *parameters, **SETTINGS))


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def softplus(x, beta=1):
    return mp.log1p(mp.exp(beta * x)) / beta


def gelu(x, approximate):
    if approximate:
        return x * (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3))) / 2
    return x * mp.ncdf(x)


def clipped(x, low, high):
    return max(low, min(x, high))


SAME_NAME = "sqrt exp expm1 log log1p sin cos tan asin acos atan sinh cosh tanh erf"
FUNCTIONS = [
    *((name, {}, getattr(mp, name)) for name in SAME_NAME.split()),
    ("log2", {}, lambda x: mp.log(x, 2)),
    ("rsqrt", {}, lambda x: 1 / mp.sqrt(x)),
    ("reciprocal", {}, lambda x: 1 / x),
    ("sigmoid", {}, sigmoid),
    ("silu", {}, lambda x: x * sigmoid(x)),
    ("softplus", {}, softplus),
    ("softplus", {"beta": 0.25}, softplus),
    ("mish", {}, lambda x: x * mp.tanh(softplus(x))),
    ("gelu", {"approximate": False}, gelu),
    ("gelu", {"approximate": True}, gelu),
    ("elu", {"alpha": 1.5}, lambda x, alpha: x if x > 0 else alpha * mp.expm1(x)),
    ("hardswish", {}, lambda x: x * clipped(x + 3, 0, 6) / 6),
]
each_function = pytest.mark.parametrize(
    ("name", "attrs", "function"),
    FUNCTIONS,
    ids=[",".join([name, *map(str, attrs.values())]) for name, attrs, _ in FUNCTIONS],
)

MAGNITUDES = np.concatenate(
    [
        [1e-100, 1e-30, 1e-16, 1e-9, 1e-5, 1e-3],
        np.geomspace(0.01, 20, 25),
        [1 - 2.0**-40, 1 - 2.0**-20, 1 + 2.0**-40, np.pi / 2, np.pi, 37.0, 88.0, 104.0, 700.0],
    ]
)
POINTS = np.concatenate([-MAGNITUDES, MAGNITUDES])
FAR = [-1e22, -1e5, 1e5, 1e22]
EPS, TINY = np.finfo(np.float64).eps, np.finfo(np.float64).tiny


def real(value):
    return float(value) if mp.im(value) == 0 else np.nan


def derivative(function, x):
    return mp.diff(function, x, h=abs(x) * mp.mpf(2) ** -200)


@pytest.fixture
def digits():
    """Enough for `1 + tanh(x)` to keep its digits down to the smallest float64."""
    with mp.workdps(400), np.errstate(all="ignore"):
        yield


@each_function
@pytest.mark.usefixtures("digits")
def test_function_agrees_with_mpmath(name, attrs, function):
    x = np.concatenate([POINTS, FAR])
    expected = np.array([real(function(mp.mpf(v), **attrs)) for v in x])
    # In gelu's tail, rounding the argument of the exponential is amplified by its size.
    condition = 1 + np.abs(np.log(np.clip(np.abs(expected / x), TINY, 1))) * (name == "gelu")
    actual = find_op(name)(x, **attrs)
    close = np.isclose(actual, expected, 4 * EPS * condition, TINY, equal_nan=True)
    assert close.all(), f"at {x[~close]}: {actual[~close]}, not {expected[~close]}"


@each_function
@pytest.mark.usefixtures("digits")
def test_derivative_agrees_with_mpmath(name, attrs, function):
    """A rule such as `1 - tanh(x) ** 2` cancels in the tails, where it is held absolutely."""
    x = POINTS[np.isfinite(find_op(name)(POINTS, **attrs))]
    expected = [real(derivative(lambda t: function(t, **attrs), mp.mpf(v))) for v in x]
    (actual,) = find_op(f"{name}_grad")(np.ones_like(x), x, **attrs)
    np.testing.assert_allclose(actual, expected, 1e-12, 1e-14)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("atan2", mp.atan2),
        ("pow", mp.power),
        ("remainder", lambda x, y: x - y * mp.floor(x / y)),
        ("fmod", lambda x, y: x - y * int(x / y)),
    ],
)
@pytest.mark.usefixtures("digits")
def test_function_of_two_inputs_agrees_with_mpmath(name, function):
    values = [1e-30, 2.0**-40, 0.3, 1 + 2.0**-30, 2.0, 7.0, 41.5]
    x, y = np.array(list(itertools.product([*values, *np.negative(values)], repeat=2))).T
    expected = [real(function(mp.mpf(a), mp.mpf(b))) for a, b in zip(x, y)]
    np.testing.assert_allclose(find_op(name)(x, y), expected, 4 * EPS, TINY)


def logsumexp(row):
    return mp.log(mp.fsum(map(mp.exp, row)))


@pytest.mark.parametrize(
    "row", [[100, 0], [1000, 999, -1000], [-2e4, -2e4 - 1], [0, -30, -745], [1e-9, 0, -1e-9]]
)
@pytest.mark.usefixtures("digits")
def test_softmax_family_agrees_with_mpmath(row):
    x, total = np.array(row, np.float64), logsumexp(row)
    logs = [v - total for v in row]
    np.testing.assert_allclose(ops.logsumexp(x), float(total), 4 * EPS, EPS)
    np.testing.assert_allclose(ops.log_softmax(x), [float(v) for v in logs], 4 * EPS, EPS)
    np.testing.assert_allclose(ops.softmax(x), [float(mp.exp(v)) for v in logs], 4 * EPS, TINY)
