"""Elementwise ops of several inputs, on their generated cases."""

from opharness.op_tests.conformance import Conformance


class TestAdd(Conformance):
    op_type = "add"


class TestSubtract(Conformance):
    op_type = "subtract"


class TestMultiply(Conformance):
    op_type = "multiply"


class TestDivide(Conformance):
    op_type = "divide"


class TestFloorDivide(Conformance):
    op_type = "floor_divide"


class TestFmod(Conformance):
    op_type = "fmod"


class TestRemainder(Conformance):
    op_type = "remainder"


class TestAtan2(Conformance):
    op_type = "atan2"


class TestPow(Conformance):
    op_type = "pow"


class TestMaximum(Conformance):
    op_type = "maximum"


class TestMinimum(Conformance):
    op_type = "minimum"


class TestEqual(Conformance):
    op_type = "equal"


class TestLess(Conformance):
    op_type = "less"


class TestLessEqual(Conformance):
    op_type = "less_equal"


class TestLogicalAnd(Conformance):
    op_type = "logical_and"


class TestLogicalOr(Conformance):
    op_type = "logical_or"


class TestWhere(Conformance):
    op_type = "where"


class TestAddN(Conformance):
    op_type = "add_n"
