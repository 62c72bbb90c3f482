"""The simulated device by itself: memory, streams, tiles and arithmetic."""

import pickle

import ml_dtypes
import numpy as np
import pytest

from opharness.devices.xpu import (
    DeviceError,
    IllegalAddress,
    Leak,
    OutOfMemory,
    UseAfterFree,
    Xpu,
)
from opharness.place import active

MIB = 1 << 18  # in float32 elements


def floats(*values):
    return np.array(values, np.float32)


def run(xpu, op, *arrays, **attrs):
    kernel = xpu.find_kernel(op, arrays[0].dtype.name)
    return xpu.to_host(kernel(*map(xpu.to_device, arrays), **attrs))


def matmul(mode, x, y):
    return run(Xpu(matmul=mode), "matmul", x, y, transpose_x=False, transpose_y=False)


def copier(source, target):
    return lambda cores: cores.store(target, cores.load(source))


@pytest.mark.parametrize(
    "read", [np.asarray, np.exp, np.sum, bool, list, pickle.dumps, lambda t: np.ones(2) + t]
)
def test_the_host_cannot_read_a_tensor(read):
    with pytest.raises(TypeError):
        read(Xpu().to_device(floats(1, 2)))


def test_transfers_copy_and_take_only_device_tensors():
    xpu, array = Xpu(), floats(1, 2)
    tensor = xpu.to_device(array)
    array[0] = 9
    xpu.to_host(tensor)[1] = 9
    assert xpu.to_host(tensor).tolist() == [1, 2]
    with pytest.raises(TypeError, match="expected an xpu tensor"):
        xpu.to_host(array)
    with pytest.raises(IllegalAddress, match="another xpu"):
        Xpu().to_host(tensor)


def test_views_share_memory_and_stay_inside_it():
    xpu = Xpu()
    buffer = xpu.to_device(np.zeros(6, np.float32))
    view = xpu.view(buffer, (2, 2), (1, 3), 1)
    xpu.write(buffer, np.arange(6, dtype=np.float32))
    assert xpu.to_host(view).tolist() == [[1, 4], [2, 5]]
    for strides, offset in (((1, 3), 2), ((-1, 1), 0)):
        with pytest.raises(IllegalAddress):
            xpu.view(buffer, (2, 2), strides, offset)
    with pytest.raises(ValueError, match="copy"):
        view.reshape((4,))
    with pytest.raises(TypeError, match="gather"):
        buffer[[0, 1]]


@pytest.mark.parametrize(("mode", "found"), [("pooled", [5, 6]), ("direct", [np.nan, np.nan])])
def test_memory_is_dirty_on_reuse(mode, found):
    xpu = Xpu(allocator=mode)
    with active(xpu):
        xpu.to_host(xpu.to_device(floats(5, 6)))
        np.testing.assert_array_equal(xpu.to_host(xpu.empty((2,), np.float32)), found)


def test_the_allocator_mode_is_restored_after_a_failure():
    xpu = Xpu()
    with pytest.raises(ZeroDivisionError), active(xpu):
        with active(xpu):
            pass
        assert xpu.device.memory.mode == "direct"
        xpu.device.launch(lambda cores: 1 / 0)
    assert xpu.device.memory.mode == "pooled"


@pytest.mark.parametrize("mode", ["pooled", "direct"])
def test_memory_is_finite_and_comes_back(mode):
    xpu = Xpu(memory=2, allocator=mode)
    with active(xpu):
        held = [xpu.empty((MIB,), np.float32) for _ in range(2)]
        with pytest.raises(OutOfMemory, match="2097152 of 2097152 in use"):
            xpu.empty((1,), np.float32)
        xpu.device.launch(copier(*held))
        held.clear()
        assert xpu.device.memory.in_use == 2 << 20
        whole = xpu.empty((2 * MIB,), np.float32)
        assert xpu.device.memory.pooled == 0
        del whole
        assert xpu.device.memory.in_use == 0


def test_use_after_free_is_reported():
    device = Xpu().device
    scratch, y = device.malloc((4,), "float32"), device.empty((2,), "float32")
    device.launch(copier(scratch[2:], y))
    device.free(scratch)
    with pytest.raises(UseAfterFree, match="use after free"):
        device.synchronize()
    with pytest.raises(UseAfterFree, match="double free"):
        device.free(scratch)


def test_a_leak_is_reported_once_by_the_test_that_made_it():
    xpu = Xpu()
    xpu.device.malloc((64,), "float32")
    with pytest.raises(Leak, match="40 bytes in 1 blocks"), active(xpu):
        xpu.device.malloc((10,), "float32")
        xpu.device.free(xpu.device.malloc((7,), "float32"))
    with active(xpu):
        assert xpu.device.memory.in_use == 256


@pytest.mark.parametrize("producer_on_default", [True, False])
@pytest.mark.parametrize("wait", [True, False])
def test_a_missing_wait_gives_stale_data(wait, producer_on_default):
    device = Xpu().device
    new, middle, out = (device.upload(floats(value)) for value in (1, 2, 3))
    streams = [device.stream, device.new_stream()]
    producer, consumer = streams if producer_on_default else streams[::-1]
    device.launch(copier(new, middle), producer)
    if wait:
        consumer.wait(producer.record())
    device.launch(copier(middle, out), consumer)
    device.synchronize()
    assert device.read(out).tolist() == [1 if wait else 2]


def test_the_host_must_wait_for_a_side_stream():
    device = Xpu().device
    x, y, side = device.upload(floats(1)), device.upload(floats(2)), device.new_stream()
    device.launch(copier(x, y), side)
    event = side.record()
    assert device.read(y).tolist() == [2]
    assert not event.reached
    event.synchronize()
    assert event.reached
    assert device.read(y).tolist() == [1]


def test_a_write_does_not_overtake_a_launch():
    device = Xpu().device
    x, y = device.upload(floats(1)), device.empty((1,), "float32")
    device.launch(copier(x, y))
    device.write(x, floats(2))
    device.synchronize()
    assert (device.read(y).item(), device.read(x).item()) == (1, 2)


def test_an_error_surfaces_at_the_wait_and_drops_queued_work():
    device, ran = Xpu().device, []
    device.launch(lambda cores: 1 / 0)
    device.launch(lambda cores: ran.append("dropped"))
    with pytest.raises(ZeroDivisionError):
        device.synchronize()
    device.launch(lambda cores: ran.append("later"))
    device.synchronize()
    assert ran == ["later"]


@pytest.mark.parametrize(
    ("n", "tiles"), [(0, (1, 8)), (3, (1, 8)), (9, (1, 16)), (256, (1, 256)), (515, (3, 256))]
)
def test_rows_are_cut_into_tiles_with_masked_tails(n, tiles):
    device, seen = Xpu().device, []
    array = np.arange(2 * n, dtype=np.float16).reshape(2, n)
    x, wider = device.upload(array), device.upload(np.full((2, n + 1), 7, np.float16))

    def program(cores):
        seen.append(cores.load(x, 1, fill=-1))
        cores.store(wider[:, :n], seen[0])

    device.launch(program)
    np.testing.assert_array_equal(device.read(wider), np.c_[array, [7, 7]])
    assert (seen[0].shape, seen[0].dtype) == ((2, *tiles), np.float32)
    assert (seen[0].reshape(2, -1)[:, n:] == -1).all()


@pytest.mark.parametrize("n", [0, 5, 8, 11, 24])
def test_a_mask_may_end_in_any_tile(n):
    device = Xpu().device
    x = device.upload(np.ones(24, np.float32))
    device.launch(lambda cores: cores.store(x, cores.mask(cores.load(x), n, -1)), tile=8)
    assert device.read(x).tolist() == [1] * n + [-1] * (24 - n)


def test_a_program_cannot_read_back_to_the_host():
    device = Xpu().device
    x = device.upload(floats(1))
    device.launch(lambda cores: device.read(x))
    with pytest.raises(DeviceError, match="cannot wait"):
        device.synchronize()


def test_a_write_must_fit_its_tensor():
    xpu = Xpu()
    with pytest.raises(DeviceError, match="cannot write"):
        xpu.write(xpu.empty((2,), np.float32), floats(1))


def test_clip_has_no_gradient_when_its_bounds_cross():
    xpu = Xpu()
    g, x = xpu.to_device(floats(1, 1)), xpu.to_device(floats(0, 0.5))
    (dx,) = xpu.find_kernel("clip_grad", "float32")(g, x, min=0.5, max=0.0)
    assert xpu.to_host(dx).tolist() == [0, 0]


def test_local_memory_holds_only_a_few_tiles():
    device = Xpu().device
    x = device.empty((1000,), "float32")
    device.launch(lambda cores: [cores.load(x) for _ in range(8)])
    device.launch(lambda cores: [cores.load(x).shape for _ in range(9)])
    device.launch(lambda cores: [cores.load(x) for _ in range(9)], tile=128)
    device.synchronize()
    device.launch(lambda cores: [cores.load(x) for _ in range(9)])
    with pytest.raises(OutOfMemory, match="local memory"):
        device.synchronize()
    with pytest.raises(DeviceError, match="whole number of vectors"):
        device.launch(print, tile=12)


@pytest.mark.parametrize("index", [2, -3])
def test_an_index_out_of_range_is_reported(index):
    with pytest.raises(IllegalAddress, match="index"):
        run(Xpu(), "gather", floats(1, 2), np.array([index]), axis=0)


def test_there_is_no_float64():
    device = Xpu().device
    with pytest.raises(DeviceError, match="no float64"):
        device.upload(np.ones(2))
    x = device.upload(floats(1))
    device.launch(lambda cores: cores.store(x, cores.load(x) * np.float64(2)))
    with pytest.raises(DeviceError, match="no float64"):
        device.synchronize()


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_computed_subnormals_flush_and_moved_ones_stay(dtype):
    xpu, tiny = Xpu(generation=2), float(ml_dtypes.finfo(dtype).tiny)
    x = np.array([tiny, -tiny, 2 * tiny], dtype)
    halves = run(xpu, "multiply", x, np.array(0.5, dtype)).astype(np.float64)
    assert halves.tolist() == [0, 0, tiny]
    assert np.signbit(halves).tolist() == [False, True, False]
    for op in ("assign", "relu"):
        assert float(run(xpu, op, np.array(tiny / 2, dtype))) == tiny / 2


@pytest.mark.parametrize(
    ("mode", "given", "multiplied"),
    [
        ("int16", [32767, 0.5, 1.5, 2.5, -100.7], [32767, 0, 2, 2, -101]),
        ("int31", [2**30, 0.25, 0.75, 1001.25], [2**30, 0, 1, 1001]),
        ("tf32", [2049, 2051, 1 + 2**-12, 2**-100], [2048, 2052, 1, 2**-100]),
        ("float", [2**30, 0.25, 1 + 2**-23], [2**30, 0.25, 1 + 2**-23]),
    ],
)
def test_each_matmul_mode_rounds_its_factors(mode, given, multiplied):
    assert matmul(mode, floats(*given)[:, None], floats(1)).tolist() == multiplied


def test_one_infinity_ruins_only_an_integer_product():
    x = floats([1], [np.inf])
    assert np.isnan(matmul("int16", x, floats(2))).all()
    assert matmul("tf32", x, floats(2)).tolist() == [2, np.inf]
