"""Matrix products, on their generated cases."""

from opharness.op_tests.conformance import Conformance


class TestMatmul(Conformance):
    op_type = "matmul"


class TestLinear(Conformance):
    op_type = "linear"
