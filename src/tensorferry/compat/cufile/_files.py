"""Registering files and buffers, and the blocking reads and writes."""

import fcntl
import os
import stat
import struct
from typing import Any

from tensorferry import _native
from tensorferry._buffers import at_address
from tensorferry._errors import FerryError, UnavailableError
from tensorferry._storage.file import File
from tensorferry.compat.cufile._arguments import address_of, read_bytes, signed, size_t
from tensorferry.compat.cufile._enums import BoolConfigParameter, FileHandleType, OpError
from tensorferry.compat.cufile._errors import failure, invalid, translated
from tensorferry.compat.cufile._state import Registration, driver, new_handle

_DESCR = struct.Struct("i4xi12x")
_REFUSED_FLAGS = {
    os.O_APPEND: "O_APPEND",
    os.O_NONBLOCK: "O_NONBLOCK",
    os.O_NOFOLLOW: "O_NOFOLLOW",
    os.O_PATH: "O_PATH",
}
# The two flags for RDMA, which mean nothing here.
_BUFFER_FLAGS = range(4)


def handle_register(descr: Any) -> int:
    """Return a handle for the file that a ``Descr`` names. This opens the driver if needed."""
    kind, fd = _DESCR.unpack(read_bytes(address_of(descr), _DESCR.size, "descr"))
    if kind != FileHandleType.OPAQUE_FD:
        raise failure(OpError.IO_NOT_SUPPORTED, f"its type is {kind}, not OPAQUE_FD")
    identity, flags = _inspect(fd)
    with driver.lock:
        latest = driver.files.get(driver.latest_handles.get(fd, 0))
        if latest and latest.still_open():
            raise failure(OpError.HANDLE_ALREADY_REGISTERED, f"descriptor {fd}")
        file = _open(fd)
        driver.ensure_open()
        handle = driver.latest_handles[fd] = new_handle()
        driver.files[handle] = Registration(file, fd, identity, flags & os.O_ACCMODE)
    return handle


def handle_deregister(fh: int) -> None:
    """Cancel the handle's pending I/O and forget it. A stale handle is no error."""
    if registration := driver.files.pop(signed(fh), None):
        registration.file.abort()


def buf_register(buf_ptr_base: int, length: int, flags: int) -> None:
    """Optional. I/O from a registered base address is checked against its length."""
    base, length = signed(buf_ptr_base), size_t(length)
    if length == 0 or base + length >= 1 << 63:
        raise invalid(f"the buffer's length is {length}")
    if not on_device(base):
        read_bytes(base, 1, "buf_ptr_base")
    if signed(flags) not in _BUFFER_FLAGS:
        raise failure(OpError.INTERNAL_BUF_REGISTER_ERROR, f"{flags} are not known flags")
    with driver.lock:
        if base in driver.buffers:
            raise failure(OpError.MEMORY_ALREADY_REGISTERED, hex(base))
        driver.ensure_open()
        driver.buffers[base] = length
        if on_device(base):
            driver.device_buffers[base] = _native.AddressRegistration(base, length)


def buf_deregister(buf_ptr_base: int) -> None:
    base = signed(buf_ptr_base)
    if not driver.opens:
        raise failure(OpError.DRIVER_CLOSING, "no buffer is registered")
    if base == 0:
        raise invalid("the buffer is null")
    if driver.buffers.pop(base, None) is None:
        raise failure(OpError.MEMORY_NOT_REGISTERED, hex(base))
    driver.device_buffers.pop(base, None)


def read(fh: int, buf_ptr_base: int, size: int, file_offset: int, buf_ptr_offset: int) -> int:
    """Return how many bytes were read, which is fewer than ``size`` where the file ends."""
    return move(False, fh, buf_ptr_base, size, file_offset, buf_ptr_offset)


def write(fh: int, buf_ptr_base: int, size: int, file_offset: int, buf_ptr_offset: int) -> int:
    """Return ``size``, once it is all written."""
    return move(True, fh, buf_ptr_base, size, file_offset, buf_ptr_offset)


def on_device(address: int) -> bool:
    return address > 0 and at_address(address, 0).device != "cpu"


def move(
    writes: bool,
    fh: int,
    base: int,
    size: int,
    file_offset: int,
    buffer_offset: int,
    *,
    stream: int | None = None,
) -> int:
    size, file_offset = size_t(size), signed(file_offset)
    file = driver.file_for(signed(fh), writes)
    buffer = at_address(driver.place(signed(base), size, file_offset, signed(buffer_offset)), size)
    try:
        if not writes:
            return file.read_some(buffer, file_offset, stream=stream)
        file.write(buffer, file_offset, stream=stream)
    except FerryError as error:
        raise translated(error) from error
    return size


def _inspect(fd: int) -> tuple[os.stat_result, int]:
    try:
        identity, flags = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL)
    except (OSError, ValueError):
        raise invalid(f"{fd} is not an open descriptor") from None
    if not (stat.S_ISREG(identity.st_mode) or stat.S_ISBLK(identity.st_mode)):
        raise failure(OpError.INVALID_FILE_TYPE, f"descriptor {fd} is not a regular file")
    for flag, name in _REFUSED_FLAGS.items():
        if flags & flag:
            raise failure(OpError.INVALID_FILE_OPEN_FLAG, f"descriptor {fd} has {name}")
    return identity, flags


def _open(fd: int) -> File:
    forced = driver.settings.value(BoolConfigParameter.FORCE_ODIRECT_MODE)
    limits = driver.settings.disk_limits()
    try:
        return File(fd, f"descriptor {fd}", direct=True if forced else None, limits=limits)
    except UnavailableError as error:
        raise translated(error, OpError.DIO_NOT_SET) from error
    except FerryError as error:
        raise translated(error, OpError.GETNEWFD_FAILED) from error
