"""The actor that serves one node's snapshots to the other nodes."""

import contextlib
import json
import threading
import time

import ray

from tensorferry._api import Engine
from tensorferry._buffers.spec import private_bytes
from tensorferry._directory import Directory, Entry
from tensorferry._engine.address import Address
from tensorferry._engine.region import Region
from tensorferry._engine.ticket import Ticket
from tensorferry._errors import ClosedError, UnavailableError
from tensorferry.integrations.ray._source import Source
from tensorferry.integrations.ray._yr.settings import WORKER_PORT, Settings

_LEASE_SECONDS = 5


class NodeWorker:
    """A node's worker, which holds a snapshot only while a consumer pulls it."""

    def __init__(self, settings: Settings, directory: Directory, key: str, name: str) -> None:
        self._address = Address(ray.util.get_node_ip_address(), settings.worker_port)
        self._directory_variable = settings.directory_variable
        entry = json.dumps({"address": str(self._address), "actor": name})
        self._entry = Entry(directory, key, entry.encode(), _LEASE_SECONDS)
        self._lock = threading.Lock()
        self._engine: Engine | None = None
        self._stopped = False
        self._leases: dict[Region, float] = {}

    def serve(self) -> None:
        """Listen, if it does not yet, and stay in the directory for another few seconds."""
        with self._lock:
            if self._stopped:
                raise ClosedError("the node's worker has been stopped")
            if self._engine is None:
                self._engine = self._listen()
                threading.Thread(target=self._end_leases, args=(self._engine,), daemon=True).start()
            try:
                self._entry.keep()
            except UnavailableError as error:
                raise UnavailableError(f"{error}: check {self._directory_variable}") from None

    def lend(self, source: Source, seconds: float) -> Ticket:
        """Serve a snapshot here until the consumer's notification, or for `seconds`."""
        assert self._engine is not None  # A worker is listed only once it listens.
        memory = None
        if source.slab is not None:
            with contextlib.suppress(UnavailableError):
                memory = source.slab.map()
        if memory is None:
            with self._engine.open(source.ticket) as remote:
                memory = remote.read(private_bytes(remote.nbytes))
        region = self._engine.register(memory)
        self._leases[region] = time.monotonic() + seconds
        return region.ticket

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            if self._engine:
                self._engine.close()
            self._entry.remove()

    def _listen(self) -> Engine:
        try:
            return Engine(str(self._address))
        except UnavailableError as error:
            raise UnavailableError(f"{error}: set {WORKER_PORT} to a free port") from None

    def _end_leases(self, engine: Engine) -> None:
        with contextlib.suppress(ClosedError):
            while True:
                done = {notification.region for notification in engine.notifications(timeout=1)}
                for region, end in list(self._leases.items()):
                    if region in done or end < time.monotonic():
                        region.close()
                        del self._leases[region]
