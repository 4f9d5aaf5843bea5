"""The named actor that keeps a worker on each node, and the directory that lists them."""

import asyncio
import contextlib
import logging
import secrets
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tensorferry._directory import Directory, EmbeddedDirectory, EtcdDirectory
from tensorferry._engine.address import Address
from tensorferry._errors import AccessDeniedError, FerryError, PeerLostError, UnavailableError
from tensorferry.integrations.ray._yr.settings import (
    ETCD_ADDRESS,
    ETCD_PASSWORD,
    ETCD_USER,
    METASTORE_PORT,
    Settings,
    logger,
)
from tensorferry.integrations.ray._yr.worker import NodeWorker

NAMESPACE = "yr_backend"

_TICK_SECONDS = 1.0
_STOP_SECONDS = 5.0
_WORKER_THREADS = 16


@dataclass(frozen=True, slots=True)
class Backend:
    """What a process needs to find the workers."""

    settings: Settings
    directory: Directory
    prefix: str  # Tells apart the clusters that share an etcd.

    def key_of(self, host: str) -> str:
        return self.prefix + host


class Coordinator:
    """The workers are its own actors, so Ray ends them with it. Nodes on one address share one."""

    def __init__(self, settings: Settings) -> None:
        logger.setLevel(settings.logging_level)
        logger.addHandler(logging.StreamHandler())
        logger.propagate = False
        self._settings = settings
        self._embedded: EmbeddedDirectory | None = None
        self._workers: dict[str, Any] = {}
        self._starting: asyncio.Task[Backend] | None = None
        self._tending: dict[str, asyncio.Task[None]] = {}
        self._complaints: dict[str, str] = {}
        self._stopped = asyncio.Event()

    async def start(self) -> Backend:
        """Every caller gets the outcome of one attempt."""
        self._starting = self._starting or asyncio.create_task(self._start())
        return await asyncio.shield(self._starting)

    async def ensure_worker(self, host: str) -> None:
        """Return once that node's worker serves, or raise why it does not."""
        await self._serve(await self.start(), host)

    async def wait_until_stopped(self) -> None:
        await self._stopped.wait()

    async def stop(self) -> None:
        """Free the ports and the entries now, which the death of the actors would do later."""
        self._stopped.set()
        stopping = [worker.stop.remote() for worker in self._workers.values()]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*stopping, return_exceptions=True), _STOP_SECONDS)
        for host in list(self._workers):
            ray.kill(self._workers.pop(host))
        if self._embedded:
            self._embedded.close()

    async def _start(self) -> Backend:
        prefix = f"/tensorferry/yr/{secrets.token_hex(8)}/"
        backend = Backend(self._settings, await asyncio.to_thread(self._open_directory), prefix)
        starts = [self._serve(backend, host) for host in _live_nodes()]
        for error in await asyncio.gather(*starts, return_exceptions=True):
            if error and not isinstance(error, PeerLostError):  # A dying node fails only itself.
                raise error
        self._watching = asyncio.create_task(self._watch(backend))
        return backend

    def _open_directory(self) -> Directory:
        try:
            if self._settings.etcd:
                directory = EtcdDirectory(
                    self._settings.etcd,
                    tls=self._settings.etcd_tls,
                    login=self._settings.etcd_login,
                )
                directory.get("/tensorferry")
                return directory
            address = Address(ray.util.get_node_ip_address(), self._settings.metastore_port)
            self._embedded = EmbeddedDirectory(address)
            return self._embedded.client
        except AccessDeniedError as error:
            raise UnavailableError(f"{error}: check {ETCD_USER} and {ETCD_PASSWORD}") from None
        except UnavailableError as error:
            if self._settings.etcd:
                raise UnavailableError(f"{error}: set {ETCD_ADDRESS} to a running etcd") from None
            raise UnavailableError(f"{error}: set {METASTORE_PORT} to a free port") from None

    async def _watch(self, backend: Backend) -> None:
        """Renews the entries, and gives a worker to new nodes and to those that lost theirs."""
        while not self._stopped.is_set():
            for host in {*_live_nodes(), *self._workers} - self._tending.keys():
                self._tending[host] = asyncio.create_task(self._tend(backend, host))
            await asyncio.sleep(_TICK_SECONDS)

    async def _tend(self, backend: Backend, host: str) -> None:
        try:
            await self._serve(backend, host)
            self._complaints.pop(host, None)
        except FerryError as error:
            if self._complaints.get(host) != str(error) and not self._stopped.is_set():
                logger.warning("The YR worker on %s does not serve: %s", host, error)
            self._complaints[host] = str(error)
        finally:
            del self._tending[host]

    async def _serve(self, backend: Backend, host: str) -> None:
        for _ in range(2):  # The first try may find that the worker has died.
            worker = self._workers.get(host) or self._hire(backend, host)
            try:
                await worker.serve.remote()
            except RayTaskError as error:
                raise error.cause from None
            except RayError as error:
                death = error
                if self._workers.get(host) is worker:
                    ray.kill(self._workers.pop(host))
            else:
                return
        raise PeerLostError(f"the worker on {host} does not start: {death}")

    def _hire(self, backend: Backend, host: str) -> Any:
        if self._stopped.is_set():
            raise UnavailableError("the YR workers have been cleaned up")
        if (node := _live_nodes().get(host)) is None:
            raise PeerLostError(f"the node at {host} has left the cluster")
        logger.info("Starting the YR worker at %s", Address(host, self._settings.worker_port))
        name = f"YRWorker-{host}-{secrets.token_hex(4)}"
        worker_class = ray.remote(NodeWorker).options(
            name=name,
            namespace=NAMESPACE,
            num_cpus=0,
            max_concurrency=_WORKER_THREADS,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        )
        key = backend.key_of(host)
        self._workers[host] = worker_class.remote(self._settings, backend.directory, key, name)
        return self._workers[host]


def _live_nodes() -> dict[str, str]:
    """The id of one node for each address."""
    return {node["NodeManagerAddress"]: node["NodeID"] for node in ray.nodes() if node["Alive"]}
