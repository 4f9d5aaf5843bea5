"""ucxx, which is two-sided: the owner's Python answers every transfer.

A contiguous transfer is timed as half a round trip. For a batch the initiator sends the block
numbers and the owner packs the blocks into one message, which is far faster than `send_multi`.
"""

import asyncio
from enum import IntEnum
from importlib import metadata
from typing import Any

import numpy as np
import ucxx

from benchmarks.engine.sides.base import Side, ordinary_array, own_host
from benchmarks.engine.workloads import BLOCK_BYTES, Workload
from benchmarks.harness.pattern import Bytes
from benchmarks.harness.timing import Burst


class _Order(IntEnum):
    """What the initiator tells the owner before each burst."""

    STOP = 0
    ROUND_TRIPS = 1
    BATCHES = 2


class UcxxSide(Side):
    def __init__(self, nbytes: int) -> None:
        super().__init__(ordinary_array(nbytes))
        self._blocks = self.buffer.reshape(-1, BLOCK_BYTES)
        self._packed = ordinary_array(0)
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        self._endpoint: Any = None

    def version(self) -> str:
        return metadata.version("ucxx-cu12")

    def expose(self) -> tuple[str, int]:
        return own_host(), self._loop.run_until_complete(self._listen())

    def connect(self, invitation: tuple[str, int]) -> None:
        connecting = ucxx.create_endpoint(*invitation)
        self._endpoint = self._loop.run_until_complete(connecting)

    def serve(self) -> None:
        self._loop.run_until_complete(self._follow_orders())

    def dismiss_owner(self) -> None:
        self._loop.run_until_complete(self._order(_Order.STOP, 0, 0))

    def transfers_per_operation(self, workload: Workload) -> int:
        return 1 if workload.scattered else 2

    def burst(self, workload: Workload) -> Burst:
        endpoint, nbytes = self._endpoint, workload.nbytes
        if workload.scattered:
            local_blocks, remote_blocks = workload.block_numbers(self.buffer.nbytes)
            packed = self._packing_space(nbytes)

            async def run(count: int) -> None:
                await self._order(_Order.BATCHES, nbytes, count)
                for _ in range(count):
                    await endpoint.send(remote_blocks)
                    await endpoint.recv(packed)
                    self._blocks[local_blocks] = packed

        else:
            message = self.buffer[:nbytes]

            async def run(count: int) -> None:
                await self._order(_Order.ROUND_TRIPS, nbytes, count)
                for _ in range(count):
                    await endpoint.recv(message)
                    await endpoint.send(message)

        return lambda count: self._loop.run_until_complete(run(count))

    async def _order(self, order: _Order, nbytes: int, count: int) -> None:
        await self._endpoint.send(np.array([order, nbytes, count], np.int64))

    async def _listen(self) -> int:
        """A coroutine, because ucxx attaches its progress to the loop that is running."""
        self._connected = asyncio.Event()
        self._listener = ucxx.create_listener(self._accept)
        return int(self._listener.port)

    async def _accept(self, endpoint: Any) -> None:
        self._endpoint = endpoint
        self._connected.set()

    async def _follow_orders(self) -> None:
        await self._connected.wait()
        fields = np.empty(3, np.int64)
        while True:
            await self._endpoint.recv(fields)
            order, nbytes, count = fields.tolist()
            if order == _Order.STOP:
                return
            if order == _Order.BATCHES:
                await self._answer_batches(nbytes, count)
            else:
                await self._answer_round_trips(nbytes, count)

    async def _answer_round_trips(self, nbytes: int, count: int) -> None:
        message = self.buffer[:nbytes]
        for _ in range(count):
            await self._endpoint.send(message)
            await self._endpoint.recv(message)

    async def _answer_batches(self, nbytes: int, count: int) -> None:
        packed = self._packing_space(nbytes)
        block_numbers = np.empty(len(packed), np.int64)
        for _ in range(count):
            await self._endpoint.recv(block_numbers)
            # In its default mode, take() copies through a temporary array.
            np.take(self._blocks, block_numbers, axis=0, out=packed, mode="clip")
            await self._endpoint.send(packed)

    def _packing_space(self, nbytes: int) -> Bytes:
        """Kept between batches, so that ucxx does not pay for fresh pages."""
        if self._packed.nbytes != nbytes:
            self._packed = ordinary_array(nbytes).reshape(-1, BLOCK_BYTES)
        return self._packed
