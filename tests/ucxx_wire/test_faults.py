"""Wire mode with bad input, and with peers that close, freeze or die."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import struct
import time

import numpy as np
import pytest

import tensorferry as ferry
from tensorferry._ucxx_wire import Node, protocol
from tensorferry._ucxx_wire import endpoint as wire_endpoint
from tensorferry.compat import ucxx
from tensorferry.compat.ucxx import exceptions as errors
from tests.support import BRIEF, MiB, cpu_share, promptly
from tests.ucxx_wire.lab import Original, order, pair, until
from tests.ucxx_wire.scripts import check, data, filled


@pytest.mark.parametrize("nbytes", [100, 100_000])
def test_a_short_buffer_raises_and_the_next_message_is_right(run, nbytes):
    async def test(original):
        async with original.obeying() as endpoint:
            await order(endpoint, f"for seed in 1, 2: await endpoint.send(data({nbytes}, seed))")
            with pytest.raises(errors.UCXMessageTruncatedError):
                await filled(endpoint, nbytes - 1)
            check(await filled(endpoint, nbytes), nbytes, 2)

    run(test)


def test_bad_arguments_are_refused_and_consume_nothing(run):
    async def test(_):
        async with pair() as (client, server):
            await client.send(data(8))
            for error, cause, call in [
                (ValueError, "contiguous", lambda: client.send(data(16)[::2])),
                (ValueError, "contiguous", lambda: client.send_multi([b"a", data(16)[::2]])),
                (ValueError, "not 0", lambda: client.send_multi([])),
                (ValueError, "read-only", lambda: server.recv(bytes(8))),
                (errors.UCXError, "mapped", lambda: client.send(ferry.Buffer(4096, 8))),
                (TypeError, "str", lambda: client.send("text")),
                (OverflowError, "64 bits", lambda: client.send(b"a", tag=-1, force_tag=True)),
                (ValueError, "port", lambda: ucxx.create_endpoint("127.0.0.1", 70_000)),
                (ValueError, "worker", lambda: ucxx.create_endpoint_from_worker_address(b"text")),
            ]:
                with pytest.raises(error, match=cause):
                    await call()
            check(await filled(server, 8), 8)
            assert not server.tag_probe().matched

    run(test)


def test_an_option_that_ucx_refuses_is_named(run):
    async def test(_):
        with pytest.raises(ValueError, match="RNDV_THRESH=lots"):
            Node({"RNDV_THRESH": "lots"}, limit=0)

    run(test)


def test_a_failing_allocator_costs_one_message(run):
    async def test(_):
        async with pair() as (client, server):
            sending = asyncio.gather(client.send_obj(data(50_000)), client.send_obj(data(8)))
            with pytest.raises(ZeroDivisionError):
                await server.recv_obj(allocator=lambda nbytes: nbytes / 0)
            check(await server.recv_obj(), 8)
            await sending

    run(test)


@pytest.mark.parametrize(
    ("verb", "message", "cause"),
    [
        ("recv_obj", struct.pack("Q", 1 << 60), "limit"),
        ("recv_multi", protocol.headers([1 << 60])[0], "limit"),
        ("recv_multi", protocol.HEADER.pack(False, 101, *[0] * 100), "101 frames"),
        ("recv_multi", b"plain", "same kind"),
    ],
    ids=["huge-obj", "huge-frame", "long-header", "short-header"],
)
def test_an_impossible_message_raises_and_spares_other_connections(run, verb, message, cause):
    async def test(_):
        async with pair() as (client, server), pair() as (other_client, other_server):
            await client.send(message)
            with pytest.raises(errors.UCXConnectionResetError, match=cause):
                await getattr(server, verb)()
            await other_client.send(data(8))
            check(await filled(other_server, 8), 8)

    run(test)


def test_receives_that_time_out_unmatched_consume_nothing_and_use_no_cpu(run):
    async def test(original):
        async with original.obeying() as endpoint:
            abandoned = np.zeros(8, np.uint8)
            waits = endpoint.recv(abandoned), endpoint.recv_obj(), endpoint.am_recv()
            waiting = asyncio.gather(*waits)
            await asyncio.sleep(0.05)
            assert await asyncio.to_thread(cpu_share, lambda: time.sleep(0.3)) < 0.05
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(waiting, 0.01)
            await order(
                endpoint, "await endpoint.send_obj(data(8)); await endpoint.am_send(data(9))"
            )
            check(await endpoint.recv_obj(), 8)
            check(await endpoint.am_recv(), 9)
            assert not abandoned.any()

    run(test)


async def cancel_after(turns, call):
    """The task, once it has been cancelled or has ended within that many turns of the loop."""
    task = asyncio.ensure_future(call)
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    return task


def test_a_receive_cancelled_between_parts_consumes_none(run):
    async def test(_):
        async with pair() as (client, server):
            await client.send(struct.pack("Q", 8))
            await until(lambda: server.tag_probe().matched)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(server.recv_obj(), 0.05)
            await client.send(data(8))
            await client.send_obj(data(9))
            check(await server.recv_obj(), 8)
            check(await server.recv_obj(), 9)

    run(test)


@pytest.mark.parametrize("verb", ["send", "send_obj", "send_multi", "am_send"])
def test_the_buffer_of_a_cancelled_send_may_be_reused(run, verb):
    async def test(original):
        async with original.obeying() as endpoint:
            buffer = data(16 * MiB)
            sending = getattr(endpoint, verb)([buffer] if verb == "send_multi" else buffer)
            assert (await cancel_after(1, sending)).cancelled()
            buffer[:] = 0
            got = {
                "send": f"await filled(endpoint, {16 * MiB})",
                "send_obj": "await endpoint.recv_obj()",
                "send_multi": "(await endpoint.recv_multi())[0]",
                "am_send": "await endpoint.am_recv()",
            }[verb]
            verdict = f"bytes({got}) == bytes(data({16 * MiB}))"
            await order(endpoint, f"await endpoint.send_obj(b'%d' % ({verdict}))")
            assert await endpoint.recv_obj() == b"1"

    run(test)


@pytest.mark.parametrize("nbytes", [100, 4 * MiB])
@pytest.mark.parametrize("verb", ["recv", "recv_obj", "recv_multi", "am_recv", "worker"])
def test_receives_cancelled_at_any_moment_lose_and_reorder_nothing(run, verb, nbytes):
    async def test(original):
        async with original.obeying() as endpoint:
            send, receive = {
                "recv": ("send(each)", endpoint.recv),
                "recv_obj": ("send_obj(each)", lambda _: endpoint.recv_obj()),
                "recv_multi": ("send_multi([each, each])", lambda _: endpoint.recv_multi()),
                "am_recv": ("am_send(each)", lambda _: endpoint.am_recv()),
                "worker": ("send(each, tag=5, force_tag=True)", lambda into: ucxx.recv(into, 5)),
            }[verb]
            messages = f"(data({nbytes}, seed) for seed in range(8))"
            await order(endpoint, f"for each in {messages}: await endpoint.{send}")
            abandoned = []
            for seed in range(8):
                for attempt in itertools.count():
                    buffer = np.zeros(nbytes, np.uint8)
                    task = await cancel_after(1 + attempt % 5, receive(buffer))
                    if not task.cancelled():
                        break
                    abandoned = [*abandoned[-20:], buffer]
                    await asyncio.sleep(0.001)
                got = buffer if task.result() is None else task.result()
                check(got[1] if verb == "recv_multi" else got, nbytes, seed)
                assert not any(each.any() for each in abandoned)

    run(test)


def test_a_cancelled_receive_passes_its_message_to_one_that_was_waiting(run):
    async def test(_):
        async with pair() as (client, server):
            buffers = [np.zeros(nbytes, np.uint8) for nbytes in (8, MiB, MiB, MiB)]
            tasks = [asyncio.ensure_future(server.recv(buffer)) for buffer in buffers]
            await asyncio.sleep(0)
            sending = asyncio.gather(*(client.send(data(MiB, seed)) for seed in range(2)))
            await asyncio.sleep(0)
            time.sleep(0.1)  # The messages meet the first two receives, which cannot run.
            for task in tasks[:2]:
                task.cancel()
            await asyncio.gather(sending, *tasks[2:])
            assert not buffers[0].any() and not buffers[1].any()
            for seed in range(2):
                check(buffers[2 + seed], MiB, seed)

    run(test)


def test_a_claimed_message_outlasts_a_cancelled_receive(run):
    async def test(_):
        async with pair() as (client, server):
            sending = asyncio.ensure_future(client.send(data(16 * MiB)))
            await until(lambda: server.tag_probe().matched)
            claimed, got = server.tag_probe(remove=True), bytearray(16 * MiB)
            if (await cancel_after(1, server.recv_with_handle(got, claimed))).cancelled():
                await server.recv_with_handle(got, claimed)
            check(got, 16 * MiB)
            await sending

    run(test)


def test_closing_frees_the_messages_that_no_other_endpoint_could_receive(run):
    async def test(_):
        async with pair() as (client, server):
            lines = server._connection._matcher.lines
            before = set(lines)
            waiting = asyncio.ensure_future(server.recv(bytearray(8), tag=1))
            await client.send(data(8))
            await client.send(data(8), tag=7, force_tag=True)
            await asyncio.sleep(0)
            await client.send(data(8), tag=1)
            time.sleep(0.1)  # The message meets the receive, which cannot run.
            waiting.cancel()
            await until(lambda: len(set(lines) - before) == 3)
        await until(lambda: set(lines) - before == {7})
        await ucxx.recv(got := bytearray(8), 7)
        check(got, 8)

    run(test)


def test_what_has_arrived_outlives_its_sender(run):
    async def test(original):
        async with original.obeying() as endpoint:
            closed = asyncio.Event()
            endpoint.set_close_callback(closed.set)
            await order(endpoint, "await endpoint.am_send(data(9)); await endpoint.send(data(8))")
            await until(lambda: endpoint.tag_probe().matched)
            pending = asyncio.ensure_future(filled(endpoint, 8, tag=1))
            await order(endpoint, "")
            with pytest.raises(errors.UCXCanceledError):
                await pending
            await closed.wait()
            check(await filled(endpoint, 8), 8)
            check(await endpoint.am_recv(), 9)
            for call in (lambda: filled(endpoint, 8), endpoint.am_recv, lambda: endpoint.send(b"")):
                with pytest.raises(errors.UCXConnectionResetError):
                    await call()

    run(test)


@pytest.mark.parametrize(("count", "nbytes"), [(200, 8000), (1, 16 * MiB)])
def test_a_handler_that_sends_and_returns_delivers_everything(run, count, nbytes):
    async def test(original):
        message = data(nbytes)

        async def handler(endpoint):
            await order(
                endpoint,
                f"got = [await filled(endpoint, {nbytes}) for _ in range({count})]; "
                f"check(got[-1], {nbytes})",
            )
            await order(endpoint, "")
            await asyncio.gather(*(endpoint.send(message) for _ in range(count)))

        with contextlib.closing(ucxx.create_listener(handler)) as listener:
            for _ in range(3):
                original.begin("obey", port=listener.port)
                await original.finish()

    run(test)


def test_closing_cancels_what_is_pending_and_later_sends_raise(run):
    async def test(_):
        async with pair() as (client, _server):
            calls = filled(client, 8), client.am_recv(), client.send(data(MiB))
            pending = asyncio.gather(*calls, return_exceptions=True)
            await asyncio.sleep(0.01)
            with promptly():
                await client.close()
            assert [type(error) for error in await pending] == [errors.UCXCanceledError] * 3
            with pytest.raises(errors.UCXCloseError):
                await client.send(b"late")

    run(test)


def test_ports_that_are_dead_silent_busy_or_just_freed(run):
    async def test(original):
        with socket.create_server(("127.0.0.1", 0)) as silent:
            port = silent.getsockname()[1]
            with promptly(), pytest.raises(TimeoutError):
                await ucxx.create_endpoint("127.0.0.1", port, connect_timeout=BRIEF)
            with pytest.raises(errors.UCXBusyError, match=str(port)):
                ucxx.create_listener(print, port)
        with promptly(), pytest.raises(errors.UCXNotConnectedError, match=str(port)):
            await ucxx.create_endpoint("127.0.0.1", port)
        for _ in range(2):
            with contextlib.closing(ucxx.create_listener(lambda endpoint: None, port)):
                original.begin("obey", port=port)
                await original.answer()

    run(test)


@pytest.mark.parametrize(
    "junk",
    [b"", b"GET / HTTP/1.1\r\nHost: here\r\n\r\n" * 9, bytes(64)],
    ids=["none", "http", "zeros"],
)
def test_a_stranger_on_the_port_ends_only_its_own_connection(run, junk):
    async def test(_):
        accepted = asyncio.Queue()
        with contextlib.closing(ucxx.create_listener(accepted.put_nowait)) as listener:
            with socket.create_connection(("127.0.0.1", listener.port)) as stranger:
                stranger.sendall(junk)
                await asyncio.sleep(0.05)
            client = await ucxx.create_endpoint("127.0.0.1", listener.port)
            await client.send(data(8))
            check(await filled(await accepted.get(), 8), 8)

    run(test)


def test_a_client_counts_from_its_connection_until_its_callback_returns(run):
    async def test(_):
        with contextlib.closing(ucxx.create_listener(lambda peer: filled(peer, 8))) as listener:
            for _ in range(20):
                client = await ucxx.create_endpoint("127.0.0.1", listener.port)
                assert listener.active_clients == 1
                await client.send(data(8))
                await until(lambda: not listener.active_clients)
                await client.close()

    run(test)


def test_a_frozen_peer_delays_only_its_own_close_and_a_killed_one_raises(run):
    async def test(original):
        victim = Original(original.python)
        endpoint = await victim.connect("obey")
        await order(
            endpoint,
            "kept = []; listener = ucxx.create_listener(kept.append); "
            "await endpoint.send_obj(b'%d' % listener.port); await filled(endpoint, 1)",
        )
        second = await ucxx.create_endpoint("127.0.0.1", int(await endpoint.recv_obj()))
        victim.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, victim.process.pid, os.WSTOPPED)
        calls = (
            endpoint.send(data(MiB)),
            filled(endpoint, 8),
            endpoint.recv_multi(tag=1),
            endpoint.am_recv(),
        )
        pending = asyncio.gather(*calls, return_exceptions=True)
        await second.send(b"never confirmed")
        with promptly(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(wire_endpoint, "LINGER_SECONDS", BRIEF)
            await asyncio.gather(second.close(), original.converse("plain"))
        assert not pending.done()
        victim.process.kill()
        with promptly():
            outcomes = await pending
        assert all(isinstance(error, errors.UCXConnectionResetError) for error in outcomes), (
            outcomes
        )
        assert endpoint.closed
        victim.process.wait()

    run(test)
