"""What an operator sees: counters at both ends, timings, the log and the collector."""

import contextlib
import gc
import io
import logging
import math
import socket
import time

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, generate_latest

import tensorferry as ferry
from tensorferry.integrations.prometheus import FerryCollector
from tests.support import KiB, MiB, eventually
from tests.support.channels import connected, connected_to
from tests.support.relay import split_address

TRANSPORTS = ["mapped", "cma", "ring", "tcp"]


def rows(source, operation):
    every = source.stats()["operations"] if source else ferry.operation_stats()
    return [row for row in every if row["operation"] == operation]


def total(source, operation, field="bytes"):
    return sum(row[field] for row in rows(source, operation))


def logged(caplog, *words):
    eventually(lambda: any(all(word in text for word in words) for text in caplog.messages))
    assert {record.name for record in caplog.records} == {"tensorferry"}


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("size", [64, 20 * MiB])
def test_both_ends_count_reads_and_writes(transport, size):
    with (
        ferry.Engine(transports=[transport]) as owner,
        ferry.Engine(transports=[transport]) as peer,
    ):
        remote = peer.open(owner.register(owner.empty(size, np.uint8), writable=True).ticket)
        for _ in range(3):
            remote.read(local := peer.empty(size, np.uint8))
        remote.write(local)

        (read,) = rows(peer, "read")
        assert (read["transport"], read["peer"]) == (transport, owner.address)
        assert (read["count"], read["bytes"], read["errors"]) == (3, 3 * size, {})
        latency = read["latency"]
        assert 1 <= latency["count"] == latency["buckets"][math.inf] <= 3
        mean = latency["sum"] / latency["count"]
        assert (
            0 < mean <= min(top for top, n in latency["buckets"].items() if n == latency["count"])
        )
        assert peer.stats()["transports"][transport]["bytes_read"] == 3 * size

        eventually(lambda: total(owner, "serve_write") == total(peer, "write") == size)
        (served,) = rows(owner, "serve_read")
        assert (served["transport"], served["peer"]) == (transport, peer.address)
        assert served["bytes"] == 3 * size


def test_an_owner_keeps_the_count_of_a_local_reader_that_was_killed(engine, spawn):
    reader = spawn()
    reader.call(
        lambda site, ticket: site.engine.open(ticket).read() is None,
        engine.register(bytes(KiB)).ticket,
    )
    reader.kill()
    eventually(lambda: engine.stats()["connections"] == 0)
    assert total(engine, "serve_read") == KiB


def test_wrong_keys_are_counted_and_logged_without_a_secret(caplog):
    with ferry.Engine(key="the right key", transports=["tcp"]) as owner:
        ticket = owner.register(b"data").ticket
        for _ in range(3):
            with ferry.Engine(key="a wrong key") as peer, pytest.raises(ferry.AccessDeniedError):
                peer.open(ticket)
        eventually(lambda: [row["errors"] for row in rows(owner, "accept")] == [{"denied": 3}])
        logged(caplog, "refused a connection from 127.0.0.1", "different keys")
    assert not any(secret in caplog.text for secret in ("right key", "wrong key", str(ticket)))


def test_refused_requests_are_counted_by_kind_at_both_ends(caplog):
    with ferry.Engine() as owner, ferry.Engine() as peer:
        ticket = (region := owner.register(b"data")).ticket
        with pytest.raises(ferry.AccessDeniedError):
            peer.open(ferry.Ticket._make(ticket._address, ticket._owner, ticket._region, bytes(16)))
        region.close()
        with pytest.raises(ferry.StaleTicketError):
            peer.open(ticket)
        expected = [{"denied": 1, "stale": 1}]
        assert [row["errors"] for row in rows(peer, "request")] == expected
        eventually(lambda: [row["errors"] for row in rows(owner, "serve_request")] == expected)
        logged(caplog, f"refused a request of {peer.address}", "secret is wrong")


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_both_ends_count_messages(new_site, transport):
    here, there = (new_site(transports=[transport]) for _ in range(2))
    ours, theirs = connected(here, there)
    sending = ours.start_send(here.engine.empty(MiB, np.uint8))
    theirs.recv(bytearray(MiB))
    sending.wait()
    for engine, operation in (here.engine, "send"), (there.engine, "recv"):
        (row,) = rows(engine, operation)
        assert (row["transport"], row["count"], row["bytes"]) == (transport, 1, MiB)
    with pytest.raises(ferry.TransferTimeoutError):
        theirs.recv(bytearray(1), timeout=0)
    assert {"timeout": 1} in [row["errors"] for row in rows(there.engine, "recv")]


def test_a_lost_peer_and_a_fall_back_are_logged(here, spawn, caplog):
    caplog.set_level(logging.INFO, "tensorferry")
    child = spawn()
    here.engine.open(child.call(lambda site: site.serve()))
    logged(caplog, "use cma; not mapped:", "engine.empty")
    channel = connected_to(here, child)
    child.kill()
    logged(caplog, f"lost the channel to {channel.peer}")


def test_nothing_is_printed_unless_logging_is_configured(spawn):
    def refuse(site):
        with ferry.Engine(key="one") as owner, contextlib.redirect_stderr(io.StringIO()) as printed:
            with pytest.raises(ferry.AccessDeniedError):
                site.engine.open(owner.register(b"data").ticket)
            eventually(lambda: rows(owner, "accept"))
            ferry._native.stop_log()  # It waits for the record.
        return printed.getvalue()

    assert spawn(fresh=True).call(refuse) == ""


def test_a_missing_key_and_a_stranger_are_counted_and_a_flood_is_thinned_out(
    caplog, monkeypatch, tmp_path
):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    with ferry.Engine(key="the key", transports=["tcp"]) as owner, ferry.Engine() as peer:
        with pytest.raises(ferry.AccessDeniedError):
            peer.open(owner.register(b"data").ticket)
        logged(caplog, "the end that connects has no key")
        for _ in range(300):
            with socket.create_connection(split_address(owner.address)) as stranger:
                stranger.sendall(b"GET / HTTP/1.1")
        eventually(lambda: rows(owner, "accept")[0]["errors"] == {"denied": 1, "invalid": 300})
        logged(caplog, "further log records of this second are dropped")
        assert len(caplog.records) < 300
    time.sleep(1)  # The next test's records are not to be dropped.


def test_a_fetch_counts_as_one_operation(new_site, engine):
    reader = new_site().engine
    share = engine.share({"a": np.zeros(KiB, np.uint8), "b": np.zeros(7, np.uint8)})
    reader.fetch(share.ticket)
    with pytest.raises(ferry.TransferTimeoutError):
        reader.fetch(share.ticket, min_version=5, timeout=0.05)
    assert (total(reader, "fetch", "count"), total(reader, "fetch")) == (1, KiB + 7)
    assert {"timeout": 1} in [row["errors"] for row in rows(reader, "fetch")]


def test_reads_from_an_owner_that_has_died_count_as_failed_reads(here, owner, caplog):
    remote = here.engine.open(owner.call(lambda site: site.serve()))
    owner.kill()
    eventually(lambda: here.engine.stats()["connections"] == 0)
    for _ in range(3):
        with pytest.raises(ferry.PeerLostError):
            remote.read()
    assert [row["errors"] for row in rows(here.engine, "read")] == [{"peer_lost": 3}]
    logged(caplog, f"lost the peer {remote.peer}")


def test_files_count_in_their_engine_and_checkpoints_in_the_process(engine, tmp_path):
    before = total(None, "file_write")
    with engine.open_file(tmp_path / "data", "w") as file:
        file.write(bytes(KiB))
        reading = file.start_read(bytearray(100))
        reading.wait()
    assert (total(engine, "file_write"), total(engine, "file_read")) == (KiB, 100)
    assert rows(engine, "file_read")[0]["transport"] == reading.transport
    assert min(reading.timings) >= 0 < sum(reading.timings)
    ferry.save({"x": np.zeros(MiB, np.uint8)}, tmp_path / "model.safetensors")
    assert total(engine, "file_write") == KiB
    assert (
        total(None, "file_write") - before == KiB + (tmp_path / "model.safetensors").stat().st_size
    )


def test_a_transfer_gives_its_timings(new_site, spawn):
    owner = spawn(transports=["tcp"])
    remote = new_site().engine.open(owner.call(lambda site: site.serve()))
    owner.freeze()
    reading = remote.start_read()
    with pytest.raises(ferry.TransferTimeoutError):
        reading.wait(0.2)
    assert reading.timings is None
    owner.thaw()
    reading.wait()
    assert 0 <= reading.timings.queued < 0.2 <= sum(reading.timings)


def test_the_collector_keeps_counting_what_a_closed_engine_did():
    registry = CollectorRegistry()
    registry.register(FerryCollector())

    def bytes_read():
        samples = (sample for family in registry.collect() for sample in family.samples)
        return sum(
            s.value
            for s in samples
            if s.name == "tensorferry_bytes_total" and s.labels["operation"] == "read"
        )

    before = bytes_read()
    with ferry.Engine() as engine:
        engine.open(engine.register(bytes(KiB)).ticket).read()
        assert bytes_read() == before + KiB
    del engine
    gc.collect()
    assert bytes_read() == before + KiB
    (summed,) = [
        row
        for row in ferry.operation_stats(by_peer=False)
        if (row["operation"], row["transport"]) == ("read", "cma")
    ]
    assert summed["bytes"] == sum(
        row["bytes"] for row in rows(None, "read") if row["transport"] == "cma"
    )
    assert b'tensorferry_latency_seconds_bucket{le="+Inf",operation="read"' in generate_latest(
        registry
    )
