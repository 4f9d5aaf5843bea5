"""Streams: reads and writes that run in the background, one after another."""

import atexit
import contextlib
import logging
import os
import struct
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorferry import _native
from tensorferry._buffers import at_address, on_stream
from tensorferry._engine.exiting import at_child_exit
from tensorferry._errors import FerryError
from tensorferry.compat.cufile._arguments import (
    INT64,
    SIZE,
    read_bytes,
    read_cell,
    signed,
    unsigned_int,
    write_bytes,
)
from tensorferry.compat.cufile._enums import OpError
from tensorferry.compat.cufile._errors import cuFileError, invalid, translated
from tensorferry.compat.cufile._files import move, on_device
from tensorferry.compat.cufile._state import driver

_log = logging.getLogger("tensorferry.cufile")

_FIXED_BUFFER_OFFSET, _FIXED_FILE_OFFSET, _FIXED_SIZE, _PAGE_ALIGNED = 1, 2, 4, 8
_ALL_FLAGS = _FIXED_BUFFER_OFFSET | _FIXED_FILE_OFFSET | _FIXED_SIZE | _PAGE_ALIGNED


@dataclass(frozen=True)
class _DeviceWork:
    """Holds the place in a queue of an operation that the device's stream runs."""

    mark: _native.Pending

    def __call__(self) -> None:
        try:
            self.mark.wait(None)
        except FerryError:
            _log.exception("a device's stream failed")


class _Queues:
    """A stream has a queue and a thread only while it has work."""

    def __init__(self) -> None:
        self.start_anew()

    def start_anew(self) -> None:
        self._lock = threading.Lock()
        self._queues: dict[int, deque[Callable[[], None]]] = {}

    def add(self, stream: int, operation: Callable[[], None]) -> None:
        with self._lock:
            queue = self._queues.get(stream, deque())
            queue.append(operation)
            if stream not in self._queues:
                name = "cufile-stream"
                threading.Thread(None, self._work, name, (stream, queue), daemon=True).start()
                self._queues[stream] = queue
                at_child_exit(_stop)

    def wait(self, stream: int | None = None) -> None:
        """For what has been queued so far, on one stream or on all."""
        with self._lock:
            marks = {key: threading.Event() for key in self._queues if stream in (None, key)}
            for key, mark in marks.items():
                self._queues[key].append(mark.set)
        for mark in marks.values():
            mark.wait()

    def wait_for_host_work(self, stream: int) -> None:
        """A device's stream knows nothing of the operations on host memory that are queued here."""
        with self._lock:
            queued = list(self._queues.get(stream, ()))
        if not all(isinstance(operation, _DeviceWork) for operation in queued):
            self.wait(stream)

    def _work(self, stream: int, queue: deque[Callable[[], None]]) -> None:
        while True:
            queue[0]()
            with self._lock:
                queue.popleft()
                if not queue:
                    self._queues.pop(stream, None)
                    return


_queues = _Queues()
os.register_at_fork(after_in_child=_queues.start_anew)


@atexit.register
def _stop() -> None:
    """The queued writes are finished before their files close."""
    _queues.wait()
    driver.release()


def stream_register(stream: int, flags: int) -> None:
    """Optional. The flags 1, 2 and 4 fix the buffer offset, file offset and size at submission."""
    if unsigned_int(flags) & ~_ALL_FLAGS:
        raise invalid(f"{flags} are not known flags of a stream")
    driver.stream_flags[signed(stream)] = flags


def stream_deregister(stream: int) -> None:
    if driver.stream_flags.pop(signed(stream), None) is None:
        raise invalid(f"the stream {stream:#x} is not registered")


def stream_synchronize(stream: int) -> None:
    """Wait for all that has been queued on a stream. The original has no such function."""
    _queues.wait(signed(stream))


def synchronize_all() -> None:
    _queues.wait()


def read_async(
    fh: int,
    buf_ptr_base: int,
    size_p: int,
    file_offset_p: int,
    buf_ptr_offset_p: int,
    bytes_read_p: int,
    stream: int,
) -> None:
    """Queue a read. The four cells must outlive it, and the last gets a count or an error."""
    _queue(False, fh, buf_ptr_base, size_p, file_offset_p, buf_ptr_offset_p, bytes_read_p, stream)


def write_async(
    fh: int,
    buf_ptr_base: int,
    size_p: int,
    file_offset_p: int,
    buf_ptr_offset_p: int,
    bytes_written_p: int,
    stream: int,
) -> None:
    """Queue a write. The four cells must outlive it, and the last gets a count or an error."""
    _queue(True, fh, buf_ptr_base, size_p, file_offset_p, buf_ptr_offset_p, bytes_written_p, stream)


def _queue(
    writes: bool,
    fh: int,
    base: int,
    size_p: int,
    file_offset_p: int,
    buffer_offset_p: int,
    result_p: int,
    stream: int,
) -> None:
    driver.file_for(signed(fh), writes)
    driver.place(signed(base), 0, 0, 0)
    read_bytes(result_p, INT64.size, "the cell for the result")
    flags = driver.stream_flags.get(signed(stream), 0)
    cells = (
        _cell(size_p, SIZE, "size_p", flags & _FIXED_SIZE),
        _cell(file_offset_p, INT64, "file_offset_p", flags & _FIXED_FILE_OFFSET),
        _cell(buffer_offset_p, INT64, "buf_ptr_offset_p", flags & _FIXED_BUFFER_OFFSET),
    )
    device_stream = stream if on_device(signed(base)) else None

    def operation() -> None:
        try:
            result = move(writes, fh, base, *(cell.read() for cell in cells), stream=device_stream)
        except cuFileError as error:
            result = -(getattr(error.__cause__, "errno", None) or error.status)
        except MemoryError:
            result = -OpError.NOMEM_ERROR
        except Exception:  # It would end the stream's thread, and a wait for that would hang.
            _log.exception("an operation on a stream failed")
            result = -OpError.INTERNAL_ERROR
        with contextlib.suppress(cuFileError):  # The cell is gone, so there is nobody to tell.
            write_bytes(result_p, INT64.pack(result), "the cell for the result")

    if device_stream is None:
        return _queues.add(stream, operation)
    _queues.wait_for_host_work(stream)
    try:
        if _put_on_device_stream(writes, signed(fh), signed(base), cells, result_p, stream):
            return
        # The caller's next work on the device's stream must come after this, so it runs now.
        _native.await_streams(on_stream(at_address(base, 1), stream))
    except FerryError as error:
        raise translated(error) from error
    operation()


def _put_on_device_stream(
    writes: bool, fh: int, base: int, cells: Sequence["_Cell"], result_p: int, stream: int
) -> bool:
    """False if the device cannot run it, or if its numbers are wrong, which running it reports."""
    try:
        address = driver.place(base, *(cell.value for cell in cells))
        at_address(address, cells[0].value)
    except (cuFileError, FerryError):
        return False
    numbers = [(cell.value, 0 if cell.fixed else cell.address) for cell in cells]
    file = driver.file_for(fh, writes)._native
    if not file.enqueue(writes, base, driver.buffers.get(base), numbers, result_p, stream):
        return False
    if mark := _native.mark_streams(on_stream(at_address(base, 1), stream), None):
        _queues.add(stream, _DeviceWork(mark))
    return True


class _Cell(NamedTuple):
    address: int
    kind: struct.Struct
    name: str
    fixed: bool
    value: int  # At submission.

    def read(self) -> int:
        return self.value if self.fixed else read_cell(self.address, self.kind, self.name)


def _cell(address: int, kind: struct.Struct, name: str, fixed: int) -> _Cell:
    return _Cell(address, kind, name, bool(fixed), read_cell(address, kind, name))
