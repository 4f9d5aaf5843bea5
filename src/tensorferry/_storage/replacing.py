"""Writing a file so that its name shows the old contents or the new, whatever happens."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator

from tensorferry._errors import InvalidArgumentError
from tensorferry._storage import drafts, paths
from tensorferry._storage.file import File


@contextlib.contextmanager
def replacing(path: str) -> Iterator[File]:
    """Give an empty file, which durably takes the place of ``path`` if the block ends well."""
    folder_path, name = os.path.split(path)
    with contextlib.ExitStack() as cleanup:
        with paths.explaining("saving", path):
            mode = _mode_to_keep(path)
            folder = os.open(folder_path or ".", os.O_RDONLY | os.O_DIRECTORY)
            cleanup.callback(os.close, folder)
            fd, draft, named = cleanup.enter_context(drafts.created(name, folder))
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


def _sync_folder(folder: int) -> None:
    try:
        os.fsync(folder)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # It cannot sync folders at all.
            raise
