"""Losses and attention, on their generated cases."""

from opharness.op_tests.conformance import Conformance


class TestCrossEntropy(Conformance):
    op_type = "cross_entropy"


class TestAttention(Conformance):
    op_type = "attention"


class TestRotaryEmbedding(Conformance):
    op_type = "rotary_embedding"
