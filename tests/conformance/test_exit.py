"""A program may end at any moment, with nothing closed, and leaves nothing behind."""

import math
import socket

import pytest

from tests.support import BIG, HUGE, PROMPT, SMALL, Loop, listening_ports, settle
from tests.support.relay import split_address
from tests.support.resources import descriptors, lasting_segments, shared_mappings


def assert_exits_quietly(child):
    assert (child.exit(PROMPT), child.stderr()) == (0, "")


def assert_exits_and_reports_a_loss(child):
    assert child.exit(PROMPT) == 0
    (line,) = child.stderr().splitlines()
    assert "data was lost at exit" in line


def test_exit_with_stalled_transfers_pending(spawn, owner):
    def start(site):
        remote, buffer = site.remote, site.blank(BIG)
        site.kept = [remote.start_write(buffer, timeout=math.inf), remote.start_notify(b"")]
        remote.start_read(site.blank(BIG), timeout=math.inf, notify=b"")

    user, ticket = spawn(fresh=True), owner.serve(BIG)
    user.connect(ticket)
    with owner.frozen():
        user.call(start)
        assert_exits_and_reports_a_loss(user)


def test_exit_with_daemon_threads_blocked(spawn, owner):
    def block(site):
        buffer = site.blank(SMALL)
        Loop(lambda: site.remote.write(buffer, timeout=math.inf))
        Loop(site.remote.start_write(buffer, timeout=math.inf).wait)
        Loop(lambda: site.engine.notifications(timeout=math.inf))
        Loop(lambda: site.engine.fetch(shared, timeout=math.inf))
        settle()

    user, ticket = spawn(fresh=True), owner.serve()
    shared = owner.call(lambda site: site.engine.share([site.filled(SMALL)]).ticket)
    user.connect(ticket)
    with owner.frozen():
        user.call(block)
        assert user.exit(PROMPT) == 0
    # The thread that waits for the background write may or may not learn of its end.
    assert all("data was lost at exit" in line for line in user.stderr().splitlines())


def test_exit_with_daemon_threads_busy(here, spawn, owner):
    user = spawn(fresh=True)
    for nbytes in (64, HUGE):
        ticket = owner.serve(nbytes)
        user.keep_moving(ticket, "read")
        user.keep_moving(ticket, "write")
    assert_exits_quietly(user)
    here.check_round_trip(here.engine.open(owner.serve()))


def test_exit_of_an_owner_in_mid_transfer(here, spawn, verb):
    owner = spawn(fresh=True)
    here.keep_moving(owner.serve(HUGE), verb)
    assert_exits_quietly(owner)
    with pytest.raises((ConnectionError, LookupError)):
        here.loop.join()


def test_an_engine_holds_nothing_that_could_outlive_a_kill(here, spawn):
    def named_things(site):
        held = descriptors() + shared_mappings()
        if site.case.system_v:
            return [name for name in held if "/dev/shm" in name] + lasting_segments()
        return [name for name in held if "/dev/shm" in name or "SYSV" in name]

    def socket_files(site):
        ours = set(descriptors())
        with open("/proc/self/net/unix") as table:
            rows = [line.split() for line in table]
        paths = [row[7] for row in rows if len(row) > 7 and f"socket:[{row[6]}]" in ours]
        return [path for path in paths if not path.startswith("@")]

    owner = spawn()
    here.check_round_trip(here.engine.open(owner.serve(BIG)))
    ticket = here.serve(BIG)
    owner.call(lambda site: site.check_round_trip(site.engine.open(ticket)))
    assert owner.call(named_things) == []
    assert owner.call(socket_files) == []
    ports, port = owner.call(lambda site: listening_ports()), split_address(owner.address)[1]
    assert ports == [port] if here.case.one_port else port in ports
    owner.kill()
    socket.create_server(split_address(owner.address)).close()
