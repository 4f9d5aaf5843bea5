"""Over means over: after a cancel, a timeout or Ctrl-C, nothing touches the local buffer."""

import math
import time

import numpy as np
import pytest

import tensorferry as ferry
from tests.support import (
    BIG,
    BRIEF,
    HUGE,
    MARK,
    SMALL,
    Loop,
    assert_marked,
    eventually,
    pattern,
    promptly,
    settle,
)
from tests.support.process import interrupted

sizes = pytest.mark.parametrize("nbytes", [SMALL, HUGE])


@pytest.fixture
def connect(here, owner):
    """Opens a new region and uses it once, so that every connection it needs is up."""

    def connect(nbytes):
        remote = here.engine.open(owner.serve(nbytes))
        remote.write(remote.read(here.blank(min(nbytes, BIG))))
        return remote

    return connect


def cancel(remote, verb, buffer):
    transfer = getattr(remote, f"start_{verb}")(buffer)
    time.sleep(0.02)
    assert transfer.cancel() is True
    assert transfer.done()
    with pytest.raises(ferry.TransferCancelledError):
        transfer.wait()


def time_out(remote, verb, buffer):
    with pytest.raises(ferry.TransferTimeoutError):
        getattr(remote, verb)(buffer, timeout=BRIEF / 4)


endings = pytest.mark.parametrize("end", [cancel, time_out])


@sizes
@endings
def test_an_abandoned_transfer_leaves_its_buffer_alone(
    here, owner, connect, stalling_verb, end, nbytes
):
    remote, buffer = connect(nbytes), here.blank(nbytes)
    with owner.frozen(), promptly():
        end(remote, stalling_verb, buffer)
    here.check_round_trip(remote)
    settle()
    assert_marked(here.load(buffer))


@endings
@pytest.mark.parametrize(("failed", "later"), [(SMALL, SMALL), (HUGE, SMALL), (BIG, BIG)])
def test_a_failed_write_never_lands_after_a_later_one(here, owner, connect, end, failed, later):
    remote, src = connect(failed), here.filled(later, seed=1)
    abandoned = here.blank(failed)
    with owner.frozen():
        end(remote, "write", abandoned)
        transfer = remote.start_write(src)
    transfer.wait()
    settle()
    owner.call(lambda site: site.expect(site.served[:later], pattern(later, seed=1)))


@sizes
def test_a_failed_write_never_lands_after_close(here, owner, connect, nbytes):
    remote, src = connect(nbytes), here.filled(nbytes, seed=1)
    with owner.frozen():
        cancel(remote, "write", src)
        owner.begin(lambda site: site.revoke())
    owner.result()
    settle()
    owner.expect_marked()


def test_a_cancel_that_races_a_read_leaves_all_of_it_or_stops_it(here, connect):
    remote, dst, values = connect(HUGE), here.blank(HUGE), pattern(HUGE)
    for delay in (0, 0, 0.0002, 0.001, 0.002, 0.004, 0.008, 0.03):
        transfer = remote.start_read(dst)
        time.sleep(delay)
        if not transfer.cancel():
            here.expect(transfer.wait(), values)
        # Backwards, to get ahead of a copy that is still running.
        for end in range(HUGE, 0, -BIG):
            here.store(dst[max(0, end - BIG) : end], MARK)
        here.expect(remote.read(here.blank(SMALL), 5), values[5 : 5 + SMALL])
        assert_marked(here.load(dst))


def test_a_cancel_that_races_a_write_leaves_the_link_usable(here, owner, connect):
    remote, src, dst = connect(BIG), here.blank(BIG), here.blank(BIG)
    for seed, delay in enumerate(np.linspace(0, 0.002, 12), 1):
        values = pattern(BIG, seed)
        here.store(src, values)
        transfer = remote.start_write(src)
        time.sleep(delay)
        cancelled = transfer.cancel()
        here.store(src, MARK)
        if cancelled:
            remote.write(here.array(values))
        else:
            transfer.wait()
        here.expect(remote.read(dst), values)


@pytest.mark.parametrize("nbytes", [SMALL, BIG])
@endings
def test_abandoning_one_transfer_spares_its_neighbours(
    here, owner, connect, stalling_verb, end, nbytes
):
    remote = connect(3 * nbytes)
    first, middle, last = (here.filled(nbytes, seed) for seed in (1, 2, 3))
    start = getattr(remote, f"start_{stalling_verb}")
    with owner.frozen():
        transfers = [start(first, nbytes)]
        end(remote, stalling_verb, middle)
        transfers.append(start(last, 2 * nbytes))
    for transfer in transfers:
        transfer.wait()
    theirs = owner.contents()
    here.expect(first, theirs[nbytes : 2 * nbytes])
    here.expect(last, theirs[2 * nbytes :])


def test_a_wait_that_times_out_leaves_the_transfer_running(here, owner, connect, stalling_verb):
    remote, buffer = connect(BIG), here.filled(BIG, seed=1)
    with owner.frozen():
        transfer = getattr(remote, f"start_{stalling_verb}")(buffer)
        for timeout in (0, 0.05):
            with pytest.raises(ferry.TransferTimeoutError):
                transfer.wait(timeout)
        assert not transfer.done()
    transfer.wait()
    here.expect(buffer, owner.contents())


def test_a_transfer_times_out_with_nobody_waiting(here, owner, connect, stalling_verb):
    remote = connect(SMALL)
    with owner.frozen():
        transfer = getattr(remote, f"start_{stalling_verb}")(here.blank(SMALL), timeout=BRIEF)
        eventually(transfer.done)
    with pytest.raises(ferry.TransferTimeoutError):
        transfer.wait()


def test_another_thread_can_cancel_a_transfer_that_is_being_waited_for(here, owner, connect):
    remote = connect(SMALL)
    with owner.frozen():
        transfer = remote.start_write(here.blank(SMALL), timeout=math.inf)
        waiting = Loop(transfer.wait)
        settle()
        assert transfer.cancel()
        with pytest.raises(ferry.TransferCancelledError):
            waiting.join()


@pytest.mark.parametrize("form", ["blocking", "started"])
def test_ctrl_c_cancels_a_stalled_transfer(spawn, owner, stalling_verb, form):
    def prepare(site, ticket):
        site.remote, site.buffer = site.engine.open(ticket), site.blank(BIG)

    def stall(site):
        if form == "blocking":
            verb = getattr(site.remote, stalling_verb)
            return interrupted(lambda: verb(site.buffer, timeout=math.inf))
        start = getattr(site.remote, f"start_{stalling_verb}")
        return interrupted(start(site.buffer, timeout=math.inf).wait)

    user = spawn()
    user.call(prepare, owner.serve(BIG))
    with owner.frozen(), promptly():
        assert user.call(stall)
        assert user.call(lambda site: site.engine.stats()["pending_transfers"]) == 0
    user.check_round_trip()
    user.call(lambda site: (settle(), assert_marked(site.load(site.buffer))))


def test_ctrl_c_ends_a_busy_transfer(spawn, owner):
    def read_until_interrupted(site, ticket):
        remote, dst = site.engine.open(ticket), site.blank(HUGE)

        def read_for_ever():
            while True:
                remote.read(dst)

        stopped = interrupted(read_for_ever)
        site.store(dst, MARK)
        site.check_round_trip(remote)
        assert_marked(site.load(dst))
        return stopped

    assert spawn().call(read_until_interrupted, owner.serve(HUGE))


def test_ctrl_c_ends_every_other_wait(spawn, owner):
    user, ticket = spawn(), owner.serve()
    shared = owner.call(lambda site: site.engine.share([site.filled(SMALL)]).ticket)
    with promptly():
        assert user.call(lambda site: interrupted(lambda: site.engine.notifications(math.inf)))
    with owner.frozen(), promptly():
        assert user.call(lambda site: interrupted(lambda: site.engine.open(ticket)))
    with promptly():
        assert user.call(lambda site: interrupted(lambda: site.engine.fetch(shared, min_version=1)))
    user.call(lambda site: site.check_round_trip(site.engine.open(ticket)))
