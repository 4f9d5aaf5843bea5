"""Work that UCX is doing, and waiting for it."""

import asyncio
import collections
import contextlib
from collections.abc import Callable
from typing import Any

from tensorferry._errors import FerryError


def call_in(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any) -> None:
    with contextlib.suppress(RuntimeError):  # The loop is closed.
        loop.call_soon_threadsafe(callback, *args)


def _wake(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class Event:
    """Happens once. Any thread may set it, and any event loop may await it."""

    def __init__(self) -> None:
        self.done = False
        self._callbacks: collections.deque[Callable[[], object]] = collections.deque()

    def set(self) -> None:
        self.done = True
        while True:
            try:
                callback = self._callbacks.popleft()
            except IndexError:
                return
            callback()

    def when_done(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)
        if self.done:
            self.set()

    async def wait(self) -> None:
        if self.done:
            return
        loop = asyncio.get_running_loop()
        future = loop.create_future()

        def wake() -> None:
            call_in(loop, _wake, future)

        self.when_done(wake)
        try:
            await future
        except asyncio.CancelledError:
            with contextlib.suppress(ValueError):
                self._callbacks.remove(wake)
            raise


class Request(Event):
    """A request keeps ``memory`` alive, as it may be done for its caller before UCX is done."""

    def __init__(self, action: str, memory: Any = None) -> None:
        super().__init__()
        self.action = action
        self.memory = memory
        self.error: FerryError | None = None

    def finish(self, error: FerryError | None = None) -> None:
        if not self.done:
            self.error = error
            self.set()

    async def result(self) -> None:
        await self.wait()
        if self.error is not None:
            # A new one, since a traceback kept here would keep the caller's endpoint open.
            raise type(self.error)(*self.error.args)
