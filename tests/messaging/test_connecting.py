"""Listening, connecting, the choice of transport, and what a listener costs."""

import asyncio
import gc
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import tensorferry as ferry
from tests.support import (
    BIG,
    BRIEF,
    SANITIZED,
    KiB,
    assert_same,
    cpu_share,
    eventually,
    pattern,
    promptly,
    usage,
)
from tests.support.channels import connected, connected_to
from tests.support.outside import confined
from tests.support.relay import split_address
from tests.support.resources import status_bytes

LOCAL = ["mapped", "cma", "ring"]


def test_the_fastest_transport_of_both_ends_is_chosen_and_explained(new_site):
    ours, theirs = connected(new_site(), new_site())
    assert (ours.transport, ours.passed_over, theirs.transport) == ("cma", {}, "cma")
    ours, theirs = connected(new_site(), new_site(transports=["ring", "tcp"]))
    assert (ours.transport, theirs.transport) == ("ring", "ring")
    assert "peer's transports" in ours.passed_over["cma"]
    assert "this engine's transports" in theirs.passed_over["cma"]
    ours, theirs = connected(new_site(), new_site(transports=["tcp"]))
    assert (ours.transport, list(ours.passed_over), list(theirs.passed_over)) == (
        "tcp",
        LOCAL,
        LOCAL,
    )


@pytest.mark.parametrize(("ours", "theirs"), [(["tcp"], LOCAL), (LOCAL, ["tcp"])])
def test_ends_with_no_transport_in_common_say_so(new_site, ours, theirs):
    with pytest.raises(ferry.UnavailableError, match=r"no transport.*peer's transports"):
        connected(new_site(transports=ours), new_site(transports=theirs))


@pytest.mark.parametrize("transports", [None, ["tcp"]])
def test_both_ends_need_the_same_key(new_site, transports):
    listener = new_site(key="open sesame").engine.listen_blocking()
    for key in (None, "wrong"):
        with pytest.raises(ferry.AccessDeniedError):
            new_site(key=key, transports=transports).engine.connect_blocking(listener.address)
    with pytest.raises(ferry.TransferTimeoutError):
        listener.accept(0)
    engine = new_site(key="open sesame", transports=transports).engine
    engine.connect_blocking(listener.address).send(b"in")
    assert listener.accept().recv(bytearray(2)) == 2


def test_a_port_is_refused_while_in_use_and_free_once_closed(engine):
    listener = engine.listen_blocking()
    with pytest.raises(ferry.UnavailableError, match="in use"):
        engine.listen_blocking(listener.address)
    ours, theirs = engine.connect_blocking(listener.address), listener.accept()
    listener.close()
    with promptly(), pytest.raises(ferry.PeerLostError, match="nothing listens"):
        engine.connect_blocking(listener.address)
    with pytest.raises(ferry.ClosedError):
        listener.accept()
    engine.listen_blocking(listener.address).close()
    ours.send(b"still open")
    assert theirs.recv(bytearray(10)) == 10


def test_a_port_that_is_no_listener_is_named(engine):
    with pytest.raises(ferry.PeerLostError, match="engine's own port"):
        engine.connect_blocking(engine.address)
    with socket.create_server(("127.0.0.1", 0)) as silent, promptly():
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(ferry.TransferTimeoutError, match=address):
            asyncio.run(engine.connect(address, timeout=BRIEF))


@pytest.mark.parametrize("host", ["localhost", "127.0.0.2", "[::1]"])
def test_listening_on_a_name_or_another_address(engine, host):
    async def main():
        try:
            listener = await engine.listen(lambda channel: channel.send(b"hello"), f"{host}:0")
        except ferry.UnavailableError:
            assert host == "[::1]"
            pytest.skip("needs IPv6")
        assert listener.address == f"{host}:{listener.port}"
        return await (await engine.connect(listener.address)).recv(bytearray(5))

    assert asyncio.run(main()) == 5


def test_a_peer_that_has_connected_is_served_though_the_listener_closes(engine):
    async def main():
        listener = await engine.listen(lambda channel: channel.send(b"hello"))
        channel = engine.connect_blocking(listener.address)
        listener.close()
        return await channel.start_recv(bytearray(5))

    assert asyncio.run(main()) == 5


def test_a_handler_that_raises_loses_its_channel_alone(engine):
    async def handle(channel):
        await channel.recv(word := bytearray(1))
        await channel.send(bytes([10 // word[0]]))

    async def main():
        reports = []
        asyncio.get_running_loop().set_exception_handler(lambda _, report: reports.append(report))
        listener = await engine.listen(handle)
        bad, good = await engine.connect(listener.address), await engine.connect(listener.address)
        await bad.send(b"\0")
        with pytest.raises(ferry.PeerClosedError):
            await bad.recv(bytearray(1))
        await good.send(b"\2")
        await good.recv(answer := bytearray(1))
        assert answer == b"\5"
        assert [type(report["exception"]) for report in reports] == [ZeroDivisionError]

    asyncio.run(main())


def test_dropping_an_engine_delivers_its_sends_and_closes_it(engine):
    listener = engine.listen_blocking()
    before = usage().threads
    channel = ferry.Engine().connect_blocking(listener.address)
    for seed in range(40):
        channel.send(pattern(64 * KiB, seed))
    del channel
    eventually(lambda: usage().threads == before)
    theirs = listener.accept()
    for seed in range(40):
        theirs.recv(buffer := np.empty(64 * KiB, np.uint8))
        assert_same(buffer, pattern(64 * KiB, seed))


def test_closing_an_engine_ends_its_listeners_and_channels(here, new_site):
    ours, theirs = connected(here, new_site())
    listener, receiving = here.engine.listen_blocking(), ours.start_recv(bytearray(1))
    here.engine.close()
    assert (ours.closed, listener.closed, theirs.closed) == (True, True, True)
    with pytest.raises(ferry.TransferCancelledError):
        receiving.wait()
    with pytest.raises(ferry.ClosedError):
        here.engine.listen_blocking()
    socket.create_server(split_address(listener.address)).close()


@pytest.mark.parametrize("transports", [None, ["tcp"]])
def test_a_frozen_peer_delays_closing_only_while_it_lacks_completed_sends(
    new_site, spawn, transports
):
    here, peer = new_site(transports=transports, timeout=1), spawn()
    idle = connected_to(here, peer)
    peer.call(lambda site: setattr(site, "first", site.channel))
    owing = connected_to(here, peer)
    with peer.frozen():
        idle.send(b"small")
        pending = idle.start_send(pattern(BIG))
        idle.close()
        assert pending.done()
        for _ in range(60):
            owing.send(pattern(64 * KiB))
        with pytest.raises(ferry.TransferTimeoutError, match="completed sends did not reach"):
            owing.close()
    assert peer.call(lambda site: site.first.recv(bytearray(5))) == 5


@pytest.mark.parametrize("transports", [None, ["tcp"]])
@pytest.mark.slow
def test_a_thousand_idle_connections_take_no_thread_and_little_memory(new_site, spawn, transports):
    def resident():
        return status_bytes("RssAnon") + status_bytes("RssShmem")

    def listen(site):
        site.listener, site.channels = site.engine.listen_blocking(), []
        return site.listener.address

    def serve(site, count, rounds):
        for _ in range(count):
            site.channels.append(channel := site.listener.accept())
            for _ in range(rounds):
                channel.exchange(pattern(60 * KiB), np.empty(60 * KiB, np.uint8))
            channel.start_recv(bytearray(1), "idle")

    server, engine = spawn(fresh=True), new_site(transports=transports).engine
    address, ours = server.call(listen), []

    def connect(count, rounds):
        """Returns a function that gives the memory added for each."""
        before = server.call(lambda site: resident())
        server.begin(serve, count, rounds)
        for _ in range(count):
            ours.append(engine.connect_blocking(address))
            for _ in range(rounds):
                ours[-1].exchange(pattern(60 * KiB), np.empty(60 * KiB, np.uint8))
        server.result()
        return lambda: (server.call(lambda site: resident()) - before) / count

    connect(1, 1)
    threads = server.call(lambda site: usage().threads)
    # The first ones have filled their rings and buffers before they fall idle.
    for count, rounds in (30, 10), (970, 1):
        added = connect(count, rounds)
        eventually(lambda added=added: SANITIZED or added() < 256 * KiB)
    assert server.call(lambda site: usage().threads) == threads

    assert server.call(lambda site: cpu_share(lambda: time.sleep(0.5))) < 0.1


def test_a_receive_outwaits_a_stopped_peer(new_site, spawn):
    peer = spawn()
    channel = connected_to(new_site(transports=["tcp"], timeout=BRIEF), peer)
    with peer.frozen():
        receiving = channel.start_recv(bytearray(4))
        time.sleep(3 * BRIEF)
    peer.call(lambda site: site.channel.send(b"late"))
    assert receiving.wait() == 4


def test_a_receive_times_out_when_the_peers_host_vanishes():
    program = """
import subprocess, tensorferry as ferry
engine = ferry.Engine(transports=["tcp"], timeout=0.5)
listener = engine.listen_blocking()
ours, theirs = engine.connect_blocking(listener.address), listener.accept()
subprocess.run("ip link set lo down".split(), check=True)
ours.recv(bytearray(1))
"""
    # It has a network namespace of its own.
    command = [*confined(), sys.executable, "-c", program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert "TransferTimeoutError: receive from" in done.stderr


def test_reconnecting_leaves_nothing_behind(spawn):
    def churn(site, rounds):
        for round in range(rounds):
            ours, theirs = connected(site, site)
            ours.send(bytes(5000))
            ours.start_send(site.source, 1)
            theirs.start_recv(np.empty(len(site.source), np.uint8), round % 2)
            if round % 3:
                theirs.close()
        del ours, theirs
        gc.collect()

    def measure(site):
        site.source = site.engine.empty(200 * KiB, "uint8")
        churn(site, 50)
        before = usage()
        churn(site, 300)
        eventually(lambda: usage().descriptors <= before.descriptors)
        eventually(lambda: usage().shared_mappings <= before.shared_mappings)
        return usage().private_bytes - before.private_bytes

    assert spawn(fresh=True).call(measure) < 4096 * KiB or SANITIZED
