"""One process's end of ucxx's protocol: its worker, listeners and endpoints."""

import asyncio
import atexit
import logging
import socket
import threading
from collections.abc import Callable, Mapping
from ctypes import byref
from typing import Any

from tensorferry._engine.address import Address
from tensorferry._engine.exiting import at_child_exit
from tensorferry._errors import FerryError, InvalidArgumentError, TransferTimeoutError
from tensorferry._messaging.tags import forced
from tensorferry._ucxx_wire import libucp, protocol
from tensorferry._ucxx_wire.connection import Connection
from tensorferry._ucxx_wire.endpoint import Endpoint
from tensorferry._ucxx_wire.libucp import ActiveMessageInfo, EndpointParams, SocketAddress
from tensorferry._ucxx_wire.matching import Receive, TagMatcher
from tensorferry._ucxx_wire.request import call_in
from tensorferry._ucxx_wire.staging import StagedBuffer
from tensorferry._ucxx_wire.worker import Worker

_logger = logging.getLogger("ucx")


def _socket_address(ip: str, port: int) -> SocketAddress:
    if not 0 <= port < 1 << 16:
        raise InvalidArgumentError(f"a port is a number from 0 to 65535, not {port}")
    return SocketAddress.of(ip, port)


async def _greet(connection: Connection, name: str, first: bool, timeout: float) -> Connection:
    try:
        async with asyncio.timeout(timeout):
            await connection.greet(first)
    except BaseException as error:
        connection.abort()
        if isinstance(error, TimeoutError):
            raise TransferTimeoutError(
                f"{name} sent no greeting of ucxx's in {timeout} s"
            ) from None
        raise
    return connection


class Listener:
    ip = "0.0.0.0"

    def __init__(
        self,
        worker: Worker,
        port: int,
        on_request: Callable[[int], None],
        waiting: Callable[[], int],
    ) -> None:
        self.waiting = waiting
        self._worker = worker
        self._callback = libucp.OnConnection(lambda request, _: on_request(request))
        params = libucp.ListenerParams(
            libucp.ListenerParams.MASK, _socket_address(self.ip, port), on_connection=self._callback
        )
        attributes = libucp.ListenerAttributes(1)
        with worker as ucp:
            action = f"listening on port {port}"
            self.handle = ucp.make(action, ucp.listener_create, worker.handle, byref(params))
            ucp.listener_query(self.handle, byref(attributes))
        self.port = socket.ntohs(attributes.port)

    def close(self) -> None:
        self._worker.soon(self._destroy)

    def _destroy(self) -> None:
        handle, self.handle = self.handle, 0
        if handle:
            self._worker.ucp.listener_destroy(handle)


class Node:
    """``limit`` bounds the bytes of a message for which the receiver must find the memory."""

    def __init__(self, options: Mapping[str, str], limit: int) -> None:
        self._worker = Worker(options)
        self._matcher = TagMatcher(self._worker)
        self._limit = limit
        self._listeners: list[Listener] = []
        self._endpoints: dict[int, Endpoint] = {}
        self._open: set[Endpoint] = set()
        self._greetings: set[asyncio.Task[None]] = set()
        self._on_error = libucp.OnError(self._lose)
        self._on_message = libucp.OnActiveMessage(self._take_active_message)
        params = libucp.HandlerParams(
            libucp.HandlerParams.MASK, protocol.ACTIVE_ID, 0, self._on_message
        )
        with self._worker as ucp:
            ucp.worker_set_am_recv_handler(self._worker.handle, byref(params))
        atexit.register(self.close)
        at_child_exit(self.close)

    def listen(
        self,
        port: int,
        on_connection: Callable[[Connection], None],
        loop: asyncio.AbstractEventLoop,
        timeout: float,
    ) -> Listener:
        name = "a client"
        waiting: set[Connection] = set()

        async def admit(connection: Connection) -> None:
            waiting.add(connection)
            try:
                await _greet(connection, name, True, timeout)
            except FerryError as error:
                _logger.warning("Dropped a connection: %s", error)
            else:
                on_connection(connection)
            finally:
                waiting.remove(connection)

        def start_admitting(connection: Connection) -> None:
            task = loop.create_task(admit(connection))
            self._greetings.add(task)
            task.add_done_callback(self._greetings.discard)

        def on_request(request: int) -> None:
            try:
                params = EndpointParams(EndpointParams.FROM_REQUEST, request=request)
                call_in(loop, start_admitting, self._connection(params, name))
            except FerryError as error:
                _logger.warning("Dropped a connection: %s", error)

        with self._worker:
            listener = Listener(self._worker, port, on_request, lambda: len(waiting))
            self._listeners = [*(other for other in self._listeners if other.handle), listener]
        return listener

    async def connect(self, host: str, port: int, timeout: float) -> Connection:
        address = Address(host, port)
        ips = await asyncio.to_thread(address.resolve, timeout)
        params = EndpointParams(
            EndpointParams.TO_LISTENER,
            flags=EndpointParams.CLIENT_SERVER,
            address=_socket_address(ips[0].partition("%")[0], port),
        )
        return await _greet(self._connection(params, str(address)), str(address), False, timeout)

    def worker_address(self) -> bytes:
        return self._worker.address()

    async def connect_to_worker(self, address: bytes, timeout: float) -> Connection:
        protocol.check_worker_address(address)
        return self._connection(EndpointParams(EndpointParams.TO_WORKER, address), "a worker")

    async def recv(self, buffer: Any, tag: int) -> int:
        staged = StagedBuffer(buffer, writable=True)
        with Receive(self._matcher, forced(tag)) as receive:
            return staged.deliver(*await receive.read([staged.nbytes]))

    def transports(self) -> set[str]:
        return self._worker.transports()

    def ucx_version(self) -> tuple[int, int, int]:
        return self._worker.ucp.version

    def close(self) -> None:
        """Returns once the peers have the completed sends, or have had their time."""
        atexit.unregister(self.close)
        if not self._worker.handle or self._worker.ucp.hold.inherited:
            return
        closed = threading.Semaphore(0)
        with self._worker:
            endpoints = list(self._open)
            for listener in self._listeners:
                listener.close()
            for endpoint in endpoints:
                endpoint.close()
                endpoint.closed.when_done(closed.release)
        for _ in endpoints:
            closed.acquire()
        self._worker.close(self._matcher.close)

    def _connection(self, params: EndpointParams, name: str) -> Connection:
        params.mask |= EndpointParams.HANDLES_ERRORS
        params.error_mode, params.on_error = EndpointParams.REPORT_LOST_PEER, self._on_error
        with self._worker as ucp:
            handle = ucp.make(
                f"connecting to {name}", ucp.ep_create, self._worker.handle, byref(params)
            )
            endpoint = self._endpoints[handle] = Endpoint(self._worker, handle, name, self._limit)
            self._open.add(endpoint)
            endpoint.closed.when_done(lambda: self._forget(handle, endpoint))
            ucp.worker_signal(self._worker.handle)
        return Connection(endpoint, self._matcher)

    def _forget(self, handle: int, endpoint: Endpoint) -> None:
        self._open.remove(endpoint)
        # UCX may have given the handle to another by now.
        if self._endpoints.get(handle) is endpoint:
            del self._endpoints[handle]

    def _lose(self, _: None, handle: int, status: int) -> None:
        if endpoint := self._endpoints.get(handle):
            self._worker.soon(lambda: endpoint.lose(status))

    def _take_active_message(
        self, _: None, header: int, header_length: int, data: int, nbytes: int, details: int
    ) -> int:
        info = ActiveMessageInfo.from_address(details)
        named = info.attributes & ActiveMessageInfo.HAS_ENDPOINT
        endpoint = self._endpoints.get(info.endpoint) if named else None
        if endpoint is None or endpoint.failure is not None:
            return libucp.OK
        return endpoint.take_active_message(
            data, nbytes, bool(info.attributes & ActiveMessageInfo.RENDEZVOUS)
        )
