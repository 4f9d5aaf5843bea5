"""Prepared descriptor lists, and the transfer requests that are made from them."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import tensorferry as ferry
from tensorferry._engine.ranges import ADDRESS_LIMIT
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


@dataclasses.dataclass(slots=True)
class Side:
    """Descriptors that have been found inside one agent's registrations."""

    agent_name: str | None  # None for the local side.
    ticket: ferry.Ticket | None  # That of the peer's engine. None for local memory and files.
    kind: nixl_mem_t
    rows: Rows
    checked_by: Coverage | None = None


class nixl_prepped_dlist_handle:
    """Rows with a stride and a count stay as they are, and indices count their blocks."""

    def __init__(self, rows: Rows, check: Callable[[Rows], Side]) -> None:
        self._rows, self._count = rows, len(rows)
        self._ends = None
        self._released = False
        if rows.shape[1] == 5:
            starts, lengths, devices, strides, counts = rows.T
            sizes = np.maximum(strides, 1) * counts.astype(float)
            if (counts < 1).any() or (strides < lengths).any() or sizes.sum() >= ADDRESS_LIMIT:
                raise nixlInvalidParamError(
                    "a strided row needs a count above 0, and a stride of at least its length"
                )
            self._ends, self._count = counts.cumsum(), int(counts.sum())
            rows = np.stack([starts, strides * (counts - 1) + lengths, devices], axis=1)
        self._side = check(rows)

    def release(self) -> None:
        self._released = True

    def _select(self, indices: Any) -> Side:
        if self._released:
            raise nixlInvalidParamError("the prepared list has been released")
        indices = np.asarray(indices)
        if indices.ndim != 1 or not len(indices) or indices.dtype.kind not in "iu":
            raise nixlInvalidParamError("a transfer needs a flat list of at least one index")
        if not 0 <= indices.min() <= indices.max() < self._count:
            raise nixlInvalidParamError(f"an index lies outside the prepared list of {self._count}")
        if self._ends is None:
            rows = self._rows[indices]
        else:
            indices = indices.astype(np.int64)
            which = self._ends.searchsorted(indices, "right")
            rows = self._rows[which]
            rows[:, 0] += (indices - self._ends[which] + rows[:, 4]) * rows[:, 3]
        side = self._side
        return Side(side.agent_name, side.ticket, side.kind, rows[:, :3], side.checked_by)


class nixl_xfer_handle:
    """A request, which can be posted again once it has ended. Dropping it leaves it running."""

    def __init__(
        self,
        backend: str,
        local: Side,
        remote: Side,
        notification: bytes,
        start: Callable[["nixl_xfer_handle"], None],
    ) -> None:
        """``start`` posts the request, and sets its ``_transfers``."""
        if not len(local.rows) or not np.array_equal(local.rows[:, 1], remote.rows[:, 1]):
            raise nixlInvalidParamError("the two sides need descriptors of the same lengths")
        self._backend, self._local, self._remote = backend, local, remote
        self._notification, self._start = notification, start
        self._transfers: list[ferry.Transfer[Any]] | None = None
        self._released = False
        self._started = self._posted = 0.0

    def release(self) -> None:
        """Cancel it, and return once nothing touches its local memory."""
        self._released = True
        self._cancel()

    def _post(self, notification: bytes) -> None:
        if self._released:
            raise nixlInvalidParamError("the request has been released")
        if self._running():
            raise nixlRepostActiveError("the request is still under way")
        self._notification = notification or self._notification
        self._transfers, self._started = None, time.monotonic()
        self._start(self)
        self._posted = time.monotonic()

    def _state(self, patience: float = 0) -> str:
        if self._transfers is None:
            raise nixlNotPostedError("the request has not been posted")
        if self._released:
            raise nixlCancelledError("the request has been released")
        if patience and self._transfers:
            self._transfers[-1]._pending.ends_within(patience)
        if self._running():
            return "PROC"
        try:
            for transfer in self._transfers:
                transfer.wait()
        except ferry.FerryError as error:
            self._cancel()
            raise translated(error) from error
        return "DONE"

    def _running(self) -> bool:
        return not all(transfer.done() for transfer in self._transfers or ())

    def _cancel(self) -> None:
        for transfer in self._transfers or ():
            transfer.cancel()

    def _telemetry(self) -> nixlXferTelemetry:
        if self._state() != "DONE":
            raise nixlRepostActiveError("the request is still under way")
        longest = max((sum(each.timings or ()) for each in self._transfers or ()), default=0.0)
        posting = self._posted - self._started
        # Neighbours on both sides count as one descriptor.
        local = self._local.rows
        joined = np.ones(len(local) - 1, bool)
        for rows in (local, self._remote.rows):
            joined &= (rows[:-1, 0] + rows[:-1, 1] == rows[1:, 0]) & (rows[:-1, 2] == rows[1:, 2])
        return nixlXferTelemetry(
            startTime=round(1e6 * self._started),
            postDuration=round(1e6 * posting),
            xferDuration=round(1e6 * max(posting, longest)),
            totalBytes=int(local[:, 1].sum()),
            descCount=len(local) - int(joined.sum()),
        )
