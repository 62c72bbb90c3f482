"""Reductions, on their generated cases."""

from opharness.op_tests.conformance import Conformance


class TestSum(Conformance):
    op_type = "sum"


class TestMean(Conformance):
    op_type = "mean"


class TestProd(Conformance):
    op_type = "prod"


class TestMax(Conformance):
    op_type = "max"


class TestArgmax(Conformance):
    op_type = "argmax"


class TestMin(Conformance):
    op_type = "min"


class TestArgmin(Conformance):
    op_type = "argmin"


class TestAny(Conformance):
    op_type = "any"


class TestAll(Conformance):
    op_type = "all"


class TestLogsumexp(Conformance):
    op_type = "logsumexp"


class TestVar(Conformance):
    op_type = "var"
