import os

import pytest

from tensorferry.compat import cufile
from tests.storage.cufile.calls import queue, register, status
from tests.support import BIG, assert_marked, assert_same, marked, pattern


def test_operations_run_in_order(any_handle):
    sources, dst = [pattern(9000, seed) for seed in range(20)], marked(20 * 9000)
    cells = []
    for i, src in enumerate(sources):
        cells.append(queue(cufile.write_async, any_handle, src.ctypes.data, 9000, 5))
        cells.append(queue(cufile.read_async, any_handle, dst.ctypes.data, 9000, 5, 9000 * i))
    cufile.stream_synchronize(1)
    assert [each[3] for each in cells] == [9000] * 40
    assert dst.tobytes() == b"".join(sources)


@pytest.mark.parametrize(
    ("flags", "size", "file_offset", "buffer_offset"),
    [(0, 20, 200, 2), (1, 20, 200, 1), (2, 20, 100, 2), (4, 30, 200, 2), (15, 30, 100, 1)],
)
def test_numbers_are_read_when_it_runs_unless_they_are_fixed(
    handle, flags, size, file_offset, buffer_offset, stall
):
    stuck, dst = stall(4096), marked(40)
    cufile.stream_register(1, flags)
    first = queue(cufile.read_async, handle, stuck.address, 4096)
    cells = queue(cufile.read_async, handle, dst.ctypes.data, 30, 100, 1)
    cells[:3] = 20, 200, 2
    stuck.release()
    cufile.stream_synchronize(1)
    cufile.stream_deregister(1)
    assert (first[3], cells[3]) == (4096, size)
    assert_same(dst[buffer_offset:][:size], pattern(BIG)[file_offset:][:size])
    assert_marked(dst[buffer_offset + size :])


def test_one_stream_does_not_wait_for_another(handle, stall):
    stuck, dst = stall(4096), marked(9)
    blocked = queue(cufile.read_async, handle, stuck.address, 4096, stream=0)
    free = queue(cufile.read_async, handle, dst.ctypes.data, 9, BIG - 2, stream=2)
    cufile.stream_synchronize(2)
    assert (blocked[3], free[3]) == (-1, 2)
    stuck.release()
    cufile.driver_close()
    assert blocked[3] == 4096


def test_a_failure_lands_in_the_cell_and_the_stream_goes_on(handle):
    dst = marked(9)
    cufile.buf_register(dst.ctypes.data, 9, 0)
    requests = [(9, -1), (10, 0), (9, 0)]
    cells = [queue(cufile.read_async, handle, dst.ctypes.data, *each) for each in requests]
    cufile.stream_synchronize(1)
    assert [each[3] for each in cells] == [-5022, -5017, 9]


def test_misuse(handle, descriptor):
    dst = marked(32)
    base = dst.ctypes.data
    for code, misuse in [
        (5027, lambda: queue(cufile.read_async, 0, base, 9)),
        (5019, lambda: queue(cufile.write_async, register(descriptor(os.O_RDONLY)), base, 9)),
        (5022, lambda: queue(cufile.read_async, handle, 0, 9)),
        (5022, lambda: cufile.read_async(handle, base, 0, base, base, base, 1)),
        (5022, lambda: cufile.read_async(handle, base, base, base, base, 0, 1)),
        (5022, lambda: cufile.stream_register(1, 16)),
        (5022, lambda: cufile.stream_deregister(1)),
    ]:
        with status(code):
            misuse()


def test_the_interpreter_exits_with_work_queued(spawn, path):
    def leave(site):
        site.dst, handle = marked(BIG), register(os.open(path, os.O_RDONLY))
        site.cells = [
            queue(cufile.read_async, handle, site.dst.ctypes.data, BIG) for _ in range(99)
        ]

    child = spawn(fresh=True)
    child.call(leave)
    assert (child.exit(), child.stderr()) == (0, "")
