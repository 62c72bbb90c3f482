"""The `cuda` place: every op through CuPy, and CUDA C kernels for softmax and two norms."""

from opharness.devices.cuda.place import Cuda

__all__ = ["Cuda"]
