"""A remote whose connection has ended makes a new one, and no start waits for that."""

import contextlib
import math

import numpy as np
import pytest

import tensorferry as ferry
from tests.support import BRIEF, SMALL, assert_marked, eventually, pattern, promptly, settle


@pytest.fixture
def remote(here, owner):
    """Its owner lives, and has dropped the connection."""
    ticket = owner.serve(SMALL)
    remote = here.engine.open(ticket)
    # An owner drops a peer's connection when that peer makes a newer one.
    here.engine._peers.clear()
    here.engine.open(ticket).close()
    eventually(lambda: not remote._native.connected)
    return remote


def payloads(owner):
    return owner.call(lambda site: [each.payload for each in site.engine.notifications()])


def test_starts_return_at_once_and_keep_their_order(here, owner, remote):
    sources, offsets = [here.filled(SMALL, seed) for seed in (1, 2, 3)], np.array([0, 10])
    with owner.frozen(), promptly():
        writes = [remote.start_write(source) for source in sources[:2]]
        writes.append(remote.start_write_blocks(sources[2], offsets, offsets, 5))
        offsets[:] = 500  # The transfer has its own copy.
        notified = remote.start_notify(b"written")
        settle()
        assert not any(each.done() for each in [*writes, notified])
        assert [each.nbytes for each in writes] == [SMALL, SMALL, 10]
    remote.write(sources[0][:2])  # It lands after them.
    notified.wait()
    assert all(each.done() and each.transport for each in writes)
    expected = pattern(SMALL, 2).copy()
    for seed, place in ((3, slice(0, 5)), (3, slice(10, 15)), (1, slice(0, 2))):
        expected[place] = pattern(SMALL, seed)[place]
    here.expect(remote.start_read(here.blank(SMALL)).wait(), expected)
    assert payloads(owner) == [b"written"]


def test_each_start_has_its_own_timeout_and_can_be_cancelled(here, owner, remote):
    buffers = [here.blank(SMALL) for _ in range(3)]
    with owner.frozen(), promptly():
        patient = remote.start_read(buffers[0], timeout=math.inf)
        cancelled = remote.start_read(buffers[1])
        assert cancelled.cancel()
        with pytest.raises(ferry.TransferTimeoutError, match=owner.address):
            remote.start_read(buffers[2], timeout=BRIEF).wait()
        with pytest.raises(ferry.OutOfRangeError):
            remote.start_read(buffers[1], 1)
    here.expect(patient.wait(), pattern(SMALL))
    remote.notify(b"all have had their turn")
    for buffer in buffers[1:]:
        assert_marked(here.load(buffer))


@pytest.mark.parametrize("end", ["timeout", "cancel"])
def test_a_notification_never_vouches_for_a_write_that_did_not_start(here, owner, remote, end):
    with owner.frozen():
        write = remote.start_write(here.filled(SMALL, 1), timeout=2 if end == "timeout" else None)
        notified = remote.start_notify(b"no")
        write.cancel() if end == "cancel" else eventually(write.done)
    with pytest.raises((ferry.TransferTimeoutError, ferry.TransferCancelledError)):
        notified.wait()
    assert payloads(owner) == []
    owner.expect_pattern()


@pytest.mark.parametrize("closed", ["remote", "engine"])
@pytest.mark.parametrize("has_handle", [False, True])
def test_closing_cancels_a_waiting_write_and_does_not_hide_it(
    here, owner, remote, closed, has_handle
):
    raises = pytest.raises(ferry.TransferCancelledError, match="unnoticed")
    with owner.frozen(), promptly():
        handles = [remote.start_write(here.filled(SMALL, 1))]
        if not has_handle:
            handles.clear()
        with contextlib.nullcontext() if has_handle else raises:
            (remote if closed == "remote" else here.engine).close()
    for handle in handles:
        with pytest.raises(ferry.TransferCancelledError):
            handle.wait(0)
    settle()
    owner.expect_pattern()


@pytest.mark.parametrize("block", ["remote", "engine"])
def test_leaving_a_block_finishes_a_waiting_write(here, owner, remote, block):
    with remote if block == "remote" else here.engine, owner.frozen():
        remote.start_write(here.filled(SMALL, 1))
    owner.expect_pattern(seed=1)


def test_a_start_to_a_dead_owner_fails_through_its_handle(here, owner, remote):
    owner.kill()
    transfer = remote.start_write(here.filled(SMALL, 1))
    with promptly(), pytest.raises(ferry.PeerLostError):
        transfer.wait()
