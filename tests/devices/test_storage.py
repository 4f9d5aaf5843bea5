"""Device memory in files, checkpoints and the drop-ins that work by address."""

import ctypes
import os
import struct

import ml_dtypes
import numpy as np
import pytest

import tensorferry as ferry
from tensorferry.compat import cufile
from tensorferry.compat.yr import TransferEngine
from tests.devices.files import contents, exercise
from tests.support import BIG, SMALL, MiB, assert_same, marked, pattern
from tests.support.device_arrays import Array


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_bytes(pattern(2 * BIG).tobytes())
    return tmp_path / "data"


@pytest.mark.parametrize("direct", [False, None, True])
def test_a_file_moves_device_memory(here, path, direct):
    try:
        here.engine.open_file(path, direct=direct).close()
    except ferry.UnavailableError as error:
        pytest.skip(str(error))
    transport, _ = exercise(here, path, direct)
    assert direct is None or transport.startswith("cached") != direct


def test_a_failed_copy_fails_a_files_transfer(here, path, double):
    name = {"cuda": "cuMemcpyHtoDAsync_v2", "npu": "aclrtMemcpyAsync"}[double.kind]
    dst = here.blank(BIG)
    with here.engine.open_file(path) as file:
        with double.failing(name, 700, 1), pytest.raises(ferry.UnavailableError, match=name):
            file.read(dst)
        here.expect(file.read(dst), pattern(BIG))


def test_checkpoints_load_to_and_save_from_a_device(here, kind, tmp_path):
    values = {
        "weight": pattern(4 * MiB).view(ml_dtypes.bfloat16).reshape(1024, -1),
        "bias": np.arange(7, dtype=np.float32),
        "nothing": np.empty((0, 3), np.int8),
    }
    on_device = {name: here.array(array) for name, array in values.items()}
    ferry.save(on_device | {"turned": on_device["weight"].T}, tmp_path / "model.safetensors")
    values["turned"] = values["weight"].T
    loaded = ferry.load(tmp_path, "numpy", device=f"{kind}:0")
    assert {array.device for array in loaded.values()} == {f"{kind}:0"}
    into = {name: Array.empty(kind, array.shape, array.dtype) for name, array in values.items()}
    for tensors in (ferry.load(tmp_path, "numpy"), loaded, ferry.load(tmp_path, into=into)):
        for name, array in values.items():
            assert_same(tensors[name], array)


@pytest.fixture
def handle(path):
    description = cufile.Descr()
    description.type = 1
    description.handle.fd = fd = os.open(path, os.O_RDWR)
    handle = cufile.handle_register(description.ptr)
    yield handle
    cufile.driver_close()
    os.close(fd)


def test_cufile_takes_device_addresses(here, handle, path):
    buffer = here.blank(BIG)
    cufile.buf_register(buffer.address, BIG, 0)
    assert cufile.read(handle, buffer.address, BIG - 9, 3, 9) == BIG - 9
    here.expect(buffer, np.concatenate([marked(9), pattern(BIG - 6)[3:]]))
    assert cufile.write(handle, buffer.address, 9, 0, 0) == 9
    assert_same(contents(path)[:9], marked(9))

    entries = np.frombuffer(
        b"".join(
            struct.pack("8xqqqQqi4xq", buffer.address, 4096 * (i + 1), 100 * i, size, handle, 0, i)
            for i, size in enumerate([100, 100])
        ),
        np.uint8,
    )
    batch, events, count = cufile.batch_io_set_up(2), cufile.IOEvents(2), ctypes.c_uint(2)
    cufile.batch_io_submit(batch, 2, entries.ctypes.data, 0)
    cufile.batch_io_get_status(batch, 2, ctypes.addressof(count), events.ptr, 0)
    assert list(events.ret) == [100, 100]
    here.expect(buffer[:200], pattern(BIG)[4096:12288].reshape(2, -1)[:, :100].ravel())


def test_cufile_keeps_its_place_in_a_devices_stream(driver, handle, path):
    with driver.on(0):
        stream = driver.new_stream()
    src = Array.of(driver.kind, pattern(BIG, seed=1), stream=stream)
    cells = (ctypes.c_int64 * 4)(BIG, 0, 0, 0)
    cufile.write_async(
        handle, src.address, *(ctypes.addressof(cells) + 8 * i for i in range(4)), stream
    )
    src.store_later(0, stream)
    with driver.on(0):
        driver.synchronize(stream)
    assert cells[3] == BIG
    assert_same(contents(path)[:BIG], pattern(BIG, seed=1))


@pytest.fixture
def queue_io(handle, driver):
    """Queues an operation on a stream, and returns its size, two offsets and result."""
    with driver.on(0):
        stream = driver.new_stream()

    def queue(verb, array, size, file_offset=0):
        cells = (ctypes.c_int64 * 4)(size, file_offset, 0, -1)
        addresses = (ctypes.addressof(cells) + 8 * i for i in range(4))
        verb(handle, array.address, *addresses, stream)
        return cells

    queue.stream = stream
    # The first operation loads the kernels, which waits for the device.
    first = queue(cufile.read_async, scratch := Array.empty(driver.kind, 1, "u1"), 1)
    cufile.stream_synchronize(stream)
    assert (first[3], np.asarray(scratch)[0]) == (1, pattern(1)[0])
    return queue


@pytest.mark.parametrize("kind", ["cuda"])
def test_cufile_returns_before_a_devices_stream_gets_to_it(here, queue_io, double, path):
    nbytes = 33 * MiB + 5
    src = Array.of("cuda", pattern(nbytes, seed=1), stream=queue_io.stream)
    dst, copied = here.blank(nbytes + 9), here.blank(nbytes)
    here.expect(copied, marked(nbytes))
    with double.holding(queue_io.stream):
        written = queue_io(cufile.write_async, src, nbytes, 3)
        read = queue_io(cufile.read_async, dst, nbytes + 9, 3)
        with double.on(0):
            double.copy_later(copied.address, dst.address, nbytes, queue_io.stream)
        assert (written[3], read[3]) == (-1, -1)
    cufile.stream_synchronize(queue_io.stream)
    assert (written[3], read[3]) == (nbytes, nbytes)
    with double.on(0):
        double.synchronize(queue_io.stream)
    assert_same(contents(path)[3:], pattern(nbytes, seed=1))
    here.expect(copied, pattern(nbytes, seed=1))
    here.expect(dst[nbytes:], marked(9))


@pytest.mark.parametrize("kind", ["cuda"])
@pytest.mark.parametrize(
    ("late", "result"),
    [
        ((50, 7, 11), 50),
        ((101, 0, 0), -cufile.OpError.INVALID_VALUE),
        ((100, -1, 0), -cufile.OpError.INVALID_VALUE),
        ((100, 0, SMALL - 99), -cufile.OpError.INVALID_MAPPING_RANGE),
    ],
)
def test_cufile_reads_its_numbers_when_the_stream_gets_there(here, queue_io, double, late, result):
    dst, expected = here.blank(SMALL), marked(SMALL)
    here.expect(dst, expected)
    with double.holding(queue_io.stream):
        cells = queue_io(cufile.read_async, dst, 100)
        cells[:3] = late
    cufile.stream_synchronize(queue_io.stream)
    assert cells[3] == result
    if result > 0:
        expected[11:61] = pattern(57)[7:]
    here.expect(dst, expected)


def test_transfer_engine_takes_device_addresses(here, owner, kind):
    def serve(site):
        site.yr, site.served = TransferEngine(), site.filled(BIG)
        assert site.yr.initialize("127.0.0.1:0", "ascend", f"{site.case.name}:0").is_ok()
        assert site.yr.register_memory(site.served.address, BIG).is_ok()
        return f"127.0.0.1:{site.yr.get_rpc_port()}", site.served.address

    target, start = owner.call(serve)
    reader, one, other, host = TransferEngine(), here.blank(BIG), here.blank(SMALL), marked(SMALL)
    assert reader.initialize("127.0.0.1:0", "ascend", f"{kind}:0").is_ok()
    assert reader.transfer_sync_read(target, one.address, start, BIG).is_ok()
    here.expect(one, pattern(BIG))
    places = [other.address, host.ctypes.data, one.address]
    result = reader.batch_transfer_sync_read(
        target, places, [start + 1, start + 2, start + 3], [SMALL] * 3
    )
    assert result.is_ok(), result.to_string()
    for skip, buffer in enumerate([other, host, one[:SMALL]], 1):
        assert_same(buffer, pattern(SMALL + skip)[skip:])
    assert reader.finalize().is_ok()
