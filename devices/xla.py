"""Compiling a program with XLA, through `jax.jit`."""

import os
from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np
from packaging.specifiers import SpecifierSet

from opharness import Case, KnownFailure, Program, Unsupported
from opharness.dtypes import DTYPES
from opharness.programs.graph import Node

Kernel = Callable[..., Any]
_SAME_NAME = (
    "add subtract multiply divide pow maximum minimum exp expm1 log log1p sqrt sin cos sinh cosh "
    "tanh floor sign isfinite equal less less_equal logical_and logical_or logical_not where "
    "remainder sum prod max cumsum flip"
)


def _slice(x: Any, axes: Any, starts: Any, ends: Any, steps: Any) -> Any:
    index = [slice(None)] * x.ndim
    for axis, *window in zip(axes, starts, ends, steps):
        index[axis] = slice(*window)
    return x[tuple(index)]


def _at(x: Any, index: Any, axis: int) -> Any:
    return x.at[(slice(None),) * (axis % x.ndim) + (index,)]


@cache
def lowerings() -> dict[str, Kernel]:
    """The JAX function of each primitive."""
    import jax
    import jax.numpy as jnp

    def matmul(x: Any, y: Any, transpose_x: bool, transpose_y: bool) -> Any:
        x = x.mT if transpose_x and x.ndim > 1 else x
        y = y.mT if transpose_y and y.ndim > 1 else y
        return jnp.matmul(x, y)

    def unfold(
        x: Any, kernel_size: Any, strides: Any, paddings: Any, dilations: Any, value: float = 0
    ) -> Any:
        x = jnp.pad(x, ((0, 0), (0, 0), *paddings), constant_values=value)
        axes, size = range(2, x.ndim), np.array(x.shape[2:])
        room = size - np.multiply(dilations, np.subtract(kernel_size, 1))
        starts = (np.multiply(tap, dilations) for tap in np.ndindex(kernel_size))
        return jnp.stack([_slice(x, axes, start, start + room, strides) for start in starts], 2)

    def fold(x: Any, size: Any, **window: Any) -> Any:
        image = jnp.zeros((*x.shape[:2], *size), x.dtype)
        return jax.vjp(lambda image: unfold(image, **window), image)[1](x)[0]

    def uniform(shape: Any, dtype: str, low: float, high: float, seed: int) -> Any:
        wide = "float64" if dtype == "float64" else "float32"
        return jax.random.uniform(jax.random.key(seed), shape, wide, low, high).astype(dtype)

    return {name: getattr(jnp, name) for name in _SAME_NAME.split()} | {
        "erf": jax.scipy.special.erf,
        "cast": lambda x, dtype: x.astype(DTYPES[dtype]),
        "reshape": lambda x, shape: x.reshape(shape),
        "transpose": lambda x, perm: jnp.transpose(x, perm),
        "expand": lambda x, shape: jnp.broadcast_to(x, shape),
        "concat": lambda xs, axis: jnp.concatenate(xs, axis),
        "slice": _slice,
        "gather": lambda x, index, axis: jnp.take(x, index, axis),
        "take_along_axis": lambda x, index, axis: jnp.take_along_axis(x, index, axis),
        "scatter": lambda x, index, updates, axis: _at(x, index, axis).set(updates),
        "scatter_add": lambda x, index, updates, axis: _at(x, index, axis).add(updates),
        "matmul": matmul,
        "unfold": unfold,
        "fold": fold,
        "uniform": uniform,
    }


def _second_tile(case: Case) -> bool:
    n, k = case.shapes["x"]
    return k == 3 and 2**15 < n < 2**17 / 3


def _large_with_nan(case: Case) -> bool:
    x = case.inputs["x"]
    return bool(x.size >= 4096 and np.isnan(x).any())


def list_known_failures() -> list[KnownFailure]:
    """The bugs of XLA's CPU back end that the check `compiled` meets, in the installed release."""
    try:
        installed = version("jaxlib")
    except PackageNotFoundError:
        return []
    entry = partial(KnownFailure, check="compiled", source="jax")
    entries = {
        ">=0.10.2,<0.12": entry(
            op="chain_matmul_square_sum", where=_second_tile, reason="wrong past row 32768"
        ),
        ">=0.10.2,<0.12.2": entry(
            op="max", where=_large_with_nan, reason="a large array loses NaN"
        ),
    }
    return [entries[releases] for releases in entries if installed in SpecifierSet(releases)]


def jitted(program: Program) -> Any:
    """The program as one jitted function of its feed. Call it with 64-bit types enabled."""
    try:
        import jax
    except ImportError:
        raise Unsupported("the compiled check needs JAX, the extra `jax`") from None
    table = lowerings()
    if lacking := {node.op.name for node in program.needed(program.outputs)} - table.keys():
        raise Unsupported(f"no XLA lowering for {', '.join(sorted(lacking))}")

    def step(node: Node, inputs: dict[str, Any]) -> dict[str, Any]:
        arrays = jax.tree.map(jax.numpy.asarray, list(inputs.values()))
        return node.op.named(table[node.op.name](*arrays, **node.attrs))

    return jax.jit(lambda feed: program.evaluate(feed, step))


def disable_preallocation() -> None:
    """Otherwise each process takes 75% of a GPU's memory. It is read when the back end starts."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def compile_with_xla(
    program: Program, platform: str = "cpu"
) -> Callable[[Mapping[str, Any]], list[Any]]:
    """The program as a function that runs on the first device of `platform`."""
    disable_preallocation()
    function = jitted(program)
    import jax

    def run(feed: Mapping[str, Any]) -> list[Any]:
        with jax.enable_x64(True), jax.default_device(jax.devices(platform)[0]):
            return [np.asarray(y) for y in function(dict(feed))]

    return run
