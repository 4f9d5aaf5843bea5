"""One engine, used from many threads and by many peers at once."""

import pytest

import tensorferry as ferry
from tests.support import (
    BIG,
    SMALL,
    Loop,
    MiB,
    eventually,
    in_threads,
    pattern,
    promptly,
    settle,
)

SIZES = [1, 64, SMALL, 70_000, MiB, BIG]


def test_threads_that_share_a_remote_each_get_their_own_bytes(here, owner):
    remote = here.engine.open(owner.serve(len(SIZES) * BIG))

    def work(index):
        nbytes = SIZES[index]
        sources = [here.filled(nbytes, 2 * index + turn) for turn in (1, 2)]
        dst = here.blank(nbytes)
        for turn in range(10 if nbytes >= MiB else 200):
            remote.write(sources[turn % 2], index * BIG)
            here.expect(remote.read(dst, index * BIG), here.load(sources[turn % 2]))

    in_threads(len(SIZES), work)


def test_threads_that_connect_at_once_all_succeed(here, owner):
    ticket = owner.serve(BIG)
    for result in in_threads(8, lambda _: here.engine.open(ticket).read()):
        here.expect(result, pattern(BIG))


def test_threads_can_register_open_and_close_at_once(here, new_site):
    other = new_site()

    def work(index):
        for turn in range(40):
            values = pattern(SMALL + turn, seed=100 * index + turn)
            with (
                other.engine.register(other.array(values)) as region,
                here.engine.open(region.ticket) as remote,
            ):
                here.expect(remote.read(), values)

    in_threads(6, work)
    assert other.engine.stats()["regions"] == 0


def test_every_thread_that_waits_for_a_transfer_gets_its_result(here, owner):
    remote, dst = here.engine.open(owner.serve(BIG)), here.blank(BIG)
    with owner.frozen():
        transfer = remote.start_read(dst, notify=b"stalls even a local read")
        results = in_threads(
            5, lambda index: transfer.wait() if index else (settle(), owner.thaw())
        )
    assert all(result is dst for result in results[1:])
    here.expect(dst, pattern(BIG))


def test_exactly_one_of_several_cancels_wins(here, owner):
    remote = here.engine.open(owner.serve(BIG))
    with owner.frozen():
        transfer = remote.start_write(here.blank(BIG))
        assert sum(in_threads(6, lambda _: transfer.cancel())) == 1


def test_a_blocked_verb_leaves_the_gil_and_the_engine_to_other_threads(here, spawn, stalling_verb):
    stuck, healthy = spawn(), spawn()
    remote, buffer = here.engine.open(stuck.serve()), here.blank(SMALL)
    with stuck.frozen(), promptly():
        blocked = Loop(lambda: getattr(remote, stalling_verb)(buffer))
        eventually(lambda: here.engine.stats()["pending_transfers"] == 1)
        here.check_round_trip(here.engine.open(healthy.serve()))
        assert blocked.rounds == 0
    blocked.advance()
    blocked.stop()


def test_two_engines_can_flood_each_other(here, owner):
    def flood(site, ticket, seed):
        remote, src = site.engine.open(ticket), site.filled(BIG, seed)
        dsts = [site.blank(BIG) for _ in range(6)]
        transfers = []
        for dst in dsts:
            transfers += [remote.start_write(src), remote.start_read(dst, BIG)]
        for transfer in transfers:
            transfer.wait()
        for dst in dsts:
            site.expect(dst, pattern(2 * BIG)[BIG:])

    theirs, ours = owner.serve(2 * BIG), here.serve(2 * BIG)
    owner.begin(flood, ours, 1)
    flood(here, theirs, 2)
    owner.result()
    here.expect(here.served[:BIG], pattern(BIG, seed=1))
    owner.call(lambda site: site.expect(site.served[:BIG], pattern(BIG, seed=2)))


def test_one_owner_serves_many_engines(new_site, owner):
    tickets = [owner.serve(BIG, seed) for seed in range(6)]
    sites = [new_site() for _ in tickets]

    def work(index):
        remote = sites[index].engine.open(tickets[index])
        sites[index].expect(remote.read(), pattern(BIG, index))
        sites[index].check_round_trip(remote, seed=index)

    in_threads(len(sites), work)


@pytest.mark.parametrize("closing", ["remote", "engine"])
def test_closing_under_busy_threads_gives_each_a_clear_error(new_site, owner, closing):
    ticket = owner.serve(BIG)
    for _ in range(4):
        site = new_site()
        remote = site.engine.open(ticket)
        jobs = [(verb, site.blank(n)) for verb in (remote.read, remote.write) for n in (64, BIG)]
        loops = [Loop(lambda verb=verb, buffer=buffer: verb(buffer)) for verb, buffer in jobs]
        for loop in loops:
            loop.advance(1)
        with promptly():
            (remote if closing == "remote" else site.engine).close()
        for loop in loops:
            with pytest.raises((ferry.ClosedError, ferry.TransferCancelledError)):
                loop.join()
