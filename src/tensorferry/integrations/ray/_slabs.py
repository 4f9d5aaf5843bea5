"""Pooled shared memory that other processes of this host can map and keep.

A slab is a memfd that starts with a random stamp, which names its present contents. A consumer
reopens the file, takes a shared ``flock``, checks the stamp and maps the rest. The lock lasts as
long as the mapping does, and the producer reuses only a slab that it can lock exclusively.
"""

import fcntl
import io
import math
import mmap
import os
import resource
import secrets
import threading
import time
from dataclasses import dataclass, field

from tensorferry import _native
from tensorferry._buffers.spec import Bytes
from tensorferry._errors import UnavailableError

_HEADER_BYTES = mmap.PAGESIZE
_STAMP_BYTES = 16
_FILE_NAME = "/memfd:tensorferry "
# Each costs a descriptor, and a system call in every search that passes it.
_MAX_SPARE_SLABS = 64
# Each is also a mapping, and Linux gives a process 65,530 of those by default.
_MAX_TAKEN_SLABS = 1 << 14


@dataclass(slots=True)
class Limits:
    """Limits on what this process's pools keep."""

    nbytes: int = 2 << 30
    seconds: float = 30.0


LIMITS = Limits()


@dataclass(frozen=True, slots=True)
class SlabName:
    pid: int
    fd: int
    nbytes: int
    stamp: bytes = field(repr=False)

    def map(self) -> Bytes:
        """The contents, copy-on-write. They stay as they are for as long as they are held."""
        try:
            with self._reopen() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                if file.read(_STAMP_BYTES) != self.stamp:
                    raise UnavailableError("the producer has released its shared memory")
                whole = _native.map_privately(file.fileno(), _HEADER_BYTES + self.nbytes)
                return whole[_HEADER_BYTES:]
        except OSError as error:
            raise UnavailableError(f"the producer's memory cannot be opened: {error}") from None

    def _reopen(self) -> io.FileIO:
        # The pid may be a stranger's by now, and opening a device or a pipe has side effects.
        handle = os.open(f"/proc/{self.pid}/fd/{self.fd}", os.O_PATH)
        try:
            if not os.readlink(path := f"/proc/self/fd/{handle}").startswith(_FILE_NAME):
                raise UnavailableError("the producer is gone, or in another pid namespace")
            return io.FileIO(path)
        finally:
            os.close(handle)


class Slab:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.spare_since = 0.0
        self._segment = _native.Segment(_HEADER_BYTES + capacity)
        self._stamp = self._segment.first(_STAMP_BYTES)

    def contents(self, nbytes: int) -> Bytes:
        return self._segment.first(_HEADER_BYTES + nbytes)[_HEADER_BYTES:]

    def name(self, nbytes: int) -> SlabName:
        """Let consumers map what it holds now."""
        stamp = secrets.token_bytes(_STAMP_BYTES)
        self._stamp.data[:] = stamp
        return SlabName(os.getpid(), self._segment.fileno(), nbytes, stamp)

    def unname(self) -> None:
        self._stamp[:] = 0

    def is_leased(self) -> bool:
        """Once an unnamed slab is not, it stays so."""
        try:
            fcntl.flock(self._segment, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self._segment, fcntl.LOCK_UN)
        return False


class Pool:
    """Keeps the slabs of released objects, since fresh memory costs more than a copy into it.

    It never blocks: the cap limits what is kept, not what live objects take.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._spares: list[Slab] = []  # Oldest first.
        self._taken: set[Slab] = set()

    @property
    def spare_bytes(self) -> int:
        return sum(slab.capacity for slab in list(self._spares))

    def take(self, nbytes: int) -> Slab | None:
        """Return a slab, or None once slabs hold half the descriptors: Ray dies without any."""
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if len(self._taken) >= min(descriptors // 2, _MAX_TAKEN_SLABS):
            return None
        capacity = _size_class(nbytes)
        self._taken.add(slab := self._reuse(capacity) or Slab(capacity))
        return slab

    def give_back(self, slab: Slab, max_bytes: int) -> None:
        self._taken.remove(slab)
        slab.unname()
        slab.spare_since = time.monotonic()
        if slab.capacity <= max_bytes:
            with self._lock:
                self._spares.append(slab)
        self.trim(max_bytes)

    def trim(self, max_bytes: int, max_seconds: float = math.inf) -> None:
        """A dropped slab's memory goes back to the system once no consumer maps it."""
        oldest = time.monotonic() - max_seconds
        with self._lock:
            # Also keeps the dropped ones, which take long to free, until the lock is released.
            before = self._spares
            self._spares = [
                slab for slab in before[-_MAX_SPARE_SLABS:] if slab.spare_since > oldest
            ]
            while self.spare_bytes > max_bytes:
                del self._spares[0]

    def _reuse(self, capacity: int) -> Slab | None:
        with self._lock:
            for slab in reversed(self._spares):
                if slab.capacity == capacity and not slab.is_leased():
                    self._spares.remove(slab)
                    return slab
        return None


def _size_class(nbytes: int) -> int:
    """At most an eighth more, so that objects of about one size can take each other's slabs."""
    step = 1 << max(nbytes.bit_length() - 4, 0)
    return -(-nbytes // step) * step
