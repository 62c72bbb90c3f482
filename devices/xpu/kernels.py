"""The built-in kernels, by op name. They use only the API that a user's kernel can."""

from opharness.devices.xpu import elementwise, movement, norms, products, reductions, windows
from opharness.devices.xpu.patterns import Kernel

KERNELS: dict[str, Kernel] = {
    name: kernel
    for family in (elementwise, movement, norms, products, reductions, windows)
    for name, kernel in family.KERNELS.items()
}
