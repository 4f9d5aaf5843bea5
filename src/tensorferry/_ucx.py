"""Finding UCX, which is optional and loaded on first use."""

import importlib.util
import os
from pathlib import Path

from tensorferry import _native
from tensorferry._errors import UnavailableError

_NAME = "libucp.so.0"
REMEDY = (
    "install UCX from your distribution (libucx0, or ucx) or your fabric's vendor; "
    "`pip install libucx-cu12` gives one with no InfiniBand"
)


def load(wheel_first: bool = False) -> None:
    """Load libucp unless this process has. The system's knows the fabric; the wheel's is newer."""
    chosen = os.environ.get("TENSORFERRY_UCX_LIBRARY")
    candidates = [*_in_wheel(), _NAME] if wheel_first else [_NAME, *_in_wheel()]
    failures = []
    for candidate in [chosen] if chosen else candidates:
        try:
            _native.load_ucx(candidate)
        except UnavailableError as error:
            failures.append(str(error))
        else:
            return
    raise UnavailableError(f"UCX could not be loaded ({'; '.join(failures)}): {REMEDY}")


def prepare_for(transports: tuple[str, ...]) -> None:
    if "ucx" in transports:
        load()
    if transports == ("ucx",):  # An engine with other transports can fall back on them.
        _native.require_usable_ucx()


def _in_wheel() -> list[str]:
    spec = importlib.util.find_spec("libucx")
    folders = spec.submodule_search_locations if spec else None
    return [str(Path(folder, "lib", _NAME)) for folder in folders or []]
