"""Awaiting native work. It wakes the event loop through a descriptor, so waiting costs nothing."""

import asyncio
import itertools
import weakref
from collections.abc import Callable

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

    def future_of(self, pending: _native.Pending) -> asyncio.Future[None]:
        """Return a future that resolves when ``pending`` is done, at the latest when cancelled."""
        token = next(self._tokens)
        self._waker.watch(pending, token)
        future = self._waiting[token] = self._loop.create_future()
        return future

    def _wake(self) -> None:
        for token in self._waker.take():
            future = self._waiting.pop(token)
            if not future.done():
                future.set_result(None)


# Keyed by the id of the event loop, which the bridge keeps alive.
_bridges: weakref.WeakValueDictionary[int, _Bridge] = weakref.WeakValueDictionary()


def _bridge_of(loop: asyncio.AbstractEventLoop) -> _Bridge:
    bridge = _bridges.get(id(loop))
    if bridge is None:
        bridge = _bridges[id(loop)] = _Bridge(loop)
    return bridge


def future_of(pending: _native.Pending) -> asyncio.Future[None]:
    return _bridge_of(asyncio.get_running_loop()).future_of(pending)


async def ended(pending: _native.Pending) -> None:
    """Wait until it is done. Cancelling the task cancels it."""
    if pending.done():
        return
    try:
        await future_of(pending)
    except asyncio.CancelledError:
        pending.cancel()
        raise


def call_when_done(
    pending: _native.Pending, loop: asyncio.AbstractEventLoop, callback: Callable[[], object]
) -> None:
    """Call it from the loop's thread, or before the loop runs. The loop keeps both alive."""
    _bridge_of(loop).future_of(pending).add_done_callback(lambda _, kept=pending: callback())  # type: ignore[misc]
