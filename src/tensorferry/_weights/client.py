"""A reader's connection to a share: choosing a version, holding it, and moving on if it is lost."""

import contextlib
import operator
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self, TypeVar

from tensorferry import _native
from tensorferry._engine.closing import Closing
from tensorferry._engine.engine import CoreEngine
from tensorferry._engine.stats import code_of
from tensorferry._engine.ticket import Ticket
from tensorferry._errors import (
    InvalidArgumentError,
    PeerLostError,
    StaleTicketError,
    TransferTimeoutError,
    VersionDroppedError,
)
from tensorferry._weights.board import Board
from tensorferry._weights.catalog import Catalog, Note, Version, decode_notes
from tensorferry._weights.group import Group
from tensorferry._weights.losses import Losses, longest_wait_for_room, pause_after
from tensorferry._weights.source import Identity, Manifests, Source
from tensorferry._weights.urls import Url
from tensorferry._weights.waiting import Waiter

T = TypeVar("T")

_HOLD_SECONDS = 5.0
_RENEW_SECONDS = 1.0


class Wish(NamedTuple):
    min_version: int
    version: int | None = None
    after: Identity | None = None  # Only a later version will do, or one of another share.

    @classmethod
    def of(cls, min_version: int, version: int | None, after: Identity | None = None) -> Self:
        min_version = operator.index(min_version)
        if version is not None and (version := operator.index(version)) < max(min_version, 0):
            raise InvalidArgumentError(
                f"version is {version}, which is below {max(min_version, 0)}"
            )
        return cls(min_version, version, after)

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        min_version, version, after = fields
        return cls(min_version, version, after and Identity(*after))

    def lowest(self, share: Ticket) -> int:
        if self.version is not None:
            return self.version
        after = self.after.number + 1 if self.after and self.after.share == str(share) else 0
        return max(self.min_version, after)


def _common_wish(fields: list[Any]) -> Wish:
    """What satisfies every rank. A version is newer if any rank has not had it."""
    wishes = list(map(Wish.from_json, fields))
    exact = sorted({wish.version for wish in wishes if wish.version is not None})
    if len(exact) > 1:
        raise InvalidArgumentError(f"the ranks ask for different versions: {exact}")
    held = [wish.after for wish in wishes if wish.after]
    alike = len(held) == len(wishes) and len({each.share for each in held}) == 1
    lowest = max(wish.min_version for wish in wishes)
    return Wish.of(lowest, exact[0] if exact else None, min(held) if alike else None)


class ShareClient(Closing):
    """With ``patient``, it waits for a named share that is lost or not there yet."""

    def __init__(
        self, engine: CoreEngine, target: Ticket | Url, manifests: Manifests, patient: bool = False
    ) -> None:
        self.engine = engine
        self.target = target
        self._manifests = manifests
        self._patient = patient and isinstance(target, Url)
        self._board: Board | None = None
        self._decoded: tuple[bytes, Catalog] = b"", Catalog([])
        self._note = Note(engine.address)
        self._note_lock = threading.Lock()
        self._noted = 0.0

    def obtain(
        self,
        wish: Wish,
        get: Callable[[Source], T],
        timeout: float,
        waiter: Waiter,
        group: Group = Group(),  # noqa: B008
    ) -> T:
        """Return what ``get`` makes of a version, the same one on every rank. The hold remains."""
        started, code, source = time.perf_counter(), 0, None
        try:
            wish = Wish.from_json(group.agree(wish, _common_wish))
            losses = Losses(timeout)
            while True:
                source, results = None, []
                with group.watching():
                    chosen = self._choose(wish, losses, waiter) if group.rank == 0 else None
                with waiter.beating(self.renew_hold):
                    identity = Identity(*group.agree(chosen, operator.itemgetter(0)))
                    losses.tried = identity
                    try:
                        source = self._open(identity, timeout, waiter, looks=chosen is None)
                        results.append(get(source))
                    except (PeerLostError, StaleTicketError) as error:
                        self._recover(error, wish, identity, losses, waiter)
                    if group.agree(bool(results), all):
                        return results[0]
        except BaseException as error:
            code = code_of(error)
            raise
        finally:
            labels = "fetch", source.transport if source else "", self.target.address
            nbytes = source.nbytes if source else 0
            self.engine._count(labels, code, nbytes, time.perf_counter() - started)

    def wait_for_room(self, number: int, timeout: float, waiter: Waiter) -> None:
        """Called from a ``get``. If the version is dropped, the error makes ``obtain`` move on."""

        def has_room() -> bool:
            found, board = self._has_room(number, waiter), self._connected()
            if not (catalog := self._catalog(board)).find(number):
                raise _not_held(number, catalog, board)
            return found

        self._watch_until(has_room, longest_wait_for_room(timeout), waiter)

    def note(self, share: str | None = None, **changes: Any) -> _native.Pending | None:
        """Change this reader's note in the background, unless it now reads another share."""
        with self._note_lock:
            board = self._board
            if board is None or share not in (None, str(board.ticket)):
                return None
            self._note, self._noted = self._note._replace(**changes), time.monotonic()
            return board.send_note(self._note.encode())

    def renew_hold(self) -> None:
        if self._note.fetching is not None and time.monotonic() - self._noted > _RENEW_SECONDS:
            self.note()

    def notes(self, waiter: Waiter) -> list[Note]:
        return decode_notes(self._connected().notes(waiter))

    def close(self) -> None:
        with self._note_lock:
            board, self._board, self._note = self._board, None, Note(self.engine.address)
        if board:
            board.send_note(b"")
            board.close()

    def _connected(self) -> Board:
        if (board := self._board) is None:
            raise StaleTicketError(
                f"the connection to the share at {self.target.address} is closed"
            )
        return board

    def _look(self, timeout: float, waiter: Waiter) -> Board:
        """Return the board, as it is now."""
        self.engine._require_open()
        if board := self._board:
            board.timeout = timeout
            board.refresh(waiter)
            return board
        target = self.target
        ticket = target.resolve(self.engine, timeout) if isinstance(target, Url) else target
        self._board = board = Board(self.engine, ticket, timeout)
        return board

    def _catalog(self, board: Board) -> Catalog:
        if self._decoded[0] is not board.description:
            self._decoded = board.description, Catalog.decode(board.description, board.ticket)
        return self._decoded[1]

    def _hold(self, board: Board, number: int, waiter: Waiter) -> Catalog:
        with self._note_lock:
            self._note = self._note._replace(fetching=number, hold_seconds=_HOLD_SECONDS)
            self._noted = time.monotonic()
        board.leave_note(self._note.encode(), waiter)
        return self._catalog(board)

    def _choose(self, wish: Wish, losses: Losses, waiter: Waiter) -> Identity:
        while True:
            with self._outlasting(losses, waiter):
                return self._wait_for(wish, losses, waiter)

    def _wait_for(self, wish: Wish, losses: Losses, waiter: Waiter) -> Identity:
        """After a loss it takes the next version that the share has, which its hold has kept."""
        tried, timeout = losses.tried, losses.timeout
        board = self._look(timeout, waiter)
        lowest = wish.lowest(board.ticket)
        while True:
            catalog = self._catalog(board)
            if catalog.versions and (newest := catalog.versions[-1].number) >= lowest:
                number = newest if wish.version is None else wish.version
                if tried and tried.share == str(board.ticket):
                    number = tried.number
                catalog = self._hold(board, number, waiter)
                if version := catalog.oldest_from(number):
                    if wish.version not in (None, version.number):
                        raise _not_held(number, catalog, board)
                    if version.number != number:
                        self.note(fetching=version.number)
                    return Identity(str(board.ticket), version.number)
            self.note(fetching=None)
            if not board.changes_within(timeout, waiter):
                cause = "an update() is still running, or raised and left the tensors half changed"
                if catalog.versions:
                    cause = f"the share is at version {catalog.versions[-1].number}, not {lowest}"
                raise TransferTimeoutError(
                    f"fetch from {self.target.address} timed out after {timeout:g} s: {cause}"
                )

    def _open(self, identity: Identity, timeout: float, waiter: Waiter, looks: bool) -> Source:
        board = self._look(timeout, waiter) if looks else self._connected()
        if str(board.ticket) != identity.share:
            raise PeerLostError("the ranks have reached different shares, as they do at a restart")
        catalog = self._hold(board, identity.number, waiter) if looks else self._catalog(board)
        version: Version | None = catalog.find(identity.number)
        if version is None:
            raise _not_held(identity.number, catalog, board)
        return Source(self.engine, identity, version, self._manifests, timeout, waiter)

    def _recover(
        self, error: Exception, wish: Wish, identity: Identity, losses: Losses, waiter: Waiter
    ) -> None:
        """Return if another try may succeed.

        The hold on the lost version stays. It is the reader's place in line: the share gives its
        next room to the lowest numbers that are held, so no later fetch can pass this one.
        """
        with self._outlasting(losses, waiter):
            if isinstance(error, PeerLostError):
                raise error
            board = self._look(losses.timeout, waiter)
            catalog = self._catalog(board)
            # A rank of a live share withdraws its tensors without waiting for rank 0.
            if catalog.find(identity.number) and not (
                catalog.live and board.changes_within(losses.timeout, waiter)
            ):
                raise error
            if wish.version is not None:
                raise _not_held(identity.number, catalog, board)
            patience = losses.count_move(catalog, board.ticket.address)
            if not catalog.room:
                return
            # Starting while others fill the room would only lose the next version too.
            self._watch_until(lambda: self._has_room(identity.number, waiter), patience, waiter)

    def _has_room(self, number: int, waiter: Waiter) -> bool:
        notes, board = self.notes(waiter), self._connected()
        board.refresh(waiter)
        return self._catalog(board).has_room_for(number, notes)

    def _watch_until(self, condition: Callable[[], bool], seconds: float, waiter: Waiter) -> None:
        """The share posts nothing when a reader's note changes, so this looks between posts too."""
        started = time.monotonic()
        while not condition() and (pause := pause_after(time.monotonic() - started, seconds)):
            self._connected().changes_within(pause, waiter)

    @contextlib.contextmanager
    def _outlasting(self, losses: Losses, waiter: Waiter) -> Iterator[None]:
        try:
            yield
        except VersionDroppedError:
            raise
        except (PeerLostError, StaleTicketError):
            self.close()
            if not self._patient or (pause := losses.pause()) is None:
                raise
            waiter.sleep(pause)


def _not_held(number: int, catalog: Catalog, board: Board) -> VersionDroppedError:
    held = [version.number for version in catalog.versions]
    return VersionDroppedError(
        f"the share at {board.ticket.address} does not hold version {number}, only {held}"
    )
