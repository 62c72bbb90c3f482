"""Normalisations, on their generated cases."""

from opharness.op_tests.conformance import Conformance


class TestLayerNorm(Conformance):
    op_type = "layer_norm"


class TestRmsNorm(Conformance):
    op_type = "rms_norm"


class TestL2Normalize(Conformance):
    op_type = "l2_normalize"


class TestGroupNorm(Conformance):
    op_type = "group_norm"


class TestInstanceNorm(Conformance):
    op_type = "instance_norm"
