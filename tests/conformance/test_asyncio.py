"""Awaiting transfers and notifications."""

import asyncio

import pytest

import tensorferry as ferry
from tests.support import (
    BIG,
    BRIEF,
    HUGE,
    MARK,
    PATIENCE,
    PROMPT,
    SMALL,
    KiB,
    assert_marked,
    in_threads,
    pattern,
    settle,
)


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


async def result_of(transfer):
    return await transfer


def test_a_hundred_transfers_in_both_directions_can_be_awaited(here, owner):
    length = 50 * KiB
    remote = here.engine.open(owner.serve(100 * length))
    dsts = [here.blank(length) for _ in range(50)]
    src = here.filled(length, seed=1)

    async def main():
        reads = [remote.start_read(dst, index * length) for index, dst in enumerate(dsts)]
        writes = [remote.start_write(src, index * length) for index in range(50, 100)]
        return await asyncio.gather(*reads, *writes)

    results = run(main())
    assert all(result is dst for result, dst in zip(results, dsts + [None] * 50, strict=True))
    for dst, expected in zip(dsts, pattern(50 * length).reshape(50, length), strict=True):
        here.expect(dst, expected)
    assert (owner.contents().reshape(100, length)[50:] == pattern(length, seed=1)).all()


def test_the_event_loop_runs_while_a_transfer_is_stalled(here, owner, stalling_verb):
    remote, buffer = here.engine.open(owner.serve(HUGE)), here.blank(HUGE)

    async def main():
        with owner.frozen():
            task = asyncio.ensure_future(getattr(remote, f"start_{stalling_verb}")(buffer))
            for _ in range(30):
                await asyncio.sleep(0.001)
            assert not task.done()
        await task

    run(main())
    here.expect(buffer, owner.contents())


def test_awaiting_raises_what_ended_the_transfer(here, owner):
    remote = here.engine.open(owner.serve())
    with owner.frozen(), pytest.raises(ferry.TransferTimeoutError):
        run(result_of(remote.start_write(here.blank(SMALL), timeout=BRIEF)))
    owner.revoke()
    with pytest.raises(ferry.StaleTicketError):
        run(result_of(remote.start_read(here.blank(SMALL))))


def test_cancelling_the_task_cancels_the_transfer(here, owner, stalling_verb):
    remote, buffer = here.engine.open(owner.serve(BIG)), here.blank(BIG)

    async def main(transfer):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(transfer, 0.05)
        assert transfer.done()

    with owner.frozen():
        transfer = getattr(remote, f"start_{stalling_verb}")(buffer)
        run(main(transfer))
        here.store(buffer, MARK)
    with pytest.raises(ferry.TransferCancelledError):
        transfer.wait()
    here.check_round_trip(remote)
    settle()
    assert_marked(here.load(buffer))


def test_cancelling_the_transfer_wakes_every_task_that_awaits_it(here, owner):
    remote = here.engine.open(owner.serve())

    async def main():
        transfer = remote.start_write(here.blank(SMALL))
        tasks = [asyncio.create_task(result_of(transfer)) for _ in range(3)]
        await asyncio.sleep(0.01)
        transfer.cancel()
        return await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), PROMPT)

    with owner.frozen():
        assert [type(error) for error in run(main())] == [ferry.TransferCancelledError] * 3


def test_closing_the_engine_wakes_its_tasks(here, owner):
    remote = here.engine.open(owner.serve())

    async def main():
        transfer = asyncio.ensure_future(remote.start_write(here.blank(SMALL)))
        listener = asyncio.ensure_future(here.engine.notifications_async())
        await asyncio.sleep(0.01)
        here.engine.close()
        both = asyncio.gather(transfer, listener, return_exceptions=True)
        return await asyncio.wait_for(both, PROMPT)

    with owner.frozen():
        errors = run(main())
    assert [type(error) for error in errors] == [ferry.TransferCancelledError, ferry.ClosedError]


def test_one_engine_serves_event_loops_in_several_threads(here, owner):
    remote = here.engine.open(owner.serve(BIG))
    values = pattern(BIG)

    async def main(index):
        dst = here.blank(300 * KiB)
        for offset in range(index, 200, 4):
            here.expect(await remote.start_read(dst, offset), values[offset:][: len(dst)])

    for _ in range(2):
        in_threads(4, lambda index: run(main(index)))


def test_notifications_can_be_awaited_and_a_cancelled_wait_loses_none(here, owner):
    ticket = here.serve()

    async def main():
        assert await here.engine.notifications_async(timeout=0.02) == []
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(here.engine.notifications_async(), 0.02)
        owner.begin(lambda site: (settle(), site.engine.open(ticket).notify(b"hello")))
        return await here.engine.notifications_async()

    assert [record.payload for record in run(main())] == [b"hello"]
    owner.result()
