"""Normalisations: the elements that share their statistics make up a row."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opharness.devices.xpu.cores import FLOAT32, Cores
from opharness.devices.xpu.patterns import Kernel, like, pointwise
from opharness.devices.xpu.reductions import Rows, centred
from opharness.devices.xpu.tensor import Tensor
from opharness.dtypes import Array

Reduce = Callable[[Tensor], Tensor]
Pair = tuple[Tensor, Tensor]


def _trailing(x: Tensor, begin: int) -> Rows:
    return Rows.over(x.shape, range(begin % x.ndim, x.ndim))


def _standardised(
    cores: Cores, x: Array, n: int, epsilon: float, centre: bool
) -> tuple[Array, Array]:
    x = centred(cores, x, n)[0] if centre else x
    rstd = 1 / np.sqrt(cores.sum(x * x) / n + epsilon)
    return x * rstd, rstd


def layer_norm(
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    begin_norm_axis: int,
    centre: bool = True,
) -> Tensor:
    rows, y = _trailing(x, begin_norm_axis), like(x)

    def program(cores: Cores) -> None:
        tiles, _ = _standardised(cores, rows.load(cores, x), rows.n, epsilon, centre)
        if scale is not None:
            tiles *= cores.load(scale)
        if bias is not None:
            tiles += cores.load(bias)
        rows.store(cores, y, tiles)

    x.device.launch(program)
    return y


def layer_norm_grad(
    g: Tensor,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    begin_norm_axis: int,
    centre: bool = True,
) -> tuple[Tensor | None, ...]:
    rows, dx = _trailing(x, begin_norm_axis), like(x)
    dscale, dbias = (None if p is None else like(p) for p in (scale, bias))

    def program(cores: Cores) -> None:
        def over_rows(tiles: Array) -> Array:
            return cores.sum(tiles, tuple(range(len(rows.outer)))).reshape(tiles.shape[-2:])

        xhat, rstd = _standardised(cores, rows.load(cores, x), rows.n, epsilon, centre)
        dy = rows.load(cores, g)
        if dbias is not None:
            cores.store(dbias, over_rows(dy), flush=g.size > rows.n)
        if scale is not None and dscale is not None:
            cores.store(dscale, over_rows(dy * xhat))
            dy *= cores.load(scale)
        along = xhat * (cores.sum(dy * xhat) / rows.n)
        dy = centred(cores, dy, rows.n)[0] if centre else dy
        rows.store(cores, dx, (dy - along) * rstd)

    x.device.launch(program)
    return dx, dscale, dbias


def _channels(x: Tensor, data_layout: str) -> Rows:
    channel = {"NCHW": 1, "NHWC": x.ndim - 1}[data_layout]
    return Rows.over(x.shape, [axis for axis in range(x.ndim) if axis != channel])


def _over_ranks(rows: Rows, x: Tensor, terms: Callable[[Cores], Array], reduce: Reduce) -> Tensor:
    """Each channel's average of some terms, over the shards of all ranks."""
    sums = x.device.empty(rows.outer, FLOAT32)
    x.device.launch(lambda cores: cores.store(sums, cores.sum(terms(cores))))
    total = reduce(sums)
    count = reduce(x.device.upload(np.full(1, rows.n, FLOAT32)))
    return pointwise(np.divide, total, count)


def _from_mean(cores: Cores, rows: Rows, x: Tensor, mean: Tensor) -> Array:
    return cores.mask(rows.load(cores, x) - cores.scalars(mean), rows.n)


def _statistics_of_ranks(rows: Rows, x: Tensor, reduce: Reduce) -> Pair:
    mean = _over_ranks(rows, x, lambda cores: rows.load(cores, x), reduce)
    return mean, _over_ranks(rows, x, lambda cores: _from_mean(cores, rows, x, mean) ** 2, reduce)


def _deviations(cores: Cores, rows: Rows, x: Tensor, known: Pair | None) -> tuple[Array, ...]:
    """Each channel less its mean, with zeros in the tail; the mean; and the variance."""
    if known:
        return _from_mean(cores, rows, x, known[0]), *map(cores.scalars, known)
    tiles, mean = centred(cores, rows.load(cores, x), rows.n)
    return tiles, mean, cores.sum(tiles * tiles) / rows.n


def _frozen(attrs: dict[str, Any]) -> bool:
    """Whether the running statistics are used, and left as they are."""
    return bool(attrs.get("is_test") or attrs.get("use_global_stats"))


def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    all_reduce: Reduce | None = None,
    **attrs: Any,
) -> tuple[Tensor, ...]:
    rows, frozen, momentum = _channels(x, attrs["data_layout"]), _frozen(attrs), attrs["momentum"]
    known = (mean, variance) if frozen else None
    if all_reduce:
        known = _statistics_of_ranks(rows, x, all_reduce)
    y, mean_out, variance_out, saved_mean, saved_rstd = map(like, (x, mean, mean, mean, mean))

    def program(cores: Cores) -> None:
        tiles, centre, spread = _deviations(cores, rows, x, known)
        rstd = 1 / np.sqrt(spread + attrs["epsilon"])
        tiles = tiles * rstd * cores.scalars(scale) + cores.scalars(bias)
        rows.store(cores, y, np.maximum(tiles, 0) if attrs.get("fuse_with_relu") else tiles)
        for out, old, new in ((mean_out, mean, centre), (variance_out, variance, spread)):
            running = new if frozen else cores.scalars(old) * momentum + new * (1 - momentum)
            cores.store(out, running, flush=not frozen)
        cores.store(saved_mean, centre, flush=not frozen)
        cores.store(saved_rstd, rstd)

    x.device.launch(program)
    return y, mean_out, variance_out, saved_mean, saved_rstd


def batch_norm_grad(
    g: Tensor,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    all_reduce: Reduce | None = None,
    **attrs: Any,
) -> tuple[Tensor, ...]:
    """With several ranks, the gradients of scale and bias are those of this rank's shard."""
    rows, frozen = _channels(x, attrs["data_layout"]), _frozen(attrs)
    known = (mean, variance) if frozen else None
    if all_reduce:
        centre, _ = known = _statistics_of_ranks(rows, x, all_reduce)
        level = _over_ranks(rows, x, lambda cores: rows.load(cores, g), all_reduce)
        covariance = _over_ranks(
            rows, x, lambda c: rows.load(c, g) * _from_mean(c, rows, x, centre), all_reduce
        )
    dx, dscale, dbias = like(x), like(scale), like(bias)

    def program(cores: Cores) -> None:
        tiles, _, spread = _deviations(cores, rows, x, known)
        rstd, gain = 1 / np.sqrt(spread + attrs["epsilon"]), cores.scalars(scale)
        xhat, dy = tiles * rstd, rows.load(cores, g)
        if attrs.get("fuse_with_relu"):
            dy = np.where(xhat * gain + cores.scalars(bias) > 0, dy, 0)
        total, moment = cores.sum(dy), cores.sum(dy * xhat)
        cores.store(dbias, total, flush=rows.n > 1)
        cores.store(dscale, moment)
        if all_reduce:
            dy = dy - cores.scalars(level) - xhat * (cores.scalars(covariance) * rstd)
        elif not frozen:
            dy = dy - total / rows.n - xhat * (moment / rows.n)
        rows.store(cores, dx, dy * (gain * rstd))

    x.device.launch(program)
    return dx, dscale, dbias


KERNELS: dict[str, Kernel] = {
    "layer_norm": layer_norm,
    "layer_norm_grad": layer_norm_grad,
    "rms_norm": lambda x, scale, **attrs: layer_norm(x, scale, None, **attrs, centre=False),
    "rms_norm_grad": lambda g, x, scale, **attrs: layer_norm_grad(
        g, x, scale, None, **attrs, centre=False
    )[:2],
    "batch_norm": batch_norm,
    "batch_norm_grad": batch_norm_grad,
    "sync_batch_norm": batch_norm,
    "sync_batch_norm_grad": batch_norm_grad,
}
