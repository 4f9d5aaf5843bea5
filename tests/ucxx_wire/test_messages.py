"""Every kind of message, between the drop-in in wire mode and the real ucxx."""

import asyncio

import numpy as np
import pytest

from tensorferry.compat import ucxx
from tests.support.device_arrays import Array
from tests.support.drivers import DRIVERS
from tests.ucxx_wire import scripts
from tests.ucxx_wire.lab import order, pair, until
from tests.ucxx_wire.scripts import check, data


@pytest.mark.parametrize("listens", [True, False], ids=["as-client", "as-listener"])
@pytest.mark.parametrize("script", scripts.CONVERSATIONS)
def test_messages_go_both_ways(run, script, listens):
    run(lambda original: original.converse(script, listens=listens))


def test_two_processes_that_have_both_moved_over_still_talk(run):
    async def test(_):
        async with pair() as (client, server):
            for name in scripts.CONVERSATIONS:
                script = getattr(scripts, name)
                await asyncio.gather(script(client, True), script(server, False))

    run(test)


def test_a_fortran_array_arrives_as_the_original_sends_it(run):
    async def test(original):
        async with original.obeying() as endpoint:
            await order(endpoint, "await endpoint.send(np.arange(6).reshape(2, 3).T)")
            await endpoint.recv(got := np.empty((3, 2), int, order="F"))
            assert np.array_equal(got, np.arange(6).reshape(2, 3).T)

    run(test)


def test_worker_addresses_work_both_ways(run):
    async def test(original):
        async with original.obeying() as endpoint:
            await order(endpoint, "await endpoint.send_obj(ucxx.get_worker_address())")
            address = ucxx.get_ucx_address_from_buffer(await endpoint.recv_obj())
            direct = await ucxx.create_endpoint_from_worker_address(address)
            await order(
                endpoint,
                "got = np.empty(50_000, 'u1'); await ucxx.recv(got, tag=5); "
                "address = ucxx.get_ucx_address_from_buffer(bytes(await endpoint.recv_obj())); "
                "back = await ucxx.create_endpoint_from_worker_address(address); "
                "await back.send(got, tag=6, force_tag=True); await filled(endpoint, 1)",
            )
            await direct.send(data(50_000), tag=5, force_tag=True)
            await endpoint.send_obj(ucxx.get_worker_address())
            await ucxx.recv(got := np.empty(50_000, np.uint8), tag=6)
            check(got, 50_000)
            with pytest.raises(ucxx.exceptions.UCXUnsupportedError, match="force_tag"):
                await direct.send(b"untagged")
            await direct.close()
            await endpoint.send(b".")

    run(test)


def test_a_probe_finds_a_message_and_can_claim_it_once(run):
    async def test(original):
        async with original.obeying() as endpoint:
            assert not endpoint.tag_probe(tag=1).matched
            await order(endpoint, "await endpoint.send(data(50_000), tag=1)")
            await until(lambda: endpoint.tag_probe(tag=1).matched)
            claimed = endpoint.tag_probe(tag=1, remove=True)
            assert not endpoint.tag_probe(tag=1).matched
            await endpoint.recv_with_handle(got := bytearray(claimed.length), claimed)
            check(got, 50_000)
            with pytest.raises(ValueError, match="already"):
                await endpoint.recv_with_handle(got, claimed)

    run(test)


def test_device_memory_goes_both_ways(run):
    async def test(original):
        async with original.obeying() as endpoint:
            await order(endpoint, "await endpoint.send(await filled(endpoint, 50_000) + 1)")
            await endpoint.send(Array.of("cuda", data(50_000)))
            await endpoint.recv(longer := Array.of("cuda", np.zeros(50_008, np.uint8)))
            assert bytes(longer.to_numpy()) == bytes(data(50_000) + 1) + bytes(8)

    if reason := DRIVERS["cuda"].missing():
        pytest.skip(reason)
    run(test)


def test_tasks_that_share_a_tag_each_get_whole_messages(run):
    async def test(_):
        sizes = [20_000, 8, 1209, 5]
        async with pair() as (client, server):
            receiving = asyncio.gather(*(server.recv_obj() for _ in sizes))
            await asyncio.gather(*(client.send_obj(data(nbytes)) for nbytes in sizes))
            for got, nbytes in zip(await receiving, sizes, strict=True):
                check(got, nbytes)
            receiving = asyncio.gather(*(server.recv_multi() for _ in sizes))
            await asyncio.gather(*(client.send_multi([data(nbytes)] * 2) for nbytes in sizes))
            for frames, nbytes in zip(await receiving, sizes, strict=True):
                check(frames[1], nbytes)

    run(test)
