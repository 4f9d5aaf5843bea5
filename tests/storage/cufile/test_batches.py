import ctypes
import errno
import os
import threading
import time

import pytest

from tensorferry.compat import cufile
from tests.storage.cufile.calls import READ, WRITE, collect, register, status, submit
from tests.support import BIG, MARK, MiB, assert_marked, assert_same, marked, pattern, settle

COMPLETE = cufile.Status.COMPLETE


@pytest.fixture
def batch():
    return cufile.batch_io_set_up(4)


def test_a_full_batch_is_written_and_read_back(any_handle):
    batch, size = cufile.batch_io_set_up(128), 5000
    src, dst = pattern(128 * size, 1), marked(128 * size)
    for opcode, buffer in [(WRITE, src), (READ, dst)]:
        places = [(size * (37 * i % 128), size * i) for i in range(128)]
        submit(batch, *((any_handle, opcode, buffer.ctypes.data, size, *at) for at in places))
        events = collect(batch, 100) + collect(batch, 28, 128)
        assert sorted(events) == [(i, COMPLETE, size) for i in range(128)]
    assert_same(dst, src)
    assert collect(batch, 1) == []  # With nothing outstanding it does not wait.


def test_each_entry_has_its_own_outcome(any_handle, batch):
    dst = marked(99)
    ranges = [(dst.ctypes.data, 99, BIG - 7), (dst.ctypes.data, 9, BIG), (dst.ctypes.data, 0, 0)]
    submit(batch, *((any_handle, READ, *each, 0) for each in [*ranges, (4096, 4096, 0)]))
    failed = (3, cufile.Status.FAILED, -errno.EFAULT)
    assert collect(batch, 4) == [(0, COMPLETE, 7), (1, COMPLETE, 0), (2, COMPLETE, 0), failed]


def test_submit_returns_at_once_and_a_timeout_expires(handle, batch, stall):
    stuck = stall(4096)
    submit(batch, (handle, READ, stuck.address, 4096, 0, 0))
    assert collect(batch, 0, 4) == []
    started = time.monotonic()
    assert collect(batch, 1, timespec=(0, 80_000_000)) == []
    assert time.monotonic() - started >= 0.08
    threading.Timer(0.05, stuck.release).start()
    assert collect(batch, 1, timespec=(5000, -77)) == [(0, COMPLETE, 4096)]
    assert_same(stuck.array, pattern(4096))


@pytest.mark.parametrize("ending", ["cancel", "destroy", "deregister", "close"])
def test_an_ended_entry_never_touches_its_buffer_again(any_handle, batch, path, ending, stall):
    os.truncate(path, 64 * MiB)
    stuck = stall(64 * MiB)
    submit(batch, (any_handle, READ, stuck.address, 64 * MiB, 0, 0))
    stuck.wait_until_hit()
    threading.Timer(0.2, stuck.release).start()
    {
        "cancel": lambda: cufile.batch_io_cancel(batch),
        "destroy": lambda: cufile.batch_io_destroy(batch),
        "deregister": lambda: cufile.handle_deregister(any_handle),
        "close": cufile.driver_close,
    }[ending]()
    stuck.array[::4096] = MARK
    settle()
    assert_marked(stuck.array[::4096])
    if ending == "cancel":
        assert collect(batch, 1) == []
        submit(batch, *[(any_handle, READ, stuck.address, 0, 0, 0)] * 4)
    elif ending == "deregister":
        assert collect(batch, 1) == [(0, cufile.Status.CANCELED, -errno.ECANCELED)]


def test_slots_are_free_once_their_events_are_collected(handle, batch):
    dst = marked(9)
    entry = handle, READ, dst.ctypes.data, 9, 0, 0
    submit(batch, entry, entry, entry)
    submit(batch, entry)
    with status(5037):
        submit(batch, entry)
    assert len(collect(batch, 1)) == 1
    submit(batch, entry)
    assert len(collect(batch, 4)) == 4


def test_one_bad_entry_keeps_all_from_starting(handle, batch, descriptor):
    dst = marked(9)
    base, read_only = dst.ctypes.data, register(descriptor(os.O_RDONLY))
    cufile.buf_register(base, 9, 0)
    for code, bad in [
        (5027, (0, READ, base, 9, 0, 0)),
        (5022, (handle, 7, base, 9, 0, 0)),
        (5022, (handle, READ, 0, 9, 0, 0)),
        (5022, (handle, READ, base, 9, -1, 0)),
        (5022, (handle, READ, base, 1, 0, -1)),
        (5022, (handle, READ, base + 1, 2**63, 0, 0)),
        (5017, (handle, READ, base, 9, 0, 1)),
        (5019, (read_only, WRITE, base, 9, 0, 0)),
    ]:
        with status(code):
            submit(batch, (handle, READ, base, 9, 0, 0), bad)
    assert collect(batch, 1) == []
    assert_marked(dst)


def test_events_that_cannot_be_stored_are_kept(handle, batch):
    dst, count = marked(9), ctypes.c_uint(1)
    submit(batch, (handle, READ, dst.ctypes.data, 9, 0, 0))
    for nr, events in [(0, dst.ctypes.data), (ctypes.addressof(count), 4096)]:
        with status(5022):
            cufile.batch_io_get_status(batch, 1, nr, events, 0)
    assert collect(batch, 1) == [(0, COMPLETE, 9)]


def test_misuse(batch):
    params = cufile.IOParams(5)
    for code, misuse in [
        (5022, lambda: cufile.batch_io_set_up(0)),
        (5022, lambda: cufile.batch_io_set_up(129)),
        (5040, lambda: cufile.batch_io_submit(batch, 0, params.ptr, 0)),
        (5040, lambda: cufile.batch_io_submit(batch, 5, params.ptr, 0)),
        (5022, lambda: cufile.batch_io_submit(batch, 1, 0, 0)),
        (5022, lambda: collect(batch, 2, 1)),
        (5022, lambda: collect(batch, 5)),
    ]:
        with status(code):
            misuse()
    cufile.batch_io_destroy(batch)
    for stale in (batch, 0):
        for use in (submit, cufile.batch_io_cancel, cufile.batch_io_destroy):
            with status(5047):
                use(stale)
        with status(5047):
            collect(stale, 1)
