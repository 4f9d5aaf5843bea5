"""Writing a file so that its name shows the old contents or the new, whatever happens."""

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Iterator

from tensorferry._errors import InvalidArgumentError
from tensorferry._storage import paths
from tensorferry._storage.file import File


@contextlib.contextmanager
def replacing(path: str) -> Iterator[File]:
    """Give an empty file, which durably takes the place of ``path`` if the block ends well."""
    folder_path, name = os.path.split(path)
    draft = f".tensorferry-{secrets.token_hex(8)}.tmp"
    with contextlib.ExitStack() as cleanup:
        with paths.explaining("saving", path):
            mode = _mode_to_keep(path)
            folder = os.open(folder_path or ".", os.O_RDONLY | os.O_DIRECTORY)
            cleanup.callback(os.close, folder)
            cleanup.callback(_remove, draft, folder)
            fd, named = _create(draft, folder)
            cleanup.callback(os.close, fd)
            if mode is not None:
                with contextlib.suppress(PermissionError):  # Some file systems have no modes.
                    os.fchmod(fd, mode)
        with File(fd, path) as file:
            yield file
            file.sync()
        with paths.explaining("saving", path):
            if not named:
                os.link(f"/proc/self/fd/{fd}", draft, dst_dir_fd=folder)
            os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            _sync_folder(folder)


def _mode_to_keep(path: str) -> int | None:
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        if not os.path.basename(path):
            raise
        return None
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(mode):
        raise InvalidArgumentError(
            f"saving {paths.printable(path)} failed: it is not a regular file"
        )
    return mode & 0o777


def _create(draft: str, folder: int) -> tuple[int, bool]:
    """A descriptor, and whether the file has a name. One with none vanishes if we are killed."""
    if os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return os.open(".", os.O_RDWR | os.O_TMPFILE, 0o666, dir_fd=folder), False
    return os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder), True


def _remove(draft: str, folder: int) -> None:
    with contextlib.suppress(OSError):
        os.unlink(draft, dir_fd=folder)


def _sync_folder(folder: int) -> None:
    try:
        os.fsync(folder)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # It cannot sync folders at all.
            raise
