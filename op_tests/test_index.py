"""Indexing and sorting, on their generated cases."""

from opharness.op_tests.conformance import Conformance


class TestGather(Conformance):
    op_type = "gather"


class TestScatterAdd(Conformance):
    op_type = "scatter_add"


class TestScatter(Conformance):
    op_type = "scatter"


class TestTakeAlongAxis(Conformance):
    op_type = "take_along_axis"


class TestEmbedding(Conformance):
    op_type = "embedding"


class TestOneHot(Conformance):
    op_type = "one_hot"


class TestSort(Conformance):
    op_type = "sort"


class TestTopk(Conformance):
    op_type = "topk"
