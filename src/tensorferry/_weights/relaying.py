"""A subscription's staging buffer, which other subscribers can read while it fills."""

import time
import weakref
from collections.abc import Callable

import numpy as np

from tensorferry._buffers.spec import Bytes, private_bytes
from tensorferry._engine import description
from tensorferry._engine.address import network_id
from tensorferry._engine.closing import Closing
from tensorferry._engine.region import Region
from tensorferry._plan.moves import Needs
from tensorferry._plan.plan import Plan
from tensorferry._weights.catalog import Note, Offer
from tensorferry._weights.client import ShareClient
from tensorferry._weights.download import Download
from tensorferry._weights.relays import Relays, Rounds
from tensorferry._weights.source import Identity, Source
from tensorferry._weights.staging import Payload, StagingBuffer, lease_for

# Less than this arrives sooner than a relay is found.
_MIN_RELAYED_BYTES = 1 << 20


class Stager(Closing):
    def __init__(
        self, client: ShareClient, relay: bool, allocate: Callable[[int], Bytes] = private_bytes
    ) -> None:
        self._allocate = allocate
        self._client = client
        self._relays = Relays(client.engine) if relay else None
        self._memory: Bytes | None = None
        self._user: weakref.ref[StagingBuffer] | None = (
            None  # What has the memory until its commit.
        )
        self._staged: tuple[Identity, str] | None = None  # What the memory holds, all of it.
        self._region: Region | None = None
        self._rounds: Rounds | None = None

    def stage(self, source: Source, plan: Plan) -> Payload:
        if lease := lease_for(source, plan):
            return lease
        needs, memory = plan.needs, self._memory
        user = self._user() if self._user else None
        if memory is not None and self._staged == (source.identity, needs.digest):
            return user or self._lend(needs, memory)
        self._withdraw()
        if user or memory is None or memory.nbytes != needs.nbytes:
            self._memory = memory = None  # The old memory goes before the new comes.
            self._memory = memory = self._allocate(needs.nbytes)
        buffer = StagingBuffer(needs, memory)
        self._user = None
        try:
            if self._relays and needs.nbytes >= _MIN_RELAYED_BYTES:
                self._read_with_others(self._relays, source, buffer)
            else:
                buffer.read_from(source)
        except BaseException:
            self._withdraw()
            raise
        self._staged = source.identity, needs.digest
        return self._lend(needs, memory)

    def close(self) -> None:
        self._withdraw()
        self._memory = self._rounds = None

    def _lend(self, needs: Needs, memory: Bytes) -> StagingBuffer:
        buffer = StagingBuffer(needs, memory)
        self._user = weakref.ref(buffer)
        return buffer

    def _withdraw(self) -> None:
        """Once this returns, no other subscriber's read of the memory succeeds."""
        region, self._region, self._staged = self._region, None, None
        if region:
            region.close()
            self._client.note(offer=None)

    def _read_with_others(self, relays: Relays, source: Source, buffer: StagingBuffer) -> None:
        needs, client, number = buffer.needs, self._client, source.identity.number
        if self._rounds is None or self._rounds.needs is not needs:
            self._rounds = Rounds(needs)
        rounds, table = self._rounds, np.ascontiguousarray(needs.runs)
        self._region = region = client.engine._register(
            [buffer.memory, table], False, description.encode(rounds=0, depth=0)
        )
        offer = Offer(number, str(region.ticket), needs.digest, len(table), network_id())
        client.note(offer=offer, fetching=number)
        asked = time.monotonic()
        notes = client.notes(source.waiter)
        round_trip = time.monotonic() - asked
        candidates = [
            each for each in _candidates(notes, offer) if relays.is_within_reach(each, offer.host)
        ]

        def announce(done: int, depth: int) -> None:
            region._native.post(description.encode(rounds=done, depth=depth))

        Download(source, buffer.memory, rounds, relays, candidates, announce, round_trip).run()


def _candidates(notes: list[Note], ours: Offer) -> list[Offer]:
    """The offers to read from, best first.

    A subscriber reads only from those that have finished or began before it, so no two wait for
    each other. It prefers its own host, and then the host that began last. That makes a chain, in
    which each host's link carries one copy in each direction.
    """
    offers: list[Offer] = []
    earlier = True
    for note in notes:
        earlier &= note.offer != ours
        if note.offer and note.offer != ours and note.offer.version == ours.version:
            offers += [note.offer] if earlier or note.fetching != ours.version else []
    hosts = {host: place for place, host in enumerate(dict.fromkeys(each.host for each in offers))}
    hosts[ours.host] = len(hosts)
    return sorted(offers, key=lambda offer: -hosts[offer.host])
