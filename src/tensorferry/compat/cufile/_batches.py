"""Batches: reads and writes that run in the background and end in any order."""

import errno
import math
import struct
import time
from typing import Any

from tensorferry import _native
from tensorferry.compat.cufile._arguments import (
    UINT,
    address_of,
    read_bytes,
    read_cell,
    signed,
    unsigned_int,
    write_bytes,
)
from tensorferry.compat.cufile._enums import Opcode, OpError, Status
from tensorferry.compat.cufile._errors import failure, invalid
from tensorferry.compat.cufile._state import Batch, driver, new_handle

_Entry = tuple[_native.File, bool, int, int, int, int]

_PARAMS = struct.Struct("8xqqqQqi4xq")
_EVENT = struct.Struct("qi4xq")
_TIMESPEC = struct.Struct("qq")
_WRITES = {Opcode.READ.value: False, Opcode.WRITE.value: True}
_SIGNAL_CHECK_SECONDS = 0.05


def batch_io_set_up(nr: int) -> int:
    """Return a batch with room for ``nr`` entries that are running or uncollected."""
    capacity = unsigned_int(nr)
    with driver.lock:
        limit = driver.settings.batch_capacity
        if not 1 <= capacity <= limit:
            raise invalid(f"a batch holds 1 to {limit} entries, not {capacity}")
        driver.ensure_open()
        handle = new_handle()
        driver.batches[handle] = Batch(capacity)
    return handle


def batch_io_submit(batch_idp: int, nr: int, iocbp: Any, flags: int) -> None:
    """Start ``nr`` entries of an ``IOParams`` array. If this raises, none has started."""
    batch, count = _batch(batch_idp), unsigned_int(nr)
    unsigned_int(flags)
    if not 1 <= count <= batch.capacity:
        cause = f"this batch takes 1 to {batch.capacity} entries, not {count}"
        raise failure(OpError.INTERNAL_BATCH_SUBMIT_ERROR, cause)
    entries = _checked(read_bytes(address_of(iocbp), count * _PARAMS.size, "iocbp"))
    with batch.lock:
        _batch(batch_idp)  # Another thread may have destroyed it meanwhile.
        free = batch.capacity - len(batch.native) - len(batch.undelivered)
        if count > free:
            raise failure(OpError.BATCH_FULL, f"{free} slots are free: collect events first")
        batch.native.submit(entries)


def batch_io_get_status(batch_idp: int, min_nr: int, nr: int, iocbp: Any, timeout: int) -> None:
    """Wait for ``min_nr`` events, the timeout or the last running entry, and store what there is.

    ``nr`` points at the room in ``iocbp``, and is set to the count of events. ``timeout`` points
    at a timespec, or is 0 for none.
    """
    batch, least, events = _batch(batch_idp), unsigned_int(min_nr), address_of(iocbp)
    room = read_cell(nr, UINT, "nr")
    write_bytes(nr, UINT.pack(room), "nr")
    if least > min(room, batch.capacity):
        raise invalid(f"min_nr is {least}, with room for {room} in a batch of {batch.capacity}")
    if events == 0:
        raise invalid("iocbp is null")
    deadline = time.monotonic() + _seconds(timeout)
    while True:
        left = max(deadline - time.monotonic(), 0)
        wanted = max(least - len(batch.undelivered), 0)
        if batch.native.wait(wanted, min(left, _SIGNAL_CHECK_SECONDS)) or left == 0:
            break
    with batch.lock:
        batch.undelivered += batch.native.take(max(room - len(batch.undelivered), 0))
        ended = batch.undelivered[:room]
        write_bytes(events, _events(ended), "iocbp")
        write_bytes(nr, UINT.pack(len(ended)), "nr")
        del batch.undelivered[:room]


def batch_io_cancel(batch_idp: int) -> None:
    """Return once no entry touches its buffer. They yield no events, and all slots are free."""
    _batch(batch_idp).cancel()


def batch_io_destroy(batch_idp: int) -> None:
    batch = _batch(batch_idp)
    driver.batches.pop(batch_idp, None)
    batch.cancel()


def _batch(handle: int) -> Batch:
    batch = driver.batches.get(signed(handle))
    if batch is None:
        raise failure(OpError.INVALID_CONTEXT_ERROR, f"the batch {handle:#x} is null or destroyed")
    return batch


def _checked(params: bytes) -> list[_Entry]:
    files: dict[tuple[int, int], _native.File] = {}
    entries: list[_Entry] = []
    for base, file_offset, buffer_offset, size, fh, opcode, cookie in _PARAMS.iter_unpack(params):
        file = files.get((fh, opcode))
        if file is None:
            if opcode not in _WRITES:
                raise invalid(f"entry {len(entries)} has the unknown opcode {opcode}")
            file = files[fh, opcode] = driver.file_for(fh, _WRITES[opcode])._native
        address = driver.place(base, size, file_offset, buffer_offset)
        entries.append((file, _WRITES[opcode], address, size, file_offset, cookie))
    return entries


def _seconds(timespec: int) -> float:
    if signed(timespec) == 0:
        return math.inf
    seconds, nanoseconds = _TIMESPEC.unpack(read_bytes(timespec, _TIMESPEC.size, "timeout"))
    # Programs are known to pass the address of a lone int, with whatever happens to follow it.
    if not (0 <= seconds < 1 << 31 and 0 <= nanoseconds < 10**9):
        return math.inf
    return float(seconds + nanoseconds / 1e9)


def _events(ended: list[tuple[int, int]]) -> bytes:
    """The disk idles meanwhile, so the usual case costs no call of its own."""
    pack, complete = _EVENT.pack, Status.COMPLETE.value
    return b"".join(
        [pack(cookie, complete if end >= 0 else _failure(end), end) for cookie, end in ended]
    )


def _failure(result: int) -> Status:
    return Status.CANCELED if result == -errno.ECANCELED else Status.FAILED
