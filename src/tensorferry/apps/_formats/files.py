"""The one place where an application's files are opened and decoded."""

import codecs
import os
import stat
from pathlib import Path

from tensorferry.apps._errors import AppFileError, MissingAppFileError

StrPath = str | os.PathLike[str]

_LARGEST_FILE = 256 << 20
# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_MARKED_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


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
    """The file's text with plain newlines, whichever editor saved it."""
    data = read_bytes(path)
    encoding = next(
        (name for mark, name in _MARKED_ENCODINGS.items() if data.startswith(mark)), "utf-8-sig"
    )
    # Stray bytes are harmless in a comment, and anywhere else the parser names their line.
    text = data.decode(encoding, errors="replace")
    if "\0" in text:
        raise AppFileError(f"{os.fspath(path)}: holds binary data where text was expected")
    return text.replace("\r\n", "\n").replace("\r", "\n")
