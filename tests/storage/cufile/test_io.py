"""Handles, buffers, and the blocking reads and writes."""

import os

import numpy as np
import pytest

from tensorferry.compat import cufile
from tests.storage.cufile.calls import register, status
from tests.support import BIG, MARK, MiB, assert_marked, assert_same, marked, pattern


@pytest.mark.parametrize(
    ("size", "offset", "count"),
    [(4096, 0, 4096), (3 * MiB + 1, 4097, 3 * MiB + 1), (99, BIG - 7, 7), (9, BIG, 0), (0, 5, 0)],
)
def test_a_read_needs_no_alignment_and_stops_at_the_end(any_handle, size, offset, count):
    dst = marked(size + 6)
    assert cufile.read(any_handle, dst.ctypes.data, size, offset, 3) == count
    assert_same(dst[3 : 3 + count], pattern(BIG)[offset:][:count])
    assert_marked(dst[:3])
    assert_marked(dst[3 + count :])


@pytest.mark.parametrize("flags", [0, os.O_DIRECT | os.O_NOATIME])
def test_a_write_only_file_grows_to_the_exact_byte(path, descriptor, flags):
    src, handle = pattern(20_000, 1), register(descriptor(os.O_WRONLY | flags))
    assert cufile.write(handle, src.ctypes.data, 19_999, BIG - 5, 1) == 19_999
    assert path.read_bytes() == pattern(BIG - 5).tobytes() + src[1:].tobytes()


@pytest.mark.slow
def test_sizes_and_offsets_beyond_31_bits(handle):
    nbytes, offset, tail = (1 << 31) + 9, (1 << 32) + 1, pattern(99, 1)
    assert cufile.write(handle, tail.ctypes.data, 99, offset + nbytes - 99, 0) == 99
    dst = np.empty(nbytes + 1, np.uint8)
    assert cufile.read(handle, dst.ctypes.data, nbytes + 1, offset, 0) == nbytes
    assert_same(dst[-100:-1], tail)
    assert not dst[:-100].any()


def test_what_cannot_be_registered(descriptor, tmp_path):
    for target in (tmp_path, "/dev/null"):
        with status(5018):
            register(descriptor(os.O_RDONLY, target))
    for flag in (os.O_APPEND, os.O_NONBLOCK, os.O_NOFOLLOW):
        with status(5019):
            register(descriptor(os.O_RDWR | flag))
    for kind in (0, 2, 3):
        with status(5008):
            register(descriptor(), kind)
    for fd in (-1, 1 << 20):
        with status(5022):
            register(fd)
    with status(5022):
        cufile.handle_register(4096)
    assert cufile.use_count() == 0


def test_a_descriptor_is_registered_once(descriptor):
    fd = descriptor()
    first = register(fd)
    with status(5028):
        register(fd)
    assert register(os.dup2(fd, descriptor())) != first
    cufile.handle_deregister(first)
    assert register(fd) != first


def test_a_stale_handle_is_recognised(descriptor):
    dst = marked(9)
    deregistered, outlived = register(descriptor()), register(descriptor())
    cufile.handle_deregister(deregistered)
    cufile.handle_deregister(deregistered)
    cufile.driver_close()
    register(descriptor())
    for stale in (deregistered, outlived, 0, -1, dst.ctypes.data):
        with status(5027):
            cufile.read(stale, dst.ctypes.data, 9, 0, 0)
    assert_marked(dst)


def test_a_descriptor_that_now_names_another_file_is_refused(descriptor, tmp_path):
    fd, dst = descriptor(), marked(9)
    handle = register(fd)
    os.dup2(descriptor(os.O_RDWR | os.O_CREAT, tmp_path / "other"), fd)
    with status(5022):
        cufile.write(handle, dst.ctypes.data, 9, 0, 0)
    assert cufile.read(register(fd), dst.ctypes.data, 9, 0, 0) == 0


def test_bad_io_moves_nothing(any_handle, descriptor, path):
    buffer = marked(100)
    base = buffer.ctypes.data
    for call, wrong_mode in [(cufile.read, os.O_WRONLY), (cufile.write, os.O_RDONLY)]:
        for bad in [(0, 9, 0, 0), (8, 9, 0, 0), (base, 9, -1, 0), (base, 9, 0, -1)]:
            with status(5022):
                call(any_handle, *bad)
        with status(5022):
            call(any_handle, base, 2**64 - 1, 0, 0)
        with status(5019):
            call(register(descriptor(wrong_mode)), base, 9, 0, 0)
        with pytest.raises(OverflowError):
            call(any_handle, base, -1, 0, 0)
    assert_marked(buffer)
    assert path.read_bytes() == pattern(BIG).tobytes()


def test_a_registered_buffer_bounds_io(handle):
    buffer = marked(100)
    base = buffer.ctypes.data
    cufile.buf_register(base, 50, 0)
    cufile.buf_register(base + 10, 50, 0)
    with status(5017):
        cufile.read(handle, base, 50, 0, 1)
    assert cufile.read(handle, base, 49, 0, 1) == 49 and buffer[50] == MARK
    cufile.buf_deregister(base)
    assert cufile.read(handle, base, 100, 0, 0) == 100


def test_misuse_of_buffers():
    buffer = marked(100)
    base = buffer.ctypes.data
    with status(5006):
        cufile.buf_deregister(base)
    cufile.buf_register(base, 100, 0)
    for code, arguments in [
        (5022, (0, 9, 0)),
        (5022, (base + 1, 0, 0)),
        (5023, (base, 9, 0)),
        (5045, (base + 1, 9, 999)),
    ]:
        with status(code):
            cufile.buf_register(*arguments)
    for code, address in [(5022, 0), (5024, base + 1)]:
        with status(code):
            cufile.buf_deregister(address)
