"""Checkpoints in a file system."""

import contextlib
import errno
import fcntl
import functools
import itertools
import mmap
import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from tensorferry import _native
from tensorferry._buffers.spec import Bytes
from tensorferry._errors import UnavailableError
from tensorferry._plan.destination import reading
from tensorferry._plan.moves import Moves, Reader, read_from
from tensorferry._plan.plan import Carry
from tensorferry._plan.tables import Shapes
from tensorferry._plan.trees import hold
from tensorferry._storage import paths
from tensorferry._storage.file import File
from tensorferry._storage.header import FormatError
from tensorferry._storage.replacing import Draft, replacing
from tensorferry._storage.store import Content, MissingCheckpointError, Store, failure

_SHORT_RUN_BYTES = 32 << 10
_MAPPED_BYTES = 8 << 20


@dataclass(frozen=True, eq=False)
class OpenFile:
    path: str
    fd: int
    size: int

    def read(self, nbytes: int, offset: int) -> bytes:
        contents = b""
        while len(contents) < nbytes:
            more = os.pread(self.fd, nbytes - len(contents), offset + len(contents))
            if not more:
                raise FormatError("the file was truncated while it was read")
            contents += more
        return contents


class Disk(Store):
    def __init__(self) -> None:
        self._opened = contextlib.ExitStack()

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def may_have(self, folder: str) -> bool:
        return os.path.isdir(folder)

    def names_in(self, folder: str) -> list[str]:
        return os.listdir(folder)

    def open(self, path: str) -> OpenFile:
        try:
            os.stat(path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
            cause = "there is no such file or folder"
            if os.path.islink(path):
                cause = (
                    f"it is a dangling symbolic link, whose target {os.readlink(path)} is missing"
                )
            raise failure(path, cause, MissingCheckpointError) from None
        fd = self._opened.enter_context(paths.opened(path, os.O_RDONLY))
        facts = os.fstat(fd)
        if not stat.S_ISREG(facts.st_mode):
            raise FormatError("it is not a regular file")
        return OpenFile(path, fd, facts.st_size)

    def read(self, targets: dict[OpenFile, list[tuple[int, Bytes]]], direct: bool | None) -> None:
        for blob, wanted in targets.items():
            offsets, arrays = zip(*sorted(wanted, key=lambda each: each[0]), strict=True)
            lengths = [array.nbytes for array in arrays]
            local = [0, *itertools.accumulate(lengths[:-1])]
            with File(blob.fd, blob.path, direct=direct) as file:
                file.read_blocks(list(arrays), local, list(offsets), lengths)

    def carry(self, blobs: list[OpenFile], direct: bool | None) -> Carry:
        files = [
            self._opened.enter_context(File(each.fd, each.path, direct=direct)) for each in blobs
        ]

        def read(moves: Moves, dst: _native.HeldArrays, reader: Reader) -> None:
            if not (direct or moves.overlapping):
                moves = _copy_cached_runs(blobs, files, moves, dst)
            moves.read(dst, reader)

        return reading(functools.partial(read_from, files.__getitem__), read)

    @contextlib.contextmanager
    def writing(self, path: str, like: str | None = None) -> Iterator[Callable[[Content], None]]:
        with replacing(path, like) as draft:
            yield functools.partial(write, draft)

    @contextlib.contextmanager
    def claiming(self, folder: str) -> Iterator[bool]:
        with paths.explaining("saving", folder):
            os.makedirs(folder, exist_ok=True)
        with paths.opened(folder, os.O_RDONLY | os.O_DIRECTORY) as fd:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                locked = True
            except BlockingIOError:
                cause = f"saving {folder} failed: another save is writing there"
                raise UnavailableError(paths.printable(cause)) from None
            except OSError:
                locked = False
            try:
                yield locked
            finally:
                if locked:  # A child that was forked meanwhile would keep the lock.
                    fcntl.flock(fd, fcntl.LOCK_UN)

    def remove(self, path: str) -> None:
        with paths.explaining("removing", path), contextlib.suppress(FileNotFoundError):
            os.unlink(path)

    def close(self) -> None:
        self._opened.close()


def _copy_cached_runs(
    blobs: list[OpenFile], files: list[File], moves: Moves, dst: _native.HeldArrays
) -> Moves:
    """Copy the boxes of short runs that the page cache has, and return the other moves."""
    ranks, shapes = moves.source[:, 0], Shapes.of(moves.source)
    short = ~shapes.contiguous & (shapes.run < _SHORT_RUN_BYTES) & (moves.casts == 0)
    for rank in np.unique(ranks[short]).tolist():
        rows = short & (ranks == rank)
        low, high = int(shapes.low[rows].min()), int(shapes.high[rows].max())
        cached = files[rank]._native.is_cached(low, high - low)
        if not (cached and _copy_mapped(blobs[rank], moves[rows], dst)):
            short &= ~rows
    return moves[~short]


def _copy_mapped(file: OpenFile, moves: Moves, dst: _native.HeldArrays) -> bool:
    """Many short runs then take one system call. False if the file cannot be mapped."""
    try:
        mapping = mmap.mmap(file.fd, file.size, prot=mmap.PROT_READ)
    except (OSError, ValueError):
        return False
    src = hold([np.frombuffer(mapping, np.uint8)] * len(moves.sizes))
    for batch in moves.batches(_MAPPED_BYTES, lambda boxes: Shapes.of(boxes).reach):
        batch.copy(dst, src)
        mapping.madvise(mmap.MADV_DONTNEED)  # Mapped pages count as this process's memory.
    return True


def write(draft: Draft, content: Content) -> None:
    """Return once it is on the disk."""
    if draft.in_place:
        # A bucket's mount takes writes only in order, and through one descriptor.
        with paths.explaining("saving", draft.path), open(draft.fd, "wb", closefd=False) as plain:
            plain.writelines(piece.data for piece in content.pieces())
            plain.flush()
            os.fsync(draft.fd)
        return
    with File(draft.fd, draft.path) as file:
        if content.buffers is not None:
            file.write(content.buffers)
        else:
            writing, offset = file.start_write(b""), 0
            for piece in content.pieces():
                writing.wait()
                writing, offset = file.start_write(piece, offset), offset + piece.nbytes
            writing.wait()
        file.sync()
