"""What the network sees, and what happens when it changes that. A relay stands for the network."""

import ctypes
import os

import pytest

import tensorferry as ferry
from tests.support import (
    BIG,
    MARK,
    PROMPT,
    SMALL,
    KiB,
    MiB,
    handshake,
    listening_ports,
    pattern,
    promptly,
)
from tests.support.relay import split_address
from tests.support.site import FAR_ADDRESS

NBYTES = 300 * KiB


@pytest.fixture
def pair(new_site, relay):
    """Makes a client, and an owner that it reaches through the relay."""

    def pair(**options):
        before = listening_ports()
        owner = new_site(advertise=relay.address, **options)
        relay.target = ("127.0.0.1", *(set(listening_ports()) - set(before)))
        return new_site(transports=["tcp"], timeout=1, **options), owner

    return pair


def recording(relay):
    return b"".join(link.from_client + link.from_server for link in relay.links)


@pytest.mark.parametrize("security", ["encrypt", "authenticate", "none"])
def test_no_secret_is_ever_seen_and_data_only_if_asked_for(pair, relay, security):
    here, owner = pair(security=security, key=b"a key that nobody could miss")
    ticket, share = owner.serve(BIG), owner.engine.share({"a name to hide": owner.filled(SMALL)})
    remote = here.engine.open(ticket, timeout=PROMPT)
    for _ in range(2):  # The second read has further connections.
        here.expect(remote.read(timeout=PROMPT), pattern(BIG))
    remote.notify(b"a private word")
    here.engine.fetch(share.ticket)

    seen = recording(relay)
    assert len(relay.links) > 1
    secrets = [region.ticket._secret for region in owner.engine._regions.values()]
    for hidden in (*secrets, b"nobody could miss", b"a private word", b"a name to hide"):
        assert hidden not in seen
    samples = [pattern(BIG)[at : at + 16].tobytes() for at in range(0, BIG - 16, 256 * KiB + 1)]
    assert any(sample in seen for sample in samples) == (security != "encrypt")


def test_a_channel_and_its_further_connections_are_encrypted(new_site, relay):
    here, there = (new_site(transports=["tcp"]) for _ in range(2))
    listener = there.engine.listen_blocking()
    relay.target = split_address(listener.address)
    ours, theirs = here.engine.connect_blocking(relay.address), listener.accept()
    for message in (b"plain text" * 9, b"plain text" * MiB, b"plain text" * MiB):
        receiving = theirs.start_recv(got := bytearray(len(message)))
        ours.send(message)
        assert receiving.wait() and got == message
    assert len(relay.links) > 1
    assert b"plain text" not in recording(relay)


def test_it_is_tls_1_3_with_a_fresh_key_exchange(pair, relay):
    here, owner = pair()
    here.engine.open(owner.serve())
    record = bytes(
        relay.links[0].from_server[handshake.CHALLENGE_BYTES + handshake.WELCOME_BYTES :]
    )
    assert record[0] == 22 and record[5] == 2, "no ServerHello"
    suite_at = 44 + record[43]
    assert record[suite_at : suite_at + 2] == b"\x13\x01"
    rest, extensions = record[suite_at + 5 : 5 + int.from_bytes(record[3:5])], {}
    while rest:
        end = 4 + int.from_bytes(rest[2:4])
        extensions[int.from_bytes(rest[:2])], rest = rest[4:end], rest[end:]
    pre_shared_key, supported_versions, key_share = 41, 43, 51
    assert extensions.keys() == {pre_shared_key, supported_versions, key_share}
    assert extensions[supported_versions] == b"\3\4"


def records(chunks):
    """Takes the whole TLS records off the front of a bytearray."""
    while len(chunks) >= 5 and len(chunks) >= (end := 5 + int.from_bytes(chunks[3:5])):
        yield bytes(chunks[:end])
        del chunks[:end]


def changing_the_third_record(change):
    """An edit for the relay, which must begin between two records. `change` gets the last two."""
    pending, passed = bytearray(), []

    def edit(chunk):
        pending.extend(chunk)
        edited = b""
        for record in records(pending):
            passed.append(record)
            edited += change(*passed[-2:]) if len(passed) == 3 else record
        return edited

    return edit


CHANGES = {
    "a flipped bit": lambda _, record: record[:99] + bytes([record[99] ^ 1]) + record[100:],
    "a repeated record": lambda earlier, record: earlier + record,
    "a dropped record": lambda _, record: b"",
    "a shortened record": lambda _, record: record[:-1],
    "a record in the clear": lambda _, record: b"\x17\3\3\0\x20" + bytes(32) + record,
    "a forged end": lambda _, record: b"\x15\3\3\0\2\1\0",
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_read_fails_with_no_wrong_byte_and_the_next_works(pair, relay, name):
    here, owner = pair()
    remote, dst = here.engine.open(owner.serve(NBYTES)), here.blank(NBYTES)
    relay.links[0].edit_from_server = changing_the_third_record(CHANGES[name])
    with promptly(), pytest.raises(ferry.PeerLostError, match="changed or damaged"):
        remote.read(dst)
    assert ((dst == pattern(NBYTES)) | (dst == MARK)).all()
    here.expect(remote.read(), pattern(NBYTES))


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_write_fails_with_no_wrong_byte_and_no_notification(pair, relay, name):
    here, owner = pair()
    remote = here.engine.open(owner.serve(NBYTES))
    relay.links[0].edit_from_client = changing_the_third_record(CHANGES[name])
    with promptly(), pytest.raises(ferry.PeerLostError):
        remote.write(here.filled(NBYTES, seed=1), notify=b"done")
    assert ((owner.served == pattern(NBYTES)) | (owner.served == pattern(NBYTES, 1))).all()
    assert owner.engine.notifications() == []


def test_a_read_that_is_cut_off_between_two_records_fails(pair, relay):
    def cut(earlier, record):
        link.cut()
        return b""

    here, owner = pair()
    remote, link = here.engine.open(owner.serve(NBYTES)), relay.links[0]
    link.edit_from_server = changing_the_third_record(cut)
    with promptly(), pytest.raises(ferry.PeerLostError):
        remote.read()


def test_a_write_that_is_played_again_on_its_connection_does_not_land(pair, relay):
    here, owner = pair()
    remote, link = here.engine.open(owner.serve()), relay.links[0]
    before = len(link.from_client)
    remote.write(here.filled(SMALL, seed=1))
    first_write = bytes(link.from_client[before:])
    remote.write(here.filled(SMALL, seed=2))
    link.edit_from_client = lambda chunk: first_write + chunk
    with pytest.raises(ferry.PeerLostError):
        remote.read()
    owner.expect(owner.served, pattern(SMALL, seed=2))


@pytest.mark.parametrize("side", ["edit_from_client", "edit_from_server"])
def test_no_byte_of_the_handshake_can_be_changed(pair, relay, side):
    def flipping(at):
        def edit(chunk):
            nonlocal at
            changed = bytearray(chunk)
            if 0 <= at < len(chunk):
                changed[at] ^= 1
            at -= len(chunk)
            return changed

        return edit

    here, owner = pair()
    ticket = owner.serve()
    from_client = handshake.HELLO_BYTES + handshake.PROOF_BYTES
    from_server = handshake.CHALLENGE_BYTES + handshake.WELCOME_BYTES
    for at in range(from_client if side == "edit_from_client" else from_server):
        relay.prepare = lambda link, at=at: setattr(link, side, flipping(at))
        with pytest.raises(ferry.FerryError):
            here.engine.open(ticket, timeout=PROMPT)
    relay.prepare = lambda link: None
    here.check_round_trip(here.engine.open(ticket))


@pytest.mark.slow
def test_a_connection_outlasts_a_change_of_keys(new_site):
    here, owner = (new_site(address=FAR_ADDRESS, transports=["tcp"]) for _ in range(2))
    # Reads of this size stay on one connection, whose keys change after 16 GiB.
    remote, dst = here.engine.open(owner.serve(2 * MiB)), here.blank(2 * MiB)
    for _ in range(8500):
        remote.read(dst)
    here.expect(remote.read(), pattern(2 * MiB))
    assert [
        row["count"] for row in owner.engine.stats()["operations"] if row["operation"] == "accept"
    ] == [1]


def test_openssl_is_loaded_only_when_a_peer_must_prove_something(spawn):
    def loaded():
        try:
            return bool(ctypes.CDLL("libssl.so.3", os.RTLD_NOLOAD))
        except OSError:
            return False

    def use(site):
        with ferry.Engine() as owner, ferry.Engine() as near:
            ticket = owner.register(b"data").ticket
            near.open(ticket).read()
            before = loaded()
            with ferry.Engine(transports=["tcp"]) as far:
                far.open(ticket).read()
        return before, loaded()

    assert spawn(launcher=["env"], engine=False).call(use) == (False, True)


def test_a_missing_openssl_is_named_at_either_end(spawn, new_site, tmp_path):
    (tmp_path / "libssl.so.3").write_text("no library")
    lacking = spawn(launcher=["env", f"LD_LIBRARY_PATH={tmp_path}"], transports=["tcp"])
    here = new_site()
    with pytest.raises(ferry.UnavailableError, match=r"end that listens.*install OpenSSL 3"):
        here.engine.open(lacking.serve())
    with pytest.raises(ferry.UnavailableError, match="install OpenSSL 3"):
        lacking.connect(here.serve())
