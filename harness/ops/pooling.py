"""Pooling, channels second."""

import math
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from opharness import ops
from opharness.cases.draw import ANY_SIZE, Draw, Shape, Strategy, Tensor
from opharness.cases.invalid import bad_attr
from opharness.cases.shapes import NONFINITE
from opharness.declare import declare, require
from opharness.dtypes import FLOATS, Array
from opharness.ops.ties import Outputs, among_ties
from opharness.ops.windows import Window, draw_window, spelled_out


def _window(
    x: Array,
    kernel_size: Shape,
    strides: Shape,
    paddings: Any,
    ceil_mode: bool,
    dilations: Any = None,
) -> Window:
    """With `ceil_mode`, more padding lets one more window in, if that starts inside the input."""
    require(x.ndim == len(kernel_size) + 2, f"x must have rank {len(kernel_size) + 2}")
    window = Window(kernel_size, strides, paddings, dilations or (1,) * len(strides))
    require(
        all(max(p) < span for p, span in zip(paddings, window.spans)),
        "the padding must be smaller than the window",
    )
    window.room(x.shape[2:])  # the first window must fit, also with `ceil_mode`
    if not ceil_mode:
        return window
    grown = []
    for n, (before, after), stride, span in zip(x.shape[2:], paddings, strides, window.spans):
        last = math.ceil((n + before + after - span) / stride) * stride
        grown.append((before, after if last >= n + before else last + span - n - before))
    return replace(window, paddings=tuple(grown))


def _max_pool_reference(
    x: Array,
    *,
    kernel_size: Any,
    strides: Any = None,
    paddings: Any = 0,
    dilations: Any = 1,
    ceil_mode: bool = False,
) -> Array:
    """Padding never wins. `strides` defaults to `kernel_size`."""
    window = _window(x, kernel_size, strides, paddings, ceil_mode, dilations)
    lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
    return window.unfold(x, lowest).max(axis=2).astype(x.dtype)


def _max_pool(x: Array, **attrs: Any) -> Array:
    return ops.max(ops.unfold(x, value=-math.inf, **asdict(_window(x, **attrs))), axis=2)


def _rivals(x: Array, window: Window, tied: Array) -> Array:
    """A number for each element, the same for those that tie in a window or a chain of windows."""
    from scipy.sparse import coo_array, csgraph

    spots = window.unfold(np.arange(x.size, dtype=np.float64).reshape(x.shape), -1).astype(np.intp)
    tied = tied & (spots >= 0)
    last = np.broadcast_to((spots * tied).max(axis=2, keepdims=True), spots.shape)
    links = coo_array((tied[tied], (spots[tied], last[tied])), shape=(x.size, x.size))
    return csgraph.connected_components(links, directed=False)[1].reshape(x.shape)


def _any_tie(actual: Outputs, reference: Outputs, g: Array, x: Array, **attrs: Any) -> Outputs:
    window = _window(x, **attrs)
    columns = window.unfold(x, -np.inf)
    tied = columns == columns.max(axis=2, keepdims=True)
    offered = tied * g[:, :, None]
    low, high = (window.fold(side(offered, 0), x.shape[2:]) for side in (np.minimum, np.maximum))
    rivals = np.where(low < high, _rivals(x, window, tied), -1)
    return {"x_grad": among_ties(actual["x_grad"], reference["x_grad"], rivals, (low, high))}


def _counts(x: Array, window: Window, paddings: Any, exclusive: bool) -> Array:
    """The divisor of each window. What `ceil_mode` adds is never counted."""
    counted = np.pad(np.ones(x.shape[2:]), paddings, constant_values=float(not exclusive))
    overhang = tuple((0, grown[1] - given[1]) for grown, given in zip(window.paddings, paddings))
    return replace(window, paddings=overhang).unfold(counted[None, None]).sum(axis=2)


def _avg_pool_reference(
    x: Array,
    *,
    kernel_size: Any,
    strides: Any = None,
    paddings: Any = 0,
    ceil_mode: bool = False,
    exclusive: bool = True,
) -> Array:
    """With `exclusive`, padding is not counted. `strides` defaults to `kernel_size`."""
    window = _window(x, kernel_size, strides, paddings, ceil_mode)
    return window.unfold(x).sum(axis=2) / _counts(x, window, paddings, exclusive)


def _avg_pool(x: Array, exclusive: bool, **attrs: Any) -> Array:
    window = _window(x, **attrs)
    columns = ops.unfold(x, **asdict(window))
    return ops.sum(columns / _counts(x, window, attrs["paddings"], exclusive)[:, :, None], axis=2)


def _cases(rank: int, average: bool) -> Strategy:
    def build(d: Draw, batch: int, channels: int, positions: int) -> tuple[Tensor]:
        heavy = batch * channels * positions > 1000
        _, size = draw_window(d, rank, positions, heavy=heavy, dilated=not average, pooling=True)
        d.flag("ceil_mode")
        if average:
            d.attr("exclusive", (True, False))
        return (Tensor((batch, channels, *size), tuple(range(2, rank + 2))),)

    return Strategy(
        build,
        {"batch": 64, "channels": ANY_SIZE, "positions": ANY_SIZE},
        ("normal", "ints", "positive", "large", "spike")
        if average
        else ("normal", "ints", "negative", "constant", "spike"),
        NONFINITE if average else (*NONFINITE, "masked"),
        cost=lambda batch, channels, positions: 4 * rank**2 * batch * channels * positions,
        effort=400 if rank == 2 else 150,
        nonempty=("channels", "positions"),
    )


for _rank in (2, 3):
    _shared: dict[str, Any] = {
        "wrt": ("x",),
        "canonical": partial(spelled_out, rank=_rank),
        "invalid": (bad_attr("strides", (0,) * _rank), bad_attr("kernel_size", (99,) * _rank)),
    }
    declare(
        _cases(_rank, average=False),
        name=f"max_pool{_rank}d",
        decomposition=_max_pool,
        nearest_grad=_any_tie,
        exact=True,
        dtypes=(*FLOATS, "int8", "uint8"),
        **_shared,
    )(_max_pool_reference)
    declare(
        _cases(_rank, average=True), name=f"avg_pool{_rank}d", decomposition=_avg_pool, **_shared
    )(_avg_pool_reference)
