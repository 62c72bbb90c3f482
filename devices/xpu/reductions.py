"""Reductions and the softmax family: the reduced axes make up a row."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from opharness.devices.xpu.cores import Cores
from opharness.devices.xpu.patterns import Formula, Kernel, axes_last, copy, like, pointwise
from opharness.devices.xpu.tensor import Shape, Tensor
from opharness.dtypes import DTYPES, Array, DType

KERNELS: dict[str, Kernel] = {}


@dataclass(frozen=True)
class Rows:
    """A shape, seen as rows that each run over some of its axes."""

    order: Shape
    outer: Shape
    """The lengths of the other axes."""
    n: int
    """The elements in a row."""
    kept: Shape
    """The shape with each row as one element."""

    @classmethod
    def over(cls, shape: Shape, axis: Any) -> "Rows":
        every = range(len(shape))
        axes = sorted(every if axis is None else normalize_axis_tuple(axis, len(shape)))
        return cls(
            axes_last(len(shape), axes),
            tuple(shape[i] for i in every if i not in axes),
            math.prod(shape[i] for i in axes),
            tuple(1 if i in axes else shape[i] for i in every),
        )

    def load(self, cores: Cores, x: Tensor, fill: float = 0) -> Array:
        return cores.load(x.transpose(self.order), len(self.outer), fill)

    def store(self, cores: Cores, y: Tensor, tiles: Array) -> None:
        cores.store(y.transpose(self.order), tiles)


def neutral(dtype: DType, extreme: float) -> float:
    """The value of this dtype that is nearest to an infinity."""
    if dtype.kind not in "iu" or not math.isinf(extreme):
        return extreme
    return np.iinfo(dtype).max if extreme > 0 else np.iinfo(dtype).min


def reduction(
    name: str,
    forward: Formula,
    backward: Formula | None = None,
    fill: float = 0,
    *,
    exact: bool = False,
    dtype: DType | None = None,
) -> None:
    """`forward(cores, x, n)` and `backward(cores, g, x, n)` work on rows of length n."""

    def run(x: Tensor, axis: Any, keepdims: bool, **attrs: Any) -> Tensor:
        rows = Rows.over(x.shape, axis)
        y = x.device.empty(rows.outer, dtype or x.dtype)

        def program(cores: Cores) -> None:
            tiles = rows.load(cores, x, neutral(x.dtype, fill))
            cores.store(y, forward(cores, tiles, rows.n, **attrs), flush=rows.n > 1 and not exact)

        x.device.launch(program)
        return y.reshape(rows.kept) if keepdims else y

    def run_backward(g: Tensor, x: Tensor, axis: Any, keepdims: bool, **attrs: Any) -> Any:
        rows, dx = Rows.over(x.shape, axis), like(x)

        def program(cores: Cores) -> None:
            assert backward is not None
            upstream = cores.scalars(g.reshape(rows.outer))
            tiles = backward(cores, upstream, rows.load(cores, x, fill), rows.n, **attrs)
            rows.store(cores, dx, tiles)

        x.device.launch(program)
        return (dx,)

    KERNELS[name] = run
    if backward:
        KERNELS[f"{name}_grad"] = run_backward


def centred(cores: Cores, x: Array, n: int) -> tuple[Array, Array]:
    """Rows less their means, with zeros in the tail, and the means."""
    mean = cores.sum(x) / n
    return cores.mask(x - mean, n), mean


def shared_by_ties(cores: Cores, g: Array, x: Array, n: int, best: Array) -> Array:
    tied = cores.mask(x == best, n)
    return np.where(tied, g / cores.sum(tied.astype(np.float32)), 0)


def _first(cores: Cores, x: Array, best: Array) -> Array:
    """The first position of the best value. That is NaN if the row has one."""
    return cores.min(np.where((x == best) | (x != x), cores.positions(x), np.iinfo(np.int64).max))


def _variance(cores: Cores, x: Array, n: int, correction: float) -> Array:
    return cores.sum(np.square(centred(cores, x, n)[0])) / max(n - correction, 0)


def _logsumexp(cores: Cores, x: Array, n: int) -> Array:
    peak = np.nan_to_num(cores.max(x), posinf=0, neginf=0)
    return peak + np.log(cores.sum(np.exp(x - peak)))


def _softmax(cores: Cores, x: Array) -> Array:
    powers = np.exp(x - cores.max(x))
    return powers / cores.sum(powers)


def _log_softmax(cores: Cores, x: Array) -> Array:
    lowered = x - cores.max(x)
    return lowered - np.log(cores.sum(np.exp(lowered)))


reduction("sum", lambda cores, x, n: cores.sum(x))
reduction("mean", lambda cores, x, n: cores.sum(x) / n)
reduction(
    "var",
    _variance,
    lambda cores, g, x, n, correction: centred(cores, x, n)[0] * (2 * g / max(n - correction, 0)),
)
reduction("logsumexp", _logsumexp, lambda cores, g, x, n: g * _softmax(cores, x), -math.inf)


def _extreme(name: str, fill: float) -> None:
    def best(cores: Cores, x: Array, n: int = 0) -> Array:
        return getattr(cores, name)(x)

    def backward(cores: Cores, g: Array, x: Array, n: int) -> Array:
        return shared_by_ties(cores, g, x, n, best(cores, x))

    reduction(name, best, backward, fill, exact=True)
    reduction(
        f"arg{name}",
        lambda cores, x, n: _first(cores, x, best(cores, x)),
        fill=fill,
        dtype=DTYPES["int64"],
    )


_extreme("max", -math.inf)
_extreme("min", math.inf)


def sum_grad(g: Tensor, x: Tensor, axis: Any, keepdims: bool) -> tuple[Tensor]:
    return (copy(g.reshape(Rows.over(x.shape, axis).kept).broadcast_to(x.shape)),)


def mean_grad(g: Tensor, x: Tensor, axis: Any, keepdims: bool) -> tuple[Tensor]:
    n = Rows.over(x.shape, axis).n
    return sum_grad(pointwise(lambda g: g / n, g), x, axis, keepdims)


def along_axis(name: str, forward: Formula, backward: Formula) -> None:
    """`forward(cores, x)` and `backward(cores, g, y)` work on rows; y is their softmax."""

    def run(x: Tensor, axis: int) -> Tensor:
        rows, y = Rows.over(x.shape, axis), like(x)
        x.device.launch(
            lambda cores: rows.store(cores, y, forward(cores, rows.load(cores, x, -math.inf)))
        )
        return y

    def run_backward(g: Tensor, x: Tensor, axis: int) -> tuple[Tensor]:
        rows, dx = Rows.over(x.shape, axis), like(x)

        def program(cores: Cores) -> None:
            y = _softmax(cores, rows.load(cores, x, -math.inf))
            rows.store(cores, dx, backward(cores, rows.load(cores, g), y))

        x.device.launch(program)
        return (dx,)

    KERNELS.update({name: run, f"{name}_grad": run_backward})


along_axis("softmax", _softmax, lambda cores, g, y: (g - cores.sum(g * y)) * y)
along_axis("log_softmax", _log_softmax, lambda cores, g, y: g - cores.sum(g) * y)
KERNELS.update(sum_grad=sum_grad, mean_grad=mean_grad)
