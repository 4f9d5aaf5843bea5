"""When an engine that was given no key takes that of the key file."""

import contextlib

from tensorferry import _native
from tensorferry._engine import key_file
from tensorferry._errors import FerryError


class DefaultKey:
    def __init__(
        self, engine: _native.Engine, security: _native.Security, given: bytes | None
    ) -> None:
        self._engine = engine
        self._missing = given is None and security is not _native.Security.none
        # A peer that was given this key demands it even with a ticket. Otherwise tickets need no
        # key, so a missing or bad file is no error yet.
        with contextlib.suppress(FerryError):
            if self._missing and (key := key_file.read()):
                self._use(key)

    def require(self) -> None:
        """Call it before whatever has no ticket. It makes the file if there is none."""
        if self._missing:
            self._use(key_file.read_or_make())

    def _use(self, key: bytes) -> None:
        self._engine.set_default_key(key)
        self._missing = False
