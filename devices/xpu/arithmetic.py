"""The number formats of the matrix unit, and flushing to zero."""

import numpy as np

from opharness import Arithmetic
from opharness.dtypes import FORMATS, Array, DType

VECTOR = Arithmetic(flush_to_zero=True)
MATMUL_MODES = {
    "int16": Arithmetic(flush_to_zero=True, quantised_bits=16),
    "int31": Arithmetic(flush_to_zero=True, quantised_bits=31),
    "tf32": Arithmetic(flush_to_zero=True, operand_bits=11),
    "float": VECTOR,
}


def flushed(values: Array, dtype: DType) -> Array:
    """With zeros, of the same sign, for values that would be subnormal in this dtype."""
    return values * (np.abs(values) >= FORMATS[dtype].tiny)


def factor(values: Array, mode: Arithmetic) -> tuple[Array, float]:
    """What the matrix unit multiplies in place of these values, and what 1 stands for in that."""
    if mode.operand_bits:
        fraction, exponent = np.frexp(values)
        digits = np.rint(fraction * 2.0**mode.operand_bits)
        return np.ldexp(digits, exponent - mode.operand_bits), 1.0
    if not mode.quantised_bits:
        return values, 1.0
    top = 2.0 ** (mode.quantised_bits - 1) - 1
    peak = float(np.abs(values).max(initial=0)) or 1.0
    # float64 stands in for integer registers and their wide accumulator. As the scale comes from
    # the peak, nothing saturates; an infinity or a NaN ruins the whole product.
    steps = np.multiply(values, top, dtype=np.float64)
    steps /= peak
    return np.rint(steps, out=steps), peak / top
