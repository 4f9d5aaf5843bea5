"""Filling a staging buffer from relays where they have the bytes, and from the share elsewhere."""

import collections
import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tensorferry._buffers.spec import Bytes
from tensorferry._engine.log import log
from tensorferry._errors import FerryError
from tensorferry._plan import tables
from tensorferry._weights.catalog import Offer
from tensorferry._weights.relays import STALL_SECONDS, Portion, Relay, Relays, Rounds
from tensorferry._weights.source import Source

# A batch is passed on once all of it is here, so its time adds up along a chain of relays.
_BATCH_SECONDS = 0.03
_BATCH_ROUND_TRIPS = 8
_MAX_OPENED = 32
_MAX_FAILURES = 4
# Relays are compared with the share after a while. Each waits longer than the one that it reads
# from, so that only the first behind a slow one leaves it.
_PROBE_AFTER_SECONDS = 1.0
_PROBE_STAGGER_SECONDS = 0.5
_PROBE_BYTES = 1 << 20
_RATE_SECONDS = 0.4
_SLOW_FACTOR = 3


class _Feed(NamedTuple):
    relay: Relay
    portion: Portion  # The starts of its runs are places in the relay's buffer.


class _RelayFailedError(Exception):
    pass


class Download:
    """``announce`` gets the number of rounds that are here, and of the relays that they passed."""

    def __init__(
        self,
        source: Source,
        memory: Bytes,
        rounds: Rounds,
        relays: Relays,
        candidates: list[Offer],
        announce: Callable[[int, int], None],
        round_trip: float,
    ) -> None:
        self._source = source
        self._waiter = source.waiter
        self._memory = memory
        self._rounds = rounds
        self._relays = relays
        self._candidates = candidates
        self._announce = announce
        self._batch_seconds = max(_BATCH_SECONDS, _BATCH_ROUND_TRIPS * round_trip)
        self._open: dict[Offer, Relay] = {}
        self._feeds: list[_Feed] = []
        self._rest: Portion | None = None  # What the share has to supply. None until it is known.
        self._done = self._depth = self._failures = self._nbytes = 0
        self._batch = 1
        self._history = collections.deque([(time.monotonic(), 0)])
        self._probe_at = self._probe_interval = 0.0

    def run(self) -> None:
        try:
            with self._waiter.beating(self._post):
                while self._done < self._rounds.count:
                    with contextlib.suppress(_RelayFailedError):
                        self._step(self._rest or self._assign())
        finally:
            for relay in self._open.values():
                relay.close()

    def _post(self) -> None:
        self._announce(self._done, self._depth)

    def _step(self, rest: Portion) -> None:
        if self._feeds and time.monotonic() > self._probe_at:
            return self._probe()
        end = min(self._done + self._batch, self._rounds.count)
        for feed in self._feeds:
            end = min(end, self._reach_of(feed, end))
            if end == self._done:
                with self._blaming(feed.relay.offer):
                    return feed.relay.await_post(self._waiter)
        started = time.monotonic()
        self._read(end, rest, self._feeds)
        fitting = (end - self._done) * self._batch_seconds / (time.monotonic() - started)
        self._batch = int(min(max(fitting, 1), 4 * self._batch, self._rounds.count))
        return self._advance(end)

    def _reach_of(self, feed: _Feed, wanted: int) -> int:
        """The first round in which the relay lacks something that it is to supply."""
        with self._blaming(feed.relay.offer):
            if feed.relay.progress[0] < wanted:
                feed.relay.board.refresh(self._waiter)
            rounds, depth = feed.relay.progress
        if depth >= self._depth:
            self._probe_at += (depth + 1 - self._depth) * _PROBE_STAGGER_SECONDS
            self._depth = depth + 1
        lacking = feed.portion.next_round(max(rounds, self._done))
        return self._rounds.count if lacking is None else lacking

    def _read(self, end: int, rest: Portion, feeds: list[_Feed]) -> None:
        with contextlib.ExitStack() as running:
            transfers = []
            for relay, portion in feeds:
                if len(runs := portion.between(self._done, end)):
                    with self._blaming(relay.offer):
                        transfer = relay.board.remote.start_read_blocks(
                            self._memory, runs[:, 2], runs[:, 0], runs[:, 1], timeout=STALL_SECONDS
                        )
                    running.callback(transfer.cancel)
                    transfers.append((relay, transfer))
            by_rank = self._rounds.needs.by_rank(rest.between(self._done, end))
            self._source.read([(rank, self._memory, runs) for rank, runs in by_rank])
            for relay, transfer in transfers:
                with self._blaming(relay.offer):
                    self._waiter.ends_within(transfer._pending, STALL_SECONDS + self._batch_seconds)
                    transfer.wait(0)
                self._source.nbytes += transfer.nbytes

    def _advance(self, end: int) -> None:
        self._nbytes += int(self._rounds.all.between(self._done, end)[:, 1].sum())
        self._done = end
        self._post()
        self._history.append((now := time.monotonic(), self._nbytes))
        while self._history[1][0] < now - _RATE_SECONDS:
            self._history.popleft()

    def _probe(self) -> None:
        """Read a little from the share, and leave the relays if that is much faster."""
        since, nbytes = self._history[0]
        started = time.monotonic()
        rate = (self._nbytes - nbytes) / (started - since)
        self._probe_interval *= 2
        self._probe_at = started + self._probe_interval
        if rate * _PROBE_AFTER_SECONDS > self._memory.nbytes - self._nbytes:
            return
        rounds = -(-_PROBE_BYTES * self._rounds.count // self._memory.nbytes)
        end, before = min(self._done + max(rounds, self._batch), self._rounds.count), self._nbytes
        self._read(end, self._rounds.all, [])
        self._advance(end)
        if (self._nbytes - before) / (time.monotonic() - started) > _SLOW_FACTOR * rate:
            slowest = min(self._feeds, key=lambda feed: feed.relay.progress[0])
            self._drop(slowest.relay.offer, "the share is much faster")

    def _assign(self) -> Portion:
        """Give each run that is still wanted to the best relay that has it."""
        needs, wanted = self._rounds.needs, self._rounds.all.between(self._done, self._rounds.count)
        self._feeds, digests = [], set()
        for offer in self._candidates if self._failures < _MAX_FAILURES else ():
            if not len(wanted) or len(self._open) >= _MAX_OPENED:
                break
            known = self._relays.table_of(offer, needs)
            if offer.digest in digests or not (
                known is None or len(tables.overlay(wanted, known)[0])
            ):
                continue
            self._waiter.check()
            with self._blaming(offer):
                relay = self._open.get(offer) or self._relays.open(offer, needs, self._waiter)
            self._open[offer] = relay
            digests.add(offer.digest)
            runs, places, wanted = tables.overlay(wanted, relay.runs)
            if len(runs):
                portion = Portion(np.column_stack([places, runs[:, 1:]]), self._rounds.of(runs))
                self._feeds.append(_Feed(relay, portion))
        self._rest = self._rounds.portion(wanted)
        self._batch, self._depth, self._probe_interval = 1, 0, _PROBE_AFTER_SECONDS
        self._probe_at = time.monotonic() + _PROBE_AFTER_SECONDS
        return self._rest

    @contextlib.contextmanager
    def _blaming(self, offer: Offer) -> Iterator[None]:
        try:
            yield
        except FerryError as error:
            self._waiter.check()
            self._drop(offer, error)
            raise _RelayFailedError from None

    def _drop(self, offer: Offer, cause: object) -> None:
        log(logging.INFO, f"version {offer.version} no longer comes from a relay: {cause}")
        self._candidates.remove(offer)
        self._failures += 1
        self._rest = None
        if relay := self._open.pop(offer, None):
            relay.close()
