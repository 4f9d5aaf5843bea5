"""Matching tagged messages with receives, which UCX cannot undo and so is not asked to do.

A message keeps its place until a receive returns it, so a cancelled receive consumes nothing.
"""

import collections
import itertools
from ctypes import byref
from typing import Any, Self

import numpy as np

from tensorferry._errors import OutOfMemoryError, OutOfRangeError
from tensorferry._ucxx_wire import libucp
from tensorferry._ucxx_wire.endpoint import Endpoint
from tensorferry._ucxx_wire.request import Event, Request
from tensorferry._ucxx_wire.worker import Worker


def check_room(action: str, nbytes: int, room: int) -> None:
    if nbytes > room:
        raise OutOfRangeError(f"{action} failed: Message truncated: {nbytes} bytes, not {room}")


class Message(Request):
    """A message whose bytes wait in UCX, or with the sender, until fetched into ``memory``."""

    def __init__(self, worker: Worker, claim: int, nbytes: int) -> None:
        super().__init__("receiving")
        self.nbytes = nbytes
        self._worker = worker
        # UCX would crash on a second use of it.
        self._claim = claim

    def fetch(self, endpoint: Endpoint | None) -> None:
        """The fetch fails if the endpoint does."""
        if not self._claim:
            return
        if endpoint is not None:
            self.action = f"receiving from {endpoint.name}"
        try:
            self.memory = np.empty(self.nbytes, np.uint8)
        except MemoryError:
            self.finish(OutOfMemoryError(f"there is no memory for {self.nbytes} bytes"))
            self.drop()
        else:
            self._receive(endpoint or self._worker, self.memory.ctypes.data, self.nbytes)

    def drop(self) -> None:
        if self._claim:
            self._receive(self._worker, None, 0)

    def _receive(self, starter: Endpoint | Worker, address: int | None, nbytes: int) -> None:
        claim, self._claim, worker = self._claim, 0, self._worker
        arguments = worker.handle, address, nbytes, claim, worker.measured
        starter.start(self, worker.ucp.tag_msg_recv_nbx, *arguments)


class TagQueue:
    """The messages and receives of one tag, each oldest first."""

    def __init__(self) -> None:
        self.messages: collections.deque[Message] = collections.deque()
        self.receives: collections.deque[Receive] = collections.deque()
        # How many messages the receives ask for, and the largest that any has had room for.
        self.wanted = self.room = 0
        # The only endpoint that can receive on this tag, if that is known.
        self.owner: Endpoint | None = None
        self.abandoned = False
        self._fetched = 0

    def advance(self) -> None:
        if not self.receives:
            return
        first = self.receives[0]
        while self._fetched < min(self.wanted, len(self.messages)):
            if self.messages[self._fetched].nbytes > self.room:
                break
            self.messages[self._fetched].fetch(first.endpoint)
            self._fetched += 1
        first.wake()

    def remove(self, index: int) -> Message:
        message = self.messages[index]
        del self.messages[index]
        self._fetched -= index < self._fetched
        return message


class TagMatcher:
    """Call it from inside the worker."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.lines: dict[int, TagQueue] = collections.defaultdict(TagQueue)
        self._found = libucp.Received()
        worker.on_leaving = self._collect

    def probe(self, tag: int, remove: bool) -> Message | None:
        """The first message that no receive is waiting for."""
        line = self.lines.get(tag)
        if line is None or len(line.messages) <= line.wanted:
            return None
        message = line.remove(line.wanted) if remove else line.messages[line.wanted]
        self.tidy(tag)
        return message

    def abandon(self, endpoint: Endpoint, own_tag: int | None) -> None:
        """Free the messages that only this endpoint could have received."""
        for tag, line in list(self.lines.items()):
            if tag == own_tag or line.owner is endpoint:
                line.abandoned = True
                self.tidy(tag)

    def close(self) -> None:
        for line in self.lines.values():
            # UCX warns of each message that was never received.
            for message in line.messages:
                message.drop()
            for receive in line.receives:
                receive.wake()
        self.lines.clear()

    def tidy(self, tag: int) -> None:
        line = self.lines[tag]
        if not line.receives and (line.abandoned or not line.messages):
            del self.lines[tag]
            for message in line.messages:
                message.drop()

    def _collect(self) -> None:
        worker, found = self.worker, self._found
        while claim := worker.ucp.tag_probe_nb(worker.handle, 0, 0, True, byref(found)):
            line = self.lines[found.tag]
            line.messages.append(Message(worker, claim, found.nbytes))
            line.advance()


class Receive:
    """A place in a tag's queue. Leaving it consumes what was read, unless it was cancelled."""

    def __init__(
        self, matcher: TagMatcher, tag: int, endpoint: Endpoint | None = None, private: bool = False
    ) -> None:
        self.endpoint = endpoint
        self._action = f"receiving from {endpoint.name}" if endpoint else "receiving"
        self._matcher, self._worker, self._tag, self._private = (
            matcher,
            matcher.worker,
            tag,
            private,
        )
        self._wanted = self._read = 0
        self._changed = Event()

    def __enter__(self) -> Self:
        with self._worker:
            line = self._line = self._matcher.lines[self._tag]
            line.receives.append(self)
            if self._private:
                line.owner = self.endpoint
            if self.endpoint is not None:
                self.endpoint.watchers[self.wake] = None
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        consumed = self._read if kind is None or issubclass(kind, Exception) else 0
        self._worker.soon(lambda: self._leave(consumed))

    def wake(self) -> None:
        self._changed.set()

    async def read(self, rooms: list[int]) -> list[Any]:
        """The bytes of the next messages, each of which must fit in its room."""
        line = self._line
        with self._worker:
            self._wanted += len(rooms)
            line.wanted += len(rooms)
            line.room = max([line.room, *rooms])
            line.advance()
        parts = []
        for room in rooms:
            message = await self._next()
            check_room(self._action, message.nbytes, room)
            await message.result()
            parts.append(message.memory)
        return parts

    async def _next(self) -> Message:
        line, endpoint = self._line, self.endpoint
        while True:
            with self._worker:
                if line.receives[0] is self and self._read < len(line.messages):
                    self._read += 1
                    return line.messages[self._read - 1]
                if endpoint is not None and endpoint.failure is not None:
                    # What arrived before the failure is still received.
                    served = itertools.islice(line.receives, len(line.messages) - self._read)
                    if self not in served:
                        raise endpoint.error(self._action)
                changed = self._changed = Event()
            await changed.wait()

    def _leave(self, consumed: int) -> None:
        line = self._line
        for _ in range(consumed):
            line.remove(0).drop()
        line.receives.remove(self)
        line.wanted -= self._wanted
        if self.endpoint is not None:
            del self.endpoint.watchers[self.wake]
        line.advance()
        self._matcher.tidy(self._tag)
