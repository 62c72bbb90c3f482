"""PyTorch's precision settings for matrix products, as an `Arithmetic`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from opharness import Arithmetic
from opharness.devices.gpu import TF32_BITS, is_matrix_product, is_tf32_available

_OPERAND_BITS = {"tf32": TF32_BITS, "bf16": 8}
_REDUCTION_FLAGS = {
    "float16": "allow_fp16_reduced_precision_reduction",
    "bfloat16": "allow_bf16_reduced_precision_reduction",
}


@dataclass(frozen=True)
class PrecisionSettings:
    """The settings of one device. They are read on each call, since a test may change them."""

    torch: Any
    device: Any

    def read_settings(self) -> dict[str, Any]:
        backends = self.torch.backends
        if self.device.type in ("cpu", "xpu"):
            names = ("matmul", "conv")
            return {f"float32 {n}": getattr(backends.mkldnn, n).fp32_precision for n in names}
        if self.device.type != "cuda":
            return {}
        matmul = backends.cuda.matmul
        has_tf32 = is_tf32_available(self.torch.cuda.get_device_capability(self.device)[0])
        flags = (*_REDUCTION_FLAGS.values(), "allow_fp16_accumulation")
        return {
            "float32 matmul": matmul.fp32_precision if has_tf32 else "ieee",
            "float32 conv": backends.cudnn.conv.fp32_precision if has_tf32 else "ieee",
            **{flag: getattr(matmul, flag) for flag in flags},
        }

    def get_arithmetic(self, op: str, dtype: str) -> Arithmetic:
        if dtype == "float64" or not is_matrix_product(op):
            return Arithmetic()
        settings = self.read_settings()
        # A convolution without a kernel of its own runs as a matmul.
        names = ("float32 matmul", "float32 conv") if "conv" in op else ("float32 matmul",)
        bits = [_OPERAND_BITS[mode] for n in names if (mode := settings.get(n)) in _OPERAND_BITS]
        has_16_bit_sums = op.startswith(("matmul", "linear")) and (
            settings.get(_REDUCTION_FLAGS.get(dtype, ""))
            or (dtype == "float16" and settings.get("allow_fp16_accumulation"))
        )
        return Arithmetic(
            accumulator=dtype if has_16_bit_sums else None, operand_bits=min(bits, default=None)
        )

    @contextmanager
    def disable_defaults(self) -> Iterator[None]:
        """Turn off what is on by default on CUDA: TF32 in cuDNN, and 16-bit partial sums."""
        with ExitStack() as restore:
            if self.device.type == "cuda":
                cudnn, matmul = self.torch.backends.cudnn, self.torch.backends.cuda.matmul
                if cudnn.conv.fp32_precision == "tf32":
                    # Reading `allow_tf32` raises unless it agrees with both per-op settings.
                    restore.callback(setattr, cudnn.rnn, "fp32_precision", cudnn.rnn.fp32_precision)
                    restore.callback(setattr, cudnn, "allow_tf32", True)
                    cudnn.allow_tf32 = False
                for flag in _REDUCTION_FLAGS.values():
                    if getattr(matmul, flag):
                        restore.callback(setattr, matmul, flag, True)
                        setattr(matmul, flag, False)
            yield
