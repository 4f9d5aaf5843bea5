"""Run as `server`, sends back one array reversed. Run as `client`, checks that."""

import asyncio
import sys

import numpy as np
import ucxx

PORT = 13337
COUNT = 1 << 20


async def server():
    served = asyncio.Event()

    async def reverse(endpoint):
        numbers = np.empty(COUNT, np.int64)
        await endpoint.recv(numbers)
        await endpoint.send(numbers[::-1].copy())
        served.set()

    listener = ucxx.create_listener(reverse, PORT)
    await served.wait()
    listener.close()


async def client():
    endpoint = await ucxx.create_endpoint(ucxx.get_address(), PORT)
    numbers, answer = np.arange(COUNT, dtype=np.int64), np.empty(COUNT, np.int64)
    await endpoint.send(numbers)
    await endpoint.recv(answer)
    print("reversed:", np.array_equal(answer, numbers[::-1]))


asyncio.run({"server": server, "client": client}[sys.argv[1]]())
