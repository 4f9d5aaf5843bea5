"""A peer's memory by address, across all its regions."""

import collections
import functools
import math
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from tensorferry import _native
from tensorferry._buffers import at_address
from tensorferry._engine.address import Address
from tensorferry._engine.closing import ClosingWriter
from tensorferry._engine.peer_regions import PeerRegion, PeerRegions
from tensorferry._engine.ranges import (
    Addresses,
    Blocks,
    checked_blocks,
    local_buffers,
    single_block,
)
from tensorferry._engine.remote import Remote
from tensorferry._engine.settings import checked_timeout
from tensorferry._engine.stats import code_of
from tensorferry._engine.ticket import Ticket, as_ticket
from tensorferry._engine.transfer import Transfer
from tensorferry._errors import (
    ClosedError,
    InvalidArgumentError,
    LinkDownError,
    PeerLostError,
    StaleTicketError,
    TransferCancelledError,
    TransferTimeoutError,
)

if TYPE_CHECKING:
    from tensorferry._engine.engine import CoreEngine

MAX_NOTIFICATION_BYTES = 64 << 10

# A verb of `_native.Remote`, and its arguments up to the notification.
_Call: TypeAlias = tuple[str, tuple[Any, ...]]
_Parts: TypeAlias = list[tuple[PeerRegion, Blocks]]


class BatchTransfer(Transfer[None]):
    """Its parts are transfers in single regions."""

    __slots__ = ("_first", "_request")

    _pending: _native.CompoundOp

    def __init__(self, source: object, batch: _native.CompoundOp, request: "_Request") -> None:
        super().__init__(source, batch, None)
        self._request = request
        self._first: _native.Pending | None = None

    @property
    def transport(self) -> str:
        """That of its first part. It is empty until that has started."""
        return _native.transport_of(self._first) if self._first else ""

    @property
    def passed_over(self) -> dict[str, str]:
        return _native.passed_over_by(self._first) if self._first else {}

    @property
    def nbytes(self) -> int:
        return int(self._request.blocks.lengths.sum())


class _Request(NamedTuple):
    writes: bool
    blocks: Blocks
    notify: bytes | None
    timeout: float


class AddressSpace(ClosingWriter):
    """What ``engine.attach`` returns. Any thread may use it.

    A verb takes the local addresses, the peer's addresses and the lengths of its blocks, as lists
    or single numbers. Each block must lie inside one of the peer's regions, which is checked before
    any byte moves. Where destinations overlap, the last block wins. Keep the local memory alive
    until the transfer is done. ``notify`` goes to the peer's engine once all the data has landed.

    A ``start_`` verb never waits for the peer. What has to, such as a first connection, runs in
    order on a thread of this object's.
    """

    def __init__(self, engine: "CoreEngine", peer: Address | Ticket) -> None:
        self._engine = engine
        self._regions = PeerRegions(engine, peer)
        self._lock = threading.RLock()
        self._queue: collections.deque[tuple[BatchTransfer, Callable[[], None]]]
        self._queue = collections.deque()
        self._started: dict[_native.CompoundOp, bool] = {}  # Each with whether it changes the peer.
        self._prune_at = 16
        self._closed = False

    @property
    def peer(self) -> str:
        return str(self._regions.address)

    @property
    def closed(self) -> bool:
        return self._closed or self._engine.closed

    def set_regions(self, regions: Iterable[tuple[int, int, Ticket | str]]) -> None:
        """Give the address, size and ticket of each region of a peer that was attached by ticket.

        They replace the earlier ones, and may overlap.
        """
        self._regions.replace((start, size, as_ticket(ticket)) for start, size, ticket in regions)

    def read(
        self,
        local: Addresses,
        remote: Addresses,
        lengths: Addresses,
        *,
        notify: bytes | None = None,
        timeout: float | None = None,
    ) -> None:
        if notify is not None or not self._try_one(False, local, remote, lengths, timeout):
            self._move(self._request(False, local, remote, lengths, notify, timeout))

    def write(
        self,
        local: Addresses,
        remote: Addresses,
        lengths: Addresses,
        *,
        notify: bytes | None = None,
        timeout: float | None = None,
    ) -> None:
        if notify is not None or not self._try_one(True, local, remote, lengths, timeout):
            self._move(self._request(True, local, remote, lengths, notify, timeout))

    def notify(self, payload: bytes, *, timeout: float | None = None) -> None:
        """Put up to 64 KiB in the queue of the peer's engine, after the earlier notifications."""
        self.start_notify(payload, timeout=timeout).wait()

    def start_read(
        self,
        local: Addresses,
        remote: Addresses,
        lengths: Addresses,
        *,
        notify: bytes | None = None,
        timeout: float | None = None,
    ) -> Transfer[None]:
        return self._start(self._request(False, local, remote, lengths, notify, timeout))

    def start_write(
        self,
        local: Addresses,
        remote: Addresses,
        lengths: Addresses,
        *,
        notify: bytes | None = None,
        timeout: float | None = None,
    ) -> Transfer[None]:
        return self._start(self._request(True, local, remote, lengths, notify, timeout))

    def start_notify(self, payload: bytes, *, timeout: float | None = None) -> Transfer[None]:
        return self._start(self._request(True, (), (), (), _checked_payload(payload), timeout))

    def ping(self, *, timeout: float | None = None) -> None:
        """Return once the peer's engine has answered, or raise why it has not."""
        self._require_open()
        self._retrying(
            lambda: self._engine.open(self._regions.find_inbox(timeout).ticket, timeout=timeout)
        )

    def close(self) -> None:
        """Cancel the background transfers, and return once none touches memory.

        Closing the engine raises the failure of a background write that nobody has waited for.
        """
        for batch in self._stop():
            batch.seal(code_of(TransferCancelledError()), "its address space was closed")
            batch.ends_within(math.inf)

    def abort(self) -> None:
        """Like ``close``, but give up on the background writes."""
        for batch in self._stop():
            batch.cancel()

    def _stop(self) -> list[_native.CompoundOp]:
        if self._engine._native.inherited:
            return []
        with self._lock:
            self._closed = True
            started, self._started = self._started, {}
        return list(started)

    def _finish_writes(self) -> None:
        for batch, writes in [] if self._engine._native.inherited else list(self._started.items()):
            if writes:
                batch.ends_within(math.inf)

    def __repr__(self) -> str:
        return f"<AddressSpace of {self.peer}>"

    def _require_open(self) -> None:
        self._engine._require_open()
        if self._closed:
            raise ClosedError(f"the address space of {self.peer} is closed")

    def _request(
        self,
        writes: bool,
        local: Addresses,
        remote: Addresses,
        lengths: Addresses,
        notify: bytes | None,
        timeout: float | None,
    ) -> _Request:
        self._require_open()
        return _Request(
            writes,
            checked_blocks(local, remote, lengths, writes),
            None if notify is None else _checked_payload(notify),
            checked_timeout(timeout, self._engine._timeout),
        )

    def _try_one(
        self,
        writes: bool,
        local: Addresses,
        remote: Addresses,
        lengths: Addresses,
        timeout: float | None,
    ) -> bool:
        """The short way for one block in a region that is open. False if it has not moved."""
        self._require_open()
        if (block := single_block(local, remote, lengths)) is None:
            return False
        here, there, nbytes = block
        region = self._regions.holding(there, there + nbytes)
        if region is None or region.remote is None:
            return False
        arguments = (writes, at_address(here, nbytes), there - region.start, None)
        try:
            region.remote._call("move", arguments, timeout, None)
        except (StaleTicketError, PeerLostError):
            if not self._regions.looks_up:
                raise
            self._regions.forget()
            return False
        return True

    def _start(self, request: _Request) -> Transfer[None]:
        reports = request.writes or request.notify is not None
        batch = _native.CompoundOp(self._engine._native, request.writes, reports, self.peer)
        transfer = BatchTransfer(self, batch, request)
        # Regions that were looked up may have gone stale, and only the thread can look again.
        parts = None if self._regions.looks_up else self._regions.split(request.blocks, None)
        with self._lock:
            self._require_open()
            if len(self._started) >= self._prune_at:
                self._started = {
                    each: flag for each, flag in self._started.items() if not each.done()
                }
                self._prune_at = 2 * len(self._started) + 16
            self._started[batch] = reports
        try:
            if parts is None or not self._start_at_once(request, parts, transfer):
                self._enqueue(transfer, functools.partial(self._move, request, transfer))
        except BaseException:
            batch.cancel()
            raise
        return transfer

    def _start_at_once(self, request: _Request, parts: _Parts, transfer: BatchTransfer) -> bool:
        """Returns False, with nothing under way, if that would mean waiting for the peer."""
        calls = [(region, _call_for(request.writes, region, blocks)) for region, blocks in parts]
        notifies = request.notify is not None
        if notifies and not calls:
            if self._queue or self._regions.inbox is None:
                return False
            calls, notifies = [(self._regions.inbox, ("notify", (request.notify,)))], False
        if any(region.remote is None for region, _ in calls):
            return False
        outer = transfer._pending
        inner = self._part_of(transfer, request.writes) if notifies else outer
        for region, call in calls:
            assert region.remote is not None
            try:
                part = inner.start_part(_starter(region.remote, call, request.timeout))
            except LinkDownError as error:
                # The next transfer opens the region again, on the thread.
                region.remote = None
                if transfer._first is None:
                    if notifies:
                        inner.cancel()
                    return False
                inner.seal(code_of(PeerLostError()), _cause_of(error))
                break
            transfer._first = transfer._first or part
        else:
            inner.seal()
        if notifies:
            self._enqueue(transfer, functools.partial(self._notify_after, inner, transfer))
        return True

    def _notify_after(self, data: _native.CompoundOp, transfer: BatchTransfer) -> None:
        data.wait(None)
        self._notify(transfer._request, transfer)

    def _part_of(self, transfer: BatchTransfer | None, writes: bool) -> _native.CompoundOp:
        """A batch that ends with ``transfer``, and whose failure is left to the caller."""
        inner = _native.CompoundOp(self._engine._native, writes, False, self.peer)
        if transfer and not transfer._pending.start_part(lambda: inner, decides=False):
            inner.cancel()
        return inner

    def _move(self, request: _Request, transfer: BatchTransfer | None = None) -> None:
        def move_data() -> None:
            parts = self._regions.split(request.blocks, request.timeout)
            calls = [
                (region, _call_for(request.writes, region, blocks)) for region, blocks in parts
            ]
            self._make(calls, request, transfer)

        self._retrying(move_data)
        self._notify(request, transfer)

    def _notify(self, request: _Request, transfer: BatchTransfer | None) -> None:
        if request.notify is not None:
            # A notification is never sent again, since the first might have arrived.
            inbox = self._regions.find_inbox(request.timeout)
            try:
                self._make([(inbox, ("notify", (request.notify,)))], request, transfer)
            except (StaleTicketError, PeerLostError):
                if self._regions.looks_up:
                    self._regions.forget()
                raise

    def _retrying(self, attempt: Callable[[], object]) -> None:
        try:
            attempt()
        except (StaleTicketError, PeerLostError):
            if not self._regions.looks_up:
                raise
            self._regions.forget()
            attempt()

    def _make(
        self,
        calls: list[tuple[PeerRegion, _Call]],
        request: _Request,
        transfer: BatchTransfer | None,
    ) -> None:
        """Make the calls at once, and wait for them."""
        timeout = request.timeout
        opened = [(self._regions.open(region, timeout), call) for region, call in calls]
        if transfer is None and len(opened) == 1:
            [(remote, (verb, arguments))] = opened
            remote._call(verb, arguments, timeout, None)
            return
        batch = self._part_of(transfer, request.writes)
        try:
            for remote, call in opened:
                try:
                    part = batch.start_part(_starter(remote, call, timeout))
                except LinkDownError:
                    remote._reconnect("write" if request.writes else "read", timeout)
                    part = batch.start_part(_starter(remote, call, timeout))
                if transfer:
                    transfer._first = transfer._first or part
            batch.seal()
            batch.wait(None)
        finally:
            batch.cancel()

    def _enqueue(self, transfer: BatchTransfer, job: Callable[[], None]) -> None:
        with self._lock:
            if not self._queue:
                threading.Thread(target=self._serve, name="ferry-batch", daemon=True).start()
            self._queue.append((transfer, job))

    def _serve(self) -> None:
        """A job stays in the queue while it runs, and the thread ends with the last."""
        while True:
            with self._lock:
                transfer, job = self._queue[0]
            outcome, waited = (0, ""), -1.0
            try:
                if not transfer.done():
                    job()
            except Exception as error:
                outcome = (code_of(error), _cause_of(error))
                if isinstance(error, TransferTimeoutError):
                    waited = transfer._request.timeout
            with self._lock:
                self._queue.popleft()
                transfer._pending.seal(*outcome)
                # The jobs behind it would each wait as long again for the same silent peer.
                for other, _ in self._queue if waited >= 0 else ():
                    if other._request.timeout <= waited:
                        other._pending.seal(*outcome)
                if not self._queue:
                    return


def _checked_payload(payload: bytes) -> bytes:
    checked = bytes(memoryview(payload))
    if len(checked) > MAX_NOTIFICATION_BYTES:
        raise InvalidArgumentError(
            f"a notification holds at most 64 KiB, and this one has {len(checked)} bytes"
        )
    return checked


def _cause_of(error: Exception) -> str:
    """The batch names the operation and the peer itself."""
    return str(error).split(" failed: ", 1)[-1]


def _starter(remote: Remote, call: _Call, timeout: float) -> Callable[[], _native.Pending]:
    verb, arguments = call
    return functools.partial(getattr(remote._native, verb), *arguments, timeout, remote)


def _call_for(writes: bool, region: PeerRegion, blocks: Blocks) -> _Call:
    local, remote, lengths = blocks
    if len(local) == 1:
        buffer = at_address(int(local[0]), int(lengths[0]))
        return "move", (writes, buffer, int(remote[0]) - region.start, None)
    buffers, offsets = local_buffers(blocks)
    return "move_blocks", (writes, buffers, offsets, remote - region.start, lengths, None)
