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
from tensorferry.integrations.ray import _internals, _packing
from tensorferry.integrations.ray._incoming import IncomingObject
from tensorferry.integrations.ray._packing import Tensor
from tensorferry.integrations.ray._state import ObjectMetadata, TransportState

_REMEMBERED_ABORTS = 1024


@dataclass
class _Attempt(CommunicatorMetadata):  # type: ignore[misc]
    """Tells apart the transfers of one object to one process."""

    token: int = field(default_factory=lambda: secrets.randbits(63))


@dataclass
class _Fetch:
    """A fetch, opaque to Ray. Ray's `FetchRequest` came after 2.55, which "YR" has to run on."""

    obj_id: str
    incoming: IncomingObject

    def __del__(self) -> None:
        self.incoming.cancel()  # Ray drops the other requests of a `ray.get` when one fails.


class _OwnCopy:
    """Takes the place of a result's tensors in the producer's own store.

    Ray would keep the originals there, and hand those to consumers in the same process. With this
    they get snapshots like any other consumer, and the originals are free at once.
    """

    def __init__(self, state: TransportState, name: str, metadata: ObjectMetadata) -> None:
        self.metadata = metadata
        self._incoming = functools.partial(IncomingObject, state, name, metadata)
        self._local = threading.local()

    def __len__(self) -> int:
        return len(self.metadata.places)

    def __getitem__(self, index: int) -> Tensor:
        # Ray asks once for each tensor whenever it deserializes the result.
        if index not in getattr(self._local, "unclaimed", ()):
            self._local.unclaimed = dict(enumerate(self._incoming().wait()))
        return self._local.unclaimed.pop(index)

    def __iter__(self) -> Iterator[Tensor]:
        """Ray iterates to learn which of the user's tensors it holds: none."""
        return iter(())

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self._incoming().wait(),)


class Transport(TensorTransportManager):  # type: ignore[misc]
    """Ray makes one in each process, and calls it from several threads."""

    name: ClassVar = "FERRY"
    state: ClassVar[type[TransportState]] = TransportState

    @classmethod
    def register(cls, devices: Sequence[str]) -> None:
        try:
            register_tensor_transport(cls.name, list(devices), cls, torch.Tensor)
        except ValueError:
            if _internals.transport_class(cls.name) is not cls:
                raise
            _internals.set_transport_devices(cls.name, devices)

    def __init__(self) -> None:
        self._receiving: dict[int, IncomingObject] = {}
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
    ) -> ObjectMetadata:
        if isinstance(rdt_object, _OwnCopy):  # The task was retried after its reply got lost.
            return rdt_object.metadata
        # Also if the rest fails, since Ray never frees an object that it has no metadata for.
        _internals.drop_result(obj_id)
        device = self._device_to_declare(rdt_object)
        _packing.await_all_streams(rdt_object)
        places, spans = _packing.take_apart(rdt_object)
        state = self.state.current()
        described = [(tuple(tensor.shape), tensor.dtype) for tensor in rdt_object]
        metadata = ObjectMetadata(described, device, places, state.offer(obj_id, spans))
        _internals.keep_result(obj_id, _OwnCopy(state, obj_id, metadata))
        return metadata

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: ObjectMetadata,
        communicator_metadata: _Attempt,
        target_buffers: list[Tensor] | None = None,
    ) -> list[Tensor]:
        incoming = IncomingObject(
            self.state.current(), obj_id, tensor_transport_metadata, target_buffers
        )
        token = communicator_metadata.token
        self._receiving[token] = incoming
        try:
            if token in self._aborted:  # While it waited for its turn.
                incoming.cancel()
            return incoming.wait()
        finally:
            del self._receiving[token]

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: ObjectMetadata,
        communicator_metadata: _Attempt,
        target_buffers: list[Tensor] | None = None,
    ) -> _Fetch:
        state = self.state.current()
        return _Fetch(
            obj_id, IncomingObject(state, obj_id, tensor_transport_metadata, target_buffers)
        )

    def wait_fetch_complete(self, fetch_request: _Fetch, timeout: float = -1) -> list[Tensor]:
        return fetch_request.incoming.wait(None if timeout < 0 else timeout)

    def abort_transport(self, obj_id: str, communicator_metadata: _Attempt) -> None:
        self._aborted.append(communicator_metadata.token)
        if incoming := self._receiving.get(communicator_metadata.token):
            incoming.cancel()

    def send_multiple_tensors(self, *arguments: object, **options: object) -> None:
        raise NotImplementedError(f"{self.name} is one-sided: only the consumer acts")

    def garbage_collect(self, obj_id: str, tensor_transport_meta: object, tensors: object) -> None:
        if state := self.state.existing():
            state.withdraw(obj_id)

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
