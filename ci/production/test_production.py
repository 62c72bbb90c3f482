"""The ops of the production kernels, in the dtypes that those kernels are used with."""

import numpy as np

import opharness


@opharness.op(shapes="m n, m n")
def swiglu(gate, up):
    return gate / (1 + np.exp(-gate)) * up


class ProductionTest(opharness.OpTest):
    dtypes = ("float32", "float16", "bfloat16")


class TestAttention(ProductionTest):
    op_type = "attention"


class TestMatmul(ProductionTest):
    op_type = "matmul"


class TestGelu(ProductionTest):
    op_type = "gelu"


class TestSwiglu(ProductionTest):
    op_type = swiglu


class TestSoftmax(ProductionTest):
    op_type = "softmax"


class TestCrossEntropy(ProductionTest):
    op_type = "cross_entropy"


class TestRmsNorm(ProductionTest):
    op_type = "rms_norm"


class TestLayerNorm(ProductionTest):
    op_type = "layer_norm"


class TestGroupNorm(ProductionTest):
    op_type = "group_norm"
