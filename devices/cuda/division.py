"""Floor division and remainders, where CuPy's own functions are not exact.

It takes `floor(x / y)` after rounding the quotient, so `1.0 // 0.1` is 10 and not 9, and it takes
the `fmod` of integers in float64. Its `fmod` of floats and its `%` of integers are exact.
The sign of a remainder decides the result, so it is taken in float64, which is never flushed.
"""

from opharness.devices.array_kernels.table import Array, Xp


def _opposed(rest: Array, other: Array) -> Array:
    return (rest != 0) & ((rest < 0) != (other < 0))


def fmod(xp: Xp, x: Array, y: Array) -> Array:
    if x.dtype.kind == "f":
        return xp.fmod(x, y)
    rest = x % y
    return xp.where(_opposed(rest, x), rest - y, rest)


def remainder(xp: Xp, x: Array, y: Array) -> Array:
    if x.dtype.kind != "f":
        return x % y
    x, y = x.astype(float), y.astype(float)
    rest = xp.fmod(x, y)
    return xp.where(_opposed(rest, y), rest + y, xp.copysign(rest, y))


def floor_divide(xp: Xp, x: Array, y: Array) -> Array:
    if x.dtype.kind != "f":
        return x // y
    x, y = x.astype(float), y.astype(float)
    rest = xp.fmod(x, y)
    whole = xp.rint((x - rest) / y)
    return xp.where(y == 0, x / y, xp.where(_opposed(rest, y), whole - 1, whole))


KERNELS = {"fmod": fmod, "remainder": remainder, "floor_divide": floor_divide}
