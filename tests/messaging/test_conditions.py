"""Channels between hosts, above 2 GiB, at rest, and in a busy event loop."""

import asyncio

import numpy as np
import pytest

import tensorferry as ferry
from tests.support import (
    BIG,
    BRIEF,
    SMALL,
    MiB,
    assert_same,
    cpu_share,
    idle_cpu_share,
    pattern,
    promptly,
)
from tests.support.channels import check_delivery, connected, join
from tests.support.hosts import IPV6, ip, launcher

local_and_tcp = pytest.mark.parametrize("transports", [None, ["tcp"]], ids=["local", "tcp"])


def test_another_host_is_reached_over_ipv6_and_raises_when_it_vanishes(hosts, spawn):
    receiver = spawn(launcher=launcher(hosts[0]), timeout=1)
    sender = spawn(launcher=launcher(hosts[1]))
    join(sender, receiver, f"[{IPV6[0]}]:0")
    assert check_delivery(sender, receiver) == "tcp"
    ip("-n", hosts[1], "link", "set", "wire", "down")
    with promptly(), pytest.raises((ferry.TransferTimeoutError, ferry.PeerLostError)):
        receiver.call(lambda site: site.channel.recv(site.blank(SMALL)))
    sender.kill()


@pytest.mark.slow
@local_and_tcp
def test_a_message_above_two_gib_arrives_whole(new_site, transports):
    # The period does not divide 2**31, so an offset that wraps finds other bytes.
    row, rows = pattern(MiB + 8), 2049
    ends = connected(new_site(transports=transports), new_site())
    sending, arrived = ends[0].start_send([row] * rows), np.empty((rows, row.size), np.uint8)
    assert ends[1].recv(arrived) == sending.wait() == arrived.size > 2**31
    for index in (*range(0, rows, 64), rows - 2):
        assert_same(arrived[index], row)


@local_and_tcp
def test_idle_channels_and_calls_that_wait_on_a_frozen_peer_use_no_cpu(spawn, transports):
    def measure(site):
        idle = idle_cpu_share(BRIEF)
        calls = [
            site.channel.start_send(np.zeros(BIG, "u1")),
            site.channel.start_recv(bytearray(1)),
        ]

        def wait():
            try:
                calls[1].wait(2 * BRIEF)
            except ferry.TransferTimeoutError:
                return
            raise AssertionError("the receive ended")

        return idle, cpu_share(wait)

    waiter, peer = spawn(fresh=True, transports=transports), spawn()
    join(waiter, peer)
    with peer.frozen():
        assert max(waiter.call(measure)) < 0.03


@local_and_tcp
def test_a_hundred_messages_each_way_leave_the_event_loop_running(new_site, transports):
    sizes = [SMALL + 5003 * number for number in range(100)]

    async def talk(channel):
        buffers = [np.empty(size, np.uint8) for size in sizes]
        await asyncio.gather(
            *(channel.send(pattern(size, tag), tag) for tag, size in enumerate(sizes)),
            *(channel.recv(buffer, tag) for tag, buffer in enumerate(buffers)),
        )
        for tag, buffer in enumerate(buffers):
            assert_same(buffer, pattern(buffer.size, tag))

    async def main():
        accepted = asyncio.Queue()
        with await new_site().engine.listen(accepted.put) as listener:
            ours = await new_site(transports=transports).engine.connect(listener.address)
            stalled = asyncio.ensure_future(talk(ours))
            for _ in range(20):
                await asyncio.sleep(0.001)
            assert not stalled.done()
            await asyncio.gather(stalled, talk(await accepted.get()))

    asyncio.run(main())
