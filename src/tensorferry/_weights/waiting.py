"""Waits that another thread can cancel, and that send heartbeats meanwhile."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator

from tensorferry import _native
from tensorferry._errors import TransferCancelledError

_HEARTBEAT_SECONDS = 0.25


class Waiter:
    """All the waiting of one call."""

    def __init__(self) -> None:
        self._cancelled = threading.Event()
        self._cause: Exception | None = None
        self._pending: _native.Pending | None = None
        self._heartbeats: list[Callable[[], object]] = []
        self._last_beat = time.monotonic()

    def cancel(self, cause: Exception | None = None) -> None:
        self._cause = self._cause or cause
        self._cancelled.set()
        if pending := self._pending:
            pending.cancel()

    @contextlib.contextmanager
    def beating(self, heartbeat: Callable[[], object]) -> Iterator[None]:
        self._heartbeats.append(heartbeat)
        try:
            yield
        finally:
            self._heartbeats.remove(heartbeat)

    def check(self) -> None:
        """Raise if the call is cancelled, and send the heartbeats that are due."""
        if (now := time.monotonic()) - self._last_beat >= _HEARTBEAT_SECONDS:
            self._last_beat = now
            for heartbeat in self._heartbeats:
                heartbeat()
        if self._cancelled.is_set():
            cause = "the fetch was cancelled, or its subscription was closed"
            raise self._cause or TransferCancelledError(cause)

    def ends_within(self, pending: _native.Pending, seconds: float = math.inf) -> bool:
        deadline = time.monotonic() + seconds
        self._pending = pending
        try:
            self.check()
            while True:
                left = max(deadline - time.monotonic(), 0)
                step = min(left, _HEARTBEAT_SECONDS) if self._heartbeats else left
                ended = pending.ends_within(step)
                self.check()
                if ended or step == left:
                    return ended
        finally:
            self._pending = None

    def sleep(self, seconds: float) -> None:
        self._cancelled.wait(seconds)
        self.check()
