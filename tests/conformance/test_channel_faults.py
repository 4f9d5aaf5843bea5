"""Channels that are cancelled, closed, or lose their peer."""

import os
import random
import time

import pytest

import tensorferry as ferry
from tests.support import (
    BIG,
    BRIEF,
    HUGE,
    MARK,
    PROMPT,
    SMALL,
    KiB,
    MiB,
    assert_marked,
    eventually,
    pattern,
    promptly,
    settle,
)
from tests.support.channels import connected, connected_to


@pytest.fixture
def ends(here, new_site):
    return connected(here, new_site())


def pause_at_random(limit):
    until = time.perf_counter() + random.uniform(0, limit)
    while time.perf_counter() < until:
        os.sched_yield()


def test_a_receive_that_times_out_or_is_cancelled_consumes_nothing(here, ends):
    unused = here.blank(SMALL)
    with pytest.raises(ferry.TransferTimeoutError, match="no message came"):
        ends[1].recv(unused, timeout=0)
    assert ends[1].start_recv(unused).cancel()
    ends[0].send(here.filled(SMALL))
    ends[1].recv(buffer := here.blank(SMALL))
    here.expect(buffer, pattern(SMALL))
    assert_marked(here.load(unused))


def test_a_receive_cancelled_in_mid_message_leaves_it_whole_and_its_buffer_alone(here, ends):
    sending = ends[0].start_send(here.filled(HUGE))
    eventually(ends[1].probe)
    abandoned = here.blank(HUGE)
    for _ in range(8):
        receiving = ends[1].start_recv(abandoned)
        pause_at_random(0.001)
        if not receiving.cancel():
            sending = ends[0].start_send(here.filled(HUGE))
    here.store(abandoned, MARK)
    ends[1].recv(buffer := here.blank(HUGE))
    here.expect(buffer, pattern(HUGE))
    assert sending.wait() == HUGE
    assert_marked(here.load(abandoned))


@pytest.mark.parametrize("nbytes", [MiB, BIG])
def test_a_cancelled_send_arrives_whole_or_not_at_all(here, ends, nbytes):
    source, buffer, values = here.blank(nbytes), here.blank(nbytes), pattern(nbytes)
    for _ in range(25):
        here.store(source, values)
        here.store(buffer, MARK)
        receiving = ends[1].start_recv(buffer)
        sending = ends[0].start_send(source)
        pause_at_random(nbytes / 3e9)
        cancelled = sending.cancel()
        here.store(source, MARK)
        ends[0].send(b"end")
        if receiving.wait(PROMPT) == nbytes:
            here.expect(buffer, values)
            assert ends[1].recv(buffer) == 3
        else:
            assert cancelled
            assert_marked(here.load(buffer)[3:])


def test_a_send_cancelled_before_a_frozen_peer_never_delivers_later_bytes(here, owner):
    def post(site):
        site.receiving = site.channel.start_recv(site.blank(BIG))

    channel = connected_to(here, owner)
    owner.call(post)
    source = here.filled(BIG)
    with owner.frozen(), promptly():
        assert channel.start_send(source).cancel()
        here.store(source, MARK)
        channel.send(b"next")
    assert owner.call(lambda site: site.receiving.wait(PROMPT)) == 4


@pytest.mark.needs(on_host=True)
def test_closing_delivers_every_completed_send_and_they_outlast_it(here, ends):
    for seed in range(50):
        ends[0].send(here.filled(60 * KiB, seed))
    ends[1].send(b"never read")
    ends[0].close()
    eventually(lambda: ends[1].closed)
    for seed in range(50):
        ends[1].recv(buffer := here.blank(60 * KiB))
        here.expect(buffer, pattern(60 * KiB, seed))
    for verb in (ends[1].recv, ends[1].send):
        with pytest.raises(ferry.PeerClosedError, match=ends[1].peer):
            verb(buffer)


@pytest.mark.needs(on_host=True)
def test_exiting_delivers_every_completed_send(here, spawn):
    def send(site):
        for seed in range(50):
            site.channel.send(site.filled(60 * KiB, seed))

    sender = spawn()
    channel = connected_to(here, sender)
    sender.call(send)
    assert sender.exit() == 0
    for seed in range(50):
        channel.recv(buffer := here.blank(60 * KiB))
        here.expect(buffer, pattern(60 * KiB, seed))


def test_closing_cancels_what_is_pending_at_both_ends(here, ends):
    ours = ends[0].start_send(here.filled(BIG), 1), ends[0].start_recv(here.blank(BIG), 2)
    theirs = ends[1].start_send(here.filled(BIG), 3), ends[1].start_recv(here.blank(BIG), 4)
    with promptly():
        ends[0].close()
        for posts, error in (ours, ferry.TransferCancelledError), (theirs, ferry.PeerClosedError):
            for post in posts:
                with pytest.raises(error):
                    post.wait()
    with pytest.raises(ferry.ClosedError):
        ends[0].send(b"")


@pytest.mark.needs(on_host=True)
def test_a_killed_peer_fails_all_that_is_pending_and_leaves_what_had_arrived(here, spawn):
    def send(site):
        site.channel.start_send(site.filled(BIG), "mixed")
        site.channel.send(b"behind", "mixed")
        site.channel.send(b"", "ready")

    peer = spawn()
    channel = connected_to(here, peer)
    peer.call(send)
    channel.recv(bytearray(), "ready")
    posts = channel.start_send(here.filled(BIG)), channel.start_recv(here.blank(BIG))
    peer.kill()
    with promptly():
        # The receive that was meant for the lost message must not get the one behind it.
        for attempt in (
            posts[0].wait,
            posts[1].wait,
            lambda: channel.recv(here.blank(BIG), "mixed"),
        ):
            with pytest.raises(ferry.PeerLostError) as caught:
                attempt()
            assert not isinstance(caught.value, ferry.PeerClosedError)
    assert channel.recv(here.blank(BIG), "mixed") == 6


def test_a_peer_killed_in_mid_message_raises(here, spawn):
    def stream(site):
        source = site.filled(HUGE)
        while True:
            site.channel.send(source)

    peer = spawn()
    channel = connected_to(here, peer)
    peer.begin(stream)
    channel.recv(buffer := here.blank(HUGE))
    receives = [channel.start_recv(buffer) for _ in range(500)]
    peer.kill()
    with promptly(), pytest.raises(ferry.PeerLostError):
        for receive in receives:
            receive.wait()


@pytest.mark.needs(on_host=True)
def test_a_frozen_peer_times_out_a_send_and_a_slow_one_does_not(new_site, spawn):
    here, peer, other = new_site(timeout=2 * BRIEF), spawn(), new_site()
    channel, (ours, theirs) = connected_to(here, peer), connected(here, other)
    patient = ours.start_send(here.filled(BIG), 1), ours.start_recv(here.blank(SMALL), 2)
    with peer.frozen(), promptly(), pytest.raises(ferry.TransferTimeoutError, match="frozen"):
        channel.send(here.filled(BIG))
    settle()
    theirs.exchange(b"late", other.blank(BIG), 1)
    theirs.send(b"late", 2)
    assert [post.wait() for post in patient] == [BIG, 4]
    channel.send(b"again")
    assert peer.call(lambda site: site.channel.recv(site.blank(BIG))) == 5


@pytest.mark.needs(serves_any_address=True)
@pytest.mark.parametrize("nbytes", [SMALL, MiB])
def test_an_unmapped_address_fails_its_own_side_alone(here, ends, nbytes):
    nowhere = ferry.Buffer(4096, nbytes)
    receiving = ends[1].start_recv(buffer := here.blank(nbytes))
    with pytest.raises(ferry.OutOfRangeError, match="not mapped"):
        ends[0].send(nowhere)
    receiving.cancel()
    sending = ends[0].start_send(here.filled(nbytes))
    with pytest.raises(ferry.OutOfRangeError, match="not mapped"):
        ends[1].recv(nowhere)
    ends[1].recv(buffer)
    here.expect(buffer, pattern(nbytes))
    sending.wait()


@pytest.mark.needs(on_host=True)
def test_a_message_past_the_limit_ends_that_channel_alone(here, new_site):
    with new_site().engine.listen_blocking(max_message_bytes=MiB) as listener:
        bad, bad_end = here.engine.connect_blocking(listener.address), listener.accept()
        good, good_end = here.engine.connect_blocking(listener.address), listener.accept()
    bad.send(b"before")
    with pytest.raises(ferry.PeerLostError, match=f"{MiB + 1} bytes is past .* {MiB}"):
        bad.send(here.filled(MiB + 1))
    assert bad_end.recv(here.blank(MiB)) == 6
    with pytest.raises(ferry.PeerLostError, match="past the receiver's limit"):
        bad_end.recv(here.blank(2 * MiB))
    sending = good.start_send(here.filled(MiB))
    assert good_end.recv(here.blank(MiB)) == sending.wait() == MiB
