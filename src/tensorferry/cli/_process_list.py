"""Keeping a secret argument from the other users of the host."""

import contextlib
import ctypes
import os
from pathlib import Path

# The place of `arg_start` in /proc/self/stat, counted from the field after the command's name.
_ARGUMENTS_FIELD = 45


def hide(secret: str) -> None:
    """Overwrite it in this process's command line, which `ps` shows to everyone."""
    wanted = os.fsencode(secret)
    with contextlib.suppress(OSError):  # Without /proc there is no process list either.
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        start, end = map(int, fields[_ARGUMENTS_FIELD : _ARGUMENTS_FIELD + 2])
        if start:
            line = ctypes.string_at(start, end - start).replace(wanted, b"x" * len(wanted))
            ctypes.memmove(start, line, len(line))
