"""Convolution, pooling and other sliding windows, on their generated cases."""

from opharness.op_tests.conformance import Conformance


class TestUnfold(Conformance):
    op_type = "unfold"


class TestFold(Conformance):
    op_type = "fold"


class TestConv2d(Conformance):
    op_type = "conv2d"


class TestConv2dTranspose(Conformance):
    op_type = "conv2d_transpose"


class TestConv3d(Conformance):
    op_type = "conv3d"


class TestConv3dTranspose(Conformance):
    op_type = "conv3d_transpose"


class TestMaxPool2d(Conformance):
    op_type = "max_pool2d"


class TestAvgPool2d(Conformance):
    op_type = "avg_pool2d"


class TestMaxPool3d(Conformance):
    op_type = "max_pool3d"


class TestAvgPool3d(Conformance):
    op_type = "avg_pool3d"


class TestInterpolate(Conformance):
    op_type = "interpolate"
