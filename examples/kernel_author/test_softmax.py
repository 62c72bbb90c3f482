"""C kernels behind ctypes: find a bug, check the fix and its backward, then an op of one's own."""

import ctypes
import math
import subprocess
from pathlib import Path

import numpy as np
import pytest

import opharness

# The kernels take contiguous rows, and nothing else.
ROWS = {"attrs": {"axis": -1}, "where": lambda case: case.contiguous}


def build(folder, *flags):
    source, library = Path(__file__).with_name("softmax.c"), folder / "softmax.so"
    subprocess.run(
        ["cc", "-O2", "-shared", "-fPIC", *flags, source, "-o", library, "-lm"], check=True
    )
    return ctypes.CDLL(library)


def rows(x):
    return ctypes.c_long(math.prod(x.shape[:-1])), ctypes.c_long(x.shape[-1])


def softmax_of(library):
    def softmax(x, *, axis, out):  # naming `out` gets a poisoned, guarded buffer to fill
        library.softmax(x.ctypes, out.ctypes, *rows(x))

    return softmax


def test_the_tail_bug_is_found_and_shrunk(tmp_path):
    kernel = softmax_of(build(tmp_path, "-DTAIL_BUG"))
    with pytest.raises(opharness.CheckFailed, match="smallest failing case: x=5/"):
        opharness.check_kernel("softmax", kernel, **ROWS)


def test_the_fixed_kernel_and_its_backward(tmp_path):
    library = build(tmp_path)

    def softmax_grad(out_grad, x, *, axis, outputs, out):
        library.softmax_grad(out_grad.ctypes, outputs[0].ctypes, out[0].ctypes, *rows(x))

    opharness.check_kernel("softmax", softmax_of(library), **ROWS)
    opharness.check_kernel("softmax_grad", softmax_grad, **ROWS)


def test_a_fused_op_that_the_catalogue_lacks(tmp_path):
    library = build(tmp_path)

    @opharness.op
    def swiglu(x, gate):
        return x * gate / (1 + np.exp(-gate))

    def kernel(x, gate, *, out):
        library.swiglu(x.ctypes, gate.ctypes, out.ctypes, ctypes.c_long(x.size))

    opharness.check_kernel(swiglu, kernel, where=lambda case: case.contiguous)
