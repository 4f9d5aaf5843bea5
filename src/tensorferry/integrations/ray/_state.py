"""One process's share of a transport: the snapshots that it offers, and its engine and pool."""

import collections
import threading
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import ray
from ray.experimental.rdt.tensor_transport_manager import TensorTransportMetadata

from tensorferry._api import Engine
from tensorferry._buffers.spec import Bytes, private_bytes
from tensorferry._engine.address import Address
from tensorferry._engine.region import Region
from tensorferry._engine.remote import Remote
from tensorferry._engine.settings import choose_transports
from tensorferry._errors import ClosedError, UnavailableError
from tensorferry.integrations.ray import _internals, _packing
from tensorferry.integrations.ray._packing import PackedBuffer, Place, Tensor
from tensorferry.integrations.ray._slabs import LIMITS, Pool, Slab
from tensorferry.integrations.ray._source import Source

# Up to this size a packed buffer rides in Ray's own messages, which stay small up to 100 KB.
_INLINE_BYTES = 64 << 10
_TICK_SECONDS = 0.5
_NOT_MAPPING = 'TENSORFERRY_TRANSPORTS leaves out "mapped"'


@dataclass
class ObjectMetadata(TensorTransportMetadata):  # type: ignore[misc]
    """All that a consumer needs. Ray pickles it."""

    tensor_meta: list[tuple[tuple[int, ...], Any]]
    tensor_device: str | None
    places: list[Place] = field(default_factory=list)
    packed_buffers: dict[str, PackedBuffer] = field(default_factory=dict)


@dataclass(slots=True)
class _Offer:
    regions: list[Region] = field(default_factory=list)
    slab: Slab | None = None


class TransportState:
    """State that lasts as long as this process's connection to Ray. Any thread may use it."""

    _open: ClassVar[dict[type, Any]] = {}
    _opening: ClassVar = threading.Lock()

    @classmethod
    def existing(cls) -> Self | None:
        state: Self | None = cls._open.get(cls)
        return None if state is None or state._has_ended() else state

    @classmethod
    def current(cls) -> Self:
        if state := cls.existing():
            return state
        with cls._opening:
            if (state := cls.existing()) is None:
                state = cls._open[cls] = cls()
                threading.Thread(target=state._tidy, name="ferry-ray", daemon=True).start()
            return state

    def __init__(self) -> None:
        self.node: str = ray.get_runtime_context().get_node_id()
        self.host: str = ray.util.get_node_ip_address()
        self._connection = _internals.connection()
        self._transports = choose_transports(None)
        self._why_not_mapping = None if "mapped" in self._transports else _NOT_MAPPING
        self._pool = Pool()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._started_engine: Engine | None = None
        self._offers: dict[str, _Offer] = {}
        self._received: collections.Counter[str] = collections.Counter()
        self._why_not_shared: str | None = None

    def offer(self, name: str, spans: dict[str, list[Tensor]]) -> dict[str, PackedBuffer]:
        """Take a snapshot of each device's spans, and serve it until `withdraw`."""
        offer = self._offers[name] = _Offer()
        try:
            return {device: self._snapshot(offer, each) for device, each in spans.items()}
        except BaseException:
            self.withdraw(name)
            raise

    def withdraw(self, name: str) -> None:
        if offer := self._offers.pop(name, None):
            for region in offer.regions:
                region.close()
            if offer.slab:
                self._pool.give_back(offer.slab, self._pool_bytes())

    def at_hand(self, packed: PackedBuffer) -> Bytes | None:
        """A packed buffer's bytes, for the caller alone, unless they have to be pulled."""
        if isinstance(source := packed.contents, bytes):
            memory = private_bytes(len(source))
            memory.data[:] = source
            self.count("inline")
            return memory
        try:
            memory = self._map(source)
        except UnavailableError as error:
            self._why_not_shared = str(error)
            return None
        self.count("shared")
        return memory

    def open(self, source: Source) -> tuple[Remote, bytes | None]:
        """The region to pull, and what to notify its owner of once that is done."""
        return self._engine().open(source.ticket), None

    def count(self, route: str) -> None:
        with self._lock:
            self._received[route] += 1

    def stats(self) -> dict[str, Any]:
        return {
            "objects": len(self._offers),
            "pool_bytes": self._pool.spare_bytes,
            "received": dict(self._received),
            "why_not_shared": self._why_not_shared,
        }

    def close(self) -> None:
        with self._lock:
            self._closed.set()
        for name in list(self._offers):
            self.withdraw(name)
        self._pool.trim(0)
        if self._started_engine:
            self._started_engine.close()

    def _has_ended(self) -> bool:
        return self._closed.is_set() or _internals.connection() is not self._connection

    def _listening_host(self) -> str:
        return self.host

    def _pool_bytes(self) -> int:
        return LIMITS.nbytes

    def _engine(self) -> Engine:
        with self._lock:
            if self._closed.is_set():
                raise ClosedError("the transport has been shut down")
            if self._started_engine is None:
                address = str(Address(self._listening_host(), 0))
                self._started_engine = Engine(address, transports=self._transports)
            return self._started_engine

    def _snapshot(self, offer: _Offer, spans: list[Tensor]) -> PackedBuffer:
        packed = PackedBuffer([span.nbytes for span in spans])
        nbytes, slab = packed.nbytes, None
        if nbytes <= _INLINE_BYTES:
            memory = private_bytes(nbytes)
            _packing.copy_to_host(spans, memory)
            packed.contents = memory.tobytes()
            return packed
        if not spans[0].is_cpu:
            memory = _packing.copy_on_device(spans, packed)
            why_not_shared: str | None = "the tensors are on a device"
        elif taken := self._pool.take(nbytes):
            offer.slab = taken
            _packing.copy_to_host(spans, memory := taken.contents(nbytes))
            slab, why_not_shared = taken.name(nbytes), self._why_not_mapping
        else:
            _packing.copy_to_host(spans, memory := private_bytes(nbytes))
            why_not_shared = "the producer has too many live results: drop refs, or see `ulimit -n`"
        offer.regions.append(region := self._engine().register(memory))
        packed.contents = Source(self.node, self.host, region.ticket, slab, why_not_shared)
        return packed

    def _map(self, source: Source) -> Bytes:
        if source.node != self.node:
            raise UnavailableError("the producer is on another node")
        if (why_not := source.why_not_shared or self._why_not_mapping) or source.slab is None:
            raise UnavailableError(why_not)
        return source.slab.map()

    def _tidy(self) -> None:
        while not (self._closed.wait(_TICK_SECONDS) or self._has_ended()):
            self._pool.trim(self._pool_bytes(), LIMITS.seconds)
        self.close()
