"""The owner's side of registered memory."""

from typing import TYPE_CHECKING

from tensorferry import _native
from tensorferry._engine.closing import Closing
from tensorferry._engine.ticket import Ticket

if TYPE_CHECKING:
    from tensorferry._engine.engine import CoreEngine


class Region(Closing):
    """Memory that the holders of its ticket can reach, until it or its engine is closed."""

    def __init__(self, engine: "CoreEngine", native: _native.Region, writable: bool) -> None:
        self._engine = engine
        self._native = native
        self._ticket = Ticket._make(
            engine._address, engine._native.id, native.id, native.secret, engine._others
        )
        self._nbytes = native.nbytes
        self._writable = writable

    @property
    def ticket(self) -> Ticket:
        self._engine._require_not_inherited()
        return self._ticket

    @property
    def nbytes(self) -> int:
        return self._nbytes

    @property
    def writable(self) -> bool:
        return self._writable

    @property
    def closed(self) -> bool:
        return self._native.closed

    def close(self) -> None:
        """Make the ticket stale and let go of the memory.

        Once this returns, no peer changes that memory, and no read that sees it change succeeds.
        No peer can delay it.
        """
        self._native.close()
        self._engine._forget(self._ticket._region)

    def __repr__(self) -> str:
        state = "closed" if self.closed else "writable" if self._writable else "read-only"
        return f"<Region {self._ticket._region} of {self._nbytes} bytes, {state}>"
