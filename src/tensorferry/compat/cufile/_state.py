"""All that the driver holds between its first open and its last close."""

import itertools
import os
import threading
from dataclasses import dataclass, field

from tensorferry import _native
from tensorferry._storage.file import File
from tensorferry.compat.cufile._enums import OpError
from tensorferry.compat.cufile._errors import failure, invalid
from tensorferry.compat.cufile._settings import Settings

_LARGEST_OFFSET = (1 << 63) - 1

# Handles are never reused and point at nothing, so a stale one is always recognised.
new_handle = itertools.count(1 << 56, 16).__next__


@dataclass(frozen=True, slots=True)
class Registration:
    file: File
    fd: int
    identity: os.stat_result
    access: int

    def still_open(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self.fd), self.identity)
        except OSError:
            return False


@dataclass(slots=True)
class Batch:
    capacity: int
    native: _native.Batch = field(default_factory=_native.Batch)
    # Cookies and results that could not be stored where the caller asked.
    undelivered: list[tuple[int, int]] = field(default_factory=list)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def cancel(self) -> None:
        with self.lock:
            self.native.cancel()
            self.undelivered.clear()


class Driver:
    opens: int

    def __init__(self) -> None:
        self.start_anew()

    def start_anew(self) -> None:
        self.lock = threading.RLock()
        self._forget()

    def ensure_open(self) -> None:
        """Call it under the lock."""
        self.opens = max(self.opens, 1)

    def release(self) -> None:
        """Cancel what is pending, and return once nothing touches a buffer."""
        with self.lock:
            files, device_buffers = list(self.files.values()), self.device_buffers
            self._forget()
        for registration in files:
            registration.file.abort()
        device_buffers.clear()

    def file_for(self, handle: int, writes: bool) -> File:
        found = self.files.get(handle)
        if found is None:
            raise failure(OpError.HANDLE_NOT_REGISTERED, f"{handle:#x} is null or stale")
        if not found.still_open():
            raise invalid(f"descriptor {found.fd} has been closed since it was registered")
        if found.access == (os.O_RDONLY if writes else os.O_WRONLY):
            cause = f"descriptor {found.fd} is {'read' if writes else 'write'}-only"
            raise failure(OpError.INVALID_FILE_OPEN_FLAG, cause)
        return found.file

    def place(self, base: int, size: int, file_offset: int, buffer_offset: int) -> int:
        """Check the numbers of one read or write, and return its address."""
        if base <= 0:
            raise invalid("the buffer is null")
        if file_offset < 0 or buffer_offset < 0:
            raise invalid(f"an offset is negative: {min(file_offset, buffer_offset)}")
        end, length = buffer_offset + size, self.buffers.get(base)
        if length is not None and end > length:
            cause = f"the I/O ends at byte {end} of {length}"
            raise failure(OpError.INVALID_MAPPING_RANGE, cause)
        if base + end > _LARGEST_OFFSET or file_offset + size > _LARGEST_OFFSET:
            raise invalid("the size or an offset is impossibly large")
        return base + buffer_offset

    def _forget(self) -> None:
        self.opens = 0
        self.settings = Settings()
        self.files: dict[int, Registration] = {}
        self.latest_handles: dict[int, int] = {}  # By descriptor.
        self.buffers: dict[int, int] = {}  # Lengths, by base address.
        self.device_buffers: dict[int, _native.AddressRegistration] = {}
        self.batches: dict[int, Batch] = {}
        self.stream_flags: dict[int, int] = {}


driver = Driver()
os.register_at_fork(after_in_child=driver.start_anew)
