"""Channels in an event loop."""

import asyncio
import time

import numpy as np
import pytest

import tensorferry as ferry
from tests.support import BIG, HUGE, MARK, PROMPT, SMALL, MiB, assert_marked, eventually, pattern


@pytest.fixture(params=["asyncio", "uvloop"])
def run(request):
    factory = pytest.importorskip("uvloop").new_event_loop if request.param == "uvloop" else None
    with asyncio.Runner(loop_factory=factory) as runner:
        yield lambda main: runner.run(asyncio.wait_for(main, 60))


async def both_ends(engine):
    accepted = asyncio.Queue()
    async with await engine.listen(accepted.put) as listener:
        return await engine.connect(listener.address), await accepted.get()


async def end_to(engine, child):
    """Our end of a channel whose other end is the child's blocking `site.channel`."""

    def connect(site, address):
        site.channel = site.engine.connect_blocking(address)

    accepted = asyncio.Queue()
    with await engine.listen(accepted.put) as listener:
        child.call(connect, listener.address)
        return await accepted.get()


def test_a_handler_answers_and_returns(here, run):
    async def answer(channel):
        tree = await channel.recv_tree()
        await channel.send_many([tree["large"], tree["small"]], tag=("answer", 1))
        await channel.send(b"bye")

    async def main():
        with await here.engine.listen(answer) as listener:
            channel = await here.engine.connect(listener.address)
        await channel.send_tree({"small": here.filled(SMALL, 1), "large": here.filled(BIG, 2)})
        large, small = await channel.recv_many(("answer", 1))
        here.expect(large, pattern(BIG, 2))
        here.expect(small, pattern(SMALL, 1))
        assert await channel.recv(bytearray(9)) == 3
        with pytest.raises(ferry.PeerClosedError):
            await channel.recv(bytearray(9))

    run(main())


@pytest.mark.needs(on_host=True)
def test_gathered_calls_keep_their_order(here, run):
    sizes = [SMALL, 8, 70_000, 16] * 250

    async def main():
        ours, theirs = await both_ends(here.engine)
        buffers = [here.blank(nbytes) for nbytes in sizes]
        sends = [ours.send(here.filled(nbytes, seed)) for seed, nbytes in enumerate(sizes)]
        await asyncio.gather(*sends, *map(theirs.recv, buffers))
        for seed, buffer in enumerate(buffers):
            here.expect(buffer, pattern(sizes[seed], seed))

    run(main())


@pytest.mark.needs(on_host=True)
def test_other_tasks_run_beside_a_rally_that_never_waits(here, owner):
    def echo(site):
        buffer = site.blank(8)
        while site.channel.recv(buffer):
            site.channel.send(buffer)

    async def main():
        channel, buffer = await end_to(here.engine, owner), here.blank(8)
        owner.begin(echo)
        ticker = asyncio.gather(*(asyncio.sleep(0.001 * n) for n in range(20)))
        deadline = time.monotonic() + PROMPT
        while not ticker.done():
            assert time.monotonic() < deadline
            await channel.send(buffer)
            await channel.recv(buffer)
        await channel.send(b"")

    asyncio.run(main())
    owner.result()


@pytest.mark.needs(on_host=True)
def test_a_pending_await_uses_no_cpu(here):
    async def main():
        ours, _theirs = await both_ends(here.engine)
        pending = asyncio.gather(ours.recv(here.blank(SMALL)), ours.send(here.filled(BIG)))
        await asyncio.sleep(0.05)
        before = time.process_time()
        await asyncio.sleep(0.4)
        assert time.process_time() - before < 0.02
        assert pending.cancel()
        await asyncio.wait([pending])

    asyncio.run(main())


@pytest.mark.parametrize("nbytes", [SMALL, MiB])
def test_a_task_cancelled_after_its_message_has_landed_leaves_it(here, nbytes):
    async def main():
        ours, theirs = await both_ends(here.engine)
        abandoned = here.blank(nbytes)
        task = asyncio.ensure_future(theirs.recv(abandoned))
        await asyncio.sleep(0)
        # Blocking keeps the task from running.
        ours.start_send(here.filled(nbytes)).wait()
        ours.start_send(b"second").wait()
        eventually(lambda: theirs.probe() == 6)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        here.store(abandoned, MARK)
        await theirs.recv(buffer := here.blank(nbytes))
        here.expect(buffer, pattern(nbytes))
        assert await theirs.recv(buffer) == 6
        assert_marked(here.load(abandoned))

    asyncio.run(main())


@pytest.mark.needs(on_host=True)
def test_a_tree_survives_cancelling_its_receive_at_any_step(here):
    async def main():
        ours, theirs = await both_ends(here.engine)
        source = here.filled(HUGE)
        for steps in range(1, 7):
            sending = asyncio.ensure_future(ours.send_tree([source, steps]))
            task = asyncio.ensure_future(theirs.recv_tree())
            for _ in range(steps):
                await asyncio.sleep(0)
                time.sleep(0.002 * steps)
            array, number = await (theirs.recv_tree() if task.cancel() else task)
            assert number == steps
            assert np.array_equal(here.load(array), here.load(source))
            await sending

    asyncio.run(main())
