"""The binding: what it refuses, its errors, the GIL, and its life beside other libraries."""

import subprocess
import sys
import threading
from importlib.util import find_spec

import numpy as np
import pytest

dnnl = pytest.importorskip("opharness.devices.onednn._binding")


def relu(shape=(4, 8), strides=(8, 1)):
    desc = dnnl.Desc(shape, dnnl.f32, strides)
    return dnnl.eltwise_forward(dnnl.forward_inference, dnnl.eltwise_relu, desc, desc, 0, 0)


def floats(n):
    return np.linspace(-1, 1, n, dtype=np.float32)


def test_a_primitive_runs_on_buffers():
    x, y = floats(32), floats(32)
    relu().execute({dnnl.ARG_SRC: x.tobytes(), dnnl.ARG_DST: y})
    np.testing.assert_array_equal(y, np.maximum(x, 0))


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"SRC": floats(31)}, "has 124 bytes, and needs 128"),
        ({"DST": floats(31)}, "has 124 bytes, and needs 128"),
        ({"SRC": floats(64)[::2]}, "not contiguous"),
        ({"SRC": floats(33).view(np.uint8)[1:]}, "misaligned"),
        ({"DST": bytes(128)}, "read-only"),
        ({"WEIGHTS": floats(32)}, "not one of its own"),
    ],
)
def test_a_bad_buffer_is_refused(changed, message):
    buffers = {"SRC": floats(32), "DST": floats(32)} | changed
    with pytest.raises(ValueError, match=message):
        relu().execute({getattr(dnnl, f"ARG_{name}"): x for name, x in buffers.items()})


def test_a_slice_needs_its_gaps_but_not_the_last_one():
    primitive = relu(strides=(10, 1))
    primitive.execute({dnnl.ARG_SRC: floats(38), dnnl.ARG_DST: floats(38)})
    with pytest.raises(ValueError, match="needs 152"):
        primitive.execute({dnnl.ARG_SRC: floats(37), dnnl.ARG_DST: floats(38)})


def test_a_blocked_layout_needs_its_padding():
    assert dnnl.Desc((2, 3, 5, 5), dnnl.f32, dnnl.aBcd8b).nbytes == 2 * 8 * 25 * 4


def test_scales_are_as_many_as_their_mask_says():
    desc, scales = dnnl.Desc((4, 8), dnnl.f32, (8, 1)), dnnl.ARG_ATTR_SCALES | dnnl.ARG_SRC
    primitive, y = dnnl.reorder(desc, desc, masks={scales: 0b10}), floats(32)
    primitive.execute({dnnl.ARG_SRC: np.ones(32, "f"), dnnl.ARG_DST: y, scales: floats(8)})
    np.testing.assert_array_equal(y, np.tile(floats(8), 4))
    with pytest.raises(ValueError, match="needs 32"):
        primitive.execute({dnnl.ARG_SRC: floats(32), dnnl.ARG_DST: y, scales: floats(7)})


def test_statuses_become_exceptions():
    matrix, whole = (dnnl.Desc((4, 8), dtype, (8, 1)) for dtype in (dnnl.f32, dnnl.s8))
    with pytest.raises(dnnl.Error, match="matmul: invalid_arguments"):
        dnnl.matmul(matrix, matrix, None, matrix)
    with pytest.raises(dnnl.Unimplemented, match="batch_normalization_forward"):
        dnnl.batch_normalization_forward(dnnl.forward_training, whole, whole, 1e-5, 0)
    with pytest.raises(dnnl.Error, match="invalid_arguments"):
        relu().execute({dnnl.ARG_SRC: floats(32)})
    with pytest.raises(dnnl.Error, match="strides"):
        dnnl.Desc((4, 8), dnnl.f32, (2, 1))


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda desc: dnnl.Desc((1,) * 13, dnnl.f32, (1,) * 13), ValueError),
        (lambda desc: dnnl.Desc((4, 8), dnnl.f32, (1,)), ValueError),
        (lambda desc: dnnl.Desc((4,), dnnl.f32, (-1,)), ValueError),
        (lambda desc: dnnl.reorder(desc), TypeError),
        (lambda desc: dnnl.reorder(desc, desc, desc), TypeError),
        (lambda desc: dnnl.reorder(desc, "desc"), RuntimeError),
        (lambda desc: dnnl.reorder(desc, None), dnnl.Error),
        (lambda desc: dnnl.reorder(desc, desc, threads=0), ValueError),
        (lambda desc: dnnl.sum(desc, [1], [desc, desc]), ValueError),
        (lambda desc: relu().execute({dnnl.ARG_SRC: [1.0]}), TypeError),
    ],
)
def test_a_malformed_call_raises(call, error):
    with pytest.raises(error):
        call(dnnl.Desc((4,), dnnl.f32, (1,)))


def test_the_gil_is_released_and_the_buffers_are_held():
    """With no switches of threads, this one only runs while the other is inside oneDNN."""
    x, y = bytearray(1 << 22), bytearray(1 << 22)
    primitive, seen = relu((1 << 20,), (1,)), threading.Event()

    def work():
        for _ in range(500):
            if not seen.is_set():
                primitive.execute({dnnl.ARG_SRC: x, dnnl.ARG_DST: y})

    worker, interval = threading.Thread(target=work), sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        worker.start()
        with pytest.raises(BufferError):
            y.append(0)
    finally:
        seen.set()
        worker.join()
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("library", ["paddle", "torch"])
def test_it_shares_a_process_with_another_onednn(library):
    if not find_spec(library):
        pytest.skip(f"needs {library}")
    script = f"""
import opharness, opharness.devices.onednn
place = opharness.devices.onednn.OneDnn()
import {library} as library
if is_torch := {library == "torch"}:
    library.set_num_threads(2)
opharness.check_kernel("tanh", place.find_kernel("tanh", "float32"), place=place, level="quick")
assert not is_torch or library.get_num_threads() == 2
assert (library.ones([3]) * 2).sum().item() == 6
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
