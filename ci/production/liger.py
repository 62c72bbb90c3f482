"""Liger's Triton kernels, forward and backward, as a place."""

from importlib.metadata import version
from typing import Any

import torch.distributed.tensor  # noqa: F401 - Liger uses it without importing it
from liger_kernel import ops
from liger_kernel.transformers.functional import liger_cross_entropy
from torch import Tensor

from opharness.devices.frameworks.quirks import Quirk, Quirks, values
from opharness.devices.frameworks.spelling import needs
from opharness.devices.frameworks.torch_place import Torch

MAX_ROW_LENGTH = 65536
BUGS = (
    Quirk(
        "cross_entropy",
        "label smoothing sums the logits without subtracting their maximum, which cancels",
        lambda c: c.attrs["label_smoothing"] and abs(values(c, "logits")) > 16,
        devices=("cpu", "cuda"),
    ),
)


def require_rows(x: Tensor, axis: int) -> None:
    needs(x.ndim >= 2 and x.numel() and axis % x.ndim == x.ndim - 1, "rows along the last axis")
    needs(x.shape[-1] <= MAX_ROW_LENGTH, f"rows of at most {MAX_ROW_LENGTH} elements")


def softmax(x: Tensor, axis: int) -> Any:
    require_rows(x, axis)
    return ops.LigerSoftmaxFunction.apply(x)


def rms_norm(x: Tensor, scale: Any, epsilon: float, begin_norm_axis: int) -> Any:
    require_rows(x, begin_norm_axis)
    offset, casting_mode, overwrites_upstream = 0.0, "llama", False
    return ops.LigerRMSNormFunction.apply(
        x, scale, epsilon, offset, casting_mode, overwrites_upstream
    )


def layer_norm(x: Tensor, scale: Any, bias: Any, epsilon: float, begin_norm_axis: int) -> Any:
    require_rows(x, begin_norm_axis)
    needs(scale is not None and bias is not None, "a scale and a bias")
    return ops.LigerLayerNormFunction.apply(x, scale, bias, epsilon)


def group_norm(
    x: Tensor, scale: Any, bias: Any, groups: int, epsilon: float, data_layout: str
) -> Any:
    needs(x.ndim >= 3 and x.numel() and data_layout == "NCHW", "images with channels first")
    needs(scale is not None and bias is not None, "a scale and a bias")
    return ops.LigerGroupNormFunction.apply(x, scale, bias, x.shape[1], groups, epsilon)


def cross_entropy(logits: Tensor, label: Tensor, weight: Any, axis: int, **attrs: Any) -> Any:
    needs(logits.ndim == 2 and logits.numel() and axis % 2 == 1, "a matrix of logits, by rows")
    return liger_cross_entropy(logits, label, weight, **attrs).to(logits.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Any:
    """Liger stores the gradients in the inputs, so it gets copies."""
    require_rows(gate, -1)
    return ops.LigerSiLUMulFunction.apply(gate.clone(), up.clone())


class Liger(Torch):
    name = "liger"
    quirks = Quirks(BUGS)
    refusal = r"InterpreterError: .{0,120}"  # on the CPU: Triton's interpreter lacks libdevice

    def __init__(self, device: str = "cuda") -> None:
        super().__init__(device)
        kernels = (softmax, rms_norm, layer_norm, group_norm, cross_entropy, swiglu)
        self.table = {kernel.__name__: kernel for kernel in kernels}

    def versions(self) -> dict[str, str]:
        return super().versions() | {name: version(name) for name in ("triton", "liger-kernel")}
