"""An engine's links to the owners that it has met, and the choice among them."""

import hashlib
import secrets
import threading
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from tensorferry import _native
from tensorferry._engine.address import Address
from tensorferry._engine.settings import checked_timeout
from tensorferry._engine.ticket import Ticket
from tensorferry._errors import OutOfRangeError, PeerLostError, UnavailableError

T = TypeVar("T")

_ANY_OWNER = bytes(16)
_LOCAL_TRANSPORTS = ("mapped", "cma", "ring")


class Published(NamedTuple):
    start: int
    nbytes: int
    ticket: Ticket


class Peers:
    def __init__(
        self, native: _native.Engine, address: Address, transports: tuple[str, ...], timeout: float
    ) -> None:
        self._native = native
        self._address = str(address)
        self._transports = transports
        self._timeout = timeout
        self._lock = threading.Lock()
        self._links: dict[tuple[bytes, Address | None], _native.Link] = {}
        self._salt = secrets.token_bytes(16)
        self._epoch = 0

    def open(self, ticket: Ticket, timeout: float | None) -> tuple[_native.Remote, dict[str, str]]:
        """Return the region on its fastest transport, and why any on other links lost."""

        def open_on(link: _native.Link) -> _native.Remote:
            return link.open(ticket._region, ticket._secret, timeout)

        reasons = dict.fromkeys(_native.TRANSPORTS, "not among this engine's transports")
        if local := [name for name in _LOCAL_TRANSPORTS if name in self._transports]:
            remote = self._open_locally(ticket, open_on)
            if isinstance(remote, str):
                reasons |= dict.fromkeys(local, remote)
            elif remote.transport:
                return remote, {}
            else:
                reasons |= remote.passed_over
        if "tcp" in self._transports:
            remote = self._over_tcp(ticket._owner, ticket._address, open_on, timeout)
            if remote.transport:
                return remote, {name: reasons[name] for name in _LOCAL_TRANSPORTS}
            reasons |= remote.passed_over
        else:
            self._raise_if_gone(ticket, open_on, timeout)
        causes = "; ".join(f"{name}: {why}" for name, why in reasons.items())
        raise UnavailableError(f"no transport can read the region of {ticket.address} ({causes})")

    def look_up(self, address: Address, position: int) -> Published | None:
        """The published region that holds a position, if there is one."""
        try:
            start, nbytes, owner, region, secret = self._over_tcp(
                _ANY_OWNER, address, lambda link: link.look_up(position, None), None
            )
        except OutOfRangeError:
            return None
        return Published(start, nbytes, Ticket._make(address, owner, region, secret))

    def clear(self) -> None:
        self._links = {}

    def _open_locally(
        self, ticket: Ticket, open_on: Callable[[_native.Link], _native.Remote]
    ) -> _native.Remote | str:
        try:
            link = self._link(ticket._owner, None, None, ticket._address)
        except UnavailableError as error:
            return str(error)
        if link is None:
            return "the owner is on another host or network namespace, or allows only tcp"
        return open_on(link)

    def _raise_if_gone(
        self, ticket: Ticket, open_on: Callable[[_native.Link], object], timeout: float | None
    ) -> None:
        """Only the owner's port can tell an owner that is gone from one that is elsewhere."""
        if not self._live_link(ticket._owner, None):
            self._over_tcp(ticket._owner, ticket._address, open_on, timeout)

    def _over_tcp(
        self,
        owner: bytes,
        address: Address,
        use: Callable[[_native.Link], T],
        timeout: float | None,
    ) -> T:
        if link := self._live_link(owner, address):
            try:
                return use(link)
            except PeerLostError:
                pass  # It may have died unnoticed, with its owner alive or restarted since.

        def use_at(ip: str) -> T:
            link = self._link(owner, address, (ip, address.port), address)
            assert link is not None
            return use(link)

        *others, last = address.resolve(checked_timeout(timeout, self._timeout))
        for ip in others:
            try:
                return use_at(ip)
            except PeerLostError:
                continue
        return use_at(last)

    def _live_link(self, owner: bytes, route: Address | None) -> _native.Link | None:
        link = self._links.get((owner, route))
        return link if link and not link.closed else None

    def _link(
        self, owner: bytes, route: Address | None, endpoint: tuple[str, int] | None, name: Address
    ) -> _native.Link | None:
        with self._lock:
            if link := self._live_link(owner, route):
                return link
            # A route keeps its number and gets a higher epoch each time, which makes the owner
            # drop the writes that an earlier link left in flight.
            digest = hashlib.sha256(self._salt + owner + str(route).encode()).digest()
            number = int.from_bytes(digest[:8])
            self._epoch += 1
            link = self._native.connect(
                endpoint, owner, number, self._epoch, self._address, str(name)
            )
            self._links = {key: kept for key, kept in self._links.items() if not kept.closed}
            if link:
                self._links[owner, route] = link
            return link
