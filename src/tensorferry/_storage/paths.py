"""Opening files, with errors that name the file and keep the system's number."""

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import TypeAlias

from tensorferry._errors import AccessDeniedError, FerryError, FileError, InvalidArgumentError

PathLike: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]


class MissingFileError(FileError, FileNotFoundError):
    """There is no such file or folder."""


class FileDeniedError(FileError, AccessDeniedError):
    """This user may not open the file in that mode."""


class FolderError(FileError, IsADirectoryError):
    """A folder is where a file should be."""


_BY_NUMBER = {
    errno.ENOENT: MissingFileError,
    errno.EACCES: FileDeniedError,
    errno.EPERM: FileDeniedError,
    errno.EISDIR: FolderError,
}


def name_of(path: PathLike) -> str:
    try:
        if b"\0" not in os.fsencode(path):
            return os.fsdecode(path)
    except UnicodeEncodeError:
        pass
    raise InvalidArgumentError(f"no file can have the name {path!r}")


def printable(text: str) -> str:
    """A file's name need not be valid Unicode, but a message must."""
    return text.encode(errors="backslashreplace").decode()


@contextlib.contextmanager
def explaining(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except FerryError:
        raise
    except OSError as error:
        kind = _BY_NUMBER.get(error.errno or 0, FileError)
        raise kind(error.errno, f"{action} {printable(path)} failed: {error.strerror}") from None


@contextlib.contextmanager
def opened(path: str, flags: int) -> Iterator[int]:
    with explaining("opening", path):
        # Without the flag, opening a pipe would wait for its other end.
        fd = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o666)
    try:
        os.set_blocking(fd, True)
        yield fd
    finally:
        os.close(fd)
