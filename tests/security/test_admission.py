"""Who gets in, at each level of `security`."""

import contextlib
import itertools
import socket
import struct

import pytest

import tensorferry as ferry
from tensorferry._engine import key_file
from tensorferry._engine.address import Address
from tests.fuzz import frames
from tests.fuzz.owner import drain
from tests.support import BIG, PROMPT, handshake, in_threads
from tests.support.relay import split_address
from tests.support.site import FAR_ADDRESS

LEVELS = ["encrypt", "authenticate", "none"]
STALE, DENIED = 5, 6


@pytest.fixture
def far(new_site):
    return lambda **options: new_site(address=FAR_ADDRESS, transports=["tcp"], **options)


def code_of(reply):
    return struct.unpack_from("<H", reply)[0]


def with_secret(ticket, secret):
    return ferry.Ticket._make(ticket._address, ticket._owner, ticket._region, secret)


def test_the_level_comes_from_the_argument_then_the_variable(new_site, monkeypatch):
    assert new_site().engine.security == "encrypt"
    monkeypatch.setenv("TENSORFERRY_SECURITY", "authenticate")
    assert new_site().engine.security == "authenticate"
    assert new_site(security="none").engine.security == "none"
    monkeypatch.setenv("TENSORFERRY_SECURITY", "off")
    with pytest.raises(ferry.InvalidArgumentError, match="TENSORFERRY_SECURITY is 'off'"):
        ferry.Engine()
    with pytest.raises(TypeError, match="security is text"):
        ferry.Engine(security=False)


@pytest.mark.parametrize(("ours", "theirs"), list(itertools.product(LEVELS, LEVELS)))
def test_the_stricter_end_refuses_a_laxer_one(far, ours, theirs):
    here, there = far(security=ours), far(security=theirs)
    refused = pytest.raises(ferry.AccessDeniedError, match=f'"{ours}".*"{theirs}".*same security=')
    # A ticket is proved at every level, so with one only encryption can be in dispute.
    with refused if (ours == "encrypt") != (theirs == "encrypt") else contextlib.nullcontext():
        here.check_round_trip(remote := here.engine.open(there.serve(BIG)))
        assert remote.encrypted == (ours == "encrypt")
    listener = there.engine.listen_blocking(FAR_ADDRESS)
    with refused if ours != theirs else contextlib.nullcontext():
        assert here.engine.connect_blocking(listener.address).encrypted == (ours == "encrypt")


@pytest.mark.parametrize("security", LEVELS)
def test_a_wrong_secret_is_refused_at_every_level_on_a_new_link_and_an_old_one(far, security):
    here, ticket = far(security=security), far(security=security).serve()
    for _ in range(2):
        with pytest.raises(ferry.AccessDeniedError, match="secret is wrong"):
            here.engine.open(with_secret(ticket, bytes(16)))
        here.check_round_trip(remote := here.engine.open(ticket))
    remote.close()


@pytest.mark.parametrize("security", LEVELS)
def test_a_given_key_is_demanded_even_with_a_ticket(far, security):
    keyed, other = far(key="given", security=security), far(security=security)
    for here, there in ((keyed, other), (other, keyed)):
        with pytest.raises(ferry.AccessDeniedError, match="tensorferry key"):
            here.engine.open(there.serve())


def test_bad_tickets_do_not_fail_a_good_one_that_shares_their_handshake(far):
    owner = far()
    closed = owner.serve()
    owner.region.close()
    good = owner.serve()
    tickets = [closed, good, with_secret(good, bytes(16)), good] * 2

    def outcome(engine, ticket):
        try:
            return engine.open(ticket).nbytes
        except ferry.FerryError as error:
            return type(error)

    expected = [ferry.StaleTicketError, owner.served.nbytes, ferry.AccessDeniedError]
    for _ in range(10):
        with ferry.Engine(transports=["tcp"]) as engine:
            outcomes = in_threads(8, lambda index, engine=engine: outcome(engine, tickets[index]))
        assert outcomes == [*expected, owner.served.nbytes] * 2


def test_a_link_outlives_the_ticket_that_secured_it(far):
    here, owner = far(), far()
    first = here.engine.open(owner.serve())
    first_region = owner.region
    second = here.engine.open(owner.serve(BIG))
    first_region.close()
    for _ in range(2):
        here.check_round_trip(second)
    assert owner.engine.stats()["connections"] > 1
    with pytest.raises(ferry.StaleTicketError):
        first.read()


@pytest.fixture
def published(new_site):
    """A site that has published its region, and a socket that is connected to it."""
    site = new_site()
    site.serve()
    site.engine._publish(site.region, 0)
    with socket.create_connection(split_address(site.engine.address), PROMPT) as client:
        yield site, client


def test_one_ticket_opens_no_other_region_and_looks_nothing_up(published):
    site, client = published
    private, held = site.region.ticket, site.engine.register(b"given away").ticket
    keys = handshake.greet(client, ticket=held)

    def code_for(op, ticket, token):
        client.sendall(frames.request(op, ticket._credential[:8] + token))
        reply = handshake.receive(client, 16)
        handshake.receive(client, struct.unpack_from("<I", reply, 4)[0])
        return code_of(reply)

    assert code_for(frames.OPEN, held, keys.token(held._secret)) == 0
    assert code_for(frames.OPEN, private, keys.token(held._secret)) == DENIED
    assert code_for(frames.LOOK_UP, held, keys.token(held._secret)) == DENIED
    # The secret itself is no token, so a client has no reason to send it.
    assert code_for(frames.OPEN, private, private._secret) == DENIED


def test_the_key_looks_a_region_up_and_the_answer_is_sealed(published):
    site, client = published
    keys = handshake.greet(client, key=key_file.read())
    answer, secret = drain(client, frames.request(frames.LOOK_UP, b"")), site.region.ticket._secret
    assert secret not in answer
    assert secret in keys.unseal(bytes(16), handshake.REPLY_BODY, answer[16:])


@pytest.mark.parametrize(
    ("claims", "code"),
    [
        ({}, DENIED),
        ({"security": handshake.NONE}, DENIED),
        ({"flags": handshake.SAME_USER}, DENIED),
        ({"credential": handshake.LINK, "id": b"\1"}, STALE),
    ],
    ids=["nothing", "a lax level", "the same user", "a link"],
)
def test_what_a_hello_claims_stands_in_for_no_proof(published, claims, code):
    _, client = published
    answer = drain(client, handshake.hello(**claims, ends=handshake.ends_of(client)))
    assert code_of(answer[24:]) == code


@pytest.mark.parametrize(
    ("key", "terms"),
    [(None, 0), (None, handshake.TRUSTED), ("key", handshake.ENCRYPTED)],
    ids=["in the clear", "unproved", "without the key"],
)
def test_a_client_proves_nothing_to_a_server_that_offers_less(far, key, terms):
    here = far(key=key)
    with socket.create_server(split_address(FAR_ADDRESS)) as server:
        address = Address(*server.getsockname())
        ticket = ferry.Ticket._make(address, b"O" * 16, 1, b"S" * 16)

        def play(index):
            if index == 0:
                with pytest.raises(ferry.AccessDeniedError, match="offers less security"):
                    here.engine.open(ticket)
                return None
            with server.accept()[0] as client:
                handshake.receive(client, handshake.HELLO_BYTES)
                client.sendall(handshake.challenge(terms))
                return handshake.receive(client, 1000)

        assert in_threads(2, play)[1] == b""


def test_an_engine_of_the_last_release_is_told_our_version_at_once(published):
    _, client = published
    # Its hello is shorter than ours, and it then waits.
    client.sendall(b"TFRY" + struct.pack("<I", 1) + bytes(48))
    assert handshake.receive(client, 1000) == handshake.PREAMBLE
