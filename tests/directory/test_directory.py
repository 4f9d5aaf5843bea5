"""The clients of the embedded directory and a real etcd."""

import dataclasses
import json
import pickle
import socket

import pytest

import tensorferry as ferry
from tensorferry._directory import EmbeddedDirectory, Entry, EtcdDirectory
from tensorferry._engine.address import Address
from tests.support import BRIEF, PATIENCE, eventually, promptly
from tests.support.etcd import running_etcd

ANY_PORT = Address("127.0.0.1", 0)


@pytest.fixture(scope="module", params=["embedded", "etcd"])
def directory(request):
    if request.param == "etcd":
        with running_etcd() as address:
            yield EtcdDirectory([Address.parse(address)], PATIENCE)
    else:
        with EmbeddedDirectory(ANY_PORT) as server:
            yield server.client


@pytest.fixture
def embedded():
    with EmbeddedDirectory(ANY_PORT) as server:
        yield server


def test_an_entry_is_there_until_it_is_removed(directory):
    entry = Entry(directory, "/a/é", b"\x00\xff", 60)
    assert directory.get("/a/é") is None
    entry.keep()
    assert directory.get("/a/é") == b"\x00\xff"
    assert directory.get("/a") is None
    entry.remove()
    assert directory.get("/a/é") is None


def test_only_a_renewed_lease_lasts_and_a_lost_entry_comes_back(directory):
    kept, left = directory.grant(2), Entry(directory, "left", b"2", 2)
    directory.put("kept", b"1", kept)
    left.keep()
    eventually(lambda: directory.renew(kept) and directory.get("left") is None, PATIENCE)
    assert directory.get("kept") == b"1"
    left.keep()
    assert directory.get("left") == b"2"


def test_a_successor_keeps_its_entry_when_the_old_lease_ends(directory):
    old, new = Entry(directory, "node", b"old", 60), Entry(directory, "node", b"new", 60)
    old.keep()
    new.keep()
    old.remove()
    assert directory.get("node") == b"new"


def test_members_that_are_dead_or_silent_are_passed_over():
    with running_etcd() as live, socket.socket() as dead, socket.create_server(ANY_PORT) as silent:
        dead.bind(ANY_PORT)
        members = [Address(*each.getsockname()) for each in (dead, silent)]
        with promptly(), pytest.raises(ferry.UnavailableError, match=r"refused.*timed out"):
            EtcdDirectory(members, BRIEF).get("key")
        several = EtcdDirectory([members[0], Address.parse(live)])
        assert several.get("absent") is None
        assert several.members[0] == Address.parse(live)


@pytest.mark.parametrize(
    "request_",
    [
        b"{",
        b'["kv/range", []]',
        b'["kv/range", {"key": []}]',
        b'["kv/put", {"key": "a", "value": "b", "lease": 7}]',
        b'["lease/grant", {"TTL": 1e999}]',
        b"[" * 4000,
        b"[" * 5000,
        b'["watch", {}]',
    ],
    ids=lambda request: f"{request[:30]}-{len(request)}",
)
def test_the_embedded_one_refuses_a_bad_request_and_goes_on(embedded, request_):
    assert json.loads(embedded.client._ask(request_)).keys() == {"error"}
    assert embedded.client.get("a") is None


def test_the_embedded_one_admits_only_copies_of_its_client(embedded, engine):
    client = pickle.loads(pickle.dumps(embedded.client))
    client.put("a", b"1", client.grant(60))
    guess = dataclasses.replace(client, secret=client.secret[:8] + bytes(16))
    with pytest.raises(ferry.AccessDeniedError, match="secret is wrong"):
        guess.get("a")
    with pytest.raises(ferry.AccessDeniedError, match="only the members"):
        engine.connect_blocking(str(embedded.address))
    assert client.get("a") == b"1"
    assert repr(client.secret) not in repr(client)


def test_a_silent_client_stalls_neither_others_nor_closing():
    with (
        EmbeddedDirectory(ANY_PORT) as server,
        socket.create_connection(server.address),
        promptly(),
    ):
        assert server.client.get("a") is None
        server.close()
        EmbeddedDirectory(server.address).close()


def test_a_full_directory_refuses_only_new_entries_until_some_run_out(embedded, monkeypatch):
    monkeypatch.setattr("tensorferry._directory.embedded._MAX_ENTRIES", 2)
    directory = embedded.client
    lasting, brief = directory.grant(60), directory.grant(60)
    directory.put("a", b"1", lasting)
    directory.put("b", b"2", brief)
    with pytest.raises(ferry.UnavailableError, match="full at 2 entries"):
        directory.put("c", b"3", lasting)
    directory.put("a", b"new", lasting)
    directory.revoke(brief)
    directory.put("c", b"3", lasting)
    assert [directory.get(key) for key in "abc"] == [b"new", None, b"3"]


def test_a_port_in_use_is_named(embedded):
    with pytest.raises(ferry.UnavailableError, match=f"{embedded.address}.*in use"):
        EmbeddedDirectory(embedded.address)
