"""What one end of a connection does. These run on the real ucxx and on the drop-in alike."""

import asyncio

import numpy as np

# Either side of each threshold at which UCX changes its way of sending.
SIZES = (0, 1, 64, 8191, 8192, 70_001, 3 << 20)


def data(nbytes, seed=0):
    return np.random.default_rng([nbytes, seed]).integers(0, 256, nbytes, np.uint8)


def check(got, nbytes, seed=0):
    assert bytes(got) == bytes(data(nbytes, seed)), f"message {seed}, of {nbytes} bytes, is wrong"


async def both_ways(first, send, receive):
    for step in (send, receive) if first else (receive, send):
        await step()


async def each_size(first, send_one, receive_one):
    async def send():
        for nbytes in SIZES:
            await send_one(data(nbytes, first))

    async def receive():
        for nbytes in SIZES:
            check(await receive_one(nbytes), nbytes, not first)

    await both_ways(first, send, receive)


async def filled(endpoint, nbytes, **options):
    buffer = np.empty(nbytes, np.uint8)
    await endpoint.recv(buffer, **options)
    return buffer


async def plain(endpoint, first):
    await each_size(first, endpoint.send, lambda nbytes: filled(endpoint, nbytes))


async def tagged(endpoint, first):
    tags = [{}, {"tag": 0}, {"tag": -1}, {"tag": 1 << 70}, {"tag": (1, 2)}, {"tag": 2.5}]
    tags += [{"tag": 0, "force_tag": True}, {"tag": (1 << 64) - 1, "force_tag": True}]
    messages = [(options, 100 if seed % 2 else 50_000, seed) for seed, options in enumerate(tags)]

    async def send():
        await asyncio.gather(*(endpoint.send(data(n, seed), **tag) for tag, n, seed in messages))

    async def receive():
        for options, nbytes, seed in reversed(messages):
            check(await filled(endpoint, nbytes, **options), nbytes, seed)

    await both_ways(first, send, receive)


async def obj(endpoint, first):
    await each_size(first, endpoint.send_obj, lambda _: endpoint.recv_obj())
    await each_size(
        first,
        lambda buffer: endpoint.send_obj(bytes(buffer), tag=7),
        lambda _: endpoint.recv_obj(tag=7, allocator=lambda n: np.empty(n, np.uint8)),
    )


async def multi(endpoint, first):
    # A header holds 100 frames.
    batches = [SIZES, *([10 + index for index in range(count)] for count in (1, 100, 101, 250))]

    async def send():
        for tag, sizes in enumerate(batches):
            await endpoint.send_multi([data(nbytes) for nbytes in sizes], tag=tag or None)
            if first and len(sizes) > 100:
                await endpoint.send(b".", tag=997)

    async def receive():
        for tag, sizes in enumerate(batches):
            if not first and len(sizes) > 100:
                # ucxx, which goes second, returns early if only some headers' frames have arrived.
                await filled(endpoint, 1, tag=997)
            frames = await endpoint.recv_multi(tag=tag or None)
            for frame, nbytes in zip(frames, sizes, strict=True):
                assert frame.dtype == np.uint8
                check(frame, nbytes)

    await both_ways(first, send, receive)


async def active(endpoint, first):
    await each_size(first, endpoint.am_send, lambda _: endpoint.am_recv())


CONVERSATIONS = ("plain", "tagged", "obj", "multi", "active")


async def obey(endpoint, first):
    """Runs each statement that it is sent."""
    while code := await endpoint.recv_obj(tag=999):
        scope = globals() | {"endpoint": endpoint}
        exec(f"async def run():\n {code.decode()}", scope)
        await scope["run"]()


async def perform(name, endpoint, first):
    await globals()[name](endpoint, first)
    if name in CONVERSATIONS:
        # ucxx can lose a message to a close, so the side that spoke last waits to be told.
        await (endpoint.send(b".", tag=998) if first else filled(endpoint, 1, tag=998))
        while first and endpoint.alive:
            await asyncio.sleep(0.005)
