"""What users of ucxx do. test_ucxx.py runs this under `tensorferry run`, with only loopback."""

import asyncio
import enum
import functools
import multiprocessing
import os
import pickle
import socket
import sys

import numpy as np
import pytest
import ucxx
import ucxx._lib.libucxx
from ucxx import exceptions, utils
from ucxx._lib.arr import Array
from ucxx.types import Tag

from tests.support import BIG, KiB, MiB, assert_same, pattern, promptly


def in_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 120))

    return run


@pytest.fixture(autouse=True)
def fresh_start():
    yield
    ucxx.reset()


async def both_ends():
    accepted = asyncio.Queue()
    listener = ucxx.create_listener(accepted.put_nowait)
    return await ucxx.create_endpoint(ucxx.get_address(), listener.port), await accepted.get()


async def start_peer(body, *arguments):
    """A process that runs the body of a coroutine, with another seed for hash()."""
    lines = "".join(f"    {line.strip()}\n" for line in body.splitlines())
    program = f"import asyncio, sys, numpy, ucxx\nasync def main(arg):\n{lines}"
    return await asyncio.create_subprocess_exec(
        *[sys.executable, "-c", program + "asyncio.run(main(sys.argv[1]))", *map(str, arguments)],
        env={**os.environ, "PYTHONHASHSEED": "random"},
    )


async def endpoint_to_peer(body):
    accepted = asyncio.Queue()
    listener = ucxx.create_listener(accepted.put)
    connect = "ep = await ucxx.create_endpoint('127.0.0.1', int(arg))\n"
    peer = await start_peer(connect + body, listener.port)
    return await accepted.get(), peer


def test_it_has_every_exception():
    names = [name for name in vars(exceptions) if name.startswith("UCX")]
    assert len(names) == 35
    assert all(issubclass(getattr(exceptions, name), exceptions.UCXError) for name in names)
    assert ucxx.libucxx.UCXMsgTruncated is exceptions.UCXMessageTruncatedError


@pytest.mark.parametrize("nbytes", [0, 100, BIG])
@in_loop
async def test_each_kind_of_message(nbytes):
    ours, theirs = await both_ends()
    values, roomy = pattern(nbytes), np.zeros(nbytes + 1, np.uint8)
    results = await asyncio.gather(
        theirs.recv(roomy),
        theirs.recv_multi(tag=1),
        theirs.recv_obj(tag="obj"),
        theirs.recv_obj(tag="obj", allocator=lambda size: np.empty(size, np.uint8)),
        theirs.am_recv(),
        ours.am_send(values),
        ours.send_obj(values, tag="obj"),
        ours.send_obj(bytes(values), tag="obj"),
        ours.send_multi((values, b"tail"), tag=1),
        ours.send(values),
    )
    plain, (first, second), obj, array, active, *sent = results
    assert [plain, *sent] == [None] * 6
    assert (type(obj), obj, bytes(second)) == (bytearray, bytes(values), b"tail")
    for got in (roomy[:nbytes], first, array, active):
        assert_same(got, values)
    with pytest.raises(ValueError, match="list or a tuple"):
        await ours.send_multi(values)


class Colour(enum.Enum):
    RED = 1


@in_loop
async def test_tags_match_across_processes_and_outlast_their_sender():
    endpoint, peer = await endpoint_to_peer(
        """import enum
        Colour = enum.Enum("Colour", "RED")
        tags = [None, 0, "zero", 0.5, ("a", None, Colour.RED), ucxx.types.Tag(0)]
        for n, tag in enumerate(tags): await ep.send(bytes([n]), tag, force_tag=n == 5)"""
    )
    assert await peer.wait() == 0
    assert endpoint.closed
    tags = [None, 0.0, "zero", 0.5, ("a", None, Colour.RED), 0]
    for number, tag in reversed(list(enumerate(tags))):
        await endpoint.recv(got := bytearray(1), tag, force_tag=number == 5)
        assert got[0] == number
    with pytest.raises(exceptions.UCXConnectionResetError):
        await endpoint.recv(got)


@in_loop
async def test_large_active_messages_need_no_receive_up_to_a_bound():
    ours, theirs = await both_ends()
    messages = [pattern(nbytes, seed=nbytes) for nbytes in (MiB, 5, BIG, 65 * KiB)]
    for message in messages:
        await ours.am_send(message)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(ours.am_send(np.zeros(255 * MiB, np.uint8)), 0.2)
    await ours.close()
    for message in messages:
        assert_same(await theirs.am_recv(), message)


@in_loop
async def test_a_receive_overtakes_an_active_message_that_came_first():
    ours, theirs = await both_ends()
    for turns in range(6):
        sending = asyncio.ensure_future(ours.am_send(message := pattern(16 * MiB, turns)))
        for _ in range(turns):
            await asyncio.sleep(0.0005)
        assert_same(await theirs.am_recv(), message)
        await sending


@pytest.mark.parametrize("nbytes", [100, BIG])
@in_loop
async def test_a_short_buffer_raises_and_the_next_exchange_works(nbytes):
    ours, theirs = await both_ends()
    sending = asyncio.ensure_future(ours.send(pattern(nbytes)))
    with pytest.raises(exceptions.UCXMessageTruncatedError, match="Message truncated"):
        await theirs.recv(bytearray(nbytes - 1))
    await sending
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(theirs.recv(bytearray(nbytes)), 0.01)
    await ours.send(b"next")
    await theirs.recv(got := bytearray(4))
    assert got == b"next"


@in_loop
async def test_probing():
    ours, theirs = await both_ends()
    assert not theirs.tag_probe(3)
    sends = asyncio.gather(ours.send(pattern(BIG), 3), ours.send(b"second", 3))
    while not (seen := theirs.tag_probe(3)).matched:
        await asyncio.sleep(0)
    assert (seen.length, seen.sender_tag, seen.handle) == (BIG, Tag(3), None)
    with pytest.raises(ValueError, match="remove=True"):
        await theirs.recv_with_handle(bytearray(BIG), seen)
    removed = theirs.tag_probe(3, remove=True)
    await theirs.recv(second := bytearray(6), 3)
    await theirs.recv_with_handle(first := np.empty(BIG, np.uint8), removed)
    await sends
    assert second == b"second"
    assert_same(first, pattern(BIG))
    with pytest.raises(exceptions.UCXError, match="has been received"):
        await theirs.recv_with_handle(first, removed)


@in_loop
async def test_a_probed_message_that_is_too_long_does_not_hold_up_its_sender():
    ours, theirs = await both_ends()
    send = asyncio.ensure_future(ours.send(pattern(BIG), 3))
    while not (removed := theirs.tag_probe(3, remove=True)).matched:
        await asyncio.sleep(0)
    with pytest.raises(exceptions.UCXMessageTruncatedError):
        await theirs.recv_with_handle(bytearray(9), removed)
    with promptly():
        await send


@in_loop
async def test_a_handler_that_sends_128_mib_and_returns_always_delivers():
    message, buffer = np.ones(128 * MiB, np.uint8), np.empty(128 * MiB, np.uint8)

    async def handle(endpoint):
        await endpoint.send(message)
        await endpoint.send(b"last")

    listener = ucxx.create_listener(handle)
    for round in range(100):
        message[:: 64 * KiB] = message[-1] = round
        endpoint = await ucxx.create_endpoint("127.0.0.1", listener.port)
        await endpoint.recv(buffer)
        await endpoint.recv(last := bytearray(4))
        assert (set(buffer[:: 64 * KiB]), buffer[-1], last) == ({round}, round, b"last")
    assert_same(buffer, message)


@in_loop
async def test_closing_and_aborting():
    for close in (lambda end: end.close(), lambda end: asyncio.sleep(0, end.abort())):
        ends, calls = await both_ends(), []
        pending = [asyncio.ensure_future(end.recv(bytearray(1))) for end in ends]
        for index, end in enumerate(ends):
            end.set_close_callback(
                lambda *args, calls=calls, **named: calls.append((args, named)), (index,), {"a": 1}
            )
        await asyncio.sleep(0)
        await close(ends[0])
        for receive in pending:
            with pytest.raises(exceptions.UCXCanceledError):
                await receive
        assert [(end.closed, end.alive) for end in ends] == [(True, False)] * 2
        with pytest.raises(exceptions.UCXCloseError):
            await ends[0].send(b"")
        with pytest.raises(exceptions.UCXConnectionResetError):
            await ends[1].send(b"")
        while len(calls) < 2:
            await asyncio.sleep(0.001)
        for end in ends:
            await end.close()
        assert sorted(calls, key=str) == [((0,), {"a": 1}), ((1,), {"a": 1})]


@in_loop
async def test_close_after_n_recv():
    ours, theirs = await both_ends()
    for _ in range(3):
        await ours.send(b"")
    await theirs.recv(bytearray())
    with pytest.raises(exceptions.UCXError, match="cannot be less"):
        theirs.close_after_n_recv(0, count_from_ep_creation=True)
    theirs.close_after_n_recv(2)
    with pytest.raises(exceptions.UCXError, match="already been set"):
        theirs.close_after_n_recv(1)
    for closed in (False, True):
        await theirs.recv(bytearray())
        assert theirs.closed is closed


@in_loop
async def test_a_peer_killed_in_mid_message_resets_the_connection():
    endpoint, peer = await endpoint_to_peer("while True: await ep.send(numpy.ones(1 << 26, 'u1'))")
    await endpoint.recv(buffer := np.empty(1 << 26, np.uint8))
    asyncio.get_running_loop().call_later(0.005, peer.kill)
    with promptly(), pytest.raises(exceptions.UCXConnectionResetError) as caught:
        while True:
            await endpoint.recv(buffer)
    assert not isinstance(caught.value, exceptions.UCXCanceledError)
    await peer.wait()


@in_loop
async def test_ports():
    peer = await start_peer(
        """listener = ucxx.create_listener(lambda ep: asyncio.sleep(60), int(arg))
        await asyncio.sleep(60)""",
        13337,
    )
    while True:
        try:
            endpoint = await ucxx.create_endpoint("localhost", 13337)
            break
        except exceptions.UCXNotConnectedError:
            await asyncio.sleep(0.02)
    with pytest.raises(exceptions.UCXBusyError):
        ucxx.create_listener(print, 13337)
    peer.kill()
    await peer.wait()
    listener = ucxx.create_listener(print, 13337)
    assert (listener.ip, listener.port, listener.closed) == ("0.0.0.0", 13337, False)
    del listener, endpoint
    with promptly(), pytest.raises(exceptions.UCXNotConnectedError, match="13337"):
        await ucxx.create_endpoint("127.0.0.1", 13337)
    with socket.create_server(("127.0.0.1", 13337)), pytest.raises(TimeoutError):
        await ucxx.create_endpoint("127.0.0.1", 13337, connect_timeout=0.1)


def test_a_listener_made_before_its_loop_runs_counts_clients_and_logs_errors(caplog):
    async def handle(endpoint):
        await endpoint.recv(bytearray(1))
        raise KeyError("from the callback")

    async def main():
        endpoint = await ucxx.create_endpoint("127.0.0.1", listener.port)
        assert listener.active_clients == 1
        await endpoint.send(b"x")
        while listener.active_clients:
            await asyncio.sleep(0.001)

    with asyncio.Runner() as runner:
        runner.get_loop()
        listener = ucxx.create_listener(handle)
        runner.run(asyncio.wait_for(main(), 60))
    listener.close()
    assert "from the callback" in caplog.text


def test_a_client_counts_before_its_callback_starts_and_after_the_listener_closes():
    received = bytearray(1)

    async def send():
        endpoint = await ucxx.create_endpoint("127.0.0.1", listener.port)
        await endpoint.send(b"x")
        await endpoint.close()

    async def serve():
        while listener.active_clients:
            await asyncio.sleep(0.001)

    with asyncio.Runner() as server:
        server.get_loop()
        listener = ucxx.create_listener(lambda endpoint: endpoint.recv(received))
        asyncio.run(send())
        assert listener.active_clients == 1
        listener.close()
        assert listener.active_clients == 1
        server.run(asyncio.wait_for(serve(), 60))
    assert received == b"x"


@in_loop
async def test_a_worker_that_has_anothers_port_is_not_taken_for_it():
    packed = bytes(ucxx.get_worker_address())
    earlier = ucxx.get_ucx_address_from_buffer(packed[:-32] + b"0" * 32)
    with pytest.raises(exceptions.UCXUnreachableError, match="another has its port"):
        await ucxx.create_endpoint_from_worker_address(earlier)


@in_loop
async def test_worker_addresses():
    address = pickle.loads(pickle.dumps(ucxx.get_worker_address()))
    peer = await start_peer(
        """address = ucxx.get_ucx_address_from_buffer(bytes.fromhex(arg))
        ep = await ucxx.create_endpoint_from_worker_address(address)
        await ep.send(numpy.array(ucxx.get_worker_address().length), tag=0, force_tag=True)
        await ep.send(ucxx.get_worker_address(), tag=0, force_tag=True)
        await ep.recv(large := bytearray(1 << 20), tag=1, force_tag=True)
        await ep.send(large[-3:], tag=2, force_tag=True)""",
        bytes(address).hex(),
    )
    await ucxx.recv(length := np.empty(1, np.int64), tag=0)
    await ucxx.recv(packed := np.empty(length[0], np.uint8), tag=Tag(0))
    theirs = ucxx.get_ucx_address_from_buffer(packed)
    endpoint = await ucxx.create_endpoint_from_worker_address(theirs)
    with pytest.raises(exceptions.UCXUnsupportedError, match="force_tag"):
        await endpoint.send(b"lost")
    await endpoint.send(pattern(MiB), tag=1, force_tag=True)
    await endpoint.recv(tail := bytearray(3), tag=2, force_tag=True)
    assert (tail, await peer.wait()) == (bytes(pattern(MiB)[-3:]), 0)
    with pytest.raises(exceptions.UCXConnectionResetError):
        await endpoint.recv(tail, tag=2, force_tag=True)
    with pytest.raises(exceptions.UCXUnreachableError):
        await ucxx.create_endpoint_from_worker_address(theirs)
    with pytest.raises(exceptions.UCXInvalidAddrError):
        await ucxx.create_endpoint_from_worker_address(ucxx.get_ucx_address_from_buffer(b"junk"))


@in_loop
async def test_the_key_and_the_size_limit(monkeypatch):
    monkeypatch.setenv("TENSORFERRY_KEY", "secret")
    monkeypatch.setenv("TENSORFERRY_UCXX_MAX_MESSAGE_BYTES", str(MiB))
    (ours, theirs), (other, others) = await both_ends(), await both_ends()
    for call in (ours.send(bytes(MiB + 1)), theirs.recv_obj()):
        with pytest.raises(exceptions.UCXConnectionResetError, match="limit"):
            await call
    assert (await asyncio.gather(others.recv_obj(), other.send_obj(bytes(MiB))))[0] == bytes(MiB)

    monkeypatch.delenv("TENSORFERRY_KEY")
    listener = ucxx.create_listener(print)
    stranger = await start_peer(
        """try: await ucxx.create_endpoint('127.0.0.1', int(arg))
        except ucxx.exceptions.UCXRejectedError: sys.exit(7)""",
        listener.port,
    )
    assert await stranger.wait() == 7


@in_loop
async def test_init_and_reset(monkeypatch):
    monkeypatch.setenv("UCX_SEG_SIZE", "2M")
    with pytest.raises(ValueError, match="progress mode"):
        ucxx.init(progress_mode="eager")
    for wins, expected in (False, "1M"), (True, "2M"):
        ucxx.init({"SEG_SIZE": "1M"}, env_takes_precedence=wins, progress_mode="polling")
        assert ucxx.get_config()["SEG_SIZE"] == expected
        with pytest.raises(RuntimeError, match="already"):
            ucxx.init()
        ucxx.reset()

    ours, theirs = await both_ends()
    assert "tcp" in ucxx.get_active_transports()
    assert ours.ucp_worker == ucxx.get_ucp_worker() and ours.uid != theirs.uid
    assert ".".join(map(str, ucxx.get_ucx_version())) == ucxx.__ucx_version__
    with pytest.raises(exceptions.UCXError, match="not all Endpoints"):
        ucxx.reset()
    await ours.send(b"they live on")
    assert await theirs.recv_obj() == b"they live on"


def test_get_address(monkeypatch):
    assert ucxx.get_address() == ucxx.get_address("lo") == "127.0.0.1"
    monkeypatch.setenv("UCXPY_IFNAME", "absent0")
    with pytest.raises(OSError, match="absent0"):
        ucxx.get_address()


def test_the_testing_helpers_report_a_childs_traceback():

    spawning = multiprocessing.get_context("spawn")
    errors = spawning.Queue()
    child = spawning.Process(target=ucxx.testing.run_in_subprocess, args=(int, errors, "nine"))
    child.start()
    ucxx.testing.join_processes([child], 60)
    with pytest.raises(RuntimeError, match=r"(?s)exit code: 1.*nine"):
        ucxx.testing.terminate_process(child, error_queue=errors)


@pytest.mark.parametrize("wrap", [lambda array: array, memoryview, Array])
@in_loop
async def test_a_fortran_array_goes_in_the_order_of_its_memory(wrap):
    client, server = await both_ends()
    sent = np.asfortranarray(np.arange(24, dtype=np.int16).reshape(2, 3, 4))
    await client.send(wrap(sent))
    await server.recv(raw := bytearray(sent.nbytes))
    assert raw == sent.tobytes("F")
    await server.send(raw)
    await client.recv(wrap(back := np.zeros_like(sent)))
    assert np.array_equal(back, sent)

    await client.send_multi([wrap(sent)])
    await client.send_obj(wrap(sent))
    await client.am_send(wrap(sent))
    arrived = [*await server.recv_multi(), await server.recv_obj(), await server.am_recv()]
    assert list(map(bytes, arrived)) == [raw] * 3


def test_the_config_names_the_devices():
    assert ucxx.get_config()["NET_DEVICES"] == os.environ.get("UCX_NET_DEVICES", "all")


def test_the_utilities():
    sizes = ["7", "10 Mb", "1.5KiB", "1e3 kB", "MB", 5]
    assert list(map(utils.parse_bytes, sizes)) == [7, 10**7, 1536, 10**6, 10**6, 5]
    with pytest.raises(ValueError, match="5foo"):
        utils.parse_bytes("5 foo")
    assert (utils.format_bytes(1536), utils.format_time(0.0025)) == ("1.50 KiB", "2.500 ms")
    assert (utils.hmean(np.array([2, 6])), utils.hmean([])) == (3, 0)
    assert utils.nvtx_annotate("range")(lambda: 5)() == 5


def test_the_low_level_api_says_that_it_is_missing():
    with pytest.raises(AttributeError, match="not its low-level workers"):
        _ = ucxx._lib.libucxx.UCXContext
    with pytest.raises(exceptions.UCXUnsupportedError, match="not its low-level workers"):
        ucxx.libucxx.UCXWorker()
