"""The file that a save writes, until it takes the place of the old one."""

import contextlib
import errno
import fcntl
import hashlib
import os
import secrets
import socket
import struct
import time
from collections.abc import Iterator

# Some network file systems keep each host's locks to itself, so a draft of another host counts
# as abandoned only once it has also gone this long without a write.
_STILL_SECONDS = 600
# SMB enforces locks, so the locked byte lies beyond any data.
_LOCKED_BYTE = 1 << 62


@contextlib.contextmanager
def created(name: str, folder: int) -> Iterator[tuple[int, str, bool]]:
    """An empty draft's descriptor, its name, and whether it has that name yet."""
    of_path = f".tensorferry-{_digest(name)}-"
    of_host = f"{of_path}{_digest(socket.gethostname())}-"
    while True:
        draft = f"{of_host}{secrets.token_hex(8)}.tmp"
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(_remove, draft, folder)
            fd, named = _create(draft, folder)
            cleanup.callback(os.close, fd)
            if named:
                if not _hold(fd, draft, folder):
                    continue
                _remove_abandoned(of_path, of_host, draft, folder)
            yield fd, draft, named
            return


@contextlib.contextmanager
def renamed(draft: str, folder: int) -> Iterator[str]:
    """Give the draft another name, which shows that its file system can rename."""
    other = f"{draft}.tmp"
    os.rename(draft, other, src_dir_fd=folder, dst_dir_fd=folder)
    try:
        yield other
    finally:
        _remove(other, folder)


def _digest(text: str) -> str:
    return hashlib.blake2s(os.fsencode(text), digest_size=8).hexdigest()


def _create(draft: str, folder: int) -> tuple[int, bool]:
    """A descriptor, and whether the file has a name. One with none vanishes if we are killed."""
    if os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return os.open(".", os.O_RDWR | os.O_TMPFILE, 0o666, dir_fd=folder), False
    return os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder), True


def _hold(fd: int, draft: str, folder: int) -> bool:
    """Mark the draft as live. False if another save took it for abandoned before that."""
    try:
        _lock(fd, fcntl.F_WRLCK)
        os.stat(draft, dir_fd=folder)
    except OSError as error:
        # Where the file system has no locks, no other save can lock the draft to remove it.
        return error.errno not in (errno.EAGAIN, errno.ENOENT, errno.ESTALE)
    return True


def _remove_abandoned(of_path: str, of_host: str, own: str, folder: int) -> None:
    drafts = []
    with contextlib.suppress(OSError):
        drafts = [name for name in os.listdir(folder) if name.startswith(of_path) and name != own]
    for draft in drafts:
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            fd = os.open(draft, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            cleanup.callback(os.close, fd)
            _lock(fd, fcntl.F_RDLCK)
            if draft.startswith(of_host) or time.time() - os.fstat(fd).st_mtime > _STILL_SECONDS:
                _remove(draft, folder)


def _lock(fd: int, kind: int) -> None:
    """The lock belongs to the open file, so it holds against this process's other threads too."""
    fcntl.fcntl(
        fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, _LOCKED_BYTE, 1, 0)
    )


def _remove(draft: str, folder: int) -> None:
    with contextlib.suppress(OSError):
        os.unlink(draft, dir_fd=folder)
