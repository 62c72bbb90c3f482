"""Ops along one axis that keep the shape, on their generated cases."""

from opharness.op_tests.conformance import Conformance


class TestCumsum(Conformance):
    op_type = "cumsum"


class TestSoftmax(Conformance):
    op_type = "softmax"


class TestLogSoftmax(Conformance):
    op_type = "log_softmax"
