"""Batch norm: its generated cases, and every mode at one shape."""

import itertools
from collections.abc import Iterator
from typing import Any

import pytest

from opharness import OpTest
from opharness.op_tests.conformance import Conformance

SHAPE = (16, 16, 16, 8)
MODES = {"training": {}, "inference": {"is_test": True}, "global": {"use_global_stats": True}}
EVERY_MODE = pytest.mark.parametrize(
    ("layout", "mode"), [*itertools.product(("NCHW", "NHWC"), MODES)]
)


class TestBatchNorm(Conformance):
    op_type = "batch_norm"


class TestSyncBatchNorm(Conformance):
    op_type = "sync_batch_norm"


class TestBatchNormModes(OpTest):
    """All five outputs and three gradients, with and without relu, at two momenta and epsilons."""

    op_type = "batch_norm"
    dtypes: tuple[str, ...] = ("float64", "float32", "float16", "bfloat16")
    parameter_dtype: str | None = None

    def variants(self, layout: str, mode: str) -> Iterator[dict[str, Any]]:
        channels = SHAPE[1 if layout == "NCHW" else -1]
        scale, bias, mean, spread = self.rng.standard_normal((4, channels))
        parameters = {"Scale": scale, "Bias": bias, "Mean": mean, "Variance": spread**2 + 0.5}
        self.inputs = {
            "X": (self.rng.standard_normal(SHAPE) * 2 + 0.5).astype(self.dtype),
            **{k: p.astype(self.parameter_dtype or self.dtype) for k, p in parameters.items()},
        }
        for relu, momentum, epsilon in itertools.product((False, True), (0.1, 0.9), (1e-5, 1e-6)):
            options = {"fuse_with_relu": relu, "momentum": momentum, "epsilon": epsilon}
            yield {"data_layout": layout, **MODES[mode], **options}

    @EVERY_MODE
    def test_outputs(self, layout: str, mode: str) -> None:
        for attrs in self.variants(layout, mode):
            self.attrs = attrs
            self.check_output()

    @EVERY_MODE
    def test_grads(self, layout: str, mode: str) -> None:
        for attrs in self.variants(layout, mode):
            self.attrs = attrs
            self.check_grad(["X", "Scale", "Bias"], "Y")


class TestBatchNormFloat32Parameters(TestBatchNormModes):
    dtypes = ("float16", "bfloat16")
    parameter_dtype = "float32"
