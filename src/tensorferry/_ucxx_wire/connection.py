"""ucxx's kinds of message, on one endpoint."""

import asyncio
import contextlib
import ctypes
import secrets
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from ctypes import byref
from typing import Any

from tensorferry._errors import InvalidArgumentError, OutOfRangeError, PeerLostError
from tensorferry._messaging.tags import Probed
from tensorferry._ucxx_wire import protocol
from tensorferry._ucxx_wire.endpoint import Endpoint
from tensorferry._ucxx_wire.matching import Receive, TagMatcher, check_room
from tensorferry._ucxx_wire.request import Request, call_in
from tensorferry._ucxx_wire.staging import StagedBuffer


class Connection:
    """Closes when it is dropped."""

    def __init__(self, endpoint: Endpoint, matcher: TagMatcher) -> None:
        self._matcher = matcher
        self._endpoint = endpoint
        self._worker = endpoint.worker
        self._sending = f"sending to {endpoint.name}"
        self._receiving = f"receiving from {endpoint.name}"
        self._own_tag: int | None = None
        self._peers_tag: int | None = None
        self._aborted = False

    def __del__(self) -> None:
        self.abort()

    async def greet(self, first: bool) -> None:
        """Exchange tags. The listener's side goes first."""
        self._own_tag = secrets.randbits(64)
        ours = protocol.greeting(self._own_tag)
        theirs = ctypes.create_string_buffer(len(ours))
        length, worker = ctypes.c_size_t(), self._worker
        say = ours, worker.ucp.stream_send_nbx, ours, len(ours), worker.plain
        hear = theirs, worker.ucp.stream_recv_nbx, theirs, len(ours), byref(length), worker.flagged
        for step in (say, hear) if first else (hear, say):
            with worker:
                request = self._start(f"greeting {self._endpoint.name}", *step)
            await request.result()
        self._peers_tag = protocol.tag_in(theirs.raw)

    @property
    def alive(self) -> bool:
        return self._endpoint.failure is None and not self._worker.ucp.hold.inherited

    def send(self, buffer: Any, tag: Hashable, force_tag: bool) -> Awaitable[None]:
        return self._send([StagedBuffer(buffer)], tag, force_tag)

    async def recv(self, buffer: Any, tag: Hashable, force_tag: bool) -> int:
        staged = StagedBuffer(buffer, writable=True)
        with self._receive(tag, force_tag) as receive:
            return staged.deliver(*await receive.read([staged.nbytes]))

    def send_obj(self, buffer: Any, tag: Hashable) -> Awaitable[None]:
        staged = StagedBuffer(buffer)
        return self._send([StagedBuffer(protocol.LENGTH.pack(staged.nbytes)), staged], tag, False)

    async def recv_obj(self, tag: Hashable, allocator: Callable[[int], Any]) -> Any:
        with self._receive(tag, False) as receive:
            (head,) = await receive.read([protocol.LENGTH.size])
            with self._ending_if_half_received():
                (body,) = await self._read_parts(receive, [protocol.length_in(bytes(head))])
        staged = StagedBuffer(made := allocator(body.nbytes), writable=True)
        check_room(self._receiving, body.nbytes, staged.nbytes)
        staged.deliver(body)
        return made

    def send_multi(self, buffers: Sequence[Any], tag: Hashable, force_tag: bool) -> Awaitable[None]:
        if not 0 < len(buffers) <= protocol.MAX_FRAMES:
            raise InvalidArgumentError(
                f"a multi has 1 to {protocol.MAX_FRAMES} buffers, not {len(buffers)}"
            )
        frames = [StagedBuffer(buffer) for buffer in buffers]
        headers = protocol.headers([staged.nbytes for staged in frames])
        return self._send([*map(StagedBuffer, headers), *frames], tag, force_tag)

    async def recv_multi(self, tag: Hashable, force_tag: bool) -> list[Any]:
        sizes: list[int] = []
        with self._receive(tag, force_tag) as receive:
            (head,) = await receive.read([protocol.HEADER.size])
            with self._ending_if_half_received():
                while protocol.read_header(bytes(head), sizes):
                    (head,) = await receive.read([protocol.HEADER.size])
                return await self._read_parts(receive, sizes)

    async def am_send(self, buffer: Any) -> None:
        stage, header = StagedBuffer(buffer).stage(), protocol.ACTIVE_HEADER
        arguments = protocol.ACTIVE_ID, header, len(header), stage.ctypes.data, stage.nbytes
        with self._worker as ucp:
            request = self._start(
                self._sending, stage, ucp.am_send_nbx, *arguments, self._worker.flagged
            )
        await request.result()

    async def am_recv(self) -> Any:
        endpoint = self._endpoint
        while True:
            with self._worker:
                if endpoint.inbox and endpoint.inbox[0].done:
                    request = endpoint.inbox.popleft()
                    break
                if endpoint.failure is not None:
                    raise endpoint.error(self._receiving)
                changed = endpoint.inbox_changed
            await changed.wait()
        await request.result()
        return request.memory

    def probe(self, tag: Hashable, force_tag: bool, remove: bool) -> Probed | None:
        number = protocol.wire_tag(self._own_tag, tag, force_tag)
        with self._worker:
            message = self._matcher.probe(number, remove)
        # The claim is a list, which the receive empties.
        return Probed(number, message.nbytes, [message] if remove else None) if message else None

    async def recv_probed(self, buffer: Any, probed: Probed) -> int:
        staged = StagedBuffer(buffer, writable=True)
        with self._worker:
            if not probed.claim:
                raise InvalidArgumentError("the probed message has been received already")
            message = probed.claim.pop()
            if message.nbytes > staged.nbytes:
                message.drop()
            check_room(self._receiving, message.nbytes, staged.nbytes)
            message.fetch(self._endpoint)
        try:
            await message.result()
        except asyncio.CancelledError:
            probed.claim.append(message)
            raise
        return staged.deliver(message.memory)

    async def close(self) -> None:
        self.abort()
        if not self._worker.ucp.hold.inherited:
            await self._endpoint.closed.wait()

    def abort(self) -> None:
        endpoint, matcher, tag = self._endpoint, self._matcher, self._own_tag
        endpoint.close()
        if not self._aborted:
            self._aborted = True
            endpoint.closed.when_done(
                lambda: endpoint.worker.soon(lambda: matcher.abandon(endpoint, tag))
            )

    def when_closed(self, callback: Callable[[], None]) -> None:
        loop = asyncio.get_event_loop()
        self._endpoint.stopped.when_done(lambda: call_in(loop, callback))

    def _start(self, action: str, memory: Any, function: Any, *arguments: Any) -> Request:
        endpoint = self._endpoint
        if endpoint.failure is not None:
            raise endpoint.error(action)
        return endpoint.start(Request(action, memory), function, endpoint.handle, *arguments)

    async def _send(self, frames: list[StagedBuffer], tag: Hashable, force_tag: bool) -> None:
        """Starts them together, so that no other task's message and no cancelling comes between."""
        tail = protocol.wire_tag(self._peers_tag, tag, force_tag), self._worker.plain
        stages = [staged.stage() for staged in frames]
        with self._worker as ucp:
            requests = [
                self._start(
                    self._sending, each, ucp.tag_send_nbx, each.ctypes.data, each.size, *tail
                )
                for each in stages
            ]
        for request in reversed(requests):
            await request.result()

    def _receive(self, tag: Hashable, force_tag: bool) -> Receive:
        number = protocol.wire_tag(self._own_tag, tag, force_tag)
        return Receive(self._matcher, number, self._endpoint, private=not force_tag)

    async def _read_parts(self, receive: Receive, sizes: list[int]) -> list[Any]:
        self._endpoint.check_size(sum(sizes))
        parts = await receive.read(sizes)
        for part, size in zip(parts, sizes, strict=True):
            protocol.expect(part.nbytes, size)
        return parts

    @contextlib.contextmanager
    def _ending_if_half_received(self) -> Iterator[None]:
        """The parts that are left would be taken for the next message."""
        try:
            yield
        except (PeerLostError, MemoryError, OutOfRangeError) as error:
            self._endpoint.close(PeerLostError(f"a message was left half received: {error}"))
            raise
