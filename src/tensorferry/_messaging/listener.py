"""Listeners, for threads and for event loops."""

import math
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorferry import _native
from tensorferry._engine.address import Address
from tensorferry._engine.closing import Closing
from tensorferry._engine.settings import checked_timeout
from tensorferry._engine.transports import STREAMS, TRANSPORTS
from tensorferry._errors import ClosedError, TransferTimeoutError
from tensorferry._messaging.base import Opened
from tensorferry._messaging.blocking import BlockingChannel
from tensorferry._messaging.channel import Channel, ClosingInLoop, Ending

if TYPE_CHECKING:
    import asyncio


class Port(NamedTuple):
    native: _native.Listener
    address: Address
    transports: tuple[str, ...]


class _BaseListener:
    def __init__(self, engine: object, port: Port) -> None:
        self._engine = engine
        self._native, self._address, self._transports = port

    @property
    def address(self) -> str:
        """The ``host:port`` to connect to."""
        return str(self._address)

    @property
    def port(self) -> int:
        return self._address.port

    @property
    def closed(self) -> bool:
        return self._native.closed

    def __repr__(self) -> str:
        return f"<{type(self).__name__} at {self.address}{', closed' if self.closed else ''}>"

    def __del__(self) -> None:
        self._turn_away()

    def _turn_away(self) -> None:
        """Close, and so end the channels that nobody has been given."""
        if self._native.close():
            self._refuse_channels()

    def _refuse_channels(self) -> None:
        """The port then takes only the further connections of channels that are open."""
        self._native.refuse_channels()
        while self._native.accept():
            pass

    def _take(self) -> Opened | None:
        native = self._native.accept()
        if native is None:
            return None
        streams = STREAMS[: STREAMS.index(TRANSPORTS[native.stream])]
        faster = [TRANSPORTS[name] for stream in streams for name in stream.carries]
        names = [each.name for each in faster if each.automatic or each.name in self._transports]
        return Opened(native, dict.fromkeys(names, "the peer did not choose it"))


class BlockingListener(_BaseListener, Closing):
    """Peers connect, and may send, before ``accept`` is called. It closes when it is dropped."""

    def accept(self, timeout: float | None = None) -> BlockingChannel:
        """Return the next channel. With no ``timeout``, wait for as long as it takes."""
        deadline = time.monotonic() + checked_timeout(timeout, math.inf)
        while not (opened := self._take()):
            if self.closed:
                raise ClosedError(f"the listener at {self.address} is closed")
            if not self._native.arrival().ends_within(max(deadline - time.monotonic(), 0)):
                raise TransferTimeoutError(f"nobody connected to {self.address} in {timeout} s")
        return BlockingChannel(self._engine, opened)

    def close(self) -> None:
        """Free the port. The channels that were accepted stay open."""
        self._turn_away()


class Listener(_BaseListener, ClosingInLoop):
    """Hands each new channel to a handler, for as long as it is open and its event loop lives."""

    def __init__(
        self,
        engine: object,
        port: Port,
        loop: "asyncio.AbstractEventLoop",
        on_channel: Callable[[Channel], object],
    ) -> None:
        super().__init__(engine, port)
        self._loop = loop
        self._on_channel = on_channel
        self._watch()

    def close(self) -> Awaitable[None]:
        """Free the port. Peers that have connected are served. The result need not be awaited."""
        self._native.close()
        return Ending()

    def _watch(self) -> None:
        from tensorferry._engine.awaiting import call_when_done

        call_when_done(self._native.arrival(), self._loop, self._hand_out)

    def _hand_out(self) -> None:
        if not self.closed:
            self._watch()
        while opened := self._take():
            self._on_channel(Channel(self._engine, opened))


class Handlers:
    """Runs a function or a coroutine function for each new peer, in a task of its own."""

    def __init__(
        self,
        handler: Callable[[Any], object],
        loop: "asyncio.AbstractEventLoop",
        report: Callable[[Exception], None],
    ) -> None:
        if not callable(handler):
            raise TypeError(f"a handler is a function, not {type(handler).__name__}")
        self._handler = handler
        self._loop = loop
        self._report = report
        self._running: set[asyncio.Task[None]] = set()

    def __len__(self) -> int:
        return len(self._running)

    def start(self, channel: Any) -> None:
        task = self._loop.create_task(self._run(channel))
        self._running.add(task)
        task.add_done_callback(self._running.discard)

    async def _run(self, channel: Any) -> None:
        try:
            result = self._handler(channel)
            if isinstance(result, Awaitable):
                await result
        except BaseException as error:
            # The traceback may keep the channel alive, and its peer waiting.
            channel.abort()
            if not isinstance(error, Exception):
                raise
            self._report(error)


def serve(engine: object, port: Port, handler: Callable[[Channel], object]) -> Listener:
    """Listen in the running loop, whose exception handler gets the errors of ``handler``."""
    import asyncio  # Imported late because it is slow; an async caller has it already.

    def report(error: Exception) -> None:
        message = f"the handler of the listener at {port.address} failed"
        loop.call_exception_handler({"message": message, "exception": error})

    loop = asyncio.get_running_loop()
    try:
        return Listener(engine, port, loop, Handlers(handler, loop, report).start)
    except BaseException:
        port.native.close()
        raise
