"""What the places that run on a GPU share: when TF32 applies, and how many workers fit."""

import os

TF32_BITS = 11
"""The significant bits of a TF32 operand."""
_BYTES_PER_WORKER = 2 << 30


def is_matrix_product(op: str) -> bool:
    """Whether libraries run `op`, a forward or a backward kernel, on matrix units."""
    return op.startswith(("matmul", "linear", "conv", "attention"))


def is_tf32_available(capability_major: int = 8) -> bool:
    """Whether cuBLAS and cuDNN honour a request for TF32 on a card of this compute capability."""
    return capability_major >= 8 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def get_worker_limit(memory_bytes: int) -> int:
    """The number of processes that may use a card with `memory_bytes` of memory at once."""
    return min(max(memory_bytes // _BYTES_PER_WORKER, 1), 16)
