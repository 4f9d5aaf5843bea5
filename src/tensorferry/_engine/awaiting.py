"""Awaiting native work. It wakes the event loop through a descriptor, so waiting costs nothing."""

import asyncio
import itertools
import weakref

from tensorferry import _native


class _Bridge:
    """The operations that one event loop awaits."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._waker = _native.Waker()
        self._tokens = itertools.count()
        self._waiting: dict[int, asyncio.Future[None]] = {}
        # The loop's reader is the only lasting reference, so the bridge ends with its loop.
        loop.add_reader(self._waker.fileno(), self._wake)

    async def wait(self, pending: _native.Pending) -> None:
        token = next(self._tokens)
        self._waiting[token] = self._loop.create_future()
        try:
            self._waker.watch(pending, token)
            await self._waiting[token]
        finally:
            del self._waiting[token]

    def _wake(self) -> None:
        for token in self._waker.take():
            future = self._waiting.get(token)
            if future is not None and not future.done():
                future.set_result(None)


# By the id of the loop, which its bridge keeps alive.
_bridges: weakref.WeakValueDictionary[int, _Bridge] = weakref.WeakValueDictionary()


async def ended(pending: _native.Pending) -> None:
    """Wait until it is done. Cancelling the task cancels it."""
    if pending.done():
        return
    loop = asyncio.get_running_loop()
    bridge = _bridges.get(id(loop))
    if bridge is None:
        bridge = _bridges[id(loop)] = _Bridge(loop)
    try:
        await bridge.wait(pending)
    except asyncio.CancelledError:
        pending.cancel()
        raise
