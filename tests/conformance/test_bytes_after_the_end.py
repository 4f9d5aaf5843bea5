"""Nothing that is stored after a cancel or a close reaches a peer, and no byte is made up."""

import contextlib
import time

import numpy as np
import pytest

import tensorferry as ferry
from tests.support import BIG, HUGE, MARK, SMALL, assert_marked, pattern, settle
from tests.support.channels import connected_to

# They cover a transfer that has not begun, one under way and one that is over.
DELAYS = (0, 0.0003, 0.001, 0.003, 0.01)
OLD, NEW = 1, 2


def values_in(site, buffer):
    return set(np.flatnonzero(np.bincount(site.load(buffer))).tolist())


@pytest.mark.parametrize("frozen", [False, True], ids=["running", "frozen"])
def test_a_cancelled_write_leaves_each_byte_old_or_new(here, owner, frozen):
    remote, source = here.engine.open(owner.serve(HUGE)), here.blank(HUGE)
    for delay in DELAYS:
        here.store(source, OLD)
        remote.write(source)
        here.store(source, NEW)
        writing = remote.start_write(source)
        time.sleep(delay)
        with owner.frozen() if frozen else contextlib.nullcontext():
            time.sleep(0.02 * frozen)
            writing.cancel()
            here.store(source, MARK)
        # Writes land in order, so whatever is left of the cancelled one has landed after this.
        remote.write(here.array(np.full(1, NEW, np.uint8)))
        assert owner.call(lambda site: values_in(site, site.served)) <= {OLD, NEW}


@pytest.mark.parametrize("frozen", [False, True], ids=["running", "frozen"])
def test_a_read_never_gets_what_is_stored_after_the_region_closed(here, spawn, frozen):
    def start(site, ticket):
        site.remote, site.buffer = site.engine.open(ticket), site.filled(HUGE, seed=1)
        site.remote.read(site.buffer[:BIG])
        site.reading = site.remote.start_read(site.buffer)

    def leaked(site):
        with contextlib.suppress(ferry.StaleTicketError):
            site.expect(site.reading.wait(), pattern(HUGE))
        return MARK in values_in(site, site.buffer)

    reader = spawn()
    for delay in DELAYS:
        reader.call(start, here.serve(HUGE))
        time.sleep(delay)
        with reader.frozen() if frozen else contextlib.nullcontext():
            time.sleep(0.02 * frozen)
            here.revoke()
        assert not reader.call(leaked)


def test_a_send_cancelled_in_mid_message_spares_the_rest_of_the_buffer(here, owner):
    def post(site):
        site.buffer = site.blank(HUGE + SMALL)
        site.receiving = site.channel.start_recv(site.buffer)

    def check(site):
        nbytes = site.receiving.wait()
        assert_marked(site.load(site.buffer)[nbytes:])
        if nbytes == HUGE:
            site.expect(site.buffer[:HUGE], pattern(HUGE))
            nbytes = site.channel.recv(site.buffer)
        assert nbytes == 3

    channel, source = connected_to(here, owner), here.blank(HUGE)
    for delay in DELAYS:
        here.store(source, pattern(HUGE))
        owner.call(post)
        sending = channel.start_send(source)
        time.sleep(delay)
        with owner.frozen():
            sending.cancel()
            here.store(source, MARK)
            channel.send(b"end")
            settle()
        owner.call(check)
