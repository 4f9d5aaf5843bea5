"""Peers that exit, are killed, or come back on the same port."""

import math
import re

import pytest

import tensorferry as ferry
from tests.support import BIG, HUGE, SMALL, assert_marked, eventually, pattern, promptly


def test_killing_the_owner_in_mid_transfer_raises_at_once_and_names_it(here, owner, verb):
    here.keep_moving(owner.serve(HUGE), verb)
    owner.kill()
    with pytest.raises(ferry.PeerLostError, match=re.escape(owner.address)):
        here.loop.join()


def test_every_pending_transfer_fails_when_the_owner_is_killed(here, owner, stalling_verb):
    remote = here.engine.open(owner.serve(BIG))
    here.check_round_trip(remote)
    start = getattr(remote, f"start_{stalling_verb}")
    owner.freeze()
    transfers = [start(here.blank(nbytes), timeout=math.inf) for nbytes in (SMALL, BIG, BIG, 1)]
    transfers.append(remote.start_notify(b"last", timeout=math.inf))
    owner.kill()
    eventually(lambda: all(transfer.done() for transfer in transfers))
    for transfer in transfers:
        with pytest.raises(ferry.PeerLostError):
            transfer.wait()
    assert here.engine.stats()["pending_transfers"] == 0


@pytest.mark.parametrize("ending", ["kill", "exit", "close"])
def test_nothing_succeeds_once_the_owner_is_gone(here, spawn, owner, ending):
    ticket = owner.serve(BIG)
    remote, buffer = here.engine.open(ticket), here.blank(BIG)
    here.check_round_trip(remote)
    if ending == "close":
        owner.call(lambda site: site.engine.close())
    else:
        getattr(owner, ending)()
    with pytest.raises(ferry.PeerLostError):
        remote.read(buffer[:8])
    eventually(lambda: here.engine.stats()["connections"] == 0)
    for attempt in (
        lambda: remote.read(buffer[:8]),
        lambda: remote.read(buffer),
        lambda: remote.write(buffer),
        lambda: remote.notify(b"anyone?"),
        lambda: here.engine.open(ticket),
    ):
        with promptly(), pytest.raises(ferry.PeerLostError) as caught:
            attempt()
    assert isinstance(caught.value, ferry.StaleTicketError)
    assert_marked(here.load(buffer))
    here.check_round_trip(here.engine.open(spawn().serve()))


@pytest.mark.parametrize("how", ["process", "engine"])
def test_a_restarted_owner_is_not_taken_for_the_old_one(case, here, spawn, owner, how):
    old_ticket = owner.serve(BIG)
    old, buffer = here.engine.open(old_ticket), here.blank(BIG)
    here.check_round_trip(old)
    if how == "process":
        owner.kill()
        owner = spawn(address=owner.address)
    else:
        owner.call(lambda site: site.stop())
        owner.start(case, address=owner.address)
    new_ticket = owner.serve(BIG, seed=1)
    assert new_ticket.address == old_ticket.address
    eventually(lambda: here.engine.stats()["connections"] == 0)

    for _ in range(2):
        for verb in (old.read, old.write):
            with pytest.raises(ferry.StaleTicketError):
                verb(buffer)
        with pytest.raises(ferry.StaleTicketError):
            here.engine.open(old_ticket)
        assert_marked(here.load(buffer))
        # The second round finds a live connection to the new owner.
        here.expect(here.engine.open(new_ticket).read(), pattern(BIG, seed=1))


def test_an_owner_outlives_a_peer_killed_in_mid_transfer(here, spawn, owner, verb):
    victim, ticket = spawn(), owner.serve(HUGE)
    victim.keep_moving(ticket, verb)
    victim.kill()
    eventually(lambda: owner.call(lambda site: site.engine.stats()["connections"]) == 0)
    remote = here.engine.open(ticket)
    remote.write(here.filled(HUGE, seed=1))
    owner.expect_pattern(seed=1)
    with promptly():
        owner.revoke()


def test_a_write_from_a_dead_process_is_not_announced_with_wrong_bytes(here, spawn, owner):
    def prepare(site, ticket):
        site.remote = site.engine.open(ticket)
        site.check_round_trip(site.remote)

    def write(site):
        site.transfer = site.remote.start_write(site.filled(BIG, seed=1), notify=b"written")

    victim, ticket = spawn(), owner.serve(BIG)
    victim.call(prepare, ticket)
    with owner.frozen():
        victim.call(write)
        victim.kill()
    eventually(lambda: owner.call(lambda site: site.engine.stats()["connections"]) == 0)
    if owner.call(lambda site: len(site.engine.notifications())):
        owner.expect_pattern(seed=1)
    here.check_round_trip(here.engine.open(ticket))
