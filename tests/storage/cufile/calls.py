"""The drop-in's pointer-passing calls, made convenient. Children import this."""

import contextlib
import ctypes

import numpy as np

from tensorferry.compat import cufile

READ, WRITE = cufile.Opcode.READ, cufile.Opcode.WRITE


@contextlib.contextmanager
def status(code):
    __tracebackhide__ = True
    try:
        yield
    except cufile.cuFileError as error:
        assert error.status == code, error
    else:
        raise AssertionError(f"no cuFileError {code} was raised")


def register(fd, kind=cufile.FileHandleType.OPAQUE_FD):
    descr = cufile.Descr()
    descr.type, descr.handle.fd = kind, fd
    return cufile.handle_register(descr.ptr)


def submit(batch, *entries):
    """Each is a handle, an opcode, a base, a size and both offsets. Cookies count from 0."""
    params = cufile.IOParams(len(entries))
    for i, (handle, opcode, base, size, file_offset, buffer_offset) in enumerate(entries):
        params[i].mode, params[i].cookie = cufile.BatchMode.BATCH, i
        params[i].fh, params[i].opcode = handle, opcode
        params[i].u.batch.dev_ptr_base, params[i].u.batch.size_ = base, size
        params[i].u.batch.file_offset, params[i].u.batch.dev_ptr_offset = file_offset, buffer_offset
    cufile.batch_io_submit(batch, len(entries), params.ptr, 0)


def collect(batch, least, room=None, timespec=None):
    """The cookie, status and signed result of each event, by cookie."""
    count = ctypes.c_uint(least if room is None else room)
    events, limit = cufile.IOEvents(count.value + 1), np.array(timespec or [0], np.int64)
    timeout = limit.ctypes.data if timespec else 0
    cufile.batch_io_get_status(batch, least, ctypes.addressof(count), events.ptr, timeout)
    columns = events["cookie"], events["status"], events["ret"].astype(np.int64)
    return sorted(list(zip(*(each.tolist() for each in columns), strict=True))[: count.value])


def queue(call, handle, base, size, file_offset=0, buffer_offset=0, stream=1):
    """Returns the four cells, which must be kept."""
    cells = np.array([size, file_offset, buffer_offset, -1], np.int64)
    call(handle, base, *(cells.ctypes.data + 8 * i for i in range(4)), stream)
    return cells
