"""A channel's further connections, seen through a relay."""

import contextlib

import numpy as np
import pytest

import tensorferry as ferry
from tests.support import (
    PATIENCE,
    MiB,
    assert_marked,
    assert_same,
    eventually,
    marked,
    pattern,
    settle,
)
from tests.support.channels import connected
from tests.support.relay import Relay, split_address

SIZE = 16 * MiB + 5


def carry(sender, receiver, seed=0):
    receiving = receiver.start_recv(memory := marked(SIZE + 9))
    sender.send(pattern(SIZE, seed))
    assert receiving.wait(PATIENCE) == SIZE
    assert_same(memory[:SIZE], pattern(SIZE, seed))
    assert_marked(memory[SIZE:])


@pytest.fixture
def striped(new_site):
    """Both ends of a channel, and the relay's links: its own first, and then the further ones."""
    here, there = (new_site(transports=["tcp"]) for _ in range(2))
    with there.engine.listen_blocking() as listener, contextlib.closing(Relay()) as relay:
        relay.target = split_address(listener.address)
        ours, theirs = here.engine.connect_blocking(relay.address), listener.accept()
        carry(theirs, ours)
        eventually(lambda: sum(len(link.from_server) > 32 for link in relay.links) >= 3)
        settle()
        yield ours, theirs, relay
        ours.abort()
        theirs.abort()


def begin_slowly(ours, theirs, relay):
    relay.delay = 0.005
    source, memory = pattern(SIZE, 7).copy(), np.zeros(SIZE, np.uint8)
    posts = ours.start_send(source), theirs.start_recv(memory)
    eventually(lambda: any(len(link.from_client) > MiB // 4 for link in relay.links[1:]))
    return source, memory, *posts


def test_large_messages_go_both_ways_over_the_further_connections(striped):
    ours, theirs, relay = striped
    own, *further = relay.links
    before = len(own.from_client) + len(own.from_server)
    carry(ours, theirs, 1)
    carry(theirs, ours, 2)
    assert len(own.from_client) + len(own.from_server) - before < MiB
    assert sum(len(link.from_client) > MiB for link in further) >= 2
    assert sum(len(link.from_server) > MiB for link in further) >= 2


@pytest.mark.parametrize("fault", ["one is cut", "all are cut", "one goes silent"])
def test_a_message_outlives_the_further_connections(striped, fault):
    ours, theirs, relay = striped
    source, memory, sending, receiving = begin_slowly(*striped)
    for link in relay.links[1:] if fault == "all are cut" else relay.links[1:2]:
        link.flowing.clear() if fault == "one goes silent" else link.cut()
    relay.delay = 0
    assert (sending.wait(PATIENCE), receiving.wait(PATIENCE)) == (SIZE, SIZE)
    assert_same(memory, source)
    carry(theirs, ours, 3)


def test_a_send_that_is_cancelled_on_its_way_arrives_as_it_was(striped):
    ours, theirs, relay = striped
    source, memory, sending, receiving = begin_slowly(*striped)
    assert sending.cancel()
    source[:] = 0
    relay.delay = 0
    assert receiving.wait(PATIENCE) == SIZE
    assert_same(memory, pattern(SIZE, 7))
    carry(ours, theirs, 4)


def test_a_cancelled_receive_is_not_touched_again_and_consumes_nothing(striped):
    _, theirs, relay = striped
    source, memory, sending, receiving = begin_slowly(*striped)
    assert receiving.cancel()
    memory[:] = 0
    relay.delay = 0
    theirs.recv(again := np.zeros(SIZE, np.uint8))
    assert sending.wait(PATIENCE) == SIZE
    assert_same(again, source)
    assert not memory.any()


def test_closing_the_channel_closes_them(striped):
    ours, theirs, relay = striped
    ours.close()
    with pytest.raises(ferry.PeerClosedError):
        theirs.recv(bytearray(1))
    eventually(lambda: not any(pump.is_alive() for pump in relay._pumps))


def test_a_channel_whose_listener_has_closed_does_without(new_site):
    ours, theirs = connected(*(new_site(transports=["tcp"]) for _ in range(2)))
    for seed in range(3):
        carry(ours, theirs, seed)
