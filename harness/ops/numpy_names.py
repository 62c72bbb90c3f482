"""NumPy's functions as catalogue ops, for following Python code on symbols."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opharness import ops
from opharness.declare import Function, plain
from opharness.dtypes import Array
from opharness.ops.reduction import axes_of
from opharness.slots import each
from opharness.tracing.symbol import Symbol

_RENAMED = {
    "absolute": "abs", "fabs": "abs", "arcsin": "asin", "arccos": "acos", "arctan": "atan",
    "arctan2": "atan2", "rint": "round", "expit": "sigmoid", "amax": "max", "amin": "min",
    "bitwise_and": "logical_and", "bitwise_or": "logical_or", "invert": "logical_not",
    "positive": "assign", "copy": "assign",
}  # fmt: skip
_REDUCTIONS = ("sum", "mean", "prod", "max", "min", "any", "all", "logsumexp")
_MOVING = "take take_along_axis roll repeat tile moveaxis ravel diagonal"


def _power(x: Array, y: Array) -> Array:
    return ops.square(x) if isinstance(y, (int, float)) and y == 2 else ops.pow(x, y)


def _var(x: Array, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    return ops.var(x, axis=axis, keepdims=keepdims, correction=ddof)


def _norm(x: Array, ord: None = None, axis: Any = None, keepdims: bool = False) -> Array:
    if ord is not None and (ord != 2 or len(axes_of(x, axis)) != 1):
        raise TypeError("only the Euclidean norm is followed")
    return ops.sqrt(ops.sum(x * x, axis=axis, keepdims=keepdims))


def _swapaxes(x: Array, a: int, b: int) -> Array:
    perm = list(range(x.ndim))
    perm[a], perm[b] = perm[b], perm[a]
    return ops.transpose(x, perm=tuple(perm))


def _shape(args: tuple[Any, ...]) -> Any:
    """`(2, 3)` from `f((2, 3))` and from `f(2, 3)`."""
    return plain(args[0] if len(args) == 1 and not isinstance(args[0], int) else args)


def _indices(x: Any) -> Any:
    """An index as an array. It must not depend on floats, and its values must be known."""
    if not isinstance(x, Symbol):
        return x
    if getattr(x, "error", None) is not None or not getattr(x, "constant", True):
        raise TypeError("an index that is computed cannot be followed")
    return _indices(x.value)


def _moving(function: Function) -> Function:
    """A function that only picks elements, as a gather from the flat tensor."""

    def moved(x: Array, *args: Any, **options: Any) -> Array:
        spots = function(
            np.arange(np.size(x)).reshape(np.shape(x)), *each(_indices, args), **options
        )
        return ops.gather(ops.reshape(x, shape=(np.size(x),)), spots)

    return moved


def _einsum(subscripts: str, x: Array, y: Array, optimize: Any = None) -> Array:
    """Two operands, an explicit output and no repeated letter, as one batched matmul."""
    inputs, out = subscripts.replace(" ", "").split("->")
    a, b = inputs.split(",")
    if "..." in subscripts:
        extra = "ABCDEFGH"[: max(t.ndim - len(s) + 3 for s, t in ((a, x), (b, y)) if "..." in s)]
        a, b = (
            s.replace("...", extra[len(extra) - t.ndim + len(s) - 3 :]) for s, t in ((a, x), (b, y))
        )
        out = out.replace("...", extra)
    sizes = dict(zip(a + b, x.shape + y.shape))
    batch, inner = ([c for c in a if c in b and (c in out) == kept] for kept in (True, False))
    rows, columns = [c for c in a if c not in b], [c for c in b if c not in a]

    def matrices(t: Array, letters: str, *groups: list[str]) -> Array:
        t = ops.transpose(t, perm=tuple(letters.index(c) for group in groups for c in group))
        return ops.reshape(t, shape=tuple(math.prod(sizes[c] for c in group) for group in groups))

    product = ops.matmul(matrices(x, a, batch, rows, inner), matrices(y, b, batch, inner, columns))
    order = batch + rows + columns
    product = ops.reshape(product, shape=tuple(sizes[c] for c in order))
    return ops.transpose(product, perm=tuple(map(order.index, out)))


def _over_axis(op: Function) -> Function:
    """SciPy's softmax, whose default is the whole tensor."""

    def function(x: Array, axis: int | None = None) -> Array:
        if axis is None:
            return ops.reshape(op(ops.reshape(x, shape=(x.size,))), shape=x.shape)
        return op(x, axis=axis)

    return function


def _as_array(x: Array, dtype: Any = None, **_: Any) -> Array:
    return x if dtype is None else _astype(x, dtype)


def _split(x: Array, sections: Any, axis: int = 0) -> Array:
    if not isinstance(sections, int):
        sections = plain(np.diff([0, *sections, x.shape[axis]]))
    return ops.split(x, sections=sections, axis=axis)


def _dot(x: Array, y: Array) -> Array:
    if not 1 <= np.ndim(y) <= 2:
        raise TypeError("only a dot that is a matmul is followed")
    return ops.matmul(x, y)


def _astype(x: Array, dtype: Any, copy: bool = True) -> Array:
    if np.dtype(dtype) != np.float64:
        raise TypeError("only a cast to float64 is followed")
    return ops.where(x, 1.0, 0.0) if x.dtype == np.bool_ else x


def _logaddexp(x: Array, y: Array) -> Array:
    x, y = (x, y) if isinstance(y, Symbol) else (y, x)
    return x + ops.softplus(y - x)


def _stack(xs: Any, axis: int = 0) -> Array:
    return ops.concat([ops.unsqueeze(x, axis=axis) for x in xs], axis=axis)


_SPELLED: dict[str, Function] = {
    "power": _power,
    "greater": lambda x, y: ops.less(y, x),
    "greater_equal": lambda x, y: ops.less_equal(y, x),
    "not_equal": lambda x, y: ops.logical_not(ops.equal(x, y)),
    "exp2": lambda x: ops.exp(x * math.log(2)),
    "log10": lambda x: ops.log(x) / math.log(10),
    "hypot": lambda x, y: ops.sqrt(x * x + y * y),
    "logaddexp": _logaddexp,
    "clip": lambda x, min=None, max=None: ops.minimum(
        x if min is None else ops.maximum(x, min), math.inf if max is None else max
    ),
    "var": _var,
    "std": lambda *args, **options: ops.sqrt(_var(*args, **options)),
    "norm": _norm,
    "cumsum": lambda x, axis: ops.cumsum(x, axis=normalize_axis_index(axis, x.ndim)),
    "matmul": lambda x, y: ops.matmul(x, y),
    "dot": _dot,
    "reshape": lambda x, *shape: ops.reshape(x, shape=_shape(shape)),
    "transpose": lambda x, *perm: ops.transpose(x, perm=_shape(perm) or None),
    "swapaxes": _swapaxes,
    "expand_dims": lambda x, axis: ops.unsqueeze(x, axis=axis),
    "squeeze": lambda x, axis=None: ops.squeeze(x, axis=axis),
    "broadcast_to": lambda x, shape: ops.expand(x, shape=plain(shape)),
    "concatenate": lambda xs, axis=0: ops.concat(list(xs), axis=axis),
    "stack": _stack,
    "split": _split,
    "flip": lambda x, axis=None: ops.flip(x, axis=axis),
    "getitem": _moving(lambda x, key: x[key]),
    **{name: _moving(getattr(np, name)) for name in _MOVING.split()},
    **dict.fromkeys(("asarray", "array", "ascontiguousarray"), _as_array),
    "einsum": _einsum,
    "softmax": lambda *args, **options: _over_axis(ops.softmax)(*args, **options),
    "log_softmax": lambda *args, **options: _over_axis(ops.log_softmax)(*args, **options),
    "erfc": lambda x: 1.0 - ops.erf(x),
    "ndtr": lambda x: 0.5 * (1.0 + ops.erf(x * math.sqrt(0.5))),
    "log_expit": lambda x: -ops.softplus(-x),
    "size": lambda x: x.size,
    "astype": _astype,
    "shape": lambda x: x.shape,
    "ndim": lambda x: x.ndim,
    "zeros_like": lambda x: np.zeros(x.shape),
    "ones_like": lambda x: np.ones(x.shape),
}


def call(name: str, *args: Any, **options: Any) -> Any:
    """Apply the NumPy function of this name. Raises TypeError for one that cannot be followed."""
    if name in _SPELLED:
        return _SPELLED[name](*args, **options)
    op = ops.catalogue().get(_RENAMED.get(name, name))
    if (
        op is not None
        and op.name in _REDUCTIONS
        and len(args) <= 2
        and options.keys() <= {"axis", "keepdims"}
    ):
        return op(args[0], **dict(zip(["axis"], args[1:])), **options)
    if op is None or not op.elementwise or options or len(args) != len(op.inputs):
        raise TypeError(f"numpy.{name} cannot be followed")
    return op(*args)
