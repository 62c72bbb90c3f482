"""PyTorch's fused attention kernels, one back end at a time, as a place."""

from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from opharness.devices.frameworks.quirks import Quirks
from opharness.devices.frameworks.torch_place import Torch

BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


class Sdpa(Torch):
    name = "sdpa"
    quirks = Quirks()
    refusal = r"No available kernel|No viable backend|No execution plan"

    def __init__(self, device: str = "cuda", backend: str = "flash") -> None:
        super().__init__(device)
        attention = self.table["attention"]

        def run_attention(*inputs: Any, **attrs: Any) -> Tensor:
            with sdpa_kernel(BACKENDS[backend]):
                return attention(*inputs, **attrs)

        self.table = {"attention": run_attention}
