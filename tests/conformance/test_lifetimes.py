"""Closing regions, remotes and engines, and dropping references to them."""

import gc
import time
import weakref

import pytest

import tensorferry as ferry
from tests.support import (
    BIG,
    HUGE,
    PATIENCE,
    SMALL,
    assert_marked,
    eventually,
    pattern,
    promptly,
    settle,
)


@pytest.mark.parametrize("nbytes", [0, SMALL, BIG])
def test_a_closed_region_is_stale(here, owner, perform, verb, nbytes):
    ticket = owner.serve(BIG)
    remote, buffer = here.engine.open(ticket), here.filled(nbytes, seed=1)
    remote.read(here.blank(SMALL))
    owner.revoke()
    with pytest.raises(ferry.StaleTicketError):
        perform(remote, verb, buffer)
    with pytest.raises(ferry.StaleTicketError):
        here.engine.open(ticket)
    here.expect(buffer, pattern(nbytes, seed=1))
    owner.expect_marked()
    here.check_round_trip(here.engine.open(owner.serve()))


def test_an_old_ticket_does_not_reach_memory_that_was_registered_again(here, owner, verb):
    def register_again(site):
        site.region.close()
        return [site.engine.register(site.served, writable=True).ticket for _ in range(50)]

    old = here.engine.open(owner.serve())
    tickets = owner.call(register_again)
    with pytest.raises(ferry.StaleTicketError):
        getattr(old, verb)(here.blank(SMALL))
    here.expect(here.engine.open(tickets[0]).read(), pattern(SMALL))


def test_closing_one_of_two_overlapping_regions_spares_the_other(here, owner):
    whole = here.engine.open(owner.serve())
    ticket = owner.call(lambda site: site.engine.register(site.served[100:]).ticket)
    part = here.engine.open(ticket)
    here.expect(whole.read(), pattern(SMALL))
    owner.call(lambda site: site.region.close())
    whole.close()
    here.expect(part.read(), pattern(SMALL)[100:])


@pytest.mark.parametrize("nbytes", [SMALL, HUGE])
def test_a_region_closed_under_traffic_is_neither_seen_nor_changed(here, owner, verb, nbytes):
    for delay in (0, 0.003, 0.007):
        here.keep_moving(owner.serve(nbytes), verb)
        time.sleep(delay)
        with promptly():
            owner.revoke()
        with pytest.raises(ferry.StaleTicketError):
            here.loop.join()
        owner.expect_marked()
    here.check_round_trip(here.engine.open(owner.serve()))


def test_a_frozen_peer_neither_blocks_close_nor_outlasts_it(spawn, owner, verb):
    peer = spawn()
    for delay in (0, 0.005):
        peer.keep_moving(owner.serve(HUGE), verb)
        time.sleep(delay)
        with peer.frozen(), promptly():
            owner.revoke()
        with pytest.raises(ferry.StaleTicketError):
            peer.call(lambda site: site.loop.join())
        settle()
        owner.expect_marked()


@pytest.mark.parametrize("closing", ["region", "engine"])
def test_memory_freed_under_traffic_crashes_nobody(here, owner, verb, closing):
    def close_and_free(site):
        getattr(site, closing).close()
        del site.served, site.region
        gc.collect()
        site.others = [site.blank(BIG) for _ in range(8)] if closing == "region" else []

    here.keep_moving(owner.serve(HUGE), verb)
    owner.call(close_and_free)
    with pytest.raises((ferry.StaleTicketError, ferry.PeerLostError)):
        here.loop.join()
    owner.call(lambda site: [assert_marked(site.load(other)) for other in site.others])


def test_an_owner_that_closes_its_engine_under_traffic_keeps_its_memory(here, owner, verb):
    here.keep_moving(owner.serve(HUGE), verb)
    with promptly():
        owner.call(lambda site: (site.engine.close(), site.revoke()))
    with pytest.raises((ferry.StaleTicketError, ferry.PeerLostError)):
        here.loop.join()
    owner.expect_marked()


def test_a_region_stays_open_and_keeps_its_array_when_nobody_holds_either(here, owner):
    def serve_and_forget(site):
        ticket = site.engine.register(site.filled(BIG)).ticket
        gc.collect()
        site.others = [site.blank(BIG) for _ in range(3)]
        return ticket

    here.expect(here.engine.open(owner.call(serve_and_forget)).read(), pattern(BIG))


def test_a_closed_region_lets_go_of_its_array(here, new_site):
    other = new_site()
    other.check_round_trip(other.engine.open(here.serve(BIG)))
    alive = weakref.ref(here.served)
    del here.served
    here.region.close()
    gc.collect()
    assert alive() is None
    assert here.region.closed


def test_a_dropped_transfer_runs_to_its_end_and_then_lets_go(here, owner):
    remote, src = here.engine.open(owner.serve(BIG)), here.filled(BIG, seed=1)
    alive = weakref.ref(src)
    with owner.frozen():
        remote.start_write(src, notify=b"done")
        del src, remote
        gc.collect()
        others = [here.blank(BIG) for _ in range(3)]
    assert owner.call(lambda site: len(site.engine.notifications(PATIENCE / 2))) == 1
    owner.expect_pattern(seed=1)

    # Releasing a Python object needs the GIL, so it may wait for the engine's next use.
    remote = here.engine.open(owner.serve())
    eventually(lambda: (remote.start_read(others[0][:8]).wait(), gc.collect(), not alive())[-1])


@pytest.mark.parametrize("closing", ["remote", "engine"])
def test_closing_cancels_pending_transfers(here, owner, stalling_verb, closing):
    remote, buffer = here.engine.open(owner.serve(BIG)), here.blank(BIG)
    target = remote if closing == "remote" else here.engine
    with owner.frozen(), promptly():
        transfer = getattr(remote, f"start_{stalling_verb}")(buffer)
        target.close()
        assert transfer.done()
    with pytest.raises(ferry.TransferCancelledError):
        transfer.wait()
    with pytest.raises(ferry.ClosedError):
        remote.read(buffer)
    assert remote.closed
    target.close()
    settle()
    assert_marked(here.load(buffer))


def test_closing_a_remote_spares_others_to_the_same_region(here, owner):
    ticket = owner.serve(BIG)
    doomed, spared = here.engine.open(ticket), here.engine.open(ticket)
    with owner.frozen():
        transfer = spared.start_write(here.filled(BIG, seed=1))
        doomed.close()
    transfer.wait()
    here.expect(spared.read(), pattern(BIG, seed=1))
