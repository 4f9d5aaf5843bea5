"""ucxx's kinds of message, on one endpoint."""

import asyncio
import ctypes
import secrets
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Sequence
from ctypes import byref
from typing import Any

from tensorferry._errors import InvalidArgumentError, PeerLostError
from tensorferry._messaging.tags import Probed
from tensorferry._ucxx_wire import libucp, protocol
from tensorferry._ucxx_wire.endpoint import Endpoint
from tensorferry._ucxx_wire.loan import Loan
from tensorferry._ucxx_wire.request import Request, call_in
from tensorferry._ucxx_wire.worker import Worker


def post_receive(
    worker: Worker, start: Callable[..., Request], action: str, loan: Loan, tag: int
) -> Request:
    arguments = (
        worker.handle,
        loan.address,
        loan.nbytes,
        tag,
        libucp.FULL_MASK,
        worker.measured,
    )
    return start(Request(action, loan, receives=True), worker.ucp.tag_recv_nbx, *arguments)


async def received(worker: Worker, request: Request) -> int:
    try:
        nbytes = await request.result()
    except asyncio.CancelledError:
        worker.soon(lambda: worker.cancel(request))
        raise
    request.memory.deliver(nbytes)
    return nbytes


class Connection:
    """Closes when it is dropped."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._worker = endpoint.worker
        self._sending = f"sending to {endpoint.name}"
        self._receiving = f"receiving from {endpoint.name}"
        self._own_tag: int | None = None
        self._peers_tag: int | None = None
        self._turns: weakref.WeakValueDictionary[int, asyncio.Lock] = weakref.WeakValueDictionary()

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
        return self._send([Loan(buffer)], tag, force_tag)

    def recv(self, buffer: Any, tag: Hashable, force_tag: bool) -> Awaitable[int]:
        return self._receive(
            Loan(buffer, writable=True), protocol.wire_tag(self._own_tag, tag, force_tag)
        )

    def send_obj(self, buffer: Any, tag: Hashable) -> Awaitable[None]:
        loan = Loan(buffer)
        return self._send([Loan(protocol.LENGTH.pack(loan.nbytes)), loan], tag, False)

    def recv_obj(self, tag: Hashable, allocator: Callable[[int], Any]) -> Awaitable[Any]:
        number = protocol.wire_tag(self._own_tag, tag, False)

        async def rest(head: bytes) -> Any:
            nbytes = protocol.length_in(head)
            self._endpoint.check_size(nbytes)
            try:
                loan = Loan(made := allocator(nbytes), writable=True)
            except Exception:
                # The bytes are dropped, or they would be taken for the next message.
                await self._post(Loan(bytearray()), number).wait()
                raise
            protocol.expect(await self._receive(loan, number), nbytes)
            return made

        return self._receive_parts(number, protocol.LENGTH.size, rest)

    def send_multi(self, buffers: Sequence[Any], tag: Hashable, force_tag: bool) -> Awaitable[None]:
        if not 0 < len(buffers) <= protocol.MAX_FRAMES:
            raise InvalidArgumentError(
                f"a multi has 1 to {protocol.MAX_FRAMES} buffers, not {len(buffers)}"
            )
        loans = [Loan(buffer) for buffer in buffers]
        headers = protocol.headers([loan.nbytes for loan in loans])
        return self._send([*map(Loan, headers), *loans], tag, force_tag)

    def recv_multi(self, tag: Hashable, force_tag: bool) -> Awaitable[list[Any]]:
        number = protocol.wire_tag(self._own_tag, tag, force_tag)

        async def rest(head: bytes) -> list[Any]:
            sizes: list[int] = []
            while protocol.read_header(head, sizes):
                head = await self._receive_head(number, protocol.HEADER.size)
            self._endpoint.check_size(sum(sizes))
            frames = [self._endpoint.allocate(size) for size in sizes]
            with self._worker:
                requests = [self._post(Loan(frame), number) for frame in frames]
            for request, size in zip(requests, sizes, strict=True):
                protocol.expect(await request.result(), size)
            return frames

        return self._receive_parts(number, protocol.HEADER.size, rest)

    async def am_send(self, buffer: Any) -> None:
        loan, header = Loan(buffer), protocol.ACTIVE_HEADER
        arguments = protocol.ACTIVE_ID, header, len(header), loan.address, loan.nbytes
        with self._worker as ucp:
            request = self._start(
                self._sending, loan, ucp.am_send_nbx, *arguments, self._worker.flagged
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
        return self._probe(protocol.wire_tag(self._own_tag, tag, force_tag), remove)

    def recv_probed(self, buffer: Any, probed: Probed) -> Awaitable[int]:
        loan, worker = Loan(buffer, writable=True), self._worker
        with worker as ucp:
            if not probed.claim:
                raise InvalidArgumentError("the probed message has been received already")
            message = probed.claim.pop()
            arguments = worker.handle, loan.address, loan.nbytes, message, worker.measured
            request = Request(self._receiving, loan, receives=True)
            self._endpoint.start(request, ucp.tag_msg_recv_nbx, *arguments)
        return received(worker, request)

    async def close(self) -> None:
        self.abort()
        if not self._worker.ucp.hold.inherited:
            await self._endpoint.closed.wait()

    def abort(self) -> None:
        self._endpoint.close()

    def when_closed(self, callback: Callable[[], None]) -> None:
        loop = asyncio.get_event_loop()
        self._endpoint.stopped.when_done(lambda: call_in(loop, callback))

    def _start(self, action: str, memory: Any, function: Any, *arguments: Any) -> Request:
        endpoint = self._endpoint
        if endpoint.failure is not None:
            raise endpoint.error(action)
        return endpoint.start(Request(action, memory), function, endpoint.handle, *arguments)

    async def _send(self, loans: list[Loan], tag: Hashable, force_tag: bool) -> None:
        """Starts them together, so that no other task's message and no cancelling comes between."""
        tail = protocol.wire_tag(self._peers_tag, tag, force_tag), self._worker.plain
        with self._worker as ucp:
            requests = [
                self._start(self._sending, loan, ucp.tag_send_nbx, loan.address, loan.nbytes, *tail)
                for loan in loans
            ]
        for request in reversed(requests):
            await request.result()

    def _probe(self, tag: int, remove: bool) -> Probed | None:
        found = libucp.Received()
        with self._worker as ucp:
            message = ucp.tag_probe_nb(
                self._worker.handle, tag, libucp.FULL_MASK, remove, byref(found)
            )
        # The claim is a list, which the receive empties: UCX would crash on a second.
        return Probed(tag, found.nbytes, [message] if remove else None) if message else None

    def _post(self, loan: Loan, tag: int) -> Request:
        with self._worker:
            if self._endpoint.failure is not None and self._probe(tag, False) is None:
                raise self._endpoint.error(self._receiving)
            return post_receive(self._worker, self._endpoint.start, self._receiving, loan, tag)

    async def _receive(self, loan: Loan, tag: int) -> int:
        return await received(self._worker, self._post(loan, tag))

    async def _receive_head(self, tag: int, size: int) -> bytes:
        head = bytearray(size)
        return bytes(head[: await self._receive(Loan(head), tag)])

    async def _receive_parts(
        self, tag: int, head_size: int, rest: Callable[[bytes], Coroutine[Any, Any, Any]]
    ) -> Any:
        """Tasks take turns, and one that is cancelled halfway leaves no parts for the next."""
        turn = self._turns.setdefault(tag, asyncio.Lock())
        await turn.acquire()
        try:
            head = await self._receive_head(tag, head_size)
        except BaseException:
            turn.release()
            raise

        def end(task: asyncio.Task[Any]) -> None:
            turn.release()
            if not task.cancelled() and isinstance(
                error := task.exception(), PeerLostError | MemoryError
            ):
                self._endpoint.close(PeerLostError(f"a message was left half received: {error}"))

        task = asyncio.create_task(rest(head))
        task.add_done_callback(end)
        return await asyncio.shield(task)
