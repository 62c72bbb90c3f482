"""Random ops, on their generated cases."""

from opharness.op_tests.conformance import Conformance


class TestDropout(Conformance):
    op_type = "dropout"


class TestUniform(Conformance):
    op_type = "uniform"


class TestNormal(Conformance):
    op_type = "normal"
