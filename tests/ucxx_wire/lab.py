"""The drop-in in wire mode and the real ucxx, in a child that has only loopback."""

import asyncio
import contextlib
import json
import os
import subprocess
from pathlib import Path

from tensorferry.compat import ucxx
from tests.support import PATIENCE
from tests.ucxx_wire import scripts


class Original:
    """A process that runs original.py."""

    def __init__(self, python):
        self.python = python
        self.process = subprocess.Popen(
            [python, Path(__file__).with_name("original.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            # By default it spins while it waits.
            env=os.environ | {"UCXPY_PROGRESS_MODE": "blocking", "PYTHONPATH": ""},
        )

    def begin(self, script, **options):
        print(json.dumps({"script": script, **options}), file=self.process.stdin, flush=True)

    async def answer(self):
        while line := await asyncio.to_thread(self.process.stdout.readline):
            if line.startswith("@"):
                return json.loads(line[1:])
        raise AssertionError(f"the real ucxx ended with status {self.process.wait()}")

    async def connect(self, script, listens=True):
        """Our end of a connection on whose other end it runs the script."""
        if listens:
            self.begin(script)
            return await ucxx.create_endpoint(
                "127.0.0.1", await self.answer(), connect_timeout=PATIENCE
            )
        accepted = asyncio.Queue()
        listener = ucxx.create_listener(accepted.put_nowait)
        self.begin(script, port=listener.port)
        with contextlib.closing(listener):
            return await accepted.get()

    async def finish(self):
        failure = await self.answer()
        assert failure is None, failure

    async def converse(self, script, **options):
        endpoint = await self.connect(script, **options)
        try:
            await scripts.perform(script, endpoint, True)
        finally:
            # If it failed first, its error says more than our lost connection.
            await endpoint.close()
            await self.finish()

    @contextlib.asynccontextmanager
    async def obeying(self):
        endpoint = await self.connect("obey")
        yield endpoint
        if endpoint.alive:
            await order(endpoint, "")
        await self.answer()
        await endpoint.close()


async def order(endpoint, statement):
    await endpoint.send_obj(statement.encode(), tag=999)


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.002)


@contextlib.asynccontextmanager
async def pair():
    """Two endpoints of the drop-in."""
    accepted = asyncio.Queue()
    with contextlib.closing(ucxx.create_listener(accepted.put_nowait)) as listener:
        client = await ucxx.create_endpoint("localhost", listener.port)
        server = await accepted.get()
    yield client, server
    await client.close()
    await server.close()
