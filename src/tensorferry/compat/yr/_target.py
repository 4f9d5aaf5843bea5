"""Turns reads of a peer's raw addresses into reads of its regions."""

import bisect
import operator
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import tensorferry as ferry
from tensorferry._buffers import at_address, devices
from tensorferry._engine.address import Address
from tensorferry.compat.yr._arguments import Numbers

_MAX_KNOWN = 1 << 16
_START = operator.attrgetter("start")


class _Known(NamedTuple):
    start: int
    end: int
    remote: ferry.Remote


class Target:
    """Remembers which ranges a peer has registered, so that only a first read asks."""

    def __init__(self, engine: ferry.Engine, address: Address) -> None:
        self._engine = engine
        self._address = address
        self._lock = threading.Lock()
        self._known: list[_Known] = []

    def read(self, local: int, remote: int, length: int) -> None:
        self._afresh_if_stale(lambda: self._read(local, remote, length))

    def read_batch(self, local: Numbers, remote: Numbers, lengths: Numbers) -> None:
        self._afresh_if_stale(lambda: self._read_batch(local, remote, lengths))

    def _afresh_if_stale(self, read: Callable[[], None]) -> None:
        """The peer may have registered the range anew, or restarted."""
        try:
            read()
        except (ferry.StaleTicketError, ferry.PeerLostError):
            with self._lock:
                self._known.clear()
            read()

    def _read(self, local: int, remote: int, length: int) -> None:
        known = self._holding(remote, remote + length)
        known.remote.read(at_address(local, length), remote - known.start)

    def _read_batch(self, local: Numbers, remote: Numbers, lengths: Numbers) -> None:
        local_ends = local + lengths
        if (local_ends < local).any() or (remote + lengths < remote).any():
            raise ferry.InvalidArgumentError("a range wraps around the address space")
        groups = self._group_by_region(remote, lengths)
        order = np.argsort(local)
        if (local[order][1:] < local_ends[order][:-1]).any():
            # The original fills them in order, so the last one wins.
            for entry in zip(local.tolist(), remote.tolist(), lengths.tolist(), strict=True):
                self._read(*entry)
            return

        span = _span_on_host(local, local_ends)
        transfers = []
        try:
            for known, rows in groups:
                offsets, sizes = remote[rows] - np.uint64(known.start), lengths[rows]
                batch = *_destination(span, local[rows], sizes), offsets, sizes
                if len(groups) == 1:
                    known.remote.read_blocks(*batch)
                else:
                    transfers.append(known.remote.start_read_blocks(*batch))
            for transfer in transfers:
                transfer.wait()
        finally:
            for transfer in transfers:
                transfer.cancel()

    def _group_by_region(self, remote: Numbers, lengths: Numbers) -> list[tuple[_Known, Numbers]]:
        order = np.argsort(remote)
        starts, ends = remote[order], (remote + lengths)[order]
        groups, first = [], 0
        while first < len(order):
            known = self._holding(int(starts[first]), int(ends[first]))
            last = int(starts.searchsorted(np.uint64(known.end)))
            furthest = first + int(ends[first:last].argmax())
            if ends[furthest] > known.end:
                # Raises, unless the registration has grown since we learnt of it.
                self._holding(int(starts[furthest]), int(ends[furthest]))
                raise ferry.StaleTicketError(f"the registrations of {self._address} have changed")
            groups.append((known, order[first:last].astype(np.uint64)))
            first = last
        return groups

    def _holding(self, start: int, end: int) -> _Known:
        with self._lock:
            place = bisect.bisect_right(self._known, start, key=_START)
            if place and end <= self._known[place - 1].end:
                return self._known[place - 1]
        refusal = f"{start:#x} to {end:#x} is not inside one registration of {self._address}"
        found = self._engine._peers.look_up(self._address, start)
        if found is None or not found.start <= start < end <= found.start + found.nbytes < 1 << 64:
            raise ferry.AccessDeniedError(refusal)
        known = _Known(found.start, found.start + found.nbytes, self._engine.open(found.ticket))
        self._remember(known)
        return known

    def _remember(self, known: _Known) -> None:
        with self._lock:
            if len(self._known) >= _MAX_KNOWN:
                self._known.clear()
            first = bisect.bisect_right(self._known, known.start, key=operator.attrgetter("end"))
            last = bisect.bisect_left(self._known, known.end, key=_START)
            self._known[first:last] = [known]


def _span_on_host(starts: Numbers, ends: Numbers) -> ferry.Buffer | None:
    """The kernel does the copying, so its gaps are never touched."""
    if devices.any_holds(starts):
        return None
    low = int(starts.min())
    return ferry.Buffer(low, int(ends.max()) - low)


def _destination(
    span: ferry.Buffer | None, starts: Numbers, lengths: Numbers
) -> tuple[object, Numbers]:
    """Buffers that hold these ranges, and each range's offset in them."""
    if span is not None:
        return span, starts - np.uint64(span.address)
    return list(map(at_address, starts.tolist(), lengths.tolist())), np.cumsum(lengths) - lengths
