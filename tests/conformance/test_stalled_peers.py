"""Peers that are frozen or hold the GIL: nothing hangs, and nobody else is held up."""

import math
import re
import time

import pytest

import tensorferry as ferry
from tests.support import BIG, BRIEF, HUGE, SMALL, pattern, promptly


@pytest.mark.parametrize("nbytes", [SMALL, HUGE])
def test_a_frozen_owner_raises_at_the_timeout_and_is_named(here, owner, stalling_verb, nbytes):
    remote, buffer = here.engine.open(owner.serve(nbytes)), here.blank(nbytes)
    with owner.frozen(), promptly():
        started = time.monotonic()
        with pytest.raises(ferry.TransferTimeoutError, match=re.escape(owner.address)) as caught:
            getattr(remote, stalling_verb)(buffer, timeout=BRIEF)
        assert time.monotonic() - started >= 0.9 * BRIEF
    assert stalling_verb in str(caught.value)
    here.check_round_trip(remote)


@pytest.mark.parametrize("nbytes", [100, SMALL, BIG, HUGE])
def test_no_byte_of_a_write_lands_after_its_timeout(here, owner, nbytes):
    remote = here.engine.open(owner.serve(nbytes))
    remote.write(here.filled(nbytes))  # It opens the connections for bulk.
    source = here.filled(nbytes, seed=1)
    with owner.frozen(), pytest.raises(ferry.TransferTimeoutError):
        remote.write(source, timeout=BRIEF)
    remote.write(b"")  # The owner answers it after the earlier write.
    owner.expect_pattern()
    here.check_round_trip(remote)


def test_the_writes_behind_an_expired_one_land_in_their_order(here, owner):
    remote, size = here.engine.open(owner.serve(1000)), 100
    sources = [here.filled(size, seed) for seed in range(1, 9)]
    with owner.frozen():
        hasty = remote.start_write(here.filled(1000, seed=9), timeout=BRIEF)
        writes = [remote.start_write(each, 10 * n) for n, each in enumerate(sources[:4])]
        with pytest.raises(ferry.TransferTimeoutError):
            hasty.wait()
    writes += [remote.start_write(each, 10 * n) for n, each in enumerate(sources[4:], 4)]
    expected = pattern(1000).copy()
    for number, write in enumerate(writes):
        write.wait()
        expected[10 * number :][:size] = pattern(size, number + 1)
    here.expect(remote.read(), expected)


def test_opening_and_notifying_a_frozen_owner_time_out(here, new_site, owner):
    ticket = owner.serve()
    remote, newcomer = here.engine.open(ticket), new_site(timeout=BRIEF)
    with owner.frozen(), promptly():
        with pytest.raises(ferry.TransferTimeoutError):
            newcomer.engine.open(ticket)
        with pytest.raises(ferry.TransferTimeoutError):
            remote.notify(b"anyone?", timeout=BRIEF)
    remote = newcomer.engine.open(ticket, timeout=math.inf)
    here.expect(remote.read(timeout=math.inf), pattern(SMALL))


def test_a_verb_can_outwait_the_engines_timeout(new_site, owner):
    site, ticket = new_site(timeout=BRIEF), owner.serve()
    remote = site.engine.open(ticket, timeout=math.inf)
    with owner.frozen(), promptly():
        patient = remote.start_write(site.filled(SMALL, seed=1), timeout=math.inf)
        with pytest.raises(ferry.TransferTimeoutError):
            remote.write(site.filled(SMALL, seed=1))
        assert not patient.done()
    patient.wait()
    owner.expect_pattern(seed=1)


@pytest.mark.needs(reads_need_owner=False)
def test_a_direct_read_needs_nothing_from_the_owner(here, owner):
    remote = here.engine.open(owner.serve(BIG))
    with owner.frozen():
        here.expect(remote.read(), pattern(BIG))
        here.expect(remote.start_read(here.blank(BIG)).wait(), pattern(BIG))


def test_transfers_stuck_on_one_owner_do_not_hold_up_another(here, spawn, stalling_verb):
    stuck, healthy = spawn(), spawn()
    remote, buffer = here.engine.open(stuck.serve(BIG)), here.blank(BIG)
    here.check_round_trip(remote)
    ticket = healthy.serve(BIG)
    with stuck.frozen():
        start = getattr(remote, f"start_{stalling_verb}")
        transfers = [start(buffer) for _ in range(20)]
        with promptly():
            here.check_round_trip(here.engine.open(ticket))
        assert not any(transfer.done() for transfer in transfers)
    for transfer in transfers:
        transfer.wait()


def test_a_peer_frozen_in_mid_transfer_does_not_hold_up_the_owner(here, spawn, owner, verb):
    peer, ticket = spawn(), owner.serve(HUGE)
    peer.keep_moving(ticket, verb)
    with peer.frozen(), promptly():
        here.check_round_trip(here.engine.open(ticket), seed=0)
    peer.call(lambda site: (site.loop.advance(), site.loop.stop()))


def test_a_peer_that_stops_with_many_requests_out_does_not_hold_up_the_owner(here, spawn, owner):
    def request(site):
        dst = site.blank(BIG)
        site.transfers = [site.remote.start_read(dst, notify=b"") for _ in range(30)]

    peer, ticket = spawn(), owner.serve(BIG)
    peer.connect(ticket)
    peer.call(lambda site: site.remote.read().nbytes)
    with owner.frozen():
        peer.call(request)
        peer.freeze()
    with promptly():
        here.check_round_trip(here.engine.open(ticket))
        owner.call(lambda site: site.engine.close())


def test_everything_works_while_the_owner_holds_the_gil(here, owner):
    ticket = owner.serve(BIG)
    shared = owner.call(lambda site: site.engine.share({"w": site.filled(BIG, seed=1)}).ticket)
    with owner.holding_the_gil():
        remote = here.engine.open(ticket)
        here.expect(remote.read(), pattern(BIG))
        here.check_round_trip(remote)
        remote.write_blocks(here.filled(20, seed=2), [0, 10], [110, 100], 10, notify=b"blocks")
        here.expect(remote.read_blocks(here.blank(20), [10, 0], [100, 110], 10), pattern(20, 2))
        here.expect(here.engine.fetch(shared)["w"], pattern(BIG, seed=1))
        remote.close()
    assert owner.call(lambda site: site.engine.notifications()[0].payload) == b"blocks"


def test_a_started_write_goes_on_while_the_writer_holds_the_gil(spawn, owner):
    def write(site):
        site.transfer = site.remote.start_write(site.filled(HUGE, seed=1), notify=b"done")

    writer, ticket = spawn(), owner.serve(HUGE)
    writer.connect(ticket)
    owner.freeze()
    writer.call(write)
    with writer.holding_the_gil():
        owner.thaw()
        assert owner.call(lambda site: len(site.engine.notifications(timeout=30))) == 1
        owner.expect_pattern(seed=1)
