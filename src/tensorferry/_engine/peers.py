"""An engine's `Peer` for each route to an owner, and the choice among those routes."""

import contextlib
import hashlib
import itertools
import logging
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from tensorferry import _native
from tensorferry._engine.address import MAX_ADDRESSES, Address
from tensorferry._engine.default_key import DefaultKey
from tensorferry._engine.log import log_choice, logger
from tensorferry._engine.settings import checked_timeout
from tensorferry._engine.ticket import Ticket
from tensorferry._engine.transports import PORT_STREAM, StreamChoice, Transport
from tensorferry._errors import (
    AccessDeniedError,
    OutOfRangeError,
    PeerLostError,
    StaleTicketError,
    UnavailableError,
)

T = TypeVar("T")

_ANY_OWNER = bytes(16)
# Finding a fabric dead takes seconds, so the next opens leave it alone for some times as long.
_REST_FACTOR, _MAX_REST = 5, 30.0


class Published(NamedTuple):
    start: int
    nbytes: int
    ticket: Ticket


class _Route(NamedTuple):
    stream: Transport
    owner: bytes
    address: Address
    lane: int = 0
    others: tuple[Address, ...] = ()


class Lane:
    """The right to a connection that no other remote uses, for as long as this object lives."""

    def __init__(self, number: int) -> None:
        self.number = number


def _one_endpoint_each(addresses: Sequence[Address], timeout: float) -> list[tuple[str, int]]:
    """A name that does not resolve counts as a path that is down."""
    endpoints, failures = [], []
    for address in addresses:
        try:
            endpoints.append((address.resolve(timeout)[0], address.port))
        except PeerLostError as error:
            failures.append(error)
    if not endpoints:
        raise failures[0]
    return endpoints


class Peers:
    def __init__(
        self,
        native: _native.Engine,
        key: DefaultKey,
        address: Address,
        transports: tuple[str, ...],
        timeout: float,
    ) -> None:
        self._native = native
        self._key = key
        self._address = str(address)
        self._transports = transports
        self._timeout = timeout
        self._lock = threading.Lock()
        self._known: dict[_Route, _native.Peer] = {}
        self._salt = secrets.token_bytes(16)
        self._epoch = 0
        self._resting: dict[tuple[Transport, bytes], tuple[float, str]] = {}
        self._lanes: weakref.WeakValueDictionary[tuple[bytes, int], Lane]
        self._lanes = weakref.WeakValueDictionary()

    def lane_to(self, ticket: Ticket) -> Lane:
        """The lowest that is free, so that its connection is used again."""
        with self._lock:
            number = next(n for n in itertools.count(1) if (ticket._owner, n) not in self._lanes)
            lane = self._lanes[ticket._owner, number] = Lane(number)
            return lane

    def open(
        self, ticket: Ticket, timeout: float | None, lane: Lane | None = None
    ) -> tuple[_native.Remote, dict[str, str]]:
        """Return the region on its fastest transport, and why faster ones were passed over."""

        def open_on(stream: Transport) -> _native.Remote:
            route = _Route(
                stream, ticket._owner, ticket._address, lane.number if lane else 0, ticket._others
            )
            return self._use(
                route,
                ticket._credential,
                lambda peer: peer.open(ticket._region, ticket._secret, timeout),
                timeout,
            )

        choice = StreamChoice(self._transports)
        may_be_gone = True
        for stream in choice:
            may_be_gone &= stream.local
            began = time.monotonic()
            until, why = self._resting.get((stream, ticket._owner), (0, ""))
            if began < until:
                choice.pass_over(stream, why)
                continue
            try:
                remote = open_on(stream)
            except UnavailableError as error:
                choice.pass_over(stream, str(error))
                self._rest(stream, ticket._owner, began, str(error))
                continue
            if remote.transport:
                if logger.isEnabledFor(logging.INFO):
                    reasons = choice.faster | remote.passed_over
                    log_choice(f"reads from {ticket.address}", remote.transport, reasons)
                return remote, choice.faster
            choice.reasons |= remote.passed_over
            may_be_gone = False
        if may_be_gone:
            # Only its port can tell an owner that is gone from one that is elsewhere.
            open_on(PORT_STREAM)
        raise choice.failure(f"read the region of {ticket.address}")

    def look_up(
        self, address: Address, position: int = 0, *, name: str = "", timeout: float | None = None
    ) -> Published | None:
        """The published region that has a name, or else holds a position, if there is one."""
        self._key.require()
        try:
            start, nbytes, owner, region, secret, listed = self._use(
                _Route(PORT_STREAM, _ANY_OWNER, address),
                None,
                lambda peer: peer.look_up(position, name, timeout),
                timeout,
            )
        except OutOfRangeError:
            return None
        paths = [Address.parse(each) for each in listed.decode(errors="replace").split(",") if each]
        others = [each for each in paths if each != address][: MAX_ADDRESSES - 1]
        return Published(start, nbytes, Ticket._make(address, owner, region, secret, others))

    def clear(self) -> None:
        self._known = {}

    def _rest(self, stream: Transport, owner: bytes, began: float, why: str) -> None:
        if stream.kind != "upgrade" or PORT_STREAM.name not in self._transports:
            return
        now = time.monotonic()
        with self._lock:
            self._resting = {key: each for key, each in self._resting.items() if each[0] > now}
            self._resting[stream, owner] = now + min(_REST_FACTOR * (now - began), _MAX_REST), why

    def _use(
        self,
        route: _Route,
        credential: bytes | None,
        use: Callable[[_native.Peer], T],
        timeout: float | None,
    ) -> T:
        """A new `Peer` proves ``credential``, and with none the key."""

        def use_at(*endpoints: tuple[str, int]) -> T:
            while True:
                peer, is_new = self._peer(route, credential, endpoints)
                try:
                    return use(peer)
                except (StaleTicketError, AccessDeniedError, PeerLostError):
                    # Another call began this handshake, perhaps with a ticket that was refused.
                    if is_new or peer.ready or not peer.closed:
                        raise

        if (peer := self._live_peer(route)) and peer.ready:
            # The cached `Peer` may have died unnoticed, with its owner alive or restarted since.
            with contextlib.suppress(PeerLostError):
                return use(peer)
        if route.stream.local:
            return use_at(("", 0))
        limit = checked_timeout(timeout, self._timeout)
        if route.others:
            return use_at(*_one_endpoint_each((route.address, *route.others), limit))
        *others, last = route.address.resolve(limit)
        for ip in others:
            with contextlib.suppress(PeerLostError):
                return use_at((ip, route.address.port))
        return use_at((last, route.address.port))

    def _live_peer(self, route: _Route) -> _native.Peer | None:
        peer = self._known.get(route)
        return peer if peer and not peer.closed else None

    def _peer(
        self, route: _Route, credential: bytes | None, endpoints: Sequence[tuple[str, int]]
    ) -> tuple[_native.Peer, bool]:
        """The route's `Peer`, and whether this call has made it."""
        with self._lock:
            if peer := self._live_peer(route):
                return peer, False
            # A route keeps its number and gets a higher epoch each time, which makes the owner
            # drop the writes that an earlier `Peer` left in flight.
            number = int.from_bytes(hashlib.sha256(self._salt + repr(route).encode()).digest()[:8])
            self._epoch += 1
            target = _native.Target(
                route.stream.bit,
                endpoints[0],
                route.owner,
                self._address,
                str(route.address),
                credential,
                endpoints[1:],
            )
            peer = self._native.connect(target, number, self._epoch)
            if peer is None:
                raise UnavailableError(
                    "the owner is on another host or network namespace, or has no local transport"
                )
            self._known = {key: kept for key, kept in self._known.items() if not kept.closed}
            self._known[route] = peer
            return peer, True
