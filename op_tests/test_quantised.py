"""8-bit quantisation, on their generated cases."""

from opharness.op_tests.conformance import Conformance


class TestQuantize(Conformance):
    op_type = "quantize"


class TestDequantize(Conformance):
    op_type = "dequantize"


class TestQuantizedMatmul(Conformance):
    op_type = "quantized_matmul"
