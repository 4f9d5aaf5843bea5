"""A peer that is written from docs/internals/protocol.md, and then breaks it."""

import contextlib
import json
import socket
import struct

import pytest

import tensorferry as ferry
from tensorferry._engine import key_file
from tests.fuzz.frames import fragment
from tests.support import BRIEF, PROMPT, KiB, MiB, handshake, pattern, promptly
from tests.support.relay import Relay, split_address

OPEN, GOODBYE, _, _, EAGER, OFFER, WITHDRAW, CHUNK, CREDIT, FETCH, _, _, DONE = range(13)
FRAME = struct.Struct("<BBBBIQQQ")
NO_RUNS = bytes(8)


def frame(kind, body=b"", *, form=0, id=0, tag=0, size=0):
    return FRAME.pack(kind, 0, 0, form, len(body), id, tag, size) + body


@pytest.fixture
def listener(engine):
    return engine.listen_blocking()


@pytest.fixture
def raw(listener):
    """A socket that has opened a channel, a function that reads a frame, and the other end."""
    with socket.create_connection(split_address(listener.address), PROMPT) as peer:
        replies = peer.makefile("rb")
        handshake.greet(peer, key=key_file.read(), purpose=1)
        peer.sendall(frame(OPEN))
        replies.read(FRAME.size)
        yield peer, lambda: FRAME.unpack(replies.read(FRAME.size)), listener.accept(PROMPT)
        replies.close()


def assert_still_serves(engine, listener):
    engine.connect_blocking(listener.address).send(b"ok")
    assert listener.accept(PROMPT).recv(bytearray(2)) == 2


def test_the_documented_frames_carry_messages(raw):
    peer, read_frame, channel = raw
    peer.sendall(frame(EAGER, tag=7, size=5) + b"hello" + frame(OFFER, NO_RUNS, id=1, size=4))
    channel.recv(small := bytearray(5), 7)
    receiving = channel.start_recv(large := bytearray(4))
    kind, *_, offer, fetch, _ = read_frame()
    assert (kind, offer) == (FETCH, 1)
    peer.sendall(frame(CHUNK, id=1, tag=fetch, size=4) + fragment(b"wide"))
    assert (receiving.wait(), small, large, read_frame()[0]) == (4, b"hello", b"wide", DONE)
    peer.sendall(frame(GOODBYE))
    with pytest.raises(ferry.PeerClosedError):
        channel.recv(small)


BROKEN = {
    "an unknown kind": frame(99),
    "a second opening": frame(OPEN),
    "a huge body": FRAME.pack(OFFER, 0, 0, 0, 2**32 - 1, 1, 0, 0),
    "a large eager message": frame(EAGER, size=64 * KiB + 1),
    "an eager size that wraps": frame(EAGER, size=2**64 - 100),
    "more than the window": (frame(EAGER, tag=9, size=64 * KiB) + bytes(64 * KiB)) * 65,
    "endless empty messages": frame(EAGER, tag=9) * 17_000,
    "endless offers": b"".join(frame(OFFER, NO_RUNS, id=n + 1, tag=9) for n in range(66_000)),
    "one offer twice": frame(OFFER, NO_RUNS, id=1, tag=9) * 2,
    "a description that is not there": frame(OFFER, struct.pack("<Q", 2**60), id=1),
    "a message past the limit": frame(OFFER, NO_RUNS, id=1, size=2**63),
    "credit that was never used": frame(CREDIT, size=1),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_frame_ends_that_channel_alone(engine, listener, raw, name):
    peer, _, channel = raw
    with contextlib.suppress(ConnectionError):
        peer.sendall(BROKEN[name])
    with pytest.raises(ferry.PeerLostError, match=r"protocol|limit"):
        channel.recv(bytearray(1), timeout=PROMPT)
    assert_still_serves(engine, listener)


@pytest.mark.parametrize("stated", [4, 5])
def test_a_fetch_that_is_too_long_fails_and_stays_in_its_buffer(raw, stated):
    peer, read_frame, channel = raw
    memory = bytearray(8)
    receiving = channel.start_recv(memory)
    peer.sendall(frame(OFFER, NO_RUNS, id=1, size=4))
    peer.sendall(frame(CHUNK, id=1, tag=read_frame()[6], size=stated) + fragment(b"xxxxx"))
    with pytest.raises(ferry.PeerLostError, match=r"more than it had offered|fragment is longer"):
        receiving.wait()
    assert memory[4:] == bytes(4)


def test_a_receive_that_a_lost_message_has_touched_refuses_a_shorter_one(raw):
    peer, read_frame, channel = raw
    receiving = channel.start_recv(bytearray(8))
    peer.sendall(frame(OFFER, NO_RUNS, id=1, size=8))
    peer.sendall(frame(CHUNK, id=1, tag=read_frame()[6], size=8) + fragment(b"xxxxx"))
    peer.sendall(fragment(b"") + frame(WITHDRAW, id=1) + frame(EAGER, size=3) + b"end")
    with pytest.raises(ferry.TransferCancelledError, match="receive again"):
        receiving.wait()
    assert (channel.recv(memory := bytearray(8)), memory) == (3, b"end" + bytes(5))


def contents_of_a_huge_tree():
    tensor = {"specs": [[[2**40], "uint8", 1, False, "cpu"]], "shardings": [[[0, [0], [2**40]]]]}
    return {**tensor, "ranks": 1, "parts": [[0, 0]], "nodes": [[[], "tensor", 0]], "values": []}


@pytest.mark.parametrize(
    ("form", "fields"),
    [
        (1, {"groups": [[1, 2**40]]}),
        (1, {"groups": [[2**40, 0], [1, 1]]}),
        (1, {"groups": [[1, -1], [1, 2]]}),
        (1, []),
        (2, contents_of_a_huge_tree()),
        (2, {}),
    ],
)
def test_a_false_description_allocates_nothing(raw, form, fields):
    peer, _, channel = raw
    peer.sendall(frame(EAGER, json.dumps(fields).encode(), form=form, size=1) + b"x")
    with pytest.raises(ferry.PeerLostError, match="makes no sense"):
        channel.recv_many() if form == 1 else channel.recv_tree()


@pytest.mark.parametrize(
    "words", [b"GET / HTTP/1.1\r\n\r\n", handshake.PREAMBLE + bytes(MiB), b"TF"], ids=len
)
def test_a_strangers_bytes_reach_no_handler(engine, listener, words):
    with socket.create_connection(split_address(listener.address), PROMPT) as stranger:
        with contextlib.suppress(ConnectionError):
            stranger.sendall(words)
        assert_still_serves(engine, listener)
    with pytest.raises(ferry.TransferTimeoutError):
        listener.accept(0)


def test_a_slow_link_is_no_timeout_and_a_stalled_one_is(new_site):
    here, there = (new_site(transports=["tcp"], timeout=3 * BRIEF) for _ in range(2))
    with there.engine.listen_blocking() as listener, contextlib.closing(Relay()) as relay:
        relay.target, relay.delay = split_address(listener.address), 0.01
        ours, theirs = here.engine.connect_blocking(relay.address), listener.accept()
        message = pattern(8 * MiB)
        receiving = theirs.start_recv(bytearray(len(message)), timeout=3 * BRIEF)
        ours.send(message, timeout=3 * BRIEF)
        assert receiving.wait() == len(message)

        posts = theirs.start_recv(buffer := bytearray(len(message))), ours.start_send(message)
        while not any(buffer[:100]):
            assert not posts[0].done()
        relay.hold()
        for post in posts:
            with promptly(), pytest.raises(ferry.TransferTimeoutError, match="unreachable"):
                post.wait()
