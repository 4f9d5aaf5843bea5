"""Processes that may not look into each other still exchange data, through the ring."""

import ctypes
import os
import resource

import numpy as np
import pytest

import tensorferry as ferry
from tests.fuzz.owner import talk_on_rings
from tests.support import AUTOMATIC, BIG, Site, assert_same, handshake, pattern
from tests.support.channels import check_delivery, connected, join

PR_GET_DUMPABLE, PR_SET_DUMPABLE = 3, 4
NOBODY, SOMEBODY = 65534, 65533

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="changing user needs root")


def set_dumpable(site, dumpable):
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, int(dumpable), 0, 0, 0)


def is_dumpable(site):
    return bool(ctypes.CDLL(None).prctl(PR_GET_DUMPABLE, 0, 0, 0, 0))


def become(site, uid):
    # Another user may be unable to read the interpreter's files, so load everything first.
    rehearsal = Site()
    rehearsal.start(AUTOMATIC)
    rehearsal.check_round_trip(rehearsal.engine.open(rehearsal.serve()))
    connected(rehearsal, rehearsal)
    rehearsal.stop()
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0))
    if os.geteuid() == 0:
        os.setgroups([])
        os.setresgid(uid, uid, uid)
        os.setresuid(uid, uid, uid)
    set_dumpable(site, True)


@pytest.fixture
def unprivileged(spawn):
    def unprivileged(uid=NOBODY, dumpable=True, **options):
        child = spawn(fresh=True, engine=False)
        child.call(become, uid)
        child.call(set_dumpable, dumpable)
        child.start(AUTOMATIC, **options)
        return child

    return unprivileged


def connect(site, ticket):
    site.remote = site.engine.open(ticket)
    site.expect(site.remote.read(), pattern(BIG))
    return choice(site)


def choice(site):
    return site.remote.transport, dict(site.remote.passed_over)


def write(site, seed):
    transfer = site.remote.start_write(site.filled(BIG, seed))
    transfer.wait()
    return transfer.transport


def serve_mappable(site):
    site.served = site.engine.empty(BIG, np.uint8)
    site.served[:] = pattern(BIG)
    return site.engine.register(site.served, writable=True).ticket


def test_an_owner_that_cannot_be_traced_is_read_through_the_ring(unprivileged):
    owner, reader = unprivileged(dumpable=False), unprivileged()
    transport, reasons = reader.call(connect, owner.serve(BIG))
    assert transport == "ring"
    assert "not permitted" in reasons["cma"]
    reader.check_round_trip()
    assert not owner.call(is_dumpable)


def test_requiring_cma_of_an_owner_that_cannot_be_traced_raises(unprivileged):
    owner, reader = unprivileged(dumpable=False), unprivileged(transports=["cma"])
    with pytest.raises(ferry.UnavailableError, match="cma"):
        reader.call(connect, owner.serve(BIG))


def test_mappable_memory_needs_no_right_to_trace(unprivileged):
    owner, reader = unprivileged(dumpable=False), unprivileged(dumpable=False)
    assert reader.call(connect, owner.call(serve_mappable)) == ("mapped", {})


@pytest.mark.parametrize("form", ["blocking", "started"])
def test_a_reader_falls_back_when_the_owner_stops_being_traceable(unprivileged, form):
    def read(site):
        dst = site.blank(BIG)
        return site.remote.read(dst) if form == "blocking" else site.remote.start_read(dst).wait()

    owner, reader = unprivileged(), unprivileged()
    if reader.call(connect, owner.serve(BIG))[0] != "cma":
        pytest.skip("this kernel forbids cma between unprivileged processes")
    owner.call(set_dumpable, False)
    assert_same(reader.call(read), pattern(BIG))
    transport, reasons = reader.call(choice)
    assert transport == "ring"
    assert "not permitted" in reasons["cma"]


def test_a_reader_that_requires_cma_raises_when_it_loses_it(unprivileged):
    owner, reader = unprivileged(), unprivileged(transports=["cma"])
    try:
        reader.call(connect, owner.serve(BIG))
    except ferry.UnavailableError:
        pytest.skip("this kernel forbids cma between unprivileged processes")
    owner.call(set_dumpable, False)
    with pytest.raises(ferry.UnavailableError, match="not permitted"):
        reader.call(lambda site: site.remote.read())


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_writer_that_cannot_be_traced_writes_through_the_ring(unprivileged, when):
    owner, writer = unprivileged(), unprivileged(dumpable=when == "after")
    writer.call(connect, owner.serve(BIG))
    writer.call(write, seed=1)
    writer.call(set_dumpable, False)
    assert writer.call(write, seed=2) == "ring"
    owner.expect_pattern(seed=2)


def test_writes_keep_their_order_across_a_fall_back(unprivileged):
    def write_large_then_small(site):
        sources = site.filled(BIG, seed=1), site.filled(100, seed=2)
        site.transfers = [site.remote.start_write(src) for src in sources]

    owner, writer = unprivileged(), unprivileged()
    writer.call(connect, owner.serve(BIG))
    writer.call(write, seed=3)
    writer.call(set_dumpable, False)
    with owner.frozen():
        writer.call(write_large_then_small)
    writer.call(lambda site: [transfer.wait() for transfer in site.transfers])
    assert_same(owner.contents(), np.concatenate([pattern(100, 2), pattern(BIG, 1)[100:]]))


@needs_root
@pytest.mark.parametrize(("ours", "theirs"), [(NOBODY, SOMEBODY), (NOBODY, 0), (0, NOBODY)])
def test_another_user_gets_the_ring_and_no_direct_access(unprivileged, ours, theirs):
    owner, reader = unprivileged(theirs), unprivileged(ours)
    transport, reasons = reader.call(connect, owner.call(serve_mappable))
    assert transport == "ring"
    assert "user" in reasons["mapped"]
    assert "user" in reasons["cma"]
    assert reader.call(write, seed=1) == "ring"
    owner.expect_pattern(seed=1)


@pytest.mark.parametrize("at_first", [True, False], ids=["traceable-at-first", "never-traceable"])
def test_a_channel_needs_no_right_to_trace_and_no_locked_memory(unprivileged, at_first):
    # The key file is not their own.
    sender, receiver = unprivileged(dumpable=at_first, key="key"), unprivileged(key="key")
    join(sender, receiver)
    sender.call(set_dumpable, False)
    assert check_delivery(sender, receiver) != "cma"
    assert "process_vm_readv" in receiver.call(lambda site: site.channel.passed_over["cma"])
    assert not sender.call(is_dumpable)


@needs_root
def test_another_user_of_the_host_gets_a_channel_only_with_the_key(unprivileged):
    listener = unprivileged(NOBODY, key="key")
    with pytest.raises(ferry.AccessDeniedError, match="different keys"):
        join(unprivileged(SOMEBODY, key="guess"), listener)
    join(friend := unprivileged(SOMEBODY, key="key"), listener)
    assert check_delivery(friend, listener) == "ring"


@needs_root
def test_another_user_who_claims_to_be_the_same_is_not_trusted_on_the_local_socket(unprivileged):
    ticket = unprivileged().serve()
    hello = handshake.hello(ticket._owner, flags=handshake.SAME_USER)
    challenge = talk_on_rings(ticket._owner, hello + handshake.proof())
    assert challenge[24:26] == b"\6\0" and b"has no key" in challenge
