"""A UCX endpoint: what is pending on it, and how it ends."""

import collections
import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorferry._errors import FerryError, OutOfMemoryError, PeerLostError, TransferCancelledError
from tensorferry._ucxx_wire import libucp
from tensorferry._ucxx_wire.request import Event, Request
from tensorferry._ucxx_wire.worker import Worker

# How long a close waits for a peer to confirm that it has what was sent.
LINGER_SECONDS = 5.0


class Endpoint:
    """Call all but ``close`` from inside the worker."""

    def __init__(self, worker: Worker, handle: int, name: str, limit: int) -> None:
        self.worker = worker
        self.handle = handle
        self.name = name
        self.limit = limit
        # Why nothing more can be sent.
        self.failure: FerryError | None = None
        self.stopped = Event()
        self.closed = Event()
        # Active messages in the order of their sending, each with its array as its memory.
        self.inbox: collections.deque[Request] = collections.deque()
        self.inbox_changed = Event()
        # Each is called when the endpoint fails.
        self.watchers: dict[Callable[[], None], None] = {}
        self._pending: dict[Request, None] = {}

    def start(self, request: Request, function: Any, *arguments: Any) -> Request:
        self.worker.start(request, function, *arguments)
        if not request.done:
            self._pending[request] = None
            request.when_done(lambda: self._pending.pop(request))
            if self.failure is not None:
                # A message that had not arrived in full never will.
                self.worker.soon(self._fail_pending)
        return request

    def error(self, action: str) -> FerryError:
        assert self.failure is not None
        return type(self.failure)(f"{action} failed: {self.failure}")

    def take_active_message(self, data: int, nbytes: int, announced_only: bool) -> int:
        """Returns what UCX's callback must."""
        try:
            array = self.allocate(nbytes)
        except FerryError as error:
            self.close(type(error)(*error.args))
            return libucp.OK
        request = Request(f"receiving from {self.name}", array)
        if announced_only:
            worker = self.worker
            arguments = worker.handle, data, array.ctypes.data, nbytes, worker.measured
            self.start(request, worker.ucp.am_recv_data_nbx, *arguments)
        else:
            ctypes.memmove(array.ctypes.data, data, nbytes)
            request.finish()
        self.inbox.append(request)
        request.when_done(self._announce)
        return libucp.IN_PROGRESS if announced_only else libucp.OK

    def check_size(self, nbytes: int) -> None:
        if nbytes > self.limit:
            raise PeerLostError(
                f"the peer announced {nbytes} bytes, past the limit of {self.limit}"
            )

    def allocate(self, nbytes: int) -> Any:
        self.check_size(nbytes)
        try:
            return np.empty(nbytes, np.uint8)
        except MemoryError:
            raise OutOfMemoryError(f"there is no memory for a message of {nbytes} bytes") from None

    def lose(self, status: int) -> None:
        cause = self.worker.ucp.error("", status)
        self._stop(type(cause)(str(cause).removeprefix(" failed: ")))
        self._release()

    def close(self, cause: FerryError | None = None) -> None:
        """Fail what is pending, and set ``closed`` once the peer has the completed sends."""
        self.worker.soon(
            lambda: self._close(cause or TransferCancelledError("the endpoint was closed"))
        )

    def _close(self, cause: FerryError) -> None:
        if self.failure is not None:
            return
        self._stop(cause)
        worker = self.worker
        # A close that is not forced does this too, but cannot be given up if the peer is frozen.
        flush = worker.start(Request("closing"), worker.ucp.ep_flush_nbx, self.handle, worker.plain)
        flush.when_done(lambda: worker.soon(self._release))
        if not flush.done:
            worker.later(LINGER_SECONDS, self._release)

    def _stop(self, cause: FerryError) -> None:
        if self.failure is None:
            self.failure = cause
            self._fail_pending()
            self._announce()
            for watcher in self.watchers:
                watcher()
            self.stopped.set()

    def _fail_pending(self) -> None:
        for request in list(self._pending):
            request.finish(self.error(request.action))

    def _announce(self) -> None:
        changed, self.inbox_changed = self.inbox_changed, Event()
        changed.set()

    def _release(self) -> None:
        handle, self.handle = self.handle, 0
        if not handle:
            return
        worker = self.worker
        closing = worker.start(Request("closing"), worker.ucp.ep_close_nbx, handle, worker.flagged)
        closing.when_done(self.closed.set)
        if not self.closed.done:
            worker.later(LINGER_SECONDS, self.closed.set)
