"""The `xpu` place: a simulated accelerator, and the API for writing its kernels."""

from opharness.devices.xpu.cores import LANES, LOCAL_BYTES, TILE, Cores
from opharness.devices.xpu.device import Device
from opharness.devices.xpu.memory import (
    DeviceError,
    IllegalAddress,
    Leak,
    OutOfMemory,
    UseAfterFree,
)
from opharness.devices.xpu.place import Xpu
from opharness.devices.xpu.streams import Event, Stream
from opharness.devices.xpu.tensor import Tensor

__all__ = [
    "LANES",
    "LOCAL_BYTES",
    "TILE",
    "Cores",
    "Device",
    "DeviceError",
    "Event",
    "IllegalAddress",
    "Leak",
    "OutOfMemory",
    "Stream",
    "Tensor",
    "UseAfterFree",
    "Xpu",
]
