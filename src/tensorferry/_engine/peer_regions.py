"""Which of a peer's regions holds each of its addresses."""

import itertools
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from tensorferry._engine.address import Address
from tensorferry._engine.published import INBOX_ADDRESS
from tensorferry._engine.ranges import ADDRESS_LIMIT, Blocks, RangeTable
from tensorferry._engine.remote import Remote
from tensorferry._engine.ticket import Ticket
from tensorferry._errors import AccessDeniedError, InvalidArgumentError, PeerLostError

if TYPE_CHECKING:
    from tensorferry._engine.engine import CoreEngine

_MAX_LOOKED_UP = 1 << 12


class PeerRegion:
    """It is opened on first use."""

    __slots__ = ("end", "remote", "start", "ticket")

    def __init__(self, start: int, nbytes: int, ticket: Ticket) -> None:
        self.start, self.end, self.ticket = start, start + nbytes, ticket
        self.remote: Remote | None = None


class PeerRegions:
    """With the ticket of its engine, they are those that it is told. Otherwise it asks the peer."""

    def __init__(self, engine: "CoreEngine", peer: Address | Ticket) -> None:
        self._engine = engine
        self._ticket = peer if isinstance(peer, Ticket) else None
        self.address = peer._address if isinstance(peer, Ticket) else peer
        self.looks_up = self._ticket is None
        self.inbox = PeerRegion(INBOX_ADDRESS, 0, self._ticket) if self._ticket else None
        self._lock = threading.Lock()
        self._table: RangeTable[PeerRegion] = RangeTable()

    def replace(self, regions: Iterable[tuple[int, int, Ticket]]) -> None:
        if self._ticket is None:
            raise InvalidArgumentError("a peer that was given by its address finds its own regions")
        known = {(each.start, each.end, each.ticket): each for each in self._table.ranges}
        new = []
        for start, nbytes, ticket in regions:
            if ticket._owner != self._ticket._owner:
                raise InvalidArgumentError(f"{ticket!r} is of another engine than this peer")
            if not 0 <= start <= start + nbytes < ADDRESS_LIMIT:
                raise InvalidArgumentError(
                    f"{nbytes} bytes at {start:#x} are no range of addresses"
                )
            new.append(
                known.get((start, start + nbytes, ticket)) or PeerRegion(start, nbytes, ticket)
            )
        self._table = RangeTable(new)

    def forget(self) -> None:
        """The peer may have published a range anew, or restarted."""
        with self._lock:
            self._table, self.inbox = RangeTable(), None

    def holding(self, start: int, end: int) -> PeerRegion | None:
        """It looks only among the regions that are known."""
        return self._table.holding(start, end)

    def split(self, blocks: Blocks, timeout: float | None) -> list[tuple[PeerRegion, Blocks]]:
        """The blocks of each region. It waits for the peer only if it ``looks_up``."""
        table = self._table
        if len(blocks.remote) == 1:
            start = int(blocks.remote[0])
            end = start + int(blocks.lengths[0])
            return [(table.holding(start, end) or self._look_up(start, end, timeout), blocks)]
        indices, regions = table.find(blocks.remote, blocks.lengths), list(table.ranges)
        while len(missing := np.flatnonzero(indices < 0)):
            starts, ends = blocks.remote[missing], (blocks.remote + blocks.lengths)[missing]
            regions.append(found := self._look_up(int(starts[0]), int(ends[0]), timeout))
            indices[missing[(found.start <= starts) & (ends <= found.end)]] = len(regions) - 1
        if not len(indices):
            return []
        order = indices.argsort(kind="stable")
        ordered = blocks.rows(order)
        edges = [0, *(np.flatnonzero(np.diff(indices[order])) + 1).tolist(), len(order)]
        return [
            (regions[indices[order[first]]], ordered.rows(slice(first, last)))
            for first, last in itertools.pairwise(edges)
        ]

    def find_inbox(self, timeout: float | None) -> PeerRegion:
        if (inbox := self.inbox) is None:
            found = self._engine._peers.look_up(self.address, INBOX_ADDRESS, timeout=timeout)
            if found is None:
                raise PeerLostError(f"the engine at {self.address} takes no notifications")
            inbox = self.inbox = PeerRegion(INBOX_ADDRESS, 0, found.ticket)
        return inbox

    def open(self, region: PeerRegion, timeout: float | None) -> Remote:
        if region.remote is None:
            region.remote = self._engine.open(region.ticket, timeout=timeout)
        return region.remote

    def _look_up(self, start: int, end: int, timeout: float | None) -> PeerRegion:
        found = None
        if self.looks_up:
            found = self._engine._peers.look_up(self.address, start, timeout=timeout)
        if not (found and found.start <= start < end <= found.start + found.nbytes < ADDRESS_LIMIT):
            raise AccessDeniedError(
                f"{start:#x} to {end:#x} is not inside one registration of {self.address}"
            )
        new = PeerRegion(*found)
        with self._lock:
            known = self._table.ranges[-_MAX_LOOKED_UP:]
            apart = [each for each in known if each.end <= new.start or new.end <= each.start]
            self._table = RangeTable([*apart, new])
        return new
