"""Two hosts, played by two network namespaces joined by a veth pair."""

import contextlib
import os
import shutil
import socket
import subprocess

import pytest

import tensorferry as ferry
from tests.support import BIG, HUGE, pattern, promptly

# Ranges reserved for documentation; they exist only inside the test's namespaces.
IPV4 = ("192.0.2.1", "192.0.2.2")
IPV6 = ("2001:db8::1", "2001:db8::2")


def ip(*args):
    subprocess.run(["ip", *args], check=True, capture_output=True, text=True)


@pytest.fixture
def hosts():
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    names = [f"tensorferry-{os.getpid()}-{side}" for side in ("owner", "reader")]
    with contextlib.ExitStack() as cleanup:
        try:
            for name in names:
                ip("netns", "add", name)
                cleanup.callback(ip, "netns", "delete", name)
            peer = ("peer", "name", "wire", "netns", names[1])
            ip("-n", names[0], "link", "add", "name", "wire", "type", "veth", *peer)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces here: {error.stderr.strip()}")
        for name, v4, v6 in zip(names, IPV4, IPV6, strict=True):
            ip("-n", name, "address", "add", f"{v4}/24", "dev", "wire")
            ip("-n", name, "address", "add", f"{v6}/64", "dev", "wire", "nodad")
            ip("-n", name, "link", "set", "lo", "up")
            ip("-n", name, "link", "set", "wire", "up")
        yield names


@pytest.fixture
def spawn_on(hosts, spawn):
    return lambda host, **options: spawn(launcher=["ip", "netns", "exec", hosts[host]], **options)


def connect(site, ticket):
    site.remote = site.engine.open(ticket)
    site.expect(site.remote.read(), pattern(site.remote.nbytes))
    site.check_round_trip(site.remote)
    return site.remote.transport, dict(site.remote.passed_over)


@pytest.mark.parametrize(
    "options",
    [
        {"address": f"{IPV4[0]}:0"},
        {"address": f"[{IPV6[0]}]:0"},
        {"address": "0.0.0.0:0", "advertise": IPV4[0]},
    ],
    ids=["ipv4", "ipv6", "advertised"],
)
def test_another_host_is_reached_over_tcp(spawn_on, options):
    owner, reader = spawn_on(0, key="shared", **options), spawn_on(1, key="shared")
    transport, reasons = reader.call(connect, owner.serve(BIG))
    assert transport == "tcp"
    assert list(reasons) == ["mapped", "cma", "ring"]

    shared = owner.call(lambda site: site.engine.share({"w": site.filled(BIG)}).ticket)
    reader.call(lambda site: site.expect(site.engine.fetch(shared)["w"], pattern(BIG)))


def test_an_engine_on_every_interface_advertises_its_host_name(spawn_on):
    owner = spawn_on(0, address="0.0.0.0:0")
    assert owner.address.rpartition(":")[0] == socket.gethostname()


def test_requiring_a_local_transport_of_another_host_raises(spawn_on):
    owner, reader = spawn_on(0, address=f"{IPV4[0]}:0"), spawn_on(1, transports=["cma", "ring"])
    with promptly(), pytest.raises(ferry.UnavailableError, match="ring"):
        reader.call(connect, owner.serve())


def test_a_default_engine_cannot_be_reached_from_another_host(spawn_on):
    owner = spawn_on(0, advertise=IPV4[0])
    with promptly(), pytest.raises(ferry.PeerLostError):
        spawn_on(1).call(connect, owner.serve())


def test_a_vanished_host_raises_at_the_timeout_and_works_when_it_returns(hosts, spawn_on):
    owner, reader = spawn_on(0, address=f"{IPV4[0]}:0"), spawn_on(1)
    reader.call(connect, owner.serve(HUGE))

    ip("-n", hosts[0], "link", "set", "wire", "down")
    for verb in ("read", "write"):
        with promptly(), pytest.raises((ferry.TransferTimeoutError, ferry.PeerLostError)):
            reader.call(
                lambda site, verb: getattr(site.remote, verb)(site.blank(HUGE), timeout=0.3), verb
            )

    ip("-n", hosts[0], "link", "set", "wire", "up")
    ip("-n", hosts[1], "neighbour", "flush", "all")
    reader.call(lambda site: site.remote.write(site.filled(HUGE, seed=1)))
    owner.expect_pattern(seed=1)


def test_an_owner_can_close_a_region_that_a_vanished_host_was_using(hosts, spawn_on):
    owner, peer = spawn_on(0, address=f"{IPV4[0]}:0"), spawn_on(1)
    ticket = owner.serve(HUGE)
    peer.keep_moving(ticket, "read")
    peer.keep_moving(ticket, "write")
    ip("-n", hosts[1], "link", "set", "wire", "down")
    with promptly():
        owner.revoke()
        peer.call(lambda site: site.engine.close())
    ip("-n", hosts[1], "link", "set", "wire", "up")
    owner.expect_marked()
