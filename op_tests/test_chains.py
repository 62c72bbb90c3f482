"""Short chains of ops, which a compiler fuses. They run only compiled."""

import numpy as np
import pytest

from opharness import op
from opharness.dtypes import Array
from opharness.op_tests.conformance import Conformance


@op(shapes="m k, n k")
def chain_matmul_square_sum(w: Array, x: Array) -> Array:
    return ((w @ x.T) ** 2).sum(0)


@op(shapes="m k, k n, n")
def chain_matmul_add_tanh(x: Array, w: Array, bias: Array) -> Array:
    return np.tanh(x @ w + bias)


@op(shapes="m n, n")
def chain_multiply_transpose_mean(x: Array, y: Array) -> Array:
    return (x * y).T.mean(-1)


class _Chain(Conformance):
    dtypes = ("float32",)
    check_prim, check_compiled = False, True
    test_output = test_grad = None  # type: ignore[assignment]

    def setUp(self) -> None:
        if self.level == "quick" or (self.level != "deep" and not self.place.shapes):
            pytest.skip("for level deep, or a place that compiles all that it runs")


class TestMatmulSquareSum(_Chain):
    op_type = chain_matmul_square_sum


class TestMatmulAddTanh(_Chain):
    op_type = chain_matmul_add_tanh


class TestMultiplyTransposeMean(_Chain):
    op_type = chain_multiply_transpose_mean
