"""Which of a peer's regions holds each of its addresses."""

import bisect
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from tensorferry import _native
from tensorferry._engine.address import Address
from tensorferry._engine.published import INBOX_ADDRESS
from tensorferry._engine.ranges import ADDRESS_LIMIT, RangeTable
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


class OpenRegions:
    """Those of some regions that are open, and the native map that moves batches across them."""

    def __init__(
        self,
        engine: "CoreEngine",
        peer: Address,
        regions: Iterable[PeerRegion],
        inbox: PeerRegion | None,
    ) -> None:
        self._table = RangeTable(each for each in regions if each.remote)
        self._remotes = [each.remote for each in self._table.ranges if each.remote]
        entries = [
            (region.start, region.end, remote._native)
            for region, remote in zip(self._table.ranges, self._remotes, strict=True)
        ]
        notified = inbox.remote._native if inbox and inbox.remote else None
        self.map = _native.RegionMap(engine._native, str(peer), entries, notified)
        self._natives = {notified, *(native for *_, native in entries)}

    def has(self, region: PeerRegion) -> bool:
        """Whether the map has the region's newest connection."""
        return region.remote is not None and region.remote._native in self._natives

    def remotes_of(self, batch: _native.AddressBatch) -> list[Remote]:
        _, starts, lengths = batch.blocks().T
        indices = np.unique(self._table.find(starts, lengths))
        return [self._remotes[index] for index in indices.tolist() if index >= 0]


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
        self.open = OpenRegions(engine, self.address, (), None)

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
        self._refresh()

    def forget(self) -> bool:
        """The peer may have published a range anew, or restarted. False if it cannot be asked."""
        if self.looks_up:
            with self._lock:
                self._table, self.inbox = RangeTable(), None
            self._refresh()
        return self.looks_up

    def holding(self, batch: _native.AddressBatch, timeout: float | None) -> list[PeerRegion]:
        """The regions of a batch's blocks. It waits for the peer only if it ``looks_up``."""
        table, (_, starts, lengths) = self._table, batch.given().T
        indices = table.find(starts, lengths)
        regions = [table.ranges[index] for index in np.unique(indices[indices >= 0]).tolist()]
        missing = indices < 0
        found: list[PeerRegion] = []
        try:
            for start, length in sorted(np.column_stack([starts, lengths])[missing].tolist()):
                if not (found and start + length <= found[-1].end):
                    found.append(self._look_up(start, start + length, timeout))
        finally:
            if found:
                self._remember(found)
        return regions + found

    def connect(
        self, batch: _native.AddressBatch, notifies: bool, timeout: float | None
    ) -> OpenRegions:
        """Open what a batch needs, and connect again where a connection has ended."""
        regions = self.holding(batch, timeout)
        # The peer may have published a range again as writable.
        read_only = (each.remote and not each.remote.writable for each in regions)
        if batch.writes and any(read_only) and self.forget():
            regions = self.holding(batch, timeout)
        inbox = self.find_inbox(timeout) if notifies else None
        operation = "write" if batch.writes else "read"
        needed = [*regions, inbox] if inbox else regions
        for region in needed:
            if region.remote is None:
                region.remote = self._engine.open(region.ticket, timeout=timeout)
            elif not region.remote._native.connected:
                region.remote._reconnect(operation, timeout)
        if not all(self.open.has(each) for each in needed):
            self._refresh()
        return OpenRegions(self._engine, self.address, regions, inbox)

    def find_inbox(self, timeout: float | None) -> PeerRegion:
        if (inbox := self.inbox) is None:
            found = self._engine._peers.look_up(self.address, INBOX_ADDRESS, timeout=timeout)
            if found is None:
                raise PeerLostError(f"the engine at {self.address} takes no notifications")
            inbox = self.inbox = PeerRegion(INBOX_ADDRESS, 0, found.ticket)
        return inbox

    def _refresh(self) -> None:
        with self._lock:
            self.open = OpenRegions(self._engine, self.address, self._table.ranges, self.inbox)

    def _look_up(self, start: int, end: int, timeout: float | None) -> PeerRegion:
        found = None
        if self.looks_up:
            found = self._engine._peers.look_up(self.address, start, timeout=timeout)
        if not (found and found.start <= start < end <= found.start + found.nbytes < ADDRESS_LIMIT):
            raise AccessDeniedError(
                f"{start:#x} to {end:#x} is not inside one registration of {self.address}"
            )
        return PeerRegion(*found)

    def _remember(self, found: list[PeerRegion]) -> None:
        """They are in the order of their addresses, and replace the regions that they overlap."""
        starts = [each.start for each in found]

        def is_apart(old: PeerRegion) -> bool:
            before = bisect.bisect_left(starts, old.end)
            return before == 0 or found[before - 1].end <= old.start

        with self._lock:
            known = self._table.ranges[-_MAX_LOOKED_UP:]
            self._table = RangeTable([*filter(is_apart, known), *found])
