"""Paddle's legacy elementwise ops, reductions, products and sorts, in catalogue ops."""

import operator
from functools import partial
from typing import Any

import numpy as np

from opharness import ops
from opharness.declare import Function
from opharness.dtypes import Array
from opharness.models.compose import (
    Rules,
    as_matrix,
    cast,
    divide,
    in_floats,
    lined_up,
    reshape,
    running_sum,
    supported,
)
from opharness.models.paddle_call import Call

rule = Rules()
_UNARY = (
    "abs sign floor ceil reciprocal square sqrt rsqrt exp expm1 log log2 log1p sin cos tan asin "
    "acos atan sinh cosh tanh erf relu sigmoid silu mish logical_not assign"
)
_BINARY: dict[str, Function] = {
    "elementwise_add": ops.add, "elementwise_sub": ops.subtract, "elementwise_mul": ops.multiply,
    "elementwise_div": divide, "elementwise_pow": partial(in_floats, ops.pow),
    "elementwise_max": ops.maximum, "elementwise_min": ops.minimum,
    "elementwise_mod": ops.remainder, "elementwise_floordiv": ops.floor_divide,
    "equal": ops.equal, "not_equal": operator.ne, "less_than": ops.less,
    "less_equal": ops.less_equal, "greater_than": operator.gt, "greater_equal": operator.ge,
    "logical_and": ops.logical_and, "logical_or": ops.logical_or, "logical_xor": operator.ne,
}  # fmt: skip


def _unary(op: Function, c: Call) -> Array:
    return op(c.X)


def _binary(op: Function, c: Call) -> Array:
    """`axis` is where the operand of lower rank starts."""
    x, y, axis = c.X, c.Y, c("axis", -1)
    if axis >= 0 and x.ndim != y.ndim:
        x, y = (x, lined_up(y, x, axis)) if x.ndim > y.ndim else (lined_up(x, y, axis), y)
    return op(x, y)


def _reduction(op: Function, c: Call) -> Array:
    x, axis = cast(c.X, c.dtype("out_dtype", c.X.dtype)), c("dim", (0,))
    x = cast(x, "int64") if x.dtype == np.bool_ and op is ops.sum else x
    everything = c("reduce_all", False) or axis == () or not x.ndim
    return op(x, axis=None if everything else axis, keepdims=c("keep_dim", False))


def _position(op: Function, c: Call) -> Array:
    index = op(c.X, axis=None if c("flatten", False) else c("axis"), keepdims=c("keepdims", False))
    return cast(index, c.dtype("dtype", "int64"))


def _softmax(op: Function, c: Call) -> Array:
    return op(c.X, axis=c("axis", -1))


rule |= {name: partial(_unary, getattr(ops, name)) for name in _UNARY.split()}
rule |= {f"{name}_v2": partial(_unary, getattr(ops, name)) for name in ("isnan", "isfinite")}
rule |= {name: partial(_binary, op) for name, op in _BINARY.items()}
rule |= {name: partial(_softmax, getattr(ops, name)) for name in ("softmax", "log_softmax")}
rule |= {f"arg_{name}": partial(_position, getattr(ops, f"arg{name}")) for name in ("max", "min")}
rule |= {
    f"reduce_{name}": partial(_reduction, getattr(ops, name))
    for name in ("sum", "mean", "max", "min", "prod", "any", "all")
}
rule |= {
    "gelu": lambda c: ops.gelu(c.X, approximate=c("approximate", False)),
    "leaky_relu": lambda c: ops.leaky_relu(c.X, negative_slope=c("alpha", 0.02)),
    "elu": lambda c: ops.elu(c.X, alpha=c("alpha", 1.0)),
    "swish": lambda c: ops.silu(c.X) if c("beta", 1) == 1 else c.X * ops.sigmoid(c.X * c("beta")),
    "softplus": lambda c: ops.softplus(c.X, beta=c("beta", 1.0)),
    "relu6": lambda c: ops.clip(c.X, min=0.0, max=c("threshold", 6.0)),
    "hard_sigmoid": lambda c: ops.hardsigmoid(c.X, slope=c("slope", 0.2), offset=c("offset", 0.5)),
    "clip": lambda c: ops.clip(c.X, min=c("min"), max=c("max")),
    "pow": lambda c: in_floats(lambda x: x ** c("factor", 1.0), c.X),
    "cast": lambda c: ops.cast(c.X, dtype=c.dtype("out_dtype")),
    "sum": lambda c: ops.add_n(c.inputs["X"]),
    "where": lambda c: ops.where(c.Condition, c.X, c.Y),
    "mean": lambda c: ops.mean(c.X),
    "logsumexp": lambda c: ops.logsumexp(
        c.X,
        axis=None if c("reduce_all", False) else c("axis") or None,
        keepdims=c("keepdim", False),
    ),
    "matmul_v2": lambda c: ops.matmul(
        c.X, c.Y, transpose_x=c("trans_x", False), transpose_y=c("trans_y", False)
    ),
    "bmm": lambda c: ops.matmul(c.X, c.Y),
    "sgd": lambda c: {"ParamOut": c.Param - reshape(c.LearningRate, ()) * c.Grad},
}


@rule("hard_swish")
def _hard_swish(c: Call) -> Array:
    usual = (c("threshold", 6), c("scale", 6), c("offset", 3)) == (6, 6, 3)
    supported(usual, "other constants than 6, 6 and 3")
    return ops.hardswish(c.X)


@rule("scale")
def _scale(c: Call) -> Array:
    attrs = {"scale": c("scale", 1.0), "bias": c("bias", 0.0)}
    return in_floats(ops.scale, c.X, bias_after_scale=c("bias_after_scale", True), **attrs)


@rule("cumsum")
def _cumsum(c: Call) -> Array:
    x, axis = (reshape(c.X, (c.X.size,)), 0) if c("flatten", False) else (c.X, c("axis", -1))
    return running_sum(x, axis, c("exclusive", False), c("reverse", False))


@rule("matmul")
def _matmul(c: Call) -> Array:
    flags = {"transpose_x": c("transpose_X", False), "transpose_y": c("transpose_Y", False)}
    y = ops.matmul(c.X, c.Y, **flags)
    return y if c("alpha", 1) == 1 else ops.scale(y, scale=c("alpha"))


@rule("mul")
def _mul(c: Call) -> Array:
    i, j = c("x_num_col_dims", 1), c("y_num_col_dims", 1)
    return reshape(as_matrix(c.X, i) @ as_matrix(c.Y, j), c.X.shape[:i] + c.Y.shape[j:])


@rule("top_k", "top_k_v2")
def _topk(c: Call) -> Any:
    results = ops.topk(c.X, k=c("k", 1), axis=c("axis", -1), largest=c("largest", True))
    return dict(zip(("Out", "Indices"), results))


@rule("argsort")
def _argsort(c: Call) -> Any:
    results = ops.sort(c.X, axis=c("axis", -1), descending=c("descending", False))
    return dict(zip(("Out", "Indices"), results))
