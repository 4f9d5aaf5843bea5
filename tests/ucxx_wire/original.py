"""The program that the real ucxx runs: for each line of JSON, one script on one connection."""

import asyncio
import json
import sys
import traceback

import ucxx

import scripts


def tell(value):
    # UCX logs on stdout too.
    print("@" + json.dumps(value), flush=True)


async def accept():
    accepted = asyncio.Queue()
    listener = ucxx.create_listener(accepted.put_nowait)
    tell(listener.port)
    return listener, await accepted.get()


async def serve(script, port=None):
    if port is None:
        _listener, endpoint = await accept()
    else:
        endpoint = await ucxx.create_endpoint("127.0.0.1", port)
    try:
        await scripts.perform(script, endpoint, False)
    finally:
        await endpoint.close()


async def main():
    scripts.ucxx = ucxx
    while line := await asyncio.to_thread(sys.stdin.readline):
        try:
            await serve(**json.loads(line))
            tell(None)
        except Exception:
            tell(traceback.format_exc())


asyncio.run(main())
