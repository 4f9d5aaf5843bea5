"""Writing a file so that its name shows the old contents or the new, whatever happens."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from tensorferry._errors import FileError, InvalidArgumentError
from tensorferry._storage import drafts, header, paths

_NO_RENAME = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EACCES, errno.EXDEV, errno.EINVAL)


class Draft(NamedTuple):
    fd: int
    path: str
    in_place: bool  # It is the file at `path` itself.


class _CannotRenameError(Exception):
    pass


@contextlib.contextmanager
def replacing(path: str, like: str | None = None) -> Iterator[Draft]:
    """Give an empty file, which durably takes the place of ``path`` if the block ends well.

    The block has to sync it. It gets the mode of ``like`` if that exists, and else keeps its own.
    """
    folder_path, name = os.path.split(path)
    with contextlib.ExitStack() as cleanup:
        with paths.explaining("saving", path):
            mode = _mode_to_keep(path)
            folder = os.open(folder_path or ".", os.O_RDONLY | os.O_DIRECTORY)
            cleanup.callback(os.close, folder)
            try:
                fd, draft, named = cleanup.enter_context(_renamable_draft(name, folder, mode))
            except _CannotRenameError as obstacle:
                fd, draft = cleanup.enter_context(_in_place(path, obstacle)), None
            if like is not None:
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    os.fchmod(fd, os.stat(like).st_mode & 0o777)
        yield Draft(fd, path, draft is None)
        with paths.explaining("saving", path):
            if draft is not None:
                if not named:
                    os.link(f"/proc/self/fd/{fd}", draft, dst_dir_fd=folder)
                os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            _sync_folder(folder)


@contextlib.contextmanager
def _renamable_draft(name: str, folder: int, mode: int | None) -> Iterator[tuple[int, str, bool]]:
    """``mode`` is that of the old file, if there is one."""
    with contextlib.ExitStack() as cleanup:
        if mode is not None:
            _require_replaceable(name, folder)
        try:
            fd, draft, named = cleanup.enter_context(drafts.created(name, folder))
        except OSError as error:
            if mode is None or error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            raise _CannotRenameError(f"its folder cannot be written ({error.strerror})") from None
        # A file system with nameless files is a local one, and can rename.
        if named:
            try:
                draft = cleanup.enter_context(drafts.renamed(draft, folder))
            except OSError as error:
                if error.errno not in _NO_RENAME:
                    raise
                raise _CannotRenameError("its file system cannot rename") from None
        if mode is not None:
            with contextlib.suppress(PermissionError):  # Some file systems have no modes.
                os.fchmod(fd, mode)
        yield fd, draft, named


def _require_replaceable(name: str, folder: int) -> None:
    fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
    try:
        old, around = os.fstat(fd), os.fstat(folder)
        if _mount_of(fd) != _mount_of(folder):
            raise _CannotRenameError("it is a mount point")
    finally:
        os.close(fd)
    if around.st_mode & stat.S_ISVTX and os.geteuid() not in (0, old.st_uid, around.st_uid):
        raise _CannotRenameError("it belongs to another user, in a folder with the sticky bit")


def _mount_of(fd: int) -> list[str]:
    with contextlib.suppress(FileNotFoundError), open(f"/proc/self/fdinfo/{fd}") as facts:
        return [line for line in facts if line.startswith("mnt_id")]
    return []


@contextlib.contextmanager
def _in_place(path: str, obstacle: Exception) -> Iterator[int]:
    """Open the file itself, if it is new or too short to be a checkpoint."""
    is_new = not os.path.lexists(path)
    if not is_new and (os.path.islink(path) or os.stat(path).st_size > header.LENGTH_BYTES):
        cause = (
            f"saving {path} failed: {obstacle}, so the old file could be lost on the way; save "
            "under a new name, or remove or empty the old file first"
        )
        raise FileError(errno.EEXIST, paths.printable(cause))
    fd = os.open(path, os.O_WRONLY | (os.O_CREAT | os.O_EXCL if is_new else os.O_TRUNC), 0o666)
    try:
        try:
            yield fd
        finally:
            with paths.explaining("saving", path):  # A bucket's mount may upload only now.
                os.close(fd)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(path) if is_new else os.truncate(path, 0)
        raise


def _mode_to_keep(path: str) -> int | None:
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        if not os.path.basename(path):
            raise
        return None
    if stat.S_ISDIR(mode):
        cause = f"{os.strerror(errno.EISDIR)}; name a file, or pass max_shard_bytes"
        raise OSError(errno.EISDIR, cause)
    if not stat.S_ISREG(mode):
        raise InvalidArgumentError(
            f"saving {paths.printable(path)} failed: it is not a regular file"
        )
    return mode & 0o777


def _sync_folder(folder: int) -> None:
    try:
        os.fsync(folder)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # It cannot sync folders at all.
            raise
