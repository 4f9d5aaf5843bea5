"""The owner's side of a versioned tree of tensors."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tensorferry import _native
from tensorferry._buffers import on_stream
from tensorferry._engine import description, manifest
from tensorferry._engine.closing import Closing
from tensorferry._engine.region import Region
from tensorferry._engine.ticket import Ticket
from tensorferry._errors import ClosedError, InvalidArgumentError

if TYPE_CHECKING:
    from tensorferry._engine.engine import CoreEngine

_HOLD_POLL_SECONDS = 0.0005


class Share(Closing):
    """What ``engine.share`` returns. It serves the tensors themselves, not a copy."""

    def __init__(self, engine: "CoreEngine", tree: object, stream: object) -> None:
        self._engine = engine
        self._tree = tree
        self._update_lock = threading.Lock()
        self._updater: int | None = None
        # The ticket names an empty region that has the manifest and the version. The tensors are
        # in another, which is replaced when they are.
        self._data: Region | None = None
        self._places: list[object] = []
        try:
            self._head = engine._register([], False, self._publish(stream))
        except BaseException:
            self._close_data()
            raise

    @property
    def ticket(self) -> Ticket:
        return self._head.ticket

    @property
    def version(self) -> int:
        """How many updates have finished."""
        return self._head._native.sequence // 2

    @property
    def closed(self) -> bool:
        return self._head.closed

    @contextlib.contextmanager
    def update(self, *, stream: object = None) -> Iterator[None]:
        """Change the tensors, or replace entries of the tree, inside this block.

        No fetch returns what it saw meanwhile. If the block raises, the tree may be half changed,
        so nothing can be fetched until a later update finishes.

        Entering waits for any fetch that an earlier update interrupted, and so cannot starve it.
        Leaving waits for the work queued on the stream of tensors that are on a device.
        """
        self._engine._require_not_inherited()
        if self._updater == threading.get_ident():
            raise InvalidArgumentError("update() cannot be nested")
        with self._update_lock:
            if self.closed:
                raise ClosedError("the share is closed")
            head = self._head._native
            holds_before = head.holds_so_far()
            while not head.try_begin_update(holds_before):
                time.sleep(_HOLD_POLL_SECONDS)
            self._updater = threading.get_ident()
            try:
                yield
                if not self.closed:
                    head.end_update(self._publish(stream))
            finally:
                self._updater = None
                if self.closed:
                    self.close()

    def close(self) -> None:
        """Make the ticket stale and let go of the tensors."""
        self._head.close()
        self._close_data()
        self._tree = None

    def _close_data(self) -> None:
        if self._data is not None:
            self._data.close()

    def _publish(self, stream: object) -> bytes:
        fields, parts = manifest.describe(self._tree)
        places: list[object] = [(part.address, part.strides, part.spec) for part in parts]
        parts = on_stream(parts, stream)
        if self._data is None or self._data.closed or places != self._places:
            data = self._engine._register(parts, False, description.encode())
            self._close_data()
            self._data, self._places = data, places
        else:
            _native.await_streams([part for part in parts if part.on_device])
        ticket = self._data.ticket
        return description.encode(**fields, region=ticket._region, secret=ticket._secret.hex())
