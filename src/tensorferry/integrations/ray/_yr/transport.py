"""The plug-in's side of "YR"."""

import json
from typing import Any

import ray
from ray.exceptions import RayActorError

from tensorferry._engine.remote import Remote
from tensorferry._errors import PeerLostError, UnavailableError
from tensorferry.integrations.ray import _internals
from tensorferry.integrations.ray._source import Source
from tensorferry.integrations.ray._state import TransportState
from tensorferry.integrations.ray._transport import Transport
from tensorferry.integrations.ray._yr import control
from tensorferry.integrations.ray._yr.coordinator import NAMESPACE, Backend


class YrTransportState(TransportState):
    """State that also ends with the coordinator, which frees its memory and its port."""

    def __init__(self) -> None:
        super().__init__()
        if (coordinator := control.find()) is None:
            raise UnavailableError(
                "the YR workers are not running: call register_yr_tensor_transport() in the driver"
            )
        self._coordinator = coordinator
        self._backend: Backend = control.answer_to(coordinator.start.remote())
        self._stopped = coordinator.wait_until_stopped.remote().future()
        self._workers: dict[str, Any] = {}

    def open(self, source: Source) -> tuple[Remote, bytes | None]:
        if source.host == self.host:
            return super().open(source)
        for _ in range(2):  # The first try may find that the worker has died.
            try:
                if worker := self._worker_on(source.host):
                    # Ray aborts a transfer after this long, so no lease is needed for longer.
                    lease = worker.lend.remote(source, _internals.fetch_timeout())
                    return self._engine().open(control.answer_to(lease)), b"done"
            except RayActorError:
                self._workers.pop(source.host, None)
            control.answer_to(self._coordinator.ensure_worker.remote(source.host))
        raise PeerLostError(f"the YR worker on {source.host} keeps dying")

    def _worker_on(self, host: str) -> Any | None:
        if host not in self._workers:
            try:
                entry = self._backend.directory.get(self._backend.key_of(host))
            except UnavailableError as error:
                variable = self._backend.settings.directory_variable
                raise UnavailableError(f"{error}: check {variable}") from None
            try:
                self._workers[host] = ray.get_actor(json.loads(entry or "")["actor"], NAMESPACE)
            except ValueError:  # There is no entry, or it has outlived its worker.
                return None
        return self._workers[host]

    def _has_ended(self) -> bool:
        return self._stopped.done() or super()._has_ended()

    def _listening_host(self) -> str:
        return "127.0.0.1"

    def _pool_bytes(self) -> int:
        limit = self._backend.settings.pool_bytes
        return super()._pool_bytes() if limit is None else limit


class YrTransport(Transport):
    name = "YR"
    state = YrTransportState
