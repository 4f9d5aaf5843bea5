"""Background work whose outcome nobody has asked for."""

import threading
from collections.abc import Callable
from typing import Protocol

from tensorferry._errors import FerryError


class Watched(Protocol):
    is_send: bool
    """Destroying the group waits for a send, since another rank depends on it."""

    def is_completed(self) -> bool: ...

    def finish(self) -> None:
        """Wait for its end, and raise if it failed."""


class UnseenWork:
    """A barrier and the group's destruction vouch for such work, and so raise its failure, once."""

    def __init__(self, require_usable: Callable[[], None]) -> None:
        self._require_usable = require_usable
        self._lock = threading.RLock()
        self._pending: dict[Watched, None] = {}
        self._failures: dict[Watched, Exception] = {}
        self._sweep_at = 16
        self._knows_it_is_broken = False

    def add(self, work: Watched) -> None:
        with self._lock:
            if len(self._pending) >= self._sweep_at:
                self._sweep()
                self._sweep_at = 2 * len(self._pending) + 16
            self._pending[work] = None

    def forget(self, work: Watched) -> None:
        with self._lock:
            self._pending.pop(work, None)
            self._failures.pop(work, None)

    def note_raised(self) -> None:
        """The user gets an error. If it broke the group, all else fails for the same reason."""
        try:
            self._require_usable()
        except FerryError:
            self._knows_it_is_broken = True

    def raise_failure(self) -> None:
        with self._lock:
            self._sweep()
            failures, self._failures = self._failures, {}
        if failures and not self._knows_it_is_broken:
            self.note_raised()
            error = next(iter(failures.values()))
            kind = type(error) if isinstance(error, FerryError) else RuntimeError
            raise kind(f"an earlier operation failed in the background, unnoticed: {error}")

    def finish(self) -> None:
        """Wait for the sends, until one fails, and then raise any failure."""
        with self._lock:
            sends = [work for work in self._pending if work.is_send]
        try:
            for work in sends:
                work.finish()
        except FerryError as error:
            with self._lock:
                self._failures[work] = error
        try:
            self.raise_failure()
        finally:
            with self._lock:
                self._pending.clear()

    def _sweep(self) -> None:
        for work in [work for work in self._pending if work.is_completed()]:
            self._pending.pop(work, None)
            try:
                work.finish()
            except Exception as error:
                self._failures[work] = error
