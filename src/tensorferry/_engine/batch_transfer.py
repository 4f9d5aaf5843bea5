"""The handle on a batch by address, and making sure that a failed write can no longer land."""

import contextlib

from tensorferry import _native
from tensorferry._engine.peer_regions import OpenRegions
from tensorferry._engine.remote import Remote
from tensorferry._engine.transfer import CompoundTransfer
from tensorferry._errors import PeerLostError, StaleTicketError, TransferTimeoutError
from tensorferry._native import AddressBatch


class BatchTransfer(CompoundTransfer[None]):
    __slots__ = ("_batch", "_started_on")

    _pending: _native.CompoundOp

    def __init__(
        self,
        space: object,
        pending: _native.CompoundOp,
        batch: AddressBatch,
        started_on: list[OpenRegions],
    ) -> None:
        self._source, self._pending, self._result, self._nbytes = space, pending, None, batch.nbytes
        self._batch, self._started_on = batch, started_on

    def _uses(self, start: int, end: int) -> bool:
        """Whether a local block of it has a byte in this range."""
        starts, _, lengths = self._batch.blocks().T
        return bool(((starts < end) & (start < starts + lengths)).any())

    def _flush(self, whole: _native.CompoundOp, timeout: float) -> None:
        """Return once no byte of this write can land. Cancelling ``whole`` ends the wait."""
        try:
            for regions in self._started_on:
                for remote in regions.remotes_of(self._batch):
                    if lifetime := self._pending.may_land_for():
                        _probe(remote, whole, min(timeout, lifetime))
        except TransferTimeoutError:
            if self._pending.may_land_for():
                raise


def _probe(remote: Remote, whole: _native.CompoundOp, timeout: float) -> None:
    """Writes land in order, so the answer to an empty one stands for those before it.

    Bytes may outlast their connection, so its loss proves nothing. The second try connects again,
    which makes the owner close the old connection, and fails only if the owner is gone.
    """
    # No byte lands in a region that has closed.
    with contextlib.suppress(StaleTicketError):
        for _ in range(2):
            probe = whole.start_part(
                lambda: remote.start_write(b"", timeout=timeout)._pending, decides=False
            )
            try:
                if probe:
                    probe.wait(None)
                return
            except PeerLostError:
                continue
