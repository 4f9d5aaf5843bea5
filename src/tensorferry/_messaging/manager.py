"""An engine's way to listen for channels and to connect to listeners."""

import contextlib
import functools
import operator
import secrets
import socket
from collections.abc import Callable

from tensorferry import _native
from tensorferry._engine.address import Address
from tensorferry._engine.closing import Closing
from tensorferry._engine.engine import CoreEngine
from tensorferry._engine.settings import checked_timeout
from tensorferry._engine.transports import PORT_STREAM, StreamChoice, Transport, transport_bits
from tensorferry._errors import (
    InvalidArgumentError,
    OwnerGoneError,
    PeerLostError,
    UnavailableError,
)
from tensorferry._messaging.base import Opened
from tensorferry._messaging.listener import Port
from tensorferry._messaging.steps import Steps, run_async, run_blocking

MAX_MESSAGE_BYTES = 64 << 30

_ANY_LISTENER = bytes(16)

# Takes a stream, an endpoint, the listener's id and whether only to inquire.
_OpenOne = Callable[[Transport, tuple[str, int], bytes, bool], Steps[_native.Channel]]


def new_listener_secret() -> bytes:
    """Like a ticket, it admits its holders to one listener with no key. It starts with an id."""
    return secrets.token_bytes(8 + 16)


class ChannelManager(Closing):
    """``pooled`` channels deliver messages of the pooled space to one matcher for them all."""

    def __init__(self, engine: CoreEngine, *, pooled: bool = False) -> None:
        engine._require_open()
        # Not the engine itself, which closes when its user drops it: then this must close first.
        self._native_engine = engine._native
        self._key = engine._key
        self._address = engine._address
        self._transports = engine.transports
        self._timeout = engine._timeout
        self._pooled = pooled
        self.native = _native.ChannelManager(engine._native)
        engine._adopt(self)

    def listen(
        self, address: str, limit: int, *, auto_accept: bool = False, secret: bytes | None = None
    ) -> Port:
        """Nobody accepts the channels of an ``auto_accept`` port. They only feed the pool."""
        bound, limit = Address.parse(address), _checked_limit(limit)
        if secret is None:
            self._key.require()
        try:
            ip = bound.resolve(self._timeout)[0]
            native = self.native.listen(ip, bound.port, limit, self._pooled, auto_accept, secret)
        except (UnavailableError, PeerLostError) as error:
            raise UnavailableError(f"listening on {address} failed: {error}") from None
        host = bound.host
        if bound.is_wildcard:
            host = socket.gethostname() if self._address.is_loopback else self._address.host
        return Port(native, Address(host, native.port), self._transports)

    def connect_blocking(
        self, address: str, timeout: float | None, limit: int, secret: bytes | None = None
    ) -> Opened:
        target, timeout = Address.parse(address), checked_timeout(timeout, self._timeout)
        return run_blocking(self._connect(target, target.resolve(timeout), timeout, limit, secret))

    async def connect(self, address: str, timeout: float | None, limit: int) -> Opened:
        import asyncio  # Imported late because it is slow; an async caller has it already.

        target, timeout = Address.parse(address), checked_timeout(timeout, self._timeout)
        ips = [target.host] if target.is_ip else await asyncio.to_thread(target.resolve, timeout)
        return await run_async(self._connect(target, ips, timeout, limit, None))

    def close(self) -> None:
        """Returns once the completed sends have been delivered, or have timed out."""
        self.native.close()

    def __del__(self) -> None:
        if hasattr(self, "native"):
            self.close()

    def _connect(
        self, target: Address, ips: list[str], timeout: float, limit: int, secret: bytes | None
    ) -> Steps[Opened]:
        if secret is None:
            self._key.require()
        open_one = functools.partial(
            self._open_one, str(target), timeout, _checked_limit(limit), secret
        )
        for ip in ips[:-1]:
            with contextlib.suppress(PeerLostError):
                return (yield from self._choose(open_one, target, (ip, target.port)))
        return (yield from self._choose(open_one, target, (ips[-1], target.port)))

    def _choose(
        self, open_one: _OpenOne, target: Address, endpoint: tuple[str, int]
    ) -> Steps[Opened]:
        listener, theirs = _ANY_LISTENER, transport_bits([PORT_STREAM.name])
        if self._transports != (PORT_STREAM.name,):
            inquiry = yield from open_one(PORT_STREAM, endpoint, _ANY_LISTENER, True)
            listener, theirs = inquiry.listener, inquiry.peer_transports

        choice = StreamChoice(self._transports)
        for stream in choice:
            try:
                if not transport_bits(stream.carries) & theirs:
                    raise UnavailableError("not among the peer's transports")
                return Opened(
                    (yield from open_one(stream, endpoint, listener, False)), choice.faster
                )
            except UnavailableError as error:
                choice.pass_over(stream, str(error))
        if listener != _ANY_LISTENER:
            # Only its port can tell a listener that has just closed from one that is elsewhere.
            yield from open_one(PORT_STREAM, endpoint, _ANY_LISTENER, True)
        raise choice.failure(f"reach the listener at {target}")

    def _open_one(
        self,
        name: str,
        timeout: float,
        limit: int,
        secret: bytes | None,
        stream: Transport,
        endpoint: tuple[str, int],
        listener: bytes,
        inquiry: bool,
    ) -> Steps[_native.Channel]:
        target = _native.Target(stream.bit, endpoint, listener, str(self._address), name, secret)
        try:
            native = self.native.connect(target, inquiry, timeout, limit, self._pooled)
            if native is None:
                raise UnavailableError("the listener is on another host or network namespace")
            try:
                yield native.opened()
            except BaseException:
                native.begin_close()
                raise
        except OwnerGoneError:
            raise PeerLostError(
                f"connecting to {name} failed: connection refused, so nothing listens there"
            ) from None
        return native


def _checked_limit(limit: int) -> int:
    if not 0 <= operator.index(limit) < 1 << 64:
        raise InvalidArgumentError(f"max_message_bytes is a number of bytes, not {limit}")
    return operator.index(limit)
