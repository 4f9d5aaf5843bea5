"""A reader's end of a region's board, on which the owner posts and readers leave notes."""

import contextlib
import functools
import time
from collections.abc import Callable

from tensorferry import _native
from tensorferry._engine.closing import Closing
from tensorferry._engine.engine import CoreEngine
from tensorferry._engine.remote import Remote
from tensorferry._engine.ticket import Ticket
from tensorferry._errors import FerryError, OwnerGoneError, PeerLostError, TransferCancelledError
from tensorferry._weights.waiting import Waiter

# A watch ends at the next post. It ends after this long too, which shows that the owner is alive.
_WATCH_SECONDS = 10.0


class Board(Closing):
    """It has a connection to itself, so that no request queues behind another's data or watch."""

    def __init__(self, engine: CoreEngine, ticket: Ticket, timeout: float) -> None:
        self.ticket = ticket
        self.timeout = timeout
        self.remote = Remote(engine, ticket, timeout, engine._peers.lane_to(ticket))
        self.sequence: int = self.remote._native.sequence
        self.description: bytes = self.remote._native.description
        self._watch: _native.Pending | None = None

    def refresh(self, waiter: Waiter) -> None:
        self._take(*self._ask(functools.partial(self._start_watch, 0), waiter))

    def changes_within(self, seconds: float, waiter: Waiter) -> bool:
        """Wait for a post that has not been seen here."""
        seen, deadline = self.sequence, time.monotonic() + seconds
        while self.sequence == seen:
            self.remote._engine._require_open()
            try:
                watch = self._watch or self._start_watch(min(_WATCH_SECONDS, max(self.timeout, 1)))
                self._watch = watch
                if not waiter.ends_within(watch, deadline - time.monotonic()):
                    return False
                self._watch = None
                self._take(*_native.reply_to(watch))
            except TransferCancelledError:
                waiter.check()  # Otherwise it was an earlier call that cancelled the watch.
            except PeerLostError as error:
                self._reconnect(error)
                self.refresh(waiter)
        return True

    def leave_note(self, note: bytes, waiter: Waiter) -> None:
        """Also refreshes the description."""
        self._take(*self._ask(functools.partial(self._start_note, note), waiter))

    def send_note(self, note: bytes) -> _native.Pending | None:
        """Leave it in the background. The next request finds out if the owner is lost."""
        with contextlib.suppress(FerryError):
            return self._start_note(note)
        return None

    def notes(self, waiter: Waiter) -> list[tuple[bytes, float]]:
        """Each note with its age in seconds, oldest first."""
        _, notes = self._ask(lambda: _native.list_notes(self.remote._native, self.timeout), waiter)
        return list(_native.decode_notes(notes))

    def close(self) -> None:
        self.remote.abort()
        self.remote._lane = None  # The next board may have the connection.

    def _start_watch(self, seconds: float) -> _native.Pending:
        milliseconds = int(seconds * 1000)
        return _native.watch_board(self.remote._native, self.sequence, milliseconds, self.timeout)

    def _start_note(self, note: bytes) -> _native.Pending:
        return _native.leave_note(self.remote._native, self.sequence, note, self.timeout)

    def _ask(self, start: Callable[[], _native.Pending], waiter: Waiter) -> tuple[int, bytes]:
        def ask() -> tuple[int, bytes]:
            self._watch = None  # Any request ends the watch before it.
            waiter.ends_within(request := start())
            number, body = _native.reply_to(request)
            return number, body

        try:
            return ask()
        except PeerLostError as error:
            self._reconnect(error)
        return ask()

    def _reconnect(self, error: PeerLostError) -> None:
        if isinstance(error, OwnerGoneError):
            raise error
        self.remote._reconnect("request", self.timeout)

    def _take(self, sequence: int, description: bytes) -> None:
        if sequence != self.sequence:
            self.sequence, self.description = sequence, description
