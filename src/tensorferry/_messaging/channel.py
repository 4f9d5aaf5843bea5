"""Channels for asyncio."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Generator, Sequence
from typing import Any, Self

from tensorferry import _native
from tensorferry._buffers import on_stream
from tensorferry._messaging import contents
from tensorferry._messaging.base import BaseChannel
from tensorferry._messaging.contents import PackedMessage
from tensorferry._messaging.steps import AWAIT, FILL, outcome_of, run_async
from tensorferry._messaging.tags import MatchKey, Tag, key_of


class Ending:
    """What ``close()`` returns. The closing goes on whether or not this is awaited."""

    def __init__(self, channel: _native.Channel | None = None, strictly: bool = False) -> None:
        self._channel = channel
        self._strictly = strictly  # Raise for a cancelled send even if its handle still could.

    def __await__(self) -> Generator[Any, None, None]:
        if self._channel is not None:
            yield from outcome_of(self._channel.ended()).__await__()
            self._channel.raise_unseen(self._strictly)


class ClosingInLoop(ABC):
    """Both kinds of context manager. Only ``async with`` waits for the closing to end."""

    @abstractmethod
    def close(self) -> Awaitable[None]: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class Channel(BaseChannel, ClosingInLoop):
    """Ordered, tagged messages to and from one peer. It closes when it is dropped.

    Messages with one tag match receives in order, and no tag holds up another. A tag is an
    integer, text, bytes or a tuple of those. ``timeout`` limits the time without progress. If it
    is given, it also limits the wait for the peer's matching call.

    A send that fails or is cancelled is delivered whole or not at all. A receive that fails or is
    cancelled consumes nothing, and leaves its destination undefined.
    """

    async def send(
        self, buffer: object, tag: Tag = 0, *, timeout: float | None = None, stream: object = None
    ) -> None:
        """Send a buffer, or a list of them laid end to end. Afterwards it may be reused.

        Up to 64 KiB need no receive, while the peer has room. Larger messages wait for theirs.
        """
        await self._send(on_stream(buffer, stream), key_of(tag), timeout)

    async def recv(
        self, dst: object, tag: Tag = 0, *, timeout: float | None = None, stream: object = None
    ) -> int:
        """Put the next message at the start of ``dst``, and return its size in bytes."""
        return await self._recv(on_stream(dst, stream), key_of(tag), FILL, timeout)

    async def send_many(
        self,
        buffers: Sequence[Any],
        tag: Tag = 0,
        *,
        timeout: float | None = None,
        stream: object = None,
    ) -> None:
        """Send a list of buffers, with their sizes, as one message for ``recv_many``."""
        await self._send_packed(contents.pack_many(buffers), key_of(tag), timeout, stream)

    async def recv_many(
        self, tag: Tag = 0, *, timeout: float | None = None, stream: object = None
    ) -> list[Any]:
        """Return a new uint8 array for each buffer, on the same kind of device."""
        return await self._recv_many(key_of(tag), timeout, stream)

    async def send_tree(
        self, tree: object, tag: Tag = 0, *, timeout: float | None = None, stream: object = None
    ) -> None:
        """Send a tensor, or a tree or module, as one message for ``recv_tree``."""
        await self._send_packed(contents.pack_tree(tree), key_of(tag), timeout, stream)

    async def recv_tree(
        self, tag: Tag = 0, *, into: Any = None, timeout: float | None = None, stream: object = None
    ) -> Any:
        """Return the tree, in new tensors or in those of ``into``, as ``engine.fetch`` does."""
        make_destination = functools.partial(contents.destination_for_tree, into, stream)
        steps = self._receive_unknown(make_destination, key_of(tag), timeout, None, AWAIT)
        return await run_async(steps)

    def close(self) -> Awaitable[None]:
        """Cancel what is pending. Awaiting the result waits until completed sends are delivered."""
        return Ending(self._native if self._native.begin_close() else None)

    def __exit__(self, *exception: object) -> None:
        if self._native.begin_close() and exception[0] is None:
            self._native.stopped().ends_within(math.inf)  # Stopping never waits for the peer.
            self._native.raise_unseen(True)

    async def __aexit__(self, *exception: object) -> None:
        if exception[0] is not None:
            self.abort()
        elif self._native.begin_close():
            await Ending(self._native, strictly=True)

    async def _send(self, buffer: object, key: MatchKey, timeout: float | None = None) -> None:
        posted = self._native.send(buffer, key[0], key[1], 0, b"", timeout, AWAIT)
        if type(posted) is not int:
            await outcome_of(posted)

    async def _recv(
        self, dst: object, key: MatchKey, mode: int, timeout: float | None = None
    ) -> int:
        posted = self._native.receive(dst, key[0], key[1], mode, None, timeout, AWAIT)
        return posted if type(posted) is int else await received(posted, dst)

    async def _send_packed(
        self,
        packed: PackedMessage,
        key: MatchKey,
        timeout: float | None = None,
        stream: object = None,
    ) -> None:
        posted = self._post(packed, key, timeout, stream, AWAIT)
        if type(posted) is not int:
            await outcome_of(posted)

    def _recv_many(
        self, key: MatchKey, timeout: float | None = None, stream: object = None
    ) -> Awaitable[list[Any]]:
        return run_async(
            self._receive_unknown(contents.destination_for_many, key, timeout, stream, AWAIT)
        )


async def received(posted: _native.PendingMessageOp, dst: object) -> int:
    try:
        await outcome_of(posted)
    except BaseException:
        # A task can be cancelled after its message has landed and before it has run again.
        posted.undo(dst)
        raise
    return posted.nbytes
