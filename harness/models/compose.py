"""Short compositions of catalogue ops that the translators share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opharness import ops
from opharness.declare import Function, plain, require
from opharness.dtypes import Array, dtype_name, is_float
from opharness.errors import Unsupported
from opharness.programs.graph import Value


class Rules(dict[str, Function]):
    """From a foreign op's name to the function that builds it."""

    def __call__(self, *names: str) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            self.update(dict.fromkeys(names, function))
            return function

        return register


def supported(condition: Any, otherwise: str) -> None:
    if not condition:
        raise Unsupported(otherwise)


def known(x: Array, default: Any = None) -> Any:
    """An attribute, or an input that stands for one, as plain Python values."""
    if isinstance(x, Value):
        return plain(x.program.known(x))  # type: ignore[attr-defined]
    return default if x is None else plain(x)


def number(x: Array, default: Any = None) -> Any:
    """The same, for one number, which files store with any rank."""
    return default if x is None else np.asarray(known(x)).item()


def several(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def cast(x: Array, dtype: Any) -> Array:
    name = dtype_name(dtype)
    return x if dtype_name(x.dtype) == name else ops.cast(x, dtype=name)


def widened(x: Array) -> Array:
    """16-bit floats as float32, for a composition whose steps would overflow."""
    return cast(x, "float32") if is_float(x) and x.dtype.itemsize < 4 else x


def reshape(x: Array, shape: Sequence[int]) -> Array:
    return x if x.shape == tuple(shape) else ops.reshape(x, shape=tuple(shape))


def reshape_copying(x: Array, shape: Sequence[int]) -> Array:
    """A length of 0 stands for the old one."""
    return ops.reshape(x, shape=tuple(n or x.shape[axis] for axis, n in enumerate(shape)))


def expand(x: Array, shape: Sequence[int]) -> Array:
    return x if x.shape == tuple(shape) else ops.expand(x, shape=tuple(shape))


def as_matrix(x: Array, axis: int) -> Array:
    return reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def move_axis(x: Array, source: int, target: int) -> Array:
    perm = list(range(x.ndim))
    perm.insert(target % x.ndim, perm.pop(source))
    return x if perm == sorted(perm) else ops.transpose(x, perm=tuple(perm))


def lined_up(parameter: Array, x: Array, axis: int) -> Array:
    """A parameter whose first axis meets this one of x."""
    spare = x.ndim - axis % max(x.ndim, 1) - parameter.ndim
    return reshape(parameter, (*parameter.shape, *(1,) * spare))


def part(x: Array, axis: int, start: int, end: int) -> Array:
    return ops.slice(x, axes=(axis,), starts=(start,), ends=(end,))


def triangle(x: Array, diagonal: int, upper: bool) -> Array:
    if not upper:
        return ops.tril(x, diagonal=diagonal)
    return move_axis(ops.tril(move_axis(x, -1, -2), diagonal=-diagonal), -1, -2)


def running_sum(x: Array, axis: int, exclusive: bool, reverse: bool) -> Array:
    if reverse:
        return ops.flip(running_sum(ops.flip(x, axis=axis), axis, exclusive, False), axis=axis)
    if exclusive:
        paddings = tuple((int(i == axis % x.ndim), 0) for i in range(x.ndim))
        x = part(ops.pad(x, paddings=paddings), axis, 0, -1)
    return cast(ops.cumsum(x, axis=axis), x.dtype)


def in_floats(function: Function, x: Array, *others: Array, **attrs: Any) -> Array:
    """An op that the catalogue has for floats alone. Integers go through float64."""
    wide = x.dtype if is_float(x) else "float64"
    return cast(function(*(cast(t, wide) for t in (x, *others)), **attrs), x.dtype)


def divide(x: Array, y: Array) -> Array:
    """Integers round toward zero."""
    return x / y if is_float(x) else ops.floor_divide(x - ops.fmod(x, y), y)


def same_padding(
    size: Sequence[int], spans: Sequence[int], strides: Sequence[int], upper: bool = True
) -> tuple[tuple[int, int], ...]:
    """What gives `ceil(size / stride)` positions."""
    totals = [max((n - 1) // s * s + span - n, 0) for n, span, s in zip(size, spans, strides)]
    return tuple(halves(total, upper) for total in totals)


def halves(total: int, upper: bool) -> tuple[int, int]:
    """With `upper`, the odd one goes at the end."""
    before = total // 2 if upper else total - total // 2
    return before, total - before


_NEUTRAL = {"kernel_size": 1, "strides": 1, "dilations": 1, "paddings": (0, 0), "output_padding": 0}


def windowed(pattern: str, x: Array, *parameters: Array, **attrs: Any) -> Array:
    """The op `pattern.format(rank)`. One spatial axis is run as two."""
    require(x.ndim > 2, "the input has no spatial axis")
    supported(x.ndim <= 5, "over 3 spatial axes")
    if x.ndim > 3:
        return getattr(ops, pattern.format(x.ndim - 2))(x, *parameters, **attrs)
    attrs |= {name: (one, *attrs[name]) for name, one in _NEUTRAL.items() if name in attrs}
    taller = [t if t is None or t.ndim < 3 else ops.unsqueeze(t, axis=2) for t in (x, *parameters)]
    return ops.squeeze(windowed(pattern, *taller, **attrs), axis=2)
