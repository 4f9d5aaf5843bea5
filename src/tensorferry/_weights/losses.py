"""How often, and for how long, one call tries again after losing its version or its share."""

import time

from tensorferry._errors import VersionDroppedError
from tensorferry._weights.catalog import Catalog
from tensorferry._weights.source import Identity

MAX_MOVES = 8
_LOOK_SECONDS = (0.02, 0.5)  # The first and the longest pause between looks at a share.
_ROOM_SECONDS = 15.0


def pause_after(waited: float, limit: float) -> float | None:
    """How long to wait before the next look. None once the time is up."""
    if waited >= limit:
        return None
    return min(max(waited / 4, _LOOK_SECONDS[0]), _LOOK_SECONDS[1], limit - waited)


def longest_wait_for_room(timeout: float) -> float:
    """A reader then tries without room, which it does not need if the trainer has paused."""
    return min(timeout / 2, _ROOM_SECONDS)


class Losses:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.tried: Identity | None = None
        self._moves = 0
        self._first_move_at = 0.0
        self._lost_at: float | None = None

    def count_move(self, catalog: Catalog, address: str) -> float:
        """Return how long to wait for room among the versions that the share keeps."""
        now = time.monotonic()
        self._first_move_at = self._first_move_at if self._moves else now
        self._moves += 1
        waited = now - self._first_move_at
        if self._moves > MAX_MOVES and (not catalog.room or waited >= self.timeout):
            remedy = "share it with snapshots" if catalog.live else "share it with a higher keep"
            if catalog.room:
                remedy = f"other readers had the share's room for {waited:.1f} s, so {remedy}"
                remedy += ", pass a longer timeout"
            raise VersionDroppedError(
                f"fetch from {address} failed: {self._moves} versions in a row were "
                f"dropped before they had arrived; {remedy}, or publish less often"
            )
        return longest_wait_for_room(self.timeout) / 2.0 ** max(MAX_MOVES - self._moves, 0)

    def pause(self) -> float | None:
        """How long to wait before looking for a lost share again. None once the time is up."""
        now = time.monotonic()
        self._lost_at = now if self._lost_at is None else self._lost_at
        return pause_after(now - self._lost_at, self.timeout)
