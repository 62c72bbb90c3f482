"""Detecting PyTorch's CPU fallback, through which a back end runs the ops that it lacks."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from opharness import Unsupported


class FallbackMonitor:
    """`at::native::cpu_fallback` fetches its operands with `aten::_to_cpu`, which this counts."""

    def __init__(self, device_type: str) -> None:
        self.device_type, self.call_count = device_type, 0
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings(action="ignore"):  # the back end may have one of its own
            dispatch_key = torch._C._dispatch_key_for_device(device_type)
            self._library.impl("_to_cpu", self._copy_to_cpu, dispatch_key)

    def _copy_to_cpu(self, tensors: list[Any]) -> list[Any]:
        self.call_count += 1
        return [tensor.cpu() for tensor in tensors]

    @contextmanager
    def decline_fallback(self) -> Iterator[None]:
        initial_count = self.call_count
        yield
        if self.call_count > initial_count:
            raise Unsupported(f"{self.device_type} has no kernel: PyTorch's CPU fallback ran")


get_monitor = cache(FallbackMonitor)
