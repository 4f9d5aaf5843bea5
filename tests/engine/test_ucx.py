"""What is particular to the ucx transport. The conformance suite has the rest."""

import contextlib
import ctypes
import dataclasses
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import tensorferry as ferry
from tests.support import BIG, CASES, PATIENCE, Site, handshake, listening_ports, promptly
from tests.support.outside import wheel_ucx
from tests.support.relay import Relay
from tests.support.resources import shared_mappings

OVER_TCP, OVER_SHM = (case for case in CASES if case.transport == "ucx")
both_cases = pytest.mark.parametrize("case", [OVER_TCP, OVER_SHM], ids=lambda case: case.name)


@pytest.fixture
def case():
    return OVER_SHM


def choosing(transports):
    return dataclasses.replace(OVER_SHM, environment={"UCX_TLS": transports})


def use(site, ticket):
    site.connect(ticket)
    site.check_round_trip(site.remote)
    return "".join(shared_mappings())


def test_without_ucx_only_the_engines_that_ask_for_it_fail(spawn):
    child = spawn(launcher=["env", "TENSORFERRY_UCX_LIBRARY=/absent/libucp.so.0"], engine=False)
    with pytest.raises(ferry.UnavailableError, match=r"/absent/libucp.*install UCX"):
        child.start(OVER_SHM)
    assert child.call(lambda site: "ucx" not in ferry.Engine().transports)


@pytest.mark.parametrize(
    ("transports", "memory"),
    [
        ("tcp", None),
        ("^sm", None),
        ("^sysv", None),
        ("sm", "SYSV"),
        ("all", "SYSV"),
        ("posix", "/dev/shm"),
    ],
)
def test_ucx_tls_chooses_the_path_and_posix_must_be_named(spawn, transports, memory):
    child = spawn(engine=False)
    child.start(choosing(transports))
    mapped = child.call(use, child.serve(BIG))
    kinds = [kind for kind in ("SYSV", "/dev/shm") if kind in mapped]
    assert kinds == ([memory] if memory else [])


def test_a_choice_that_cannot_work_raises_with_the_cause(spawn, owner):
    child, ticket = spawn(fresh=True, engine=False), owner.serve()
    child.start(choosing("no_such_fabric"))
    with pytest.raises(ferry.UnavailableError, match="UCX_TLS"):
        child.connect(ticket)
    child.call(lambda site: os.environ.update(UCX_TLS="tcp"))
    with pytest.raises(ferry.FerryError, match=r"(?i)unreachable|closed"):
        child.connect(ticket)


def test_an_owner_that_does_not_list_ucx_is_reached_another_way_or_not_at_all(spawn, new_site):
    ticket = spawn(transports=["tcp"]).serve()
    remote = new_site(transports=["ucx", "tcp"]).engine.open(ticket)
    assert (remote.transport, "peer" in remote.passed_over["ucx"]) == ("tcp", True)
    with pytest.raises(ferry.UnavailableError, match="ucx"):
        new_site().engine.open(ticket)


def test_an_owner_that_cannot_start_ucx_says_why(spawn, new_site):
    owner = spawn(fresh=True, engine=False)
    owner.start(choosing("no_such_fabric"), transports=["ucx", "tcp"])
    remote = new_site(transports=["ucx", "tcp"]).engine.open(owner.serve())
    assert remote.transport == "tcp"
    assert "could not start this transport: UCX's ucp_init failed" in remote.passed_over["ucx"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["remote", "channel"])
def test_tcp_takes_over_where_nothing_comes_through_ucx(spawn, new_site, kind):
    def lose_the_ucx_address(link):
        def edit(chunk):
            room = handshake.HELLO_BYTES + handshake.PROOF_BYTES - len(link.from_client)
            return chunk[: max(len(chunk) + room, 0)]

        # A channel's first connection only asks which transports there are.
        if len(relay.links) == (kind == "channel"):
            link.edit_from_client = edit

    with contextlib.closing(Relay()) as relay:
        owner = spawn(fresh=True, advertise=relay.address, transports=["ucx", "tcp"])
        relay.target = ("127.0.0.1", *owner.call(lambda site: listening_ports()))
        relay.prepare = lose_the_ucx_address
        here = new_site(transports=["ucx", "tcp"])
        if kind == "remote":
            here.check_round_trip(reached := here.engine.open(owner.serve()))
        else:
            owner.call(lambda site: setattr(site, "listener", site.engine.listen_blocking()))
            relay.target = ("127.0.0.1", owner.call(lambda site: site.listener.port))
            reached = here.engine.connect_blocking(relay.address)
        assert reached.transport == "tcp"
        assert "nothing came from it through UCX" in reached.passed_over["ucx"]


def test_the_key_guards_ucx_too(spawn, new_site):
    ticket = spawn(key="right").serve()
    with pytest.raises(ferry.AccessDeniedError):
        new_site(key="wrong").engine.open(ticket)
    site = new_site(key="right")
    site.check_round_trip(site.engine.open(ticket))


@both_cases
def test_the_newest_ucx_carries_transfers_and_sees_a_kill(spawn):
    launcher = ["env", f"TENSORFERRY_UCX_LIBRARY={wheel_ucx()}"]
    owner, user = spawn(launcher=launcher), spawn(launcher=launcher)
    ticket = owner.serve(BIG)
    user.call(use, ticket)
    user.keep_moving(ticket, "read")
    owner.kill()
    with pytest.raises(ferry.PeerLostError):
        user.call(lambda site: site.loop.join())


@pytest.mark.parametrize("case", [OVER_TCP], ids=["ucx-tcp"])
def test_a_stranger_on_a_port_of_ucx_harms_nobody(here, spawn):
    owner = spawn(fresh=True)
    remote = here.engine.open(owner.serve(BIG))
    for port in owner.call(lambda site: listening_ports()):
        with socket.create_connection(("127.0.0.1", port)) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\nHost: here\r\n\r\n")
            here.check_round_trip(remote)


def test_loading_ucx_leaves_sighup_fatal(spawn):
    child = spawn(fresh=True)
    child.begin(lambda site: signal.raise_signal(signal.SIGHUP))
    with pytest.raises(AssertionError, match=f"status -{signal.SIGHUP:d}"):
        child.result()


def test_a_ucx_that_another_library_has_loaded_keeps_its_signals(spawn):
    def load_first(site):
        ctypes.CDLL(os.environ["TENSORFERRY_UCX_LIBRARY"])
        ferry.Engine(transports=["ucx"]).close()
        status = Path("/proc/self/status").read_text()
        return int(status.partition("SigCgt:")[2].split()[0], 16)

    child = spawn(launcher=["env", f"TENSORFERRY_UCX_LIBRARY={wheel_ucx()}"], engine=False)
    assert child.call(load_first) >> (signal.SIGHUP - 1) & 1


@pytest.mark.parametrize("newest", [False, True], ids=["system", "newest"])
@pytest.mark.parametrize("case", [OVER_SHM, choosing("posix")], ids=["default", "posix"])
def test_a_late_peer_does_not_take_another_file_for_the_memory_of_a_closed_connection(
    spawn, newest
):
    """UCX could find shared memory by a descriptor's number, which the closed end has reused."""
    launcher = ["env", f"TENSORFERRY_UCX_LIBRARY={wheel_ucx()}"] if newest else ()

    def close_and_reuse_the_numbers(site):
        site.engine.close()
        site.files = [os.memfd_create("precious") for _ in range(100)]
        for file in site.files:
            os.ftruncate(file, 8 << 20)

    with socket.create_server(("127.0.0.1", 0)) as middle:
        advertise = f"127.0.0.1:{middle.getsockname()[1]}"
        owner = spawn(fresh=True, launcher=launcher, advertise=advertise)
        user = spawn(launcher=launcher)
        port = owner.call(lambda site: listening_ports()[0])
        user.begin(Site.connect, owner.serve())
        with middle.accept()[0] as near, socket.create_connection(("127.0.0.1", port)) as far:
            # The hello, the challenge and the proof pass. The welcome, with UCX's address, waits.
            for source, sink in (near, far), (far, near), (near, far):
                sink.sendall(source.recv(BIG))
            welcome = far.recv(BIG)
            owner.call(close_and_reuse_the_numbers)
            near.sendall(welcome)
            # A newer UCX looks for POSIX memory in advance, and calls its owner unreachable.
            errors = (
                (ferry.PeerLostError, ferry.UnavailableError) if newest else ferry.PeerLostError
            )
            with promptly(), pytest.raises(errors):
                user.result()
    assert owner.call(lambda site: sum(os.fstat(file).st_blocks for file in site.files)) == 0


@both_cases
def test_connections_that_end_at_any_moment_print_nothing(case_environment):
    program = """
import numpy as np, tensorferry as ferry
array = np.ones(8 << 20, np.uint8)
with ferry.Engine(transports=["ucx"]) as owner:
    ticket = owner.register(array, writable=True).ticket
    for _ in range(5):
        with ferry.Engine(transports=["ucx"]) as user:
            user.open(ticket).start_write(array)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=PATIENCE)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
