"""Elementwise functions of one input, on their generated cases."""

from opharness.op_tests.conformance import Conformance


class TestSign(Conformance):
    op_type = "sign"


class TestFloor(Conformance):
    op_type = "floor"


class TestCeil(Conformance):
    op_type = "ceil"


class TestRound(Conformance):
    op_type = "round"


class TestNegative(Conformance):
    op_type = "negative"


class TestAbs(Conformance):
    op_type = "abs"


class TestSquare(Conformance):
    op_type = "square"


class TestReciprocal(Conformance):
    op_type = "reciprocal"


class TestSqrt(Conformance):
    op_type = "sqrt"


class TestRsqrt(Conformance):
    op_type = "rsqrt"


class TestExp(Conformance):
    op_type = "exp"


class TestExpm1(Conformance):
    op_type = "expm1"


class TestSinh(Conformance):
    op_type = "sinh"


class TestCosh(Conformance):
    op_type = "cosh"


class TestTanh(Conformance):
    op_type = "tanh"


class TestErf(Conformance):
    op_type = "erf"


class TestLog(Conformance):
    op_type = "log"


class TestLog2(Conformance):
    op_type = "log2"


class TestLog1p(Conformance):
    op_type = "log1p"


class TestSin(Conformance):
    op_type = "sin"


class TestCos(Conformance):
    op_type = "cos"


class TestTan(Conformance):
    op_type = "tan"


class TestAsin(Conformance):
    op_type = "asin"


class TestAcos(Conformance):
    op_type = "acos"


class TestAtan(Conformance):
    op_type = "atan"


class TestIsnan(Conformance):
    op_type = "isnan"


class TestIsfinite(Conformance):
    op_type = "isfinite"


class TestLogicalNot(Conformance):
    op_type = "logical_not"
