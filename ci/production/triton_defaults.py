"""Two correct Triton kernels with Triton's defaults: TF32 in `tl.dot`, and its fast `exp`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from opharness import Arithmetic
from opharness.devices.frameworks.quirks import Quirks
from opharness.devices.frameworks.spelling import needs
from opharness.devices.frameworks.torch_place import Torch
from opharness.devices.gpu import TF32_BITS

TILE = tl.constexpr(64)
BLOCK = tl.constexpr(1024)


@triton.jit
def load_tile(matrix, rows, columns, shape, strides):
    is_inside = (rows < shape[0])[:, None] & (columns < shape[1])[None, :]
    offsets = rows[:, None] * strides[0] + columns[None, :] * strides[1]
    return tl.load(matrix + offsets, mask=is_inside, other=0)


@triton.jit
def multiply_tiles(x, x_shape, x_strides, y, y_shape, y_strides, out):
    steps = tl.arange(0, TILE).to(tl.int64)
    rows, columns = tl.program_id(0) * TILE + steps, tl.program_id(1) * TILE + steps
    total = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, x_shape[1], TILE):
        left = load_tile(x, rows, first + steps, x_shape, x_strides)
        total = tl.dot(left, load_tile(y, first + steps, columns, y_shape, y_strides), total)
    is_inside = (rows < x_shape[0])[:, None] & (columns < y_shape[1])[None, :]
    tl.store(out + rows[:, None] * y_shape[1] + columns[None, :], total, mask=is_inside)


@triton.jit
def apply_gelu(x, out, size, approximate: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + index, mask=index < size).to(tl.float32)
    if approximate:
        gate = tl.sigmoid((8 / 3.141592653589793) ** 0.5 * value * (1 + 0.044715 * value * value))
    else:
        gate = (1 + tl.erf(value * 0.5**0.5)) / 2
    tl.store(out + index, value * gate, mask=index < size)


def matmul(x: Tensor, y: Tensor, transpose_x: bool, transpose_y: bool) -> Tensor:
    needs(x.ndim == y.ndim == 2 and x.numel() and y.numel(), "two matrices that are not empty")
    x, y = x.T if transpose_x else x, y.T if transpose_y else y
    out = x.new_empty(len(x), y.shape[1])
    grid = tuple(triton.cdiv(length, TILE.value) for length in out.shape)
    multiply_tiles[grid](x, tuple(x.shape), x.stride(), y, tuple(y.shape), y.stride(), out)
    return out


def gelu(x: Tensor, approximate: bool) -> Tensor:
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    apply_gelu[(triton.cdiv(x.numel(), BLOCK.value),)](x.contiguous(), out, x.numel(), approximate)
    return out


class Triton(Torch):
    name = "triton"
    quirks = Quirks()
    has_autograd = False

    def __init__(self, device: str = "cuda") -> None:
        super().__init__(device)
        self.table = {"matmul": matmul, "gelu": gelu}

    def read_arithmetic(self, op: str, dtype: str) -> Arithmetic:
        return Arithmetic(operand_bits=TF32_BITS if op == "matmul" else None)

    def versions(self) -> dict[str, str]:
        return super().versions() | {"triton": triton.__version__}
