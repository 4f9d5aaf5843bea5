"""An engine's regions, remotes and notifications."""

import atexit
import contextlib
import threading
import time
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tensorferry import _native, _rdma, _ucx
from tensorferry._buffers import Spec, on_stream, view_of
from tensorferry._buffers.arrays import new_array
from tensorferry._engine import description, settings
from tensorferry._engine.address import Address
from tensorferry._engine.address_space import AddressSpace
from tensorferry._engine.backlog import Backlog
from tensorferry._engine.closing import Closing, ClosingWriter
from tensorferry._engine.default_key import DefaultKey
from tensorferry._engine.exiting import at_child_exit
from tensorferry._engine.log import logger
from tensorferry._engine.peers import Peers
from tensorferry._engine.published import INBOX_ADDRESS, PublishedRegions
from tensorferry._engine.region import Region
from tensorferry._engine.remote import Remote
from tensorferry._engine.stats import engine_stats
from tensorferry._engine.ticket import Ticket, as_ticket
from tensorferry._engine.transports import transport_bits
from tensorferry._errors import (
    ClosedError,
    FerryError,
    InvalidArgumentError,
    PeerLostError,
    UnavailableError,
)

_DEFAULT_TIMEOUT = 30.0

_open_engines: "weakref.WeakSet[CoreEngine]" = weakref.WeakSet()
# An engine with open regions has to live on, even if its user keeps only their tickets.
_serving: "set[CoreEngine]" = set()


@dataclass(frozen=True, slots=True)
class Notification:
    payload: bytes
    peer: str
    """The address that the sender's engine gives for itself."""
    region: Region | None
    """None if it was sent to the engine itself, or the region has been closed since."""


class CoreEngine(ClosingWriter):
    """The part of ``Engine`` that the layers above it build on."""

    def __init__(
        self,
        address: str = "127.0.0.1:0",
        *,
        transports: Iterable[str] | None = None,
        key: str | bytes | None = None,
        security: str | None = None,
        timeout: float | None = _DEFAULT_TIMEOUT,
        advertise: str | Iterable[str] | None = None,
        rdma_devices: Iterable[str] | None = None,
    ) -> None:
        bound = Address.parse(address)
        public = settings.choose_addresses(advertise, bound)
        self._transports = settings.choose_transports(transports)
        devices = _rdma.choose_devices(rdma_devices)
        _rdma.prepare_for(self._transports, devices)
        _ucx.prepare_for(self._transports)
        self._timeout = settings.checked_timeout(timeout, _DEFAULT_TIMEOUT)
        self._security, given_key = settings.choose_security(security), settings.choose_key(key)
        try:
            self._native = _native.Engine(
                bound.resolve(self._timeout)[0],
                bound.port,
                transport_bits(self._transports),
                self._security,
                given_key,
                self._timeout,
                devices,
                _rdma.choose_traffic_class(),
            )
        except (UnavailableError, PeerLostError) as error:
            raise UnavailableError(f"listening on {address} failed: {error}") from None
        self._key = DefaultKey(self._native, self._security, given_key)
        self._address, *self._others = (
            Address(host, port or self._native.port) for host, port in public
        )
        if self._others:
            self._native.advertise(",".join(map(str, (self._address, *self._others))))
        self._peers = Peers(self._native, self._key, self._address, self._transports, self._timeout)
        self._regions: dict[int, Region] = {}
        self._published = PublishedRegions()
        self._publishing = False
        self._inbox: Region | None = None
        self._inbox_lock = threading.RLock()
        self._adopted: weakref.WeakSet[Closing] = weakref.WeakSet()
        self._closed = False
        _open_engines.add(self)
        at_child_exit(_close_all)

    @property
    def address(self) -> str:
        """The ``host:port`` that its tickets name."""
        return str(self._address)

    @property
    def ticket(self) -> Ticket:
        """Lets its holder ``attach`` to this engine and notify it. It opens no memory."""
        return self._own_inbox().ticket

    @property
    def transports(self) -> tuple[str, ...]:
        return self._transports

    @property
    def security(self) -> str:
        """What it demands of its peers: "encrypt", "authenticate" or "none"."""
        return self._security.name

    @property
    def closed(self) -> bool:
        return self._closed

    def empty(
        self, shape: int | Iterable[int], dtype: Any = "float64", *, device: object = "cpu"
    ) -> Any:
        """An uninitialised array that local peers can map: a tensor for a torch dtype.

        It may outlive the engine. On the host, a forked child shares it and does not get a copy.
        """
        self._require_open()
        return new_array(Spec.of(shape, dtype, device), _native.allocate_shared)

    def register(self, array: object, *, writable: bool = False, stream: object = None) -> Region:
        """Open an array, or a list of them, to the holders of the region's ticket.

        The region keeps the array alive. It closes if torch resizes or moves a tensor's storage.
        For device memory, this waits for the work queued on its stream.
        """
        self._require_open()
        array = on_stream(array, stream)
        is_list = isinstance(array, list | tuple)
        views = [view_of(each) for each in array] if is_list else [view_of(array)]
        if writable and any(view.readonly for view in views):
            raise InvalidArgumentError("a read-only array cannot be registered with writable=True")
        contents = description.encode(arrays=[view.spec.to_json() for view in views], list=is_list)
        return self._register(views, bool(writable), contents)

    def open(self, ticket: Ticket | str, *, timeout: float | None = None) -> Remote:
        """Connect to a ticket's region, on the fastest transport that works."""
        self._require_open()
        return Remote(self, as_ticket(ticket), timeout)

    def publish(self, array: object, *, writable: bool = False, stream: object = None) -> Region:
        """Like ``register``, and peers with the key also find the memory by its address.

        It must be contiguous, and apart from all else that is published.
        """
        self.start_publishing()
        view = view_of(on_stream(array, stream))
        if not view.contiguous:
            raise InvalidArgumentError("only a contiguous array can be published")
        region = self.register(view, writable=writable)
        try:
            self._published.add(region, view.address)
        except BaseException:
            region.close()
            raise
        return region

    def start_publishing(self) -> None:
        """Let peers with the key ``attach`` by address, as the first ``publish`` does."""
        inbox = self._own_inbox()
        with self._inbox_lock:
            if not self._publishing:
                self._publish(inbox, INBOX_ADDRESS)
                self._publishing = True

    def attach(self, peer: Ticket | str) -> AddressSpace:
        """Another engine's memory by address. This connects to nothing yet.

        Given ``host:port``, it finds what that engine has published, and needs the key. Given that
        engine's own ``ticket``, it knows the regions that ``set_regions`` lists.
        """
        self._require_open()
        is_address = isinstance(peer, str) and ":" in peer
        space = AddressSpace(self, Address.parse(str(peer)) if is_address else as_ticket(peer))
        self._adopt(space)
        return space

    def notifications(self, timeout: float | None = 0) -> list[Notification]:
        """Take all that have arrived, oldest first. If none has, wait up to ``timeout`` for one."""
        deadline = time.monotonic() + settings.checked_timeout(timeout, self._timeout)
        while not (taken := self._take_notifications()) and time.monotonic() < deadline:
            self._native.arrival().ends_within(max(deadline - time.monotonic(), 0))
        return taken

    async def notifications_async(self, timeout: float | None = None) -> list[Notification]:
        """Like ``notifications``, without blocking the event loop. Cancelling it loses none."""
        import asyncio  # Imported late because it is slow; an async caller has it already.

        from tensorferry._engine.awaiting import ended

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(settings.checked_timeout(timeout, self._timeout), 1e9)):
                while not (taken := self._take_notifications()):
                    await ended(self._native.arrival())
                return taken
        return []

    def stats(self) -> dict[str, Any]:
        """What is open now, and what this engine has done and served, by transport and peer."""
        return engine_stats(self._native)

    def close(self) -> None:
        """Close the files, channels, remotes and regions, and free the port.

        Raises, once all is closed, what closing one of them would have.
        """
        self._close(strictly=False)

    def abort(self) -> None:
        """Like ``close``, but raise nothing."""
        with contextlib.suppress(FerryError):
            self.close()

    def _finish_writes(self) -> None:
        for adopted in list(self._adopted):
            if isinstance(adopted, AddressSpace | Backlog):
                adopted._finish_writes()
        self._native.finish_writes()

    def _close_after_block(self) -> None:
        self._close(strictly=True)

    def _close(self, strictly: bool) -> None:
        """``strictly`` also raises for a cancelled send whose handle could still report that."""
        self._closed = True
        with contextlib.ExitStack() as every:
            every.callback(self._native.raise_unseen, strictly)
            every.callback(self._stop)
            for adopted in [] if self._native.inherited else list(self._adopted):
                every.callback(adopted.close)

    def _stop(self) -> None:
        self._native.close()
        self._peers.clear()
        for region in list(self._regions.values()):
            region.close()
        _open_engines.discard(self)
        if not _open_engines:
            _native.trim_private_pool()

    def __repr__(self) -> str:
        return f"<Engine at {self.address}{', closed' if self._closed else ''}>"

    def _count(
        self, labels: tuple[str, str, str], code: int, nbytes: int = 0, seconds: float = 0
    ) -> None:
        """Count an operation that native code does not see as one."""
        self._native.metrics.series(labels).record(code, nbytes, seconds)

    def _require_not_inherited(self) -> None:
        if self._native.inherited:
            raise ClosedError("this engine was inherited through fork: make a new one in the child")

    def _require_open(self) -> None:
        self._require_not_inherited()
        if self._closed:
            raise ClosedError(f"the engine at {self.address} is closed")

    def _adopt(self, closable: Closing) -> None:
        """Close it before the engine, if it is still there by then."""
        self._adopted.add(closable)
        if self._closed:  # Another thread has just closed the engine.
            closable.close()

    def _register(self, buffers: object, writable: bool, contents: bytes) -> Region:
        self._require_open()
        region = Region(self, _native.Region(self._native, buffers, writable, contents), writable)
        self._regions[region._ticket._region] = region
        _serving.add(self)
        if self._closed:  # Another thread has just closed the engine.
            region.close()
        return region

    def _own_inbox(self) -> Region:
        """It is not among the `_regions`, which keep an engine alive."""
        self._require_open()
        with self._inbox_lock:
            if self._inbox is None:
                byte = self.empty(1, "uint8")  # Every transport can serve this kind of memory.
                byte[0] = 0
                native = _native.Region(self._native, byte, False, b"")
                self._inbox = Region(weakref.proxy(self), native, False)
            return self._inbox

    def _allow_look_ups(self) -> None:
        """From now on, peers that have the key can connect with no ticket and look regions up."""
        self._key.require()
        self._native.start_publishing()

    def _publish(self, region: Region, position: int) -> None:
        """Hand its ticket to any peer with the key that asks for a position in it."""
        self._allow_look_ups()
        region._native.publish(position)

    def _forget(self, region: int) -> None:
        self._regions.pop(region, None)
        self._published.remove(region)
        if not self._regions:
            _serving.discard(self)
        if self._regions:  # Another thread may have registered one since the check above.
            _serving.add(self)

    def _take_notifications(self) -> list[Notification]:
        self._require_open()
        return [
            Notification(payload, peer, self._regions.get(region))
            for payload, peer, region in self._native.take_notifications()
        ]


@atexit.register
def _close_all() -> None:
    """Stop the native threads before the interpreter frees the memory that they use."""
    for engine in list(_open_engines):
        try:
            engine._close(strictly=True)
        except FerryError as error:
            logger.error("tensorferry: data was lost at exit: %s", error)
