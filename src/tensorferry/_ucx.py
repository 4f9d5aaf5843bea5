"""Finding UCX, which is optional and loaded on first use."""

import ctypes
import functools
import importlib.util
import os
from pathlib import Path

from tensorferry._errors import UnavailableError

_NAME = "libucp.so.0"
REMEDY = (
    "install UCX from your distribution (libucx0, or ucx) or your fabric's vendor; "
    "`pip install libucx-cu12` gives one with no InfiniBand"
)


@functools.cache
def library_path() -> str:
    """A name under which libucp loads. The system's comes first, as it knows the fabric."""
    chosen = os.environ.get("TENSORFERRY_UCX_LIBRARY")
    failures = []
    for candidate in [chosen] if chosen else [_NAME, *_in_wheel()]:
        try:
            ctypes.CDLL(candidate)
        except OSError as error:
            failures.append(str(error))
        else:
            return candidate
    raise UnavailableError(f"UCX could not be loaded ({'; '.join(failures)}): {REMEDY}")


def _in_wheel() -> list[str]:
    spec = importlib.util.find_spec("libucx")
    folders = spec.submodule_search_locations if spec else None
    return [str(Path(folder, "lib", _NAME)) for folder in folders or []]
