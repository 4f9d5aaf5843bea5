"""Two hosts, played by two network namespaces joined by a veth pair."""

import socket

import pytest

import tensorferry as ferry
from tests.support import BIG, HUGE, pattern, promptly
from tests.support.hosts import IPV4, IPV6, ip, launcher


@pytest.fixture
def spawn_on(hosts, spawn):
    return lambda host, **options: spawn(launcher=launcher(hosts[host]), **options)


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
