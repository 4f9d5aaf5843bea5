"""A file with the verbs of a remote region."""

import errno
import fcntl
import math
import operator
import os
import stat
from typing import Any, Self, TypeVar, cast, overload

from tensorferry import _native
from tensorferry._buffers import Spec, on_stream
from tensorferry._buffers.arrays import new_array
from tensorferry._engine import blocks, settings
from tensorferry._engine.blocks import Offsets
from tensorferry._engine.closing import ClosingWriter
from tensorferry._engine.engine import CoreEngine
from tensorferry._engine.transfer import Transfer
from tensorferry._errors import InvalidArgumentError, TransferTimeoutError
from tensorferry._storage import paths

T = TypeVar("T")

# "w" truncates only once all else has worked, so that a refusal loses nothing.
_FLAGS = {"r": os.O_RDONLY, "r+": os.O_RDWR, "w": os.O_RDWR | os.O_CREAT}


class FileTransfer(Transfer[T]):
    __slots__ = ()

    @property
    def transport(self) -> str:
        return str(_native.file_transfer_facts(self._pending)[0])

    @property
    def passed_over(self) -> dict[str, str]:
        file = cast(File, self._source)
        return {} if file.closed else file.passed_over

    @property
    def nbytes(self) -> int:
        return int(_native.file_transfer_facts(self._pending)[1])


class _CountingTransfer(FileTransfer[int]):
    __slots__ = ()

    def wait(self, timeout: float | None = None) -> int:
        super().wait(timeout)
        return self.nbytes


class File(ClosingWriter):
    """What ``engine.open_file`` returns. Any thread may use it.

    In every verb, a list of buffers counts as one, laid end to end. Offsets are bytes, and nothing
    has to be aligned. Writes that overlap land in the order in which they were started.

    All arguments are checked before any byte moves. A transfer that fails later leaves its
    destination range undefined, and never touches its local buffer again.
    """

    _engine: CoreEngine | None = None  # An engine that nothing refers to closes itself.
    _closed = True  # Until it has been opened.

    def __init__(
        self,
        fd: int,
        path: str,
        *,
        direct: bool | None = None,
        timeout: float = math.inf,
        limits: _native.DiskLimits | None = None,
    ) -> None:
        """The caller keeps ``fd``, and may close it."""
        direct = None if direct is None else bool(direct)
        limits = limits or _native.DiskLimits()
        self._native = _native.File(fd, paths.printable(path), direct, timeout, limits)
        self._path = path
        self._writable = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        self._closed = False

    @classmethod
    def _open(
        cls, engine: CoreEngine, path: paths.PathLike, mode: str, direct: bool | None
    ) -> Self:
        engine._require_open()
        name = paths.name_of(path)
        if mode not in _FLAGS:
            raise InvalidArgumentError(f"a file's mode is 'r', 'w' or 'r+', not {mode!r}")
        with paths.opened(name, _FLAGS[mode]) as fd, paths.explaining("opening", name):
            kind = os.fstat(fd).st_mode
            if stat.S_ISDIR(kind):
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
            file = cls(fd, name, direct=direct, timeout=engine._timeout)
            if mode == "w" and stat.S_ISREG(kind):
                os.ftruncate(fd, 0)
        file._engine = engine
        file._native.count_in(engine._native.metrics)
        engine._adopt(file)
        return file

    @property
    def path(self) -> str:
        return self._path

    @property
    def nbytes(self) -> int:
        """The file's size now."""
        return self._native.nbytes

    @property
    def writable(self) -> bool:
        return self._writable

    @property
    def closed(self) -> bool:
        return self._closed

    @property
    def transport(self) -> str | None:
        """The way that the latest request took, such as "direct+io_uring". None before the first.

        It is "direct", "cached" or "gpudirect", and then "io_uring", "threads" or "inline".
        """
        return self._native.route

    @property
    def passed_over(self) -> dict[str, str]:
        """Whichever of "direct", "io_uring" and "gpudirect" it has found unusable, and why."""
        reasons = {"direct": self._native.why_not_direct, "io_uring": self._native.why_no_ring}
        reasons["gpudirect"] = self._native.why_no_gpu_direct
        return {name: reason for name, reason in reasons.items() if reason}

    @overload
    def read(
        self,
        dst: None = None,
        offset: int = 0,
        *,
        timeout: float | None = None,
        stream: object = None,
    ) -> Any: ...

    @overload
    def read(
        self, dst: T, offset: int = 0, *, timeout: float | None = None, stream: object = None
    ) -> T: ...

    def read(
        self,
        dst: Any = None,
        offset: int = 0,
        *,
        timeout: float | None = None,
        stream: object = None,
    ) -> Any:
        """Fill ``dst`` and return it. With none, return the rest of the file as a uint8 array."""
        if dst is None:
            dst = self._allocate(offset)
        self._native.move(False, on_stream(dst, stream), offset, False, timeout, None)
        return dst

    def read_some(
        self, dst: object, offset: int = 0, *, timeout: float | None = None, stream: object = None
    ) -> int:
        """Like ``read``, but stop at the end of the file, and return how many bytes there were."""
        count: int = self._native.move(False, on_stream(dst, stream), offset, True, timeout, None)
        return count

    def write(
        self, src: object, offset: int = 0, *, timeout: float | None = None, stream: object = None
    ) -> None:
        """Return once any reader of the file sees all of ``src``. The file grows as needed."""
        self._native.move(True, on_stream(src, stream), offset, False, timeout, None)

    def read_blocks(
        self,
        dst: T,
        local_offsets: Offsets,
        remote_offsets: Offsets,
        lengths: Offsets | int,
        *,
        timeout: float | None = None,
        stream: object = None,
    ) -> T:
        """Read many ranges at once. They must not overlap in ``dst``."""
        batch = blocks.columns(local_offsets, remote_offsets, lengths)
        self._native.move_blocks(False, on_stream(dst, stream), *batch, timeout, None)
        return dst

    def write_blocks(
        self,
        src: object,
        local_offsets: Offsets,
        remote_offsets: Offsets,
        lengths: Offsets | int,
        *,
        timeout: float | None = None,
        stream: object = None,
    ) -> None:
        """Write many ranges at once. They must not overlap in the file."""
        batch = blocks.columns(local_offsets, remote_offsets, lengths)
        self._native.move_blocks(True, on_stream(src, stream), *batch, timeout, None)

    def sync(self, *, timeout: float | None = None) -> None:
        """Wait for the pending writes, and return once all that was written is on the disk.

        Raises the failure of a background write that nobody has waited for.

        The kernel shows no progress here, so ``timeout`` limits the whole, and None is no limit.
        """
        limit = settings.checked_timeout(timeout, math.inf)
        pending = self._native.start_sync(self)
        if not pending.ends_within(limit) and pending.cancel():
            name = paths.printable(self._path)
            raise TransferTimeoutError(f"sync of {name} failed: it took over {limit:g} s")
        pending.wait(None)

    def start_read(
        self,
        dst: Any = None,
        offset: int = 0,
        *,
        timeout: float | None = None,
        stream: object = None,
    ) -> Transfer[Any]:
        if dst is None:
            dst = self._allocate(offset)
        pending = self._native.move(False, on_stream(dst, stream), offset, False, timeout, self)
        return FileTransfer(self, pending, dst)

    def start_read_some(
        self, dst: object, offset: int = 0, *, timeout: float | None = None, stream: object = None
    ) -> Transfer[int]:
        pending = self._native.move(False, on_stream(dst, stream), offset, True, timeout, self)
        return _CountingTransfer(self, pending, 0)

    def start_write(
        self, src: object, offset: int = 0, *, timeout: float | None = None, stream: object = None
    ) -> Transfer[None]:
        pending = self._native.move(True, on_stream(src, stream), offset, False, timeout, self)
        return FileTransfer(self, pending, None)

    def start_read_blocks(
        self,
        dst: T,
        local_offsets: Offsets,
        remote_offsets: Offsets,
        lengths: Offsets | int,
        *,
        timeout: float | None = None,
        stream: object = None,
    ) -> Transfer[T]:
        batch = blocks.columns(local_offsets, remote_offsets, lengths)
        pending = self._native.move_blocks(False, on_stream(dst, stream), *batch, timeout, self)
        return FileTransfer(self, pending, dst)

    def start_write_blocks(
        self,
        src: object,
        local_offsets: Offsets,
        remote_offsets: Offsets,
        lengths: Offsets | int,
        *,
        timeout: float | None = None,
        stream: object = None,
    ) -> Transfer[None]:
        batch = blocks.columns(local_offsets, remote_offsets, lengths)
        pending = self._native.move_blocks(True, on_stream(src, stream), *batch, timeout, self)
        return FileTransfer(self, pending, None)

    def start_sync(self) -> Transfer[None]:
        return FileTransfer(self, self._native.start_sync(self), None)

    def close(self) -> None:
        """Finish the pending writes and cancel the pending reads. It does not sync.

        Raises the failure of a background write that nobody has waited for.
        """
        try:
            self._finish_writes()
        finally:
            self._closed = True
            self._native.close(False)

    def abort(self) -> None:
        """Cancel all that is pending, and return once nothing touches a buffer."""
        self._closed = True
        self._native.close(True)

    def __del__(self) -> None:
        if not self._closed:
            self.close()

    def _finish_writes(self) -> None:
        self._native.finish_writes()

    def __repr__(self) -> str:
        return f"<File {self._path!r}{', closed' if self._closed else ''}>"

    def _allocate(self, offset: int) -> Any:
        rest = max(self.nbytes - max(operator.index(offset), 0), 0)
        return new_array(Spec((rest,), "uint8", 1))
