"""One end of a connection. The same code runs on the drop-in and on the real ucxx."""

import asyncio
import importlib
from typing import Any, NamedTuple

import numpy as np

from benchmarks.engine.sides.base import ordinary_array
from benchmarks.harness import pattern, timing


class Workload(NamedTuple):
    title: str
    nbytes: int
    frames: int = 0  # If not 0, the bytes go as this many buffers of one send_multi.

    @property
    def source_bytes(self) -> int:
        """Frames lie apart, so that no library can merge them."""
        return 2 * self.nbytes if self.frames else self.nbytes


class Side:
    """The client times round trips. Each end receives into one buffer and sends from another."""

    def __init__(self, module: str, nbytes: int) -> None:
        self._ucxx = importlib.import_module(module)
        self._source, self._destination = ordinary_array(nbytes), ordinary_array(nbytes)
        pattern.fill(self._source)
        self._outgoing: list[Any] = []
        self._frames: list[Any] = []
        self._endpoint: Any = None
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)

    def listen(self) -> int:
        return self._loop.run_until_complete(self._listen())

    def connect(self, port: int) -> None:
        connecting = self._ucxx.create_endpoint("127.0.0.1", port)
        self._endpoint = self._loop.run_until_complete(connecting)

    def accept(self) -> None:
        self._loop.run_until_complete(self._connected.wait())

    def serve(self, workload: Workload) -> None:
        """Answer the client's `measure`, and check what came last."""
        self._prepare(workload)
        self._loop.run_until_complete(self._answer(workload))
        self._verify(workload)

    def measure(self, workload: Workload, duration: float) -> float:
        """The seconds of half a round trip."""

        def burst(count: int) -> None:
            self._loop.run_until_complete(self._ask(workload, count))

        self._prepare(workload)
        count = timing.warm_up(burst)
        self._prepare(workload)
        seconds = timing.median_seconds(burst, count, duration) / 2
        burst(0)
        self._verify(workload)
        return seconds

    async def _listen(self) -> int:
        """A coroutine, because ucxx attaches its progress to the loop that is running."""

        async def keep(endpoint: Any) -> None:
            self._endpoint = endpoint
            self._connected.set()

        self._connected = asyncio.Event()
        self._listener = self._ucxx.create_listener(keep)
        return int(self._listener.port)

    async def _ask(self, workload: Workload, count: int) -> None:
        await self._endpoint.send(np.array([count], np.int64))
        await self._rally(workload, count, serves=True)

    async def _answer(self, workload: Workload) -> None:
        count = np.ones(1, np.int64)
        while count[0]:
            await self._endpoint.recv(count)
            await self._rally(workload, int(count[0]), serves=False)

    async def _rally(self, workload: Workload, count: int, serves: bool) -> None:
        endpoint = self._endpoint
        source, destination = self._source[: workload.nbytes], self._destination[: workload.nbytes]
        frames = self._outgoing
        for turn in range(serves, 2 * count + serves):
            if turn % 2:
                await (endpoint.send_multi(frames) if frames else endpoint.send(source))
            elif frames:
                self._frames = await endpoint.recv_multi()
            else:
                await endpoint.recv(destination)

    def _prepare(self, workload: Workload) -> None:
        self._destination[: workload.nbytes] = 0
        self._frames = self._outgoing = []
        if workload.frames:
            blocks = self._source[: workload.source_bytes].reshape(2 * workload.frames, -1)
            self._outgoing = list(blocks[::2])

    def _verify(self, workload: Workload) -> None:
        received = self._destination[: workload.nbytes]
        if workload.frames:
            np.stack(self._frames, out=received.reshape(workload.frames, -1))
        count = workload.frames or 1
        length = workload.nbytes // count
        starts = np.arange(count) * length
        pattern.verify(received, starts, 2 * starts, length)
