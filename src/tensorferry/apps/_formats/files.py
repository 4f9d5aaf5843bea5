"""The one place where an application's files are opened and decoded."""

import os
import stat
from pathlib import Path

from tensorferry.apps._errors import AppFileError, MissingAppFileError

StrPath = str | os.PathLike[str]

_LARGEST_FILE = 256 << 20


def sibling(path: StrPath, suffix: str) -> Path:
    """The application's file with this suffix."""
    return Path(os.path.splitext(path)[0] + suffix)


def read_bytes(path: StrPath) -> bytes:
    name = os.fspath(path)
    try:
        status = os.stat(name)
        # Opening a pipe could wait for ever.
        if not stat.S_ISREG(status.st_mode):
            raise AppFileError(f"{name}: not a regular file")
        if status.st_size > _LARGEST_FILE:
            raise AppFileError(
                f"{name}: {status.st_size} bytes is over the limit of {_LARGEST_FILE}"
            )
        return Path(name).read_bytes()
    except FileNotFoundError:
        raise MissingAppFileError(
            f"Failed to open file '{name}' for reading: it does not exist"
        ) from None
    except AppFileError:
        raise
    except OSError as error:
        raise AppFileError(f"Failed to open file '{name}' for reading: {error.strerror}") from error


def read_text(path: StrPath) -> str:
    """The file's UTF-8 text, with plain newlines and no byte-order mark."""
    # Stray bytes are harmless in a comment, and anywhere else the parser names their line.
    text = read_bytes(path).decode("utf-8-sig", errors="replace")
    if "\0" in text:
        raise AppFileError(f"{os.fspath(path)}: holds binary data where UTF-8 text was expected")
    return text.replace("\r\n", "\n").replace("\r", "\n")
