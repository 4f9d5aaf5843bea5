"""Opening and closing, properties and parameters."""

import ctypes
import os
import struct
from pathlib import Path

import pytest

from tensorferry.compat import cufile
from tensorferry.compat.cufile import BoolConfigParameter as Switch
from tensorferry.compat.cufile import SizeTConfigParameter as Size
from tensorferry.compat.cufile import StringConfigParameter as Text
from tests.storage.cufile.calls import READ, collect, register, status, submit
from tests.storage.faults import evict
from tests.support import BIG, assert_same, marked, pattern
from tests.support.resources import descriptors


def properties():
    memory = ctypes.create_string_buffer(b"\xee" * 57, 57)
    cufile.driver_get_properties(ctypes.addressof(memory))
    *fields, guard = struct.unpack("IIQQ8IB", memory)
    assert guard == 0xEE
    return fields


def test_opens_are_counted(descriptor):
    register(descriptor())
    cufile.driver_open()
    assert cufile.use_count() == 2
    cufile.driver_close()
    cufile.driver_close()
    with status(5001):
        cufile.driver_close()


def test_the_defaults_are_the_real_ones():
    assert cufile.get_parameter_size_t(Size.PROPERTIES_IO_BATCHSIZE) == 0
    cufile.driver_open()
    assert properties() == [0, 0, 4, 16384, 0, 2, 15, 131072, 1024, 4294967292, 128, 5]
    assert [cufile.get_parameter_size_t(number) for number in range(1, 5)] == [128, 8, 1024, 4]
    assert cufile.get_parameter_string(Text.LOGGING_LEVEL, 64) == "WARN"


def test_every_parameter_reads_back_until_the_driver_closes():
    text = ctypes.create_string_buffer(b"/var/log/x")
    for each in Size:
        cufile.set_parameter_size_t(each, 5000 + each)
    for each in Switch:
        cufile.set_parameter_bool(each, each % 2 == 1)
    for each in Text:
        cufile.set_parameter_string(each, ctypes.addressof(text))
    for _ in range(2):
        assert all(cufile.get_parameter_size_t(each) == 5000 + each for each in Size)
        assert all(cufile.get_parameter_bool(each) == (each % 2 == 1) for each in Switch)
        assert all(cufile.get_parameter_string(each, 11) == "/var/log/x" for each in Text)
        cufile.driver_open()
    cufile.driver_close()
    cufile.driver_close()
    assert cufile.get_parameter_size_t(Size.PROFILE_STATS) == 0


def test_the_getters_of_version_1_14_answer(monkeypatch):
    cufile.driver_open()
    assert cufile.get_parameter_bool(Switch.PROFILE_NVTX) is False
    for path in ("", "cufile.log"):
        monkeypatch.setenv("CUFILE_LOGFILE_PATH", path)
        assert cufile.get_parameter_string(Text.ENV_LOGFILE_PATH, 256) == path


def test_the_setters_show_in_the_properties():
    cufile.driver_set_max_direct_io_size(1024)
    cufile.driver_set_poll_mode(True, 8)
    cufile.driver_set_max_cache_size(2048)
    cufile.driver_set_max_pinned_mem_size(4096)
    cufile.driver_open()
    cufile.driver_set_max_direct_io_size(64)
    assert properties()[2:10] == [8, 1024, 0, 3, 15, 2048, 1024, 4096]


@pytest.mark.parametrize(
    ("code", "misuse"),
    [
        (5022, lambda: cufile.driver_get_properties(0)),
        (5022, lambda: cufile.driver_get_properties(4096)),
        (5022, lambda: cufile.driver_set_max_direct_io_size(3)),
        (5022, lambda: cufile.driver_set_poll_mode(True, 0)),
        (5022, lambda: cufile.get_parameter_size_t(99)),
        (5022, lambda: cufile.get_parameter_string(Text.ENV_LOGFILE_PATH, 64)),
        (5022, lambda: cufile.get_parameter_string(Text.LOGGING_LEVEL, 4)),
        (5022, lambda: cufile.set_parameter_string(Text.LOG_DIR, 0)),
        (5026, lambda: cufile.set_parameter_size_t(Size.PROFILE_STATS, 1)),
        (5026, lambda: cufile.set_parameter_bool(Switch.PROFILE_NVTX, True)),
    ],
)
def test_misuse(code, misuse):
    cufile.driver_open()
    with status(code):
        misuse()


def test_the_batch_size_limits_a_batch():
    cufile.set_parameter_size_t(Size.PROPERTIES_IO_BATCHSIZE, 200)
    assert cufile.batch_io_set_up(200)
    with status(5022):
        cufile.batch_io_set_up(201)


def read_in_a_batch(fd):
    dst, batch = marked(BIG), cufile.batch_io_set_up(1)
    submit(batch, (register(fd), READ, dst.ctypes.data, BIG, 0, 0))
    collect(batch, 1)
    assert_same(dst, pattern(BIG))


def count_of(name):
    lines = Path("/proc/self/io").read_text().splitlines()
    return int(dict(line.split(": ") for line in lines)[name])


@pytest.mark.parametrize(
    ("switch", "value", "rings"),
    [
        (Switch.PREFER_IO_URING, True, 1),
        (Switch.PREFER_IO_URING, False, 0),
        (Switch.PROPERTIES_POSIX_IO_MODE, True, 0),
    ],
)
def test_switches_choose_the_ring_or_threads(real_disk, path, descriptor, switch, value, rings):
    cufile.set_parameter_bool(switch, value)
    before = descriptors().count("anon_inode:[io_uring]")
    evict(path)
    read_in_a_batch(descriptor())
    assert descriptors().count("anon_inode:[io_uring]") - before == rings


@pytest.mark.parametrize(
    "limit",
    [
        lambda: cufile.set_parameter_size_t(Size.EXECUTION_MAX_IO_THREADS, 1),
        lambda: cufile.set_parameter_size_t(Size.EXECUTION_MAX_REQUEST_PARALLELISM, 1),
        lambda: cufile.set_parameter_size_t(Size.EXECUTION_MIN_IO_THRESHOLD_SIZE_KB, 8192),
        lambda: cufile.set_parameter_bool(Switch.EXECUTION_PARALLEL_IO, False),
    ],
)
def test_limits_keep_a_request_to_one_thread(descriptor, limit):
    limit()
    before = set(os.listdir("/proc/self/task"))
    read_in_a_batch(descriptor())
    assert len(set(os.listdir("/proc/self/task")) - before) == 1


def test_the_io_size_limits_each_system_call(descriptor):
    cufile.driver_set_max_direct_io_size(64)
    before = count_of("syscr")
    read_in_a_batch(descriptor())
    assert count_of("syscr") - before >= BIG // (64 << 10)


def test_forced_direct_io_passes_the_cache_by(real_disk, descriptor):
    cufile.set_parameter_bool(Switch.FORCE_ODIRECT_MODE, True)
    cufile.set_parameter_size_t(Size.EXECUTION_MAX_IO_QUEUE_DEPTH, 1)
    before = count_of("read_bytes")
    read_in_a_batch(descriptor())
    assert count_of("read_bytes") - before >= BIG


def test_a_forked_child_starts_with_a_closed_driver(spawn, path):
    def fork(site):
        dst, fd = marked(9), os.open(path, os.O_RDONLY)
        inherited = register(fd)
        if (pid := os.fork()) == 0:
            count = 0
            try:
                with status(5027):
                    cufile.read(inherited, dst.ctypes.data, 9, 0, 0)
                count = cufile.read(register(fd), dst.ctypes.data, 9, 0, 0)
            finally:
                os._exit(count)
        there = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return there, cufile.read(inherited, dst.ctypes.data, 9, 0, 0)

    assert spawn(fresh=True).call(fork) == (9, 9)
