"""The user's private file that holds the key of engines that are given none."""

import contextlib
import os
import secrets
import stat
import tempfile
from pathlib import Path

from tensorferry._errors import AccessDeniedError, UnavailableError

_MAX_BYTES = 4096


def path() -> Path:
    # The XDG specification says to ignore a relative path.
    folder = Path(os.environ.get("XDG_CONFIG_HOME", ""))
    if not folder.is_absolute():
        folder = Path(os.path.expanduser("~/.config"))
    if not folder.is_absolute():
        raise UnavailableError(
            "this user has no home folder for a key file: set TENSORFERRY_KEY or XDG_CONFIG_HOME"
        )
    return folder / "tensorferry" / "key"


def read() -> bytes | None:
    """The key, without the white space around it, or None if there is no file."""
    file = path()
    try:
        # Opening a FIFO must not block.
        with open(os.open(file, os.O_RDONLY | os.O_NONBLOCK), "rb") as opened:
            status = os.fstat(opened.fileno())
            contents = opened.read(_MAX_BYTES + 1) if stat.S_ISREG(status.st_mode) else b""
    except FileNotFoundError:
        return None
    except OSError as error:
        raise _unusable(f"reading the key file {file}", error) from None
    if status.st_uid != os.geteuid():
        raise AccessDeniedError(
            f"the key file {file} belongs to another user: set TENSORFERRY_KEY or XDG_CONFIG_HOME"
        )
    if status.st_mode & 0o077:
        raise AccessDeniedError(f"other users can open the key file: run `chmod 600 {file}`")
    if not contents.strip() or len(contents) > _MAX_BYTES:
        raise UnavailableError(
            f"{file} holds no key of 1 to {_MAX_BYTES} bytes: delete it, and a new one is made"
        )
    return contents.strip()


def read_or_make() -> bytes:
    if key := read():
        return key
    file = path()
    try:
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        # Of processes that start together, one links its whole draft and all read that.
        with tempfile.NamedTemporaryFile(dir=file.parent, prefix=".key-") as draft:
            draft.write(secrets.token_hex(32).encode() + b"\n")
            draft.flush()
            os.fsync(draft.fileno())
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, file)
    except OSError as error:
        raise _unusable(f"making the key file {file}", error) from None
    if key := read():
        return key
    raise UnavailableError(f"the key file {file} is a link to nothing: delete it")


def _unusable(action: str, error: OSError) -> UnavailableError:
    return UnavailableError(
        f"{action} failed: {error.strerror}; set TENSORFERRY_KEY, or XDG_CONFIG_HOME to a folder "
        "of your own"
    )
