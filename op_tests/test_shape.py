"""Ops that move data, on their generated cases."""

from opharness.op_tests.conformance import Conformance


class TestAssign(Conformance):
    op_type = "assign"


class TestReshape(Conformance):
    op_type = "reshape"


class TestTranspose(Conformance):
    op_type = "transpose"


class TestSqueeze(Conformance):
    op_type = "squeeze"


class TestUnsqueeze(Conformance):
    op_type = "unsqueeze"


class TestExpand(Conformance):
    op_type = "expand"


class TestTile(Conformance):
    op_type = "tile"


class TestFlip(Conformance):
    op_type = "flip"


class TestTril(Conformance):
    op_type = "tril"


class TestConcat(Conformance):
    op_type = "concat"


class TestSplit(Conformance):
    op_type = "split"


class TestSlice(Conformance):
    op_type = "slice"


class TestPad(Conformance):
    op_type = "pad"


class TestCast(Conformance):
    op_type = "cast"


class TestFillConstant(Conformance):
    op_type = "fill_constant"
