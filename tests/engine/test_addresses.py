"""Where an engine listens, and what it tells its peers."""

import contextlib
import socket

import psutil
import pytest

import tensorferry as ferry
from tests.support import BIG, CASES, in_threads
from tests.support.relay import Relay, split_address


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


needs_ipv6 = pytest.mark.skipif(not has_ipv6(), reason="this host has no IPv6 loopback")


@pytest.fixture
def case():
    # The local transports would work whatever the address.
    return next(case for case in CASES if case.name == "tcp")


def listening():
    """This process's alone, since another's may have the same port on another address."""
    sockets = psutil.Process().net_connections("tcp")
    return {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}


def test_the_default_is_one_loopback_address():
    before = listening()
    with ferry.Engine() as engine:
        host, port = split_address(engine.address)
        assert host == "127.0.0.1"
        assert listening() - before == {(host, port)}


@pytest.mark.parametrize("host", ["127.0.0.2", pytest.param("[::1]", marks=needs_ipv6)])
def test_the_given_address_is_the_one_bound(here, new_site, host):
    before = listening()
    owner = new_site(address=f"{host}:0")
    ticket = owner.serve(BIG)
    assert ticket.address == owner.engine.address
    assert ticket.address.rpartition(":")[0] == host
    assert listening() - before == {(host.strip("[]"), split_address(ticket.address)[1])}
    here.check_round_trip(here.engine.open(str(ticket)))


def test_a_host_name_can_be_bound(here, new_site):
    here.check_round_trip(here.engine.open(new_site(address="localhost:0").serve(BIG)))


def test_a_host_name_can_be_advertised(here, new_site):
    owner = new_site(advertise="localhost")
    assert owner.engine.address.startswith("localhost:")
    here.check_round_trip(here.engine.open(owner.serve(BIG)))


def test_every_connection_goes_to_the_advertised_host_and_port(here, new_site):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        bound = ("127.0.0.2", placeholder.getsockname()[1])
        with contextlib.closing(Relay()) as relay:
            relay.target = bound
            owner = new_site(address=f"127.0.0.2:{bound[1]}", advertise=relay.address)
            assert owner.engine.address == relay.address
            here.check_round_trip(here.engine.open(owner.serve(BIG)))
            assert sum(len(link.from_server) for link in relay.links) > BIG


def test_a_port_in_use_is_named(engine):
    with pytest.raises(ferry.UnavailableError, match=engine.address):
        ferry.Engine(engine.address)


def test_a_closed_engines_port_can_be_bound_again_at_once(here, new_site):
    address = "127.0.0.1:0"
    for _ in range(3):
        owner = new_site(address=address)
        address = owner.engine.address
        here.check_round_trip(here.engine.open(owner.serve(BIG)))
        owner.engine.close()


def test_engines_that_start_together_all_work(here, new_site):
    owners = in_threads(8, lambda _: new_site())
    assert len({owner.engine.address for owner in owners}) == 8
    for owner in owners:
        here.check_round_trip(here.engine.open(owner.serve()))


@pytest.mark.parametrize(
    "address",
    [
        "",
        ":",
        "127.0.0.1:",
        "127.0.0.1:http",
        "127.0.0.1:-1",
        "127.0.0.1:65536",
        "[::1:0",
        "a\0b:0",
    ],
    ids=repr,
)
def test_a_malformed_address_is_refused(address):
    with pytest.raises(ferry.InvalidArgumentError):
        ferry.Engine(address)


@pytest.mark.parametrize("advertise", ["host:99999", "host:port", "x" * 300], ids=lambda a: a[:12])
def test_a_malformed_advertised_address_is_refused(advertise):
    with pytest.raises(ferry.InvalidArgumentError):
        ferry.Engine(advertise=advertise)
