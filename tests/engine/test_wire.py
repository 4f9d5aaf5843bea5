"""What travels over tcp, and what happens when the bytes or the network are not as they should be.

A relay between the test's own two engines records, delays and cuts their connections.
"""

import contextlib
import pickle
import socket
import threading
import time

import numpy as np
import pytest

import tensorferry as ferry
from tests.fuzz.frames import NOTIFY, READ, WRITE, fragment, request, words
from tests.fuzz.owner import connected, drain
from tests.support import (
    BIG,
    BRIEF,
    CASES,
    MARK,
    PROMPT,
    SMALL,
    MiB,
    assert_marked,
    eventually,
    handshake,
    listening_ports,
    pattern,
    promptly,
    settle,
    usage,
)
from tests.support.relay import Relay, split_address


@pytest.fixture
def case():
    return next(case for case in CASES if case.name == "tcp")


@pytest.fixture
def relay():
    with contextlib.closing(Relay()) as relay:
        yield relay


@pytest.fixture
def behind_relay(spawn, relay):
    def behind_relay(**options):
        owner = spawn(advertise=relay.address, **options)
        relay.target = ("127.0.0.1", *owner.call(lambda site: listening_ports()))
        return owner

    return behind_relay


def send_and_drain(address, data, finish=True):
    """Send `data` on a new connection and return all that comes back until the other end closes."""
    reply = bytearray()
    with (
        socket.create_connection(address, PROMPT) as stranger,
        contextlib.suppress(ConnectionError),
    ):
        stranger.sendall(data)
        if finish:
            with contextlib.suppress(OSError):
                stranger.shutdown(socket.SHUT_WR)
        while chunk := stranger.recv(1 << 16):
            reply += chunk
    return bytes(reply)


STRANGERS = {
    "http": b"GET / HTTP/1.1\r\nHost: localhost\r\n" + b"Accept: */*\r\n" * 40 + b"\r\n",
    "zeros": bytes(4096),
    "ones": b"\xff" * 4096,
    "noise": pattern(MiB).tobytes(),
    "pickle": pickle.dumps(list(range(500))),
}


@pytest.mark.parametrize("name", STRANGERS)
def test_a_strangers_bytes_end_that_connection_alone(here, owner, name):
    remote = here.engine.open(owner.serve())
    reply = send_and_drain(split_address(owner.address), STRANGERS[name], finish=False)
    assert len(reply) < SMALL
    owner.expect_pattern()
    here.check_round_trip(remote)


def test_silent_strangers_keep_nobody_out_and_leave_nothing(here, owner):
    ticket = owner.serve(BIG)
    before = owner.call(lambda site: usage())
    with contextlib.ExitStack() as strangers:
        for _ in range(100):
            strangers.enter_context(socket.create_connection(split_address(owner.address)))
        with promptly():
            here.check_round_trip(here.engine.open(ticket))
    here.engine.close()
    eventually(lambda: owner.call(lambda site: usage()).descriptors == before.descriptors)


@pytest.mark.slow
def test_an_unfinished_handshake_is_dropped(owner):
    with socket.create_connection(split_address(owner.address), timeout=20) as stranger:
        started = time.monotonic()
        while stranger.recv(4096):
            pass
    assert time.monotonic() - started > 5


def record_a_conversation(here, relay, ticket):
    remote = here.engine.open(ticket)
    remote.write(here.filled(100, seed=1), 50, notify=b"note")
    remote.read_blocks(here.blank(100), [0, 50], [700, 10], 50)
    remote.write_blocks(here.filled(100, seed=2), [0, 50], [700, 10], 50)
    return bytes(relay.links[0].from_client)


def say_with(ticket, change=lambda said: said):
    """Sends a client's writes and reads by hand, without the checks that our client makes."""
    with connected(split_address(ticket.address)) as client:
        keys = handshake.greet(client, ticket=ticket)
        region = ticket._credential[:8] + keys.token(ticket._secret)
        note = keys.seal(ticket._secret, handshake.REQUEST_BODY, b"note")
        said = b"".join(
            [
                request(WRITE, region, 100, words(50, 100)) + fragment(pattern(100).tobytes()),
                request(NOTIFY, region, 0, note),
                request(READ, region, 100, words(700, 50, 10, 50)),
                request(WRITE, region, 20, words(700, 10, 15, 10)) + fragment(bytes(20)),
            ]
        )
        drain(client, change(said))
    return said


def test_a_cut_off_or_damaged_conversation_stays_inside_its_region(here, owner):
    def serve_between_guards(site):
        site.served = site.blank(3 * SMALL)
        return site.engine.register(site.served[SMALL:-SMALL], writable=True).ticket

    def changes(at):
        yield lambda said: said[:at]
        yield lambda said: said[:at] + bytes([said[at] ^ 0x01]) + said[at + 1 :]
        yield lambda said: said[:at] + bytes([said[at] ^ 0xFF]) + said[at + 1 :]

    ticket = owner.call(serve_between_guards)
    for at in range(len(say_with(ticket))):
        for change in changes(at):
            say_with(ticket, change)
    assert_marked(owner.contents().reshape(3, SMALL)[::2])
    here.check_round_trip(here.engine.open(ticket))


@pytest.mark.parametrize("target", ["writable", "read_only", "too_small"])
def test_the_owner_checks_permission_and_range_itself(owner, target):
    def serve_target(site):
        site.served = site.blank(SMALL)
        part = site.served[:20] if target == "too_small" else site.served
        return site.engine.register(part, writable=target != "read_only").ticket

    say_with(owner.call(serve_target))
    # The writable target shows that the writes do arrive.
    assert (owner.contents() != MARK).any() == (target == "writable")


def test_a_peer_with_another_wire_version_is_named_as_such(here, new_site, relay, behind_relay):
    ticket = behind_relay().serve()
    here.engine.open(ticket)
    greeting = bytes(relay.links[0].from_server)
    future = greeting[:4] + (999).to_bytes(4, "little")
    with answering(future) as relay.target, pytest.raises(ferry.UnavailableError, match="999"):
        new_site().engine.open(ticket)


def test_the_key_is_never_sent_and_a_recording_does_not_stand_in_for_it(
    new_site, relay, behind_relay
):
    key = b"a key that nobody could miss"
    owner = behind_relay(key=key)
    said = record_a_conversation(new_site(key=key), relay, owner.serve())
    assert key not in said + relay.links[0].from_server

    owner.call(lambda site: site.store(site.served, pattern(SMALL)))
    reply = send_and_drain(relay.target, said)
    assert pattern(SMALL)[700:750].tobytes() not in reply
    owner.expect_pattern()


@contextlib.contextmanager
def answering(reply):
    """The address of a server that sends `reply` to its first client and then says nothing."""

    def serve():
        with contextlib.suppress(OSError), listener.accept()[0] as client:
            client.sendall(reply)
            done.wait()

    done = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield listener.getsockname()
        finally:
            done.set()
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()


@pytest.mark.parametrize("name", ["http", "ones", "noise"])
def test_another_service_on_the_owners_port_is_an_error(here, relay, behind_relay, name):
    ticket = behind_relay().serve()
    with answering(STRANGERS[name]) as relay.target, promptly(), pytest.raises(ferry.FerryError):
        here.engine.open(ticket)


def test_a_silent_service_on_the_owners_port_times_out(here, relay, behind_relay):
    ticket = behind_relay().serve()
    with answering(b"") as relay.target, promptly(), pytest.raises(ferry.TransferTimeoutError):
        here.engine.open(ticket, timeout=BRIEF)


def test_a_recording_of_the_owner_does_not_stand_in_for_its_key(new_site, relay, behind_relay):
    ticket = behind_relay(key="key").serve()
    record_a_conversation(new_site(key="key"), relay, ticket)
    recording = bytes(relay.links[0].from_server)
    with answering(recording) as relay.target, pytest.raises(ferry.AccessDeniedError):
        new_site(key="key").engine.open(ticket)


@pytest.mark.parametrize("nbytes", [SMALL, BIG])
def test_a_broken_connection_fails_its_transfers_and_is_replaced(here, relay, behind_relay, nbytes):
    remote = here.engine.open(behind_relay().serve(nbytes))
    here.check_round_trip(remote)
    relay.hold()
    transfers = [remote.start_read(here.blank(nbytes)), remote.start_write(here.blank(nbytes))]
    relay.cut()
    for transfer in transfers:
        with promptly(), pytest.raises(ferry.PeerLostError):
            transfer.wait()
    here.check_round_trip(remote)


@pytest.mark.parametrize("nbytes", [SMALL, BIG])
@pytest.mark.parametrize("failure", ["timeout", "reset"])
def test_a_failed_write_delayed_in_the_network_never_overtakes_a_later_one(
    here, relay, behind_relay, failure, nbytes
):
    owner = behind_relay()
    remote = here.engine.open(owner.serve(nbytes))
    here.check_round_trip(remote)
    relay.hold()
    failed = remote.start_write(here.blank(nbytes), timeout=BRIEF)
    if failure == "reset":
        # The writer sees its connection end, while the owner's half stays up with bytes to come.
        settle()
        for link in relay.links:
            with contextlib.suppress(OSError):
                link.sockets[0].shutdown(socket.SHUT_WR)
    with pytest.raises((ferry.TransferTimeoutError, ferry.PeerLostError)):
        failed.wait()

    later = remote.start_write(here.filled(nbytes, seed=1))
    # It may go round the held bytes on a new connection, or queue behind them.
    with contextlib.suppress(ferry.TransferTimeoutError):
        later.wait(timeout=2 * BRIEF)
    relay.release()
    later.wait()
    settle()
    owner.expect_pattern(seed=1)


@pytest.mark.parametrize("nbytes", [3 * MiB, 6 * MiB])
@pytest.mark.parametrize("verb", ["read", "write"])
def test_a_timeout_limits_time_without_progress_and_not_the_whole(
    here, relay, behind_relay, verb, nbytes
):
    owner = behind_relay()
    remote, buffer = here.engine.open(owner.serve(nbytes)), here.filled(nbytes, seed=1)
    relay.delay = 0.03
    started = time.monotonic()
    getattr(remote, verb)(buffer, timeout=1)
    assert time.monotonic() - started > 1
    here.expect(buffer, owner.contents())


@pytest.mark.parametrize("nbytes", [SMALL, BIG])
def test_a_write_that_the_network_delays_past_its_timeout_never_lands(
    here, relay, behind_relay, nbytes
):
    owner = behind_relay()
    remote = here.engine.open(owner.serve(nbytes))
    remote.write(here.filled(nbytes))
    relay.hold()
    with pytest.raises(ferry.TransferTimeoutError):
        remote.write(here.filled(nbytes, seed=1), timeout=BRIEF)
    relay.release()
    remote.write(b"")
    owner.expect_pattern()


def test_a_flush_does_not_take_a_broken_connection_for_an_answer(here, relay, behind_relay):
    owner, source = behind_relay(), here.filled(1000, seed=1)
    ticket = owner.serve(1000)
    space = here.engine.attach(owner.call(lambda site: site.engine.ticket))
    space.set_regions([(0, 1000, ticket)])
    block = source.ctypes.data, 0, 1000
    space.write(*block)
    source[:] = MARK
    relay.hold()
    (write := space.start_write(*block)).cancel()
    flush = space.start_flush(write)
    settle()
    for link in list(relay.links):
        link.sockets[0].shutdown(socket.SHUT_WR)
    flush.wait()
    relay.release()
    settle()
    owner.expect_pattern(seed=1)


def test_writes_that_outlast_their_timeout_on_a_slow_link_land_in_order(here, relay, behind_relay):
    owner, count, size = behind_relay(), 48, 64 << 10
    remote, expected = here.engine.open(owner.serve(MiB)), pattern(MiB).copy()
    relay.delay = 0.03
    writes = [
        remote.start_write(here.filled(size, seed), 1000 * seed, timeout=1 if seed % 2 else 30)
        for seed in range(count)
    ]
    for seed, write in enumerate(writes):
        write.wait()
        expected[1000 * seed :][:size] = pattern(size, seed)
    assert len(relay.links[-1].from_client) > (count + 1) * size  # Some were sent again.
    assert np.array_equal(owner.contents(), expected)


def test_a_batch_costs_tens_of_bytes_a_block_and_neighbours_cost_nothing(here, relay, behind_relay):
    def request_bytes(offsets):
        before = sum(len(link.from_client) for link in relay.links)
        remote.read_blocks(dst, np.arange(15_000) * 64, offsets, 64)
        return sum(len(link.from_client) for link in relay.links) - before

    remote, dst = here.engine.open(behind_relay().serve(MiB)), here.blank(MiB)
    assert request_bytes(np.random.default_rng(0).permutation(15_000) * 64) < 15_000 * 40
    assert request_bytes(np.arange(15_000) * 64) < 1000
