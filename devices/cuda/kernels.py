"""The host side of the CUDA C kernels. They get float32 or float64, as array kernels do."""

import math
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from opharness.devices.array_kernels.norms import Reduce
from opharness.devices.array_kernels.table import Array, Kernel, Xp, check
from opharness.devices.cuda.launch import launch


def _dense(like: Array, *arrays: Array) -> list[Array]:
    """CUDA C sees only a pointer, so neither strides nor dtypes may differ."""
    return [x.astype(like.dtype, order="C", copy=False) for x in arrays]


def _softmax(xp: Xp, name: str, inputs: tuple[Array, ...], axis: int) -> Array:
    x = inputs[-1]
    check(inputs[0].shape == x.shape, "the gradient has the wrong shape")
    length, *rest = x.shape[normalize_axis_index(axis, x.ndim) :]
    out, lanes = xp.empty(x.shape, x.dtype), x.size // max(length, 1)
    arguments = (*_dense(x, *inputs), out, lanes, length, math.prod(rest))
    launch(xp, f"softmax.{name}", x.dtype, lanes, length, *arguments)
    return out


def _rows(xp: Xp, x: Array, scale: Array, bias: Array, begin: int) -> tuple[Any, ...]:
    """x, scale and bias as the kernels take them, and the numbers of rows and columns."""
    shape = x.shape[normalize_axis_index(begin, x.ndim) :]
    scale = xp.ones(shape, x.dtype) if scale is None else scale
    bias = xp.zeros(shape, x.dtype) if bias is None else bias
    check(scale.shape == bias.shape == shape, "scale or bias has the wrong shape")
    return *_dense(x, x, scale, bias), math.prod(x.shape[:begin]), math.prod(shape)


def layer_norm(
    xp: Xp, x: Array, scale: Array, bias: Array, epsilon: float, begin_norm_axis: int
) -> Array:
    *inputs, rows, columns = _rows(xp, x, scale, bias, begin_norm_axis)
    y = xp.empty(x.shape, x.dtype)
    arguments = (*inputs, y, rows, columns, float(epsilon))
    launch(xp, "layer_norm.forward", x.dtype, rows, columns, *arguments)
    return y


def layer_norm_grad(
    xp: Xp, g: Array, x: Array, scale: Array, bias: Array, epsilon: float, begin_norm_axis: int
) -> tuple[Array, ...]:
    check(g.shape == x.shape, "the gradient has the wrong shape")
    x, factor, _, rows, columns = _rows(xp, x, scale, bias, begin_norm_axis)
    (g,) = _dense(x, g)
    shapes = (x.shape, rows, rows, factor.shape, factor.shape)
    dx, mean, rstd, dscale, dbias = (xp.empty(shape, x.dtype) for shape in shapes)
    arguments: tuple[Any, ...] = (g, x, factor, dx, mean, rstd, rows, columns, float(epsilon))
    launch(xp, "layer_norm.input_grad", x.dtype, rows, columns, *arguments)
    if scale is not None or bias is not None:
        arguments = (g, x, mean, rstd, dscale, dbias, rows, columns)
        launch(xp, "layer_norm.parameter_grads", x.dtype, columns, rows, *arguments)
    return dx, None if scale is None else dscale, None if bias is None else dbias


class _Batch:
    """One call of batch norm: its inputs, and the statistics that it normalises with."""

    def __init__(
        self,
        xp: Xp,
        inputs: tuple[Array, ...],
        epsilon: float,
        data_layout: str,
        is_test: bool = False,
        use_global_stats: bool = False,
        fuse_with_relu: bool = False,
        all_reduce: Reduce | None = None,
    ) -> None:
        x, scale, bias, self.mean, self.variance = _dense(inputs[0], *inputs)
        check(data_layout in ("NCHW", "NHWC"), "unknown data_layout")
        axis = 1 if data_layout == "NCHW" else x.ndim - 1
        self.channels, self.inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
        check(all(p.shape == (self.channels,) for p in inputs[1:]), "not one value per channel")
        self.length = math.prod(x.shape[:axis]) * self.inner
        self.xp, self.x, self.all_reduce = xp, x, all_reduce
        self.given = bool(is_test or use_global_stats)
        if not self.given:
            self.mean = self._moment(xp.zeros(self.channels, x.dtype), squared=False)
            self.variance = self._moment(self.mean, squared=True)
        self.rstd = 1 / xp.sqrt(self.variance + epsilon)
        self.parameters = (self.mean, self.rstd, scale, bias, bool(fuse_with_relu))

    def run(self, name: str, *arguments: Any) -> None:
        shape = (self.channels, self.length, self.inner)
        launch(self.xp, f"batch_norm.{name}", self.x.dtype, *shape[:2], *arguments, *shape)

    def averaged(self, sums: Array) -> Array:
        """This rank's sum for each channel, as the mean over the batches of all ranks."""
        if self.all_reduce is None:
            return sums / self.length
        count = self.xp.full(1, self.length, sums.dtype)
        totals = self.all_reduce(self.xp.concatenate([sums, count]))
        return totals[:-1] / totals[-1]

    def _moment(self, centre: Array, squared: bool) -> Array:
        sums = self.xp.empty(self.channels, self.x.dtype)
        self.run("deviations", self.x, centre, sums, squared)
        return self.averaged(sums)


def batch_norm(xp: Xp, *inputs: Array, momentum: float, **attrs: Any) -> tuple[Array, ...]:
    batch = _Batch(xp, inputs, **attrs)
    y = xp.empty(batch.x.shape, batch.x.dtype)
    batch.run("forward", batch.x, y, *batch.parameters)
    running = (
        old if batch.given else old * momentum + new * (1 - momentum)
        for old, new in zip(inputs[3:], (batch.mean, batch.variance))
    )
    return y, *running, batch.mean, batch.rstd


def batch_norm_grad(
    xp: Xp, g: Array, *inputs: Array, momentum: float, **attrs: Any
) -> tuple[Array, ...]:
    batch = _Batch(xp, inputs, **attrs)
    g, x = _dense(batch.x, g, batch.x)
    check(g.shape == x.shape, "the gradient has the wrong shape")
    dx, *sums = (xp.empty(shape, x.dtype) for shape in (x.shape, batch.channels, batch.channels))
    batch.run("parameter_grads", g, x, *sums, *batch.parameters)
    means = sums if batch.given else map(batch.averaged, sums)
    batch.run("input_grad", g, x, dx, *means, batch.given, *batch.parameters)
    return dx, *sums


KERNELS: dict[str, Kernel] = {
    "softmax": lambda xp, x, axis: _softmax(xp, "forward", (x,), axis),
    "softmax_grad": lambda xp, g, x, axis: _softmax(xp, "backward", (g, x), axis),
    "layer_norm": layer_norm,
    "layer_norm_grad": layer_norm_grad,
    "batch_norm": batch_norm,
    "batch_norm_grad": batch_norm_grad,
    "sync_batch_norm": batch_norm,
    "sync_batch_norm_grad": batch_norm_grad,
}
