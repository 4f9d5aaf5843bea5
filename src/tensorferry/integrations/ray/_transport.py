"""The class that Ray Direct Transport calls."""

import collections
import functools
import secrets
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from ray.experimental import register_tensor_transport
from ray.experimental.rdt.tensor_transport_manager import (
    CommunicatorMetadata,
    TensorTransportManager,
)

from tensorferry._errors import InvalidArgumentError
from tensorferry.integrations.ray import _internals, _parcels
from tensorferry.integrations.ray._arrival import Arrival
from tensorferry.integrations.ray._parcels import Tensor
from tensorferry.integrations.ray._station import Shipment, Station

_REMEMBERED_ABORTS = 1024


@dataclass
class _Attempt(CommunicatorMetadata):  # type: ignore[misc]
    """Tells apart the transfers of one object to one process."""

    token: int = field(default_factory=lambda: secrets.randbits(63))


@dataclass
class _Fetch:
    """Ray only hands it back. Its own `FetchRequest` came after 2.55, which "YR" has to run on."""

    obj_id: str
    arrival: Arrival

    def __del__(self) -> None:
        self.arrival.cancel()  # Ray drops the other requests of a `ray.get` when one fails.


class _OwnCopy:
    """Takes the place of a result's tensors in the producer's own store.

    Ray would keep the originals there, and hand those to consumers in the same process. With this
    they get snapshots like any other consumer, and the originals are free at once.
    """

    def __init__(self, station: Station, name: str, shipment: Shipment) -> None:
        self.shipment = shipment
        self._arrival = functools.partial(Arrival, station, name, shipment)
        self._local = threading.local()

    def __len__(self) -> int:
        return len(self.shipment.places)

    def __getitem__(self, index: int) -> Tensor:
        # Ray asks once for each tensor whenever it deserializes the result.
        if index not in getattr(self._local, "unclaimed", ()):
            self._local.unclaimed = dict(enumerate(self._arrival().wait()))
        return self._local.unclaimed.pop(index)

    def __iter__(self) -> Iterator[Tensor]:
        """Ray iterates to learn which of the user's tensors it holds: none."""
        return iter(())

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self._arrival().wait(),)


class Transport(TensorTransportManager):  # type: ignore[misc]
    """Ray makes one in each process, and calls it from several threads."""

    name: ClassVar = "FERRY"
    station: ClassVar[type[Station]] = Station

    @classmethod
    def register(cls, devices: Sequence[str]) -> None:
        try:
            register_tensor_transport(cls.name, list(devices), cls, torch.Tensor)
        except ValueError:
            if _internals.transport_class(cls.name) is not cls:
                raise
            _internals.set_transport_devices(cls.name, devices)

    def __init__(self) -> None:
        self._receiving: dict[int, Arrival] = {}
        self._aborted: collections.deque[int] = collections.deque(maxlen=_REMEMBERED_ABORTS)

    def tensor_transport_backend(self) -> str:
        return str(self.name)

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: object) -> bool:
        return True

    def get_communicator_metadata(
        self, src_actor: object, dst_actor: object, backend: str | None = None
    ) -> _Attempt:
        return _Attempt()

    def extract_tensor_transport_metadata(
        self, obj_id: str, rdt_object: list[Tensor] | _OwnCopy
    ) -> Shipment:
        if isinstance(rdt_object, _OwnCopy):  # The task was retried after its reply got lost.
            return rdt_object.shipment
        # Also if the rest fails, since Ray never frees an object that it has no metadata for.
        _internals.drop_result(obj_id)
        device = self._device_to_declare(rdt_object)
        places, spans = _parcels.take_apart(rdt_object)
        station = self.station.current()
        described = [(tuple(tensor.shape), tensor.dtype) for tensor in rdt_object]
        shipment = Shipment(described, device, places, station.offer(obj_id, spans))
        _internals.keep_result(obj_id, _OwnCopy(station, obj_id, shipment))
        return shipment

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Shipment,
        communicator_metadata: _Attempt,
        target_buffers: list[Tensor] | None = None,
    ) -> list[Tensor]:
        arrival = Arrival(self.station.current(), obj_id, tensor_transport_metadata, target_buffers)
        token = communicator_metadata.token
        self._receiving[token] = arrival
        try:
            if token in self._aborted:  # While it waited for its turn.
                arrival.cancel()
            return arrival.wait()
        finally:
            del self._receiving[token]

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Shipment,
        communicator_metadata: _Attempt,
        target_buffers: list[Tensor] | None = None,
    ) -> _Fetch:
        station = self.station.current()
        return _Fetch(obj_id, Arrival(station, obj_id, tensor_transport_metadata, target_buffers))

    def wait_fetch_complete(self, fetch_request: _Fetch, timeout: float = -1) -> list[Tensor]:
        return fetch_request.arrival.wait(None if timeout < 0 else timeout)

    def abort_transport(self, obj_id: str, communicator_metadata: _Attempt) -> None:
        self._aborted.append(communicator_metadata.token)
        if arrival := self._receiving.get(communicator_metadata.token):
            arrival.cancel()

    def send_multiple_tensors(self, *arguments: object, **options: object) -> None:
        raise NotImplementedError(f"{self.name} is one-sided: only the consumer acts")

    def garbage_collect(self, obj_id: str, tensor_transport_meta: object, tensors: object) -> None:
        if station := self.station.existing():
            station.withdraw(obj_id)

    def _device_to_declare(self, tensors: list[Tensor]) -> str | None:
        """Ray knows of one kind of device for a result, and checks it only after the snapshot."""
        kinds = {tensor.device.type for tensor in tensors}
        allowed = _internals.transport_devices(self.name)
        if refused := kinds.difference(allowed):
            raise InvalidArgumentError(
                f"the {self.name} transport is registered for {', '.join(allowed)}, "
                f"and the result has a tensor on {min(refused)}"
            )
        return min(kinds - {"cpu"} or kinds, default=None)


class HcclTransport(Transport):
    name = "HCCL"
