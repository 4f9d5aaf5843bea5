"""The back end that runs on channels."""

import asyncio
import contextlib
import enum
import functools
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import Any

from tensorferry._engine.address import Address
from tensorferry._engine.awaiting import call_when_done
from tensorferry._engine.engine import CoreEngine
from tensorferry._errors import PeerLostError, UnavailableError
from tensorferry._messaging import contents
from tensorferry._messaging.channel import Channel, received
from tensorferry._messaging.listener import Listener, Port
from tensorferry._messaging.manager import ChannelManager
from tensorferry._messaging.steps import AWAIT, FILL_OR_DROP, START, run_async
from tensorferry._messaging.tags import MatchKey, Probed, Space, forced, key_of
from tensorferry.compat._interfaces import get_address
from tensorferry.compat.ucxx._backend import Connection
from tensorferry.compat.ucxx._worker_address import WorkerAddress
from tensorferry.compat.ucxx.exceptions import UCXUnreachableError, UCXUnsupportedError

_UNTAGGED: MatchKey = (Space.UNTAGGED.value, 0)
_ACTIVE: MatchKey = (Space.ACTIVE.value, 0)
# How long a peer's last message may take to arrive on one connection after another has ended.
_STRAGGLER_SECONDS = 0.25


def _label(tag: Hashable, force_tag: bool) -> MatchKey:
    if tag is None:
        return _UNTAGGED
    if force_tag:
        return Space.POOLED, forced(tag)
    try:
        return key_of(tag)
    except TypeError:
        return key_of(_stable(tag))


def _stable(tag: Hashable) -> Hashable:
    """ucxx takes whatever can be hashed."""
    if isinstance(tag, tuple):
        return tuple(map(_stable, tag))
    if isinstance(tag, int | str | bytes):
        return tag
    if isinstance(tag, enum.Enum):
        return tag.name
    return "None" if tag is None else hash(tag)


class ChannelConnection:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    @property
    def alive(self) -> bool:
        return not self._channel.closed

    def send(self, buffer: Any, tag: Hashable, force_tag: bool) -> Awaitable[object]:
        return self._channel._send(buffer, self._label(tag, force_tag))

    def recv(self, buffer: Any, tag: Hashable, force_tag: bool) -> Awaitable[object]:
        return self._channel._recv(buffer, self._label(tag, force_tag), FILL_OR_DROP)

    def send_multi(
        self, buffers: Sequence[Any], tag: Hashable, force_tag: bool
    ) -> Awaitable[object]:
        return self._channel._send_packed(contents.pack_many(buffers), self._label(tag, force_tag))

    def recv_multi(self, tag: Hashable, force_tag: bool) -> Awaitable[list[Any]]:
        return self._channel._recv_many(self._label(tag, force_tag))

    def send_obj(self, buffer: Any, tag: Hashable) -> Awaitable[object]:
        return self.send(buffer, tag, False)

    def recv_obj(self, tag: Hashable, allocator: Callable[[int], Any]) -> Awaitable[Any]:
        make_destination = functools.partial(contents.destination_for_buffer, allocator)
        label = self._label(tag, False)
        return run_async(self._channel._receive_unknown(make_destination, label, None, None, AWAIT))

    def am_send(self, buffer: Any) -> Awaitable[object]:
        return self._channel._send_packed(contents.pack_many([buffer]), _ACTIVE)

    async def am_recv(self) -> Any:
        buffers = await self._channel._recv_many(_ACTIVE)
        if len(buffers) != 1:
            raise PeerLostError(
                f"{self._channel.peer} sent an active message of {len(buffers)} buffers"
            )
        return buffers[0]

    def probe(self, tag: Hashable, force_tag: bool, remove: bool) -> Probed | None:
        label = self._label(tag, force_tag)
        nbytes = self._channel._native.probe(*label)
        if nbytes is None or not remove:
            return None if nbytes is None else Probed(label[1], nbytes)
        claim = self._channel._native.claim(*label, None, START)
        if claim.cancel():  # It has been withdrawn, just now.
            return None
        claim.wait(None)
        return Probed(label[1], claim.nbytes, claim)

    def recv_probed(self, buffer: Any, probed: Probed) -> Awaitable[object]:
        return run_async(
            self._channel._receive_claimed(probed.claim, buffer, FILL_OR_DROP, None, AWAIT)
        )

    def close(self) -> Awaitable[object]:
        return self._channel.close()

    def abort(self) -> None:
        self._channel.abort()

    def when_closed(self, callback: Callable[[], None]) -> None:
        call_when_done(self._channel._native.stopped(), asyncio.get_event_loop(), callback)

    _label = staticmethod(_label)


class _WorkerConnection(ChannelConnection):
    """Its other end has no endpoint, so answers come through a connection of the peer's own."""

    def __init__(self, channel: Channel, backend: "ChannelBackend") -> None:
        super().__init__(channel)
        self._backend = backend

    async def recv(self, buffer: Any, tag: Hashable, force_tag: bool) -> object:
        try:
            return await super().recv(buffer, tag, force_tag)
        except PeerLostError:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_STRAGGLER_SECONDS):
                    return await self._backend.recv(buffer, forced(tag))
            raise

    def am_send(self, buffer: Any) -> Awaitable[object]:
        if self.alive:
            raise UCXUnsupportedError("an active message needs an endpoint at both ends")
        return super().am_send(buffer)

    @staticmethod
    def _label(tag: Hashable, force_tag: bool) -> MatchKey:
        if tag is None or not force_tag:
            raise UCXUnsupportedError(
                "an endpoint made from a worker address needs a tag and force_tag=True"
            )
        return _label(tag, force_tag)


class _Acceptor:
    ip = "0.0.0.0"

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self.port = listener.port
        self.waiting = listener._native.waiting

    def close(self) -> None:
        self._listener.close()


class ChannelBackend:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._engine = CoreEngine()
        self._manager = ChannelManager(self._engine, pooled=True)
        self._worker_port: Port | None = None

    def listen(
        self,
        port: int,
        on_connection: Callable[[Connection], None],
        loop: asyncio.AbstractEventLoop,
        timeout: float,
    ) -> _Acceptor:
        def on_channel(channel: Channel) -> None:
            on_connection(ChannelConnection(channel))

        return _Acceptor(Listener(self, self._listen_everywhere(port), loop, on_channel))

    async def connect(self, host: str, port: int, timeout: float) -> Connection:
        return ChannelConnection(await self._connect(str(Address(host, port)), timeout))

    def worker_address(self) -> bytes:
        if self._worker_port is None:
            self._worker_port = self._listen_everywhere(0, auto_accept=True)
        port = self._worker_port
        return bytes(WorkerAddress(Address(get_address(), port.address.port), port.native.id))

    async def connect_to_worker(self, address: bytes, timeout: float) -> Connection:
        target, listener = WorkerAddress.parse(address)
        try:
            channel = await self._connect(str(target), timeout)
            if channel._native.listener != listener:
                channel.abort()
                raise PeerLostError(f"the worker at {target} has gone, and another has its port")
            return _WorkerConnection(channel, self)
        except PeerLostError as error:
            raise UCXUnreachableError(f"Destination is unreachable: {error}") from error

    def recv(self, buffer: Any, tag: int) -> Awaitable[object]:
        return received(self._manager.native.receive_pooled(buffer, forced(tag)), buffer)

    def transports(self) -> set[str]:
        return set(self._engine.transports)

    def ucx_version(self) -> tuple[int, int, int]:
        """That of the UCX that comes with ucxx, for programs that test it before using a call."""
        return 1, 21, 0

    def close(self) -> None:
        self._engine.close()

    async def _connect(self, address: str, timeout: float) -> Channel:
        return Channel(self, await self._manager.connect(address, timeout, self._limit))

    def _listen_everywhere(self, port: int, auto_accept: bool = False) -> Port:
        with contextlib.suppress(UnavailableError):  # The host may have no IPv6.
            return self._manager.listen(f"[::]:{port}", self._limit, auto_accept=auto_accept)
        return self._manager.listen(f"0.0.0.0:{port}", self._limit, auto_accept=auto_accept)
