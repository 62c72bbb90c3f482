"""The statistical tests of random ops: they pass other sound generators, and catch flawed ones."""

import itertools
import math
import random

import numpy as np
import pytest
import scipy.special
import scipy.stats

from opharness.cases.generate import generate
from opharness.checking.check import Job, run_check
from opharness.devices.cpu import Cpu
from opharness.dtypes import DTYPES
from opharness.ops import audits
from opharness.registry import find_op


def numpy_stream(bits):
    return lambda seed, n: np.random.Generator(bits(seed)).random(n)


def splitmix(seed, n):
    """A hash of a counter, with 24 bits for each value, as accelerators draw."""
    z = (np.arange(1, n + 1, dtype=np.uint64) + np.uint64(seed << 32)) * 0x9E3779B97F4A7C15
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ (z >> shift)) * factor
    return ((z >> 40) + 0.5) / 2**24


def standard_library(seed, n):
    return (np.frombuffer(random.Random(seed).randbytes(4 * n), np.uint32) + 0.5) / 2**32


philox = numpy_stream(np.random.Philox)
STREAMS = {"philox": philox, "splitmix": splitmix, "mersenne": standard_library}


def draw(stream, seed, shape):
    return stream(seed, math.prod(shape)).reshape(shape)


def dropout(stream=philox, rate=lambda p: p, factor=lambda p: 1 / (1 - p)):
    def kernel(x, *, p, seed, training):
        p *= training
        mask = draw(stream, seed, x.shape) >= (rate(p) if 0 < p < 1 else p)
        kept = x.astype(np.float64) * (factor(p) if 0 < p < 1 else 1)
        return np.where(mask, kept, 0).astype(x.dtype), mask

    return kernel


def uniform(stream=philox):
    def kernel(*, shape, dtype, low, high, seed):
        return (low + (high - low) * draw(stream, seed, shape)).astype(DTYPES[dtype])

    return kernel


def normal(stream=philox, quantile=scipy.special.ndtri):
    def kernel(*, shape, dtype, mean, std, seed):
        return (mean + std * quantile(draw(stream, seed, shape))).astype(DTYPES[dtype])

    return kernel


KERNELS = {"dropout": dropout, "uniform": uniform, "normal": normal}


def check(name, kernel=None, dtype="float32", place=None, **options):
    op = find_op(name)
    return run_check(
        Job(op, dtype, place or Cpu(), function=kernel, folder=None), generate(op, dtype, **options)
    )


def failure(*args, **kwargs):
    result = check(*args, **kwargs)
    assert result.status == "failed"
    return result.message


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(
    ("stream", "dtype"), [("philox", "float64"), ("splitmix", "bfloat16"), ("mersenne", "float16")]
)
def test_sound_generator_passes(name, stream, dtype):
    result = check(name, KERNELS[name](STREAMS[stream]), dtype)
    assert result.status == "passed", result.message


@pytest.mark.parametrize("rate", [lambda p: 1 - p, lambda p: p + 0.01], ids=["inverted", "0.01 up"])
def test_wrong_rate_fails(rate):
    assert "mask: the rate is" in failure("dropout", dropout(rate=rate))


@pytest.mark.parametrize(
    "factor",
    [lambda p: 1, lambda p: 1 / p, lambda p: 1.0001 / (1 - p)],
    ids=["none", "by p", "slightly large"],
)
def test_wrong_dropout_scale_fails(factor):
    assert "outside the tolerance" in failure("dropout", dropout(factor=factor))


def test_output_that_does_not_follow_its_mask_fails():
    def kernel(x, **attrs):
        return dropout()(x, **attrs)[0], dropout(splitmix)(x, **attrs)[1]

    assert "outside the tolerance" in failure("dropout", kernel)


@pytest.mark.parametrize(
    ("name", "kernel", "message"),
    [
        ("uniform", uniform(lambda seed, n: philox(seed, n) * 0.98), "the distribution"),
        ("uniform", uniform(lambda seed, n: philox(seed, n) * 1.001), "are not between"),
        ("normal", normal(quantile=lambda u: scipy.special.ndtri(u) * 1.02), "the spread"),
        ("normal", normal(quantile=lambda u: scipy.special.ndtri(u) + 0.03), "the distribution"),
        ("normal", normal(quantile=lambda u: (u - 0.5) * 12**0.5), "the distribution"),
    ],
    ids=["narrow", "wide", "spread", "shifted", "flat with the right variance"],
)
def test_wrong_distribution_fails(name, kernel, message):
    assert message in failure(name, kernel)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("block", [1000, 65536])
def test_repeating_block_fails(name, block):
    kernel = KERNELS[name](lambda seed, n: np.resize(philox(seed, min(n, block)), n))
    message = failure(name, kernel)
    # So few distinct values may also show as a wrong distribution.
    wrong_distribution = "is off by" in message or "the rate is" in message
    assert "the draw repeats itself" in message or (block == 1000 and wrong_distribution)


@pytest.mark.parametrize("name", KERNELS)
def test_seed_that_does_not_repeat_fails(name):
    calls = itertools.count()
    kernel = KERNELS[name](lambda seed, n: philox(next(calls), n))
    assert "the same seed gave different draws" in failure(name, kernel)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("seed", range(3))
def test_ignored_seed_fails_even_in_a_quick_run(name, seed):
    kernel = KERNELS[name](lambda _, n: philox(0, n))
    assert "two seeds gave the same draw" in failure(name, kernel, level="quick", seed=seed)


def place_with(backward):
    class Chip(Cpu):
        takes_tensor_attrs = False

    Chip.kernel("dropout")(dropout())
    Chip.kernel("dropout_grad")(backward)
    return Chip()


def redrawing(stream):
    return lambda g, x, **attrs: dropout(stream)(g, **attrs)[:1]


def from_saved_mask(g, x, *, p, seed, training, outputs):
    return (np.where(outputs[1], g / (1 - p if training and p < 1 else 1), 0),)


@pytest.mark.parametrize("backward", [redrawing(philox), from_saved_mask], ids=["redrawn", "saved"])
def test_backward_with_the_forward_mask_passes(backward):
    result = check("dropout_grad", place=place_with(backward))
    assert result.status == "passed", result.message


@pytest.mark.parametrize(
    "stream",
    [splitmix, lambda seed, n: philox(seed + 1, n), numpy_stream(np.random.PCG64)],
    ids=["another generator", "another seed", "the reference's generator"],
)
def test_backward_with_another_mask_fails(stream):
    assert "x_grad: " in failure("dropout_grad", place=place_with(redrawing(stream)))


@pytest.mark.parametrize("p", [0.01, 0.25, 0.5, 0.9])
@pytest.mark.parametrize("n", [1, 8, 50, 1000])
def test_false_alarms_of_the_rate_test_are_as_rare_as_stated(n, p):
    rejected = [k for k in range(n + 1) if audits.wrong_rate(np.arange(n) < k, p)]
    assert scipy.stats.binom.pmf(rejected, n, p).sum() < audits.ALPHA


@pytest.mark.parametrize("n", [1, 30, 1000, 100_000])
def test_false_alarms_of_the_spread_test_are_as_rare_as_stated(n):
    for tail in (scipy.stats.chi2.ppf, scipy.stats.chi2.isf):
        rms = math.sqrt(tail(audits.ALPHA / 2, n) / n)
        assert audits.wrong_spread(np.full(n, rms), 0) is None
