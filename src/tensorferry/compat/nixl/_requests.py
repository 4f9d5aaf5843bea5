"""Prepared descriptor lists, and the transfer requests that are made from them."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import tensorferry as ferry
from tensorferry import _native
from tensorferry.compat.nixl._bindings import nixlXferTelemetry
from tensorferry.compat.nixl._descriptors import nixl_mem_t
from tensorferry.compat.nixl._errors import (
    nixlCancelledError,
    nixlInvalidParamError,
    nixlNotPostedError,
    nixlRepostActiveError,
    translated,
)
from tensorferry.compat.nixl._registry import Coverage

Rows: TypeAlias = NDArray[np.int64]

# How long a release waits for a peer to confirm that a cancelled write can no longer land.
_FLUSH_SECONDS = 1.0


@dataclasses.dataclass(slots=True)
class Side:
    """Descriptors that have been found inside one agent's registrations."""

    agent_name: str | None  # None for the local side.
    ticket: ferry.Ticket | None  # That of the peer's engine. None for local memory and files.
    kind: nixl_mem_t
    rows: Rows
    # What the last check found, and the agent's state and the registrations at that time.
    space: ferry.AddressSpace | None = None
    checked_in: object = None
    checked_by: Coverage | None = None


def blocks_of(rows: Rows) -> tuple[_native.BlockList, Rows]:
    """The blocks of plain or strided rows, and the descriptor that each row spans."""
    try:
        blocks = _native.BlockList(rows)
    except ferry.InvalidArgumentError as error:
        raise nixlInvalidParamError(str(error)) from None
    if rows.shape[1] == 3:
        return blocks, rows.copy()
    starts, lengths, devices, strides, counts = rows.T
    return blocks, np.stack([starts, strides * (counts - 1) + lengths, devices], axis=1)


class nixl_prepped_dlist_handle:
    """Rows with a stride and a count stay as they are, and indices count their blocks."""

    def __init__(self, side: Side, blocks: _native.BlockList) -> None:
        self._side = side
        self._blocks: _native.BlockList | None = blocks

    def release(self) -> None:
        self._blocks = None


class nixl_xfer_handle:
    """A request, which can be posted again once it has ended. Dropping it leaves it running."""

    __slots__ = (
        "_backend",
        "_batch",
        "_failed_writes",
        "_flushes",
        "_local",
        "_notification",
        "_posted",
        "_released",
        "_remote",
        "_started",
        "_transfers",
    )

    _started: float  # These two times are set only for telemetry.
    _posted: float

    def __init__(self, local: Side, remote: Side, batch: _native.PickedBatch) -> None:
        self._local, self._remote, self._batch = local, remote, batch
        self._notification, self._backend, self._released = b"", "UCX", False
        # None until it is posted, and empty if it ended as it was posted.
        self._transfers: Sequence[ferry.Transfer[Any]] | None = None
        self._failed_writes: Sequence[ferry.Transfer[None]] = ()
        self._flushes: Sequence[ferry.Transfer[None]] = ()

    def release(self) -> None:
        """Cancel it, and return once no byte of it can land, here or in the peer.

        If a peer does not confirm that of a write, this raises, and can be called again.
        """
        self._released = True
        if self._transfers:
            self._cancel()
            self._note_failed_write()
            self._transfers = ()
        if self._failed_writes:
            self._flush()

    def _prepare_to_post_again(self) -> None:
        if self._released:
            raise nixlInvalidParamError("the request has been released")
        if self._running():
            raise nixlRepostActiveError("the request is still under way")
        self._note_failed_write()
        self._transfers = None

    def _state(self, patience: float = 0) -> str:
        if self._transfers is None:
            raise nixlNotPostedError("the request has not been posted")
        if self._released:
            raise nixlCancelledError("the request has been released")
        for transfer in self._transfers:
            pending = transfer._pending
            if not (pending.ends_within(patience) if patience else pending.done()):
                return "PROC"
            try:
                pending.wait(None)
            except ferry.FerryError as error:
                self._cancel()
                raise translated(error) from error
        return "DONE"

    def _running(self) -> bool:
        return not all(transfer.done() for transfer in self._transfers or ())

    def _cancel(self) -> None:
        for transfer in self._transfers or ():
            transfer._pending.cancel()

    def _note_failed_write(self) -> None:
        if self._transfers and self._batch.writes and self._remote.space:
            write = self._transfers[-1]  # Any before it are pieces of its notification.
            try:
                write.wait()
            except ferry.FerryError:
                self._failed_writes, self._flushes = [*self._failed_writes, write], ()

    def _flush(self) -> None:
        """Only the call that asks the peer waits, since a program may try again at every step."""
        assert self._remote.space is not None
        patience = 0.0 if self._flushes else _FLUSH_SECONDS
        try:
            # A closed engine cannot ask any more, and its program is ending.
            with contextlib.suppress(ferry.ClosedError):
                start_flush = self._remote.space.start_flush
                self._flushes = self._flushes or list(map(start_flush, self._failed_writes))
                for flush in self._flushes:
                    flush.wait(patience)
        except ferry.FerryError as error:
            if all(flush.done() for flush in self._flushes):
                self._flushes = ()
            raise nixlRepostActiveError(
                f"the write is cancelled, but its bytes may still reach the agent "
                f"{self._remote.agent_name!r}, which has not answered: release it again later"
            ) from error
        self._failed_writes = self._flushes = ()

    def _rows(self) -> tuple[Rows, Rows]:
        """Its local descriptors and its remote ones."""
        pairs = self._batch.pairs()
        return pairs[:, :3], pairs[:, 3:]

    def _telemetry(self) -> nixlXferTelemetry:
        if self._state() != "DONE":
            raise nixlRepostActiveError("the request is still under way")
        longest = max((sum(each.timings or ()) for each in self._transfers or ()), default=0.0)
        posting = self._posted - self._started
        # Neighbours on both sides count as one descriptor.
        local, remote = self._rows()
        joined = np.ones(len(local) - 1, bool)
        for rows in (local, remote):
            joined &= (rows[:-1, 0] + rows[:-1, 1] == rows[1:, 0]) & (rows[:-1, 2] == rows[1:, 2])
        return nixlXferTelemetry(
            startTime=round(1e6 * self._started),
            postDuration=round(1e6 * posting),
            xferDuration=round(1e6 * max(posting, longest)),
            totalBytes=int(local[:, 1].sum()),
            descCount=len(local) - int(joined.sum()),
        )
