"""A peer's memory by address, across all its regions."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeAlias

from tensorferry import _native
from tensorferry._engine.address import Address
from tensorferry._engine.backlog import Backlog
from tensorferry._engine.batch_transfer import BatchTransfer
from tensorferry._engine.blocks import Offsets
from tensorferry._engine.closing import ClosingWriter
from tensorferry._engine.peer_regions import OpenRegions, PeerRegions
from tensorferry._engine.settings import checked_timeout
from tensorferry._engine.ticket import Ticket, as_ticket
from tensorferry._engine.transfer import CompoundTransfer, Transfer
from tensorferry._errors import (
    AccessDeniedError,
    ClosedError,
    FerryError,
    InvalidArgumentError,
    LinkDownError,
    PeerLostError,
    StaleTicketError,
)
from tensorferry._native import AddressBatch

if TYPE_CHECKING:
    from tensorferry._engine.engine import CoreEngine

MAX_NOTIFICATION_BYTES = 64 << 10

Addresses: TypeAlias = Offsets | int

_NO_BLOCKS = AddressBatch(True, (), (), ())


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
        self._peer = str(self._regions.address)
        self._backlog = Backlog(engine._native)
        self._closed = False

    @property
    def peer(self) -> str:
        return self._peer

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
        self._move(AddressBatch(False, local, remote, lengths), notify, timeout)

    def write(
        self,
        local: Addresses,
        remote: Addresses,
        lengths: Addresses,
        *,
        notify: bytes | None = None,
        timeout: float | None = None,
    ) -> None:
        self._move(AddressBatch(True, local, remote, lengths), notify, timeout)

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
        return self._start(AddressBatch(False, local, remote, lengths), notify, timeout)

    def start_write(
        self,
        local: Addresses,
        remote: Addresses,
        lengths: Addresses,
        *,
        notify: bytes | None = None,
        timeout: float | None = None,
    ) -> Transfer[None]:
        return self._start(AddressBatch(True, local, remote, lengths), notify, timeout)

    def start_notify(self, payload: bytes, *, timeout: float | None = None) -> Transfer[None]:
        return self._start(_NO_BLOCKS, _checked_payload(payload), timeout)

    def start_flush(self, write: Transfer[None], *, timeout: float | None = None) -> Transfer[None]:
        """Succeeds once no byte of a ``start_write`` that has ended can still land in the peer.

        The bytes of a write that has been cancelled, or has failed otherwise than by its timeout,
        may be waiting in a frozen peer. They expire at that timeout.
        """
        self._require_open()
        if not (isinstance(write, BatchTransfer) and write._batch.writes and write.done()):
            raise InvalidArgumentError("a flush takes a write of an address space that has ended")
        limit = checked_timeout(timeout, self._engine._timeout)
        whole = _native.CompoundOp("flush", self.peer)
        if write._pending.may_land_for():
            # A flush has its own thread, so that it neither waits for batches nor delays them.
            own = Backlog(self._engine._native)
            with self._backlog.lock, own.lock:
                own.add(whole, False, functools.partial(write._flush, timeout=limit), limit)
                self._backlog.track(whole, False)
        else:
            whole.seal()
        return CompoundTransfer(self, whole, None, 0)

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
        self._closed = True
        self._backlog.close()

    def abort(self) -> None:
        """Like ``close``, but give up on the background writes."""
        self._closed = True
        self._backlog.abort()

    def _finish_writes(self) -> None:
        self._backlog._finish_writes()

    def __repr__(self) -> str:
        return f"<AddressSpace of {self.peer}>"

    def _require_open(self) -> None:
        self._engine._require_open()
        if self._closed:
            raise ClosedError(f"the address space of {self.peer} is closed")

    def _try_read(self, batch: AddressBatch) -> bool:
        """Do a small read now if it needs nothing of the peer. If False, `_start` it."""
        return self._regions.open.map.try_read(batch)

    def _move(self, batch: AddressBatch, notify: bytes | None, timeout: float | None) -> None:
        self._require_open()
        if notify is not None or timeout is not None or not self._try_read(batch):
            self._run(self._prepare(batch), notify, timeout)

    def _prepare(self, batch: AddressBatch) -> BatchTransfer:
        """A blocking transfer to `_run`. Any thread may cancel it, before or meanwhile."""
        whole = _native.CompoundOp("write" if batch.writes else "read", self._peer)
        return BatchTransfer(self, whole, batch, [])

    def _run(self, transfer: BatchTransfer, notify: bytes | None, timeout: float | None) -> None:
        self._require_open()
        batch, whole = transfer._batch, transfer._pending
        if batch.writes and self._backlog.busy:
            return self._run_behind_backlog(transfer, notify, timeout)
        payload = None if notify is None else _checked_payload(notify)
        try:
            transfer._started_on.append(regions := self._regions.open)
            regions.map.move(batch, timeout, whole)
        except (LinkDownError, AccessDeniedError):
            self._retrying(lambda: self._connect_and_move(transfer, timeout))
        except (StaleTicketError, PeerLostError):
            if not self._regions.forget():
                raise
            self._connect_and_move(transfer, timeout)
        if payload is not None:
            self.notify(payload, timeout=timeout)

    def _connect_and_move(self, transfer: BatchTransfer, timeout: float | None) -> None:
        regions = self._regions.connect(transfer._batch, False, timeout)
        transfer._started_on.append(regions)
        regions.map.move(transfer._batch, timeout, transfer._pending)

    def _run_behind_backlog(
        self, transfer: BatchTransfer, notify: bytes | None, timeout: float | None
    ) -> None:
        """A write must not overtake those that wait there."""

        def start() -> _native.Pending:
            queued = self._start(transfer._batch, notify, timeout)
            transfer._started_on = queued._started_on
            return queued._pending

        part = transfer._pending.start_part(start, decides=False)
        try:
            (part or transfer).wait(None)
        finally:
            transfer.cancel()

    def _start(
        self, batch: AddressBatch, notify: bytes | None, timeout: float | None
    ) -> BatchTransfer:
        self._engine._require_not_inherited()  # First, since a fork may leave the lock held.
        payload = None if notify is None else _checked_payload(notify)
        reports = payload is not None or batch.writes
        with self._backlog.lock:
            self._require_open()
            # Regions that were looked up may have gone stale, and only the thread can look again.
            # Writes and notifications keep their order.
            if not (self._regions.looks_up or (self._backlog.busy and batch.writes)):
                regions = self._regions.open
                try:
                    pending = regions.map.start(batch, payload, timeout, reports, self)
                except LinkDownError:
                    pass
                else:
                    if not pending.done():
                        self._backlog.track(pending, reports)
                    return BatchTransfer(self, pending, batch, [regions])
            return self._start_with_backlog(batch, payload, timeout, reports)

    def _start_with_backlog(
        self, batch: AddressBatch, payload: bytes | None, timeout: float | None, reports: bool
    ) -> BatchTransfer:
        limit = checked_timeout(timeout, self._engine._timeout)
        started_on: list[OpenRegions] = []
        attempts: list[_native.Pending] = []

        def start(
            whole: _native.CompoundOp, blocks: AddressBatch, note: bytes | None
        ) -> _native.Pending | None:
            regions = self._regions.connect(blocks, note is not None, limit)
            started_on.append(regions)
            starter = functools.partial(regions.map.start, blocks, note, limit, False, self)
            part: _native.Pending | None = whole.start_part(starter, not self._regions.looks_up)
            return part

        def move(whole: _native.CompoundOp, blocks: AddressBatch, note: bytes | None) -> None:
            if part := attempts.pop() if attempts else start(whole, blocks, note):
                with self._backlog.moving():
                    part.wait(None)

        def move_and_notify(whole: _native.CompoundOp) -> None:
            self._retrying(lambda: move(whole, batch, None))
            try:
                if payload is not None:
                    move(whole, _NO_BLOCKS, payload)
            except (StaleTicketError, PeerLostError):
                self._regions.forget()  # It is not sent again, since it might have arrived.
                raise

        if self._regions.looks_up:
            job: Callable[[_native.CompoundOp], object] = move_and_notify
        else:
            self._regions.holding(batch, limit)  # A bad block raises here, and not later.
            job = functools.partial(start, blocks=batch, note=payload)
        engine = self._engine._native if reports else None
        verb = "notify" if batch is _NO_BLOCKS else "write" if batch.writes else "read"
        operation = _native.CompoundOp(verb, self.peer, engine)
        if self._regions.looks_up and payload is None and not (self._backlog.busy and batch.writes):
            regions = self._regions.open
            starter = functools.partial(regions.map.start, batch, None, limit, False, self)
            # The thread meets any error again, and fails the operation with it.
            with contextlib.suppress(FerryError):
                attempts.append(operation.start_attempt(starter))
                started_on.append(regions)
        if not operation.done():
            self._backlog.add(operation, reports, job, limit)
        return BatchTransfer(self, operation, batch, started_on)

    def _retrying(self, attempt: Callable[[], object]) -> None:
        try:
            attempt()
        except (StaleTicketError, PeerLostError):
            if not self._regions.forget():
                raise
            attempt()


def _checked_payload(payload: bytes) -> bytes:
    checked = bytes(memoryview(payload))
    if len(checked) > MAX_NOTIFICATION_BYTES:
        raise InvalidArgumentError(
            f"a notification holds at most 64 KiB, and this one has {len(checked)} bytes"
        )
    return checked
