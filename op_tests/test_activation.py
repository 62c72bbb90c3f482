"""Activations, on their generated cases."""

from opharness.op_tests.conformance import Conformance


class TestRelu(Conformance):
    op_type = "relu"


class TestLeakyRelu(Conformance):
    op_type = "leaky_relu"


class TestElu(Conformance):
    op_type = "elu"


class TestSigmoid(Conformance):
    op_type = "sigmoid"


class TestSilu(Conformance):
    op_type = "silu"


class TestSoftplus(Conformance):
    op_type = "softplus"


class TestMish(Conformance):
    op_type = "mish"


class TestGelu(Conformance):
    op_type = "gelu"


class TestHardsigmoid(Conformance):
    op_type = "hardsigmoid"


class TestHardswish(Conformance):
    op_type = "hardswish"


class TestClip(Conformance):
    op_type = "clip"


class TestScale(Conformance):
    op_type = "scale"
