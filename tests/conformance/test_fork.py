"""In a forked child our descriptors are closed, inherited objects raise and new ones work."""

import gc
import os
import signal
import socket
import sys
import time

import pytest

import tensorferry as ferry
from tests.support import BIG, PROMPT, SANITIZED, SMALL, Site, pattern, promptly
from tests.support.process import in_fork
from tests.support.relay import split_address
from tests.support.resources import descriptors


def connect(site, ticket):
    site.remote = site.engine.open(ticket)
    site.check_round_trip(site.remote)


@pytest.fixture
def parent(spawn, owner):
    """A process that has used a region of `owner` and serves one of its own."""
    parent = spawn(fresh=True)
    parent.ticket = parent.serve(BIG)
    parent.call(connect, owner.serve(BIG))
    return parent


def test_inherited_objects_raise(parent, owner):
    def use_in_fork(site):
        buffer = site.blank(SMALL)
        shared = site.engine.share([buffer])
        transfer = site.remote.start_write(buffer)

        def use():
            for attempt in (
                lambda: site.remote.read(buffer),
                lambda: site.remote.start_write(buffer),
                lambda: site.remote.notify(b"from the fork"),
                lambda: site.engine.register(buffer),
                lambda: site.engine.open(site.region.ticket),
                lambda: site.engine.notifications(timeout=PROMPT),
                lambda: site.engine.fetch(shared.ticket),
                lambda: shared.update().__enter__(),
                transfer.wait,
            ):
                with pytest.raises(ferry.ClosedError, match="fork"):
                    attempt()

        site.transfer = transfer
        return in_fork(use)

    with owner.frozen():
        assert parent.call(use_in_fork) == 0
    parent.call(lambda site: (site.transfer.wait(), site.check_round_trip(site.remote)))


@pytest.mark.needs(survives_fork=True)
def test_a_fork_holds_none_of_our_descriptors(spawn, here, owner):
    def count_in_fork(site):
        def check():
            if extra := sorted(set(descriptors()) - site.before):
                raise AssertionError(f"inherited {extra}")

        return in_fork(check)

    parent = spawn(fresh=True, engine=False)
    parent.call(lambda site: setattr(site, "before", set(descriptors())))
    parent.start(here.case)
    parent.call(connect, owner.serve(BIG))
    here.check_round_trip(here.engine.open(parent.serve(BIG)))
    assert parent.call(count_in_fork) == 0


@pytest.mark.parametrize("how", ["close", "drop", "exit"])
def test_a_fork_that_ends_its_inherited_objects_does_not_end_the_parents(here, parent, how):
    def end_in_fork(site):
        def close():
            for thing in (site.remote, site.region, site.engine):
                thing.close()

        def drop():
            vars(site).clear()
            gc.collect()

        if how != "exit":
            return in_fork(close if how == "close" else drop)
        if pid := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        signal.alarm(30)
        sys.exit()

    remote = here.engine.open(parent.ticket)
    assert parent.call(end_in_fork) == 0
    here.expect(remote.read(), pattern(BIG))
    here.check_round_trip(remote)
    parent.check_round_trip()


@pytest.mark.needs(on_host=True, survives_fork=True)
def test_new_engines_work_in_forks_made_under_traffic(here, parent, owner):
    def fork_repeatedly(site, ticket):
        def start_afresh():
            site.expect(site.served, pattern(BIG))
            fresh = Site()
            fresh.start(site.case)
            fresh.check_round_trip(fresh.engine.open(ticket))
            fresh.check_round_trip(fresh.engine.open(fresh.serve()))
            fresh.stop()

        return [in_fork(start_afresh) for _ in range(8)]

    # AddressSanitizer's allocator can be forked with a lock held, so there the forks are calm.
    if not SANITIZED:
        parent.keep_moving(owner.serve(BIG), "read")
        here.keep_moving(parent.ticket, "read")
    assert parent.call(fork_repeatedly, owner.serve(BIG)) == [0] * 8
    if not SANITIZED:
        here.loop.advance()
        here.loop.stop()
        parent.call(lambda site: (site.loop.advance(), site.loop.stop()))
    parent.check_round_trip()


@pytest.mark.needs(survives_fork=False)
def test_a_fork_is_told_why_it_lacks_the_transport_and_falls_back_on_tcp(case, parent, spawn):
    def fork(site, ticket):
        name = site.case.transport

        def start_afresh():
            with pytest.raises(ferry.UnavailableError, match=r"forked.*spawn"):
                Site().start(site.case)
            fresh = Site()
            fresh.start(site.case, transports=[name, "tcp"])
            for each in ticket, fresh.serve():
                remote = fresh.engine.open(each)
                assert remote.transport == "tcp"
                fresh.check_round_trip(remote)
            assert "spawn" in fresh.engine.open(ticket).passed_over[name]
            fresh.stop()

        return in_fork(start_afresh)

    assert parent.call(fork, spawn(transports=[case.transport, "tcp"]).serve(BIG)) == 0
    parent.check_round_trip()


@pytest.mark.needs(on_host=True)
def test_new_engines_work_in_a_fork_made_after_the_last_one_has_closed(parent, owner):
    def close_and_fork(site, ticket):
        def start_afresh():
            fresh = Site()
            fresh.start(site.case)
            fresh.check_round_trip(fresh.engine.open(ticket))

        site.engine.close()
        return in_fork(start_afresh)

    assert parent.call(close_and_fork, owner.serve(BIG)) == 0


def test_a_region_follows_the_parents_memory_after_a_fork(here, parent):
    def fork_and_change(site):
        if os.fork() == 0:
            time.sleep(60)
            os._exit(0)
        site.store(site.served, pattern(BIG, seed=1))

    remote = here.engine.open(parent.ticket)
    parent.call(fork_and_change)
    here.expect(remote.read(), pattern(BIG, seed=1))


def test_a_surviving_fork_neither_hides_the_parents_death_nor_holds_its_port(here, parent):
    def leave_a_fork(site):
        ready, signal_ready = os.pipe()
        if os.fork() == 0:
            os.write(signal_ready, b".")
            time.sleep(60)
            os._exit(0)
        os.read(ready, 1)

    remote, buffer = here.engine.open(parent.ticket), here.blank(BIG)
    here.check_round_trip(remote)
    parent.call(leave_a_fork)
    parent.freeze()
    pending = remote.start_write(buffer)
    parent.kill()
    with promptly():
        with pytest.raises(ferry.PeerLostError):
            pending.wait()
        with pytest.raises(ferry.PeerLostError):
            remote.read(buffer)
    socket.create_server(split_address(parent.address)).close()
