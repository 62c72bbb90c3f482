"""A chip early in its bring-up: a few primitives, one of them imprecise and one with a flaw.

It is what `opharness new-place acme` writes, in one file and filled in. NumPy plays the chip.
"""

import numpy as np

import opharness


class Acme(opharness.Place):
    name = "acme"
    dtypes = ("float32",)

    def to_device(self, array):
        return array.copy()

    def to_host(self, tensor):
        return np.array(tensor)


for name in ("add", "subtract", "multiply", "divide", "exp", "isfinite"):
    Acme.kernel(name)(getattr(np, name))
Acme.kernel("where")(lambda condition, x, y: np.where(condition, x, y))
Acme.kernel("sum")(lambda x, axis, keepdims: x.sum(axis, keepdims=keepdims))
Acme.kernel("max")(lambda x, axis, keepdims: x.max(axis, keepdims=keepdims))


@Acme.kernel("maximum")
def maximum(x, y):
    return np.fmax(x, y)  # the flaw: it drops a NaN


@Acme.kernel("tanh")
def tanh(x):
    fraction, exponent = np.frexp(np.tanh(x))
    return np.ldexp(np.rint(fraction * 2**16) / 2**16, exponent)  # a table of 16 bits
