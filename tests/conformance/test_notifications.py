"""Notifications, and the first promise: done means done."""

import time

import pytest

import tensorferry as ferry
from tests.support import (
    BIG,
    BRIEF,
    PATIENCE,
    SANITIZED,
    SMALL,
    KiB,
    MiB,
    pattern,
    promptly,
    settle,
    usage,
)


def receive(site, count):
    records = []
    while len(records) < count and (batch := site.engine.notifications(timeout=PATIENCE / 2)):
        records += batch
    return records


def payloads(site, count):
    return [record.payload for record in receive(site, count)]


def queued(site):
    return [record.payload for record in site.engine.notifications()]


@pytest.mark.parametrize("nbytes", [0, 5, 64 * KiB])
def test_a_notification_names_its_sender_and_its_region(here, owner, perform, nbytes):
    def describe(site):
        return [(r.payload, r.peer, r.region is site.region) for r in receive(site, 1)]

    payload = pattern(nbytes).tobytes()
    perform(here.engine.open(owner.serve(writable=False)), "notify", payload)
    assert owner.call(describe) == [(payload, here.engine.address, True)]


@pytest.mark.parametrize("nbytes", [0, SMALL, BIG])
def test_every_verb_can_carry_a_notification(here, owner, perform, nbytes):
    remote, buffer = here.engine.open(owner.serve(BIG)), here.blank(nbytes)
    perform(remote, "read", buffer, notify=b"read")
    perform(remote, "write", buffer, notify=b"")
    perform(remote, "read_blocks", buffer, [0], [0], nbytes, notify=b"read_blocks")
    perform(remote, "write_blocks", buffer, [0], [0], nbytes, notify=b"write_blocks")
    assert owner.call(payloads, 4) == [b"read", b"", b"read_blocks", b"write_blocks"]
    assert owner.call(queued) == []


def test_notifications_arrive_once_and_in_order(here, owner):
    remote = here.engine.open(owner.serve())
    sent = [b"%d" % index for index in range(1000)]
    for transfer in [remote.start_notify(payload) for payload in sent]:
        transfer.wait()
    assert owner.call(queued) == sent


def test_waiting_for_notifications_ends_empty_at_the_timeout(here):
    started = time.monotonic()
    with promptly():
        assert here.engine.notifications(timeout=BRIEF) == []
    assert time.monotonic() - started >= 0.9 * BRIEF


def test_a_notification_outlives_its_region(here, owner):
    remote = here.engine.open(owner.serve())
    remote.notify(b"before")
    owner.revoke()
    with pytest.raises(ferry.StaleTicketError):
        remote.notify(b"after")
    records = owner.call(lambda site: [(r.payload, r.region) for r in site.engine.notifications()])
    assert records == [(b"before", None)]


def test_a_full_queue_refuses_the_sender_until_it_is_drained(here, owner):
    remote, payload = here.engine.open(owner.serve()), bytes(64 * KiB)
    accepted = 0
    with pytest.raises(ferry.UnavailableError):
        for _ in range(1100):
            remote.notify(payload)
            accepted += 1
    assert 1000 <= accepted <= 1024
    here.check_round_trip(remote)
    assert owner.call(lambda site: len(receive(site, accepted))) == accepted
    remote.notify(b"again")
    assert owner.call(queued) == [b"again"]


@pytest.mark.parametrize("nbytes", [SMALL, 2_400_000, BIG])
def test_the_bytes_are_in_place_when_a_write_returns(here, new_site, nbytes):
    # With both engines in this process, the check follows within microseconds.
    other = new_site()
    remote = here.engine.open(other.serve(nbytes))
    values = [pattern(nbytes, seed) for seed in (1, 2)]
    sources = [here.array(each) for each in values]
    for index in range(60):
        remote.write(sources[index % 2])
        other.expect(other.served[-SMALL:], values[index % 2][-SMALL:])
        other.expect(other.served, values[index % 2])


@pytest.mark.parametrize("attached", [True, False], ids=["attached", "separate"])
@pytest.mark.parametrize("nbytes", [2_400_000, 9 * MiB])
def test_a_notification_never_overtakes_its_data(here, owner, attached, nbytes):
    def prepare(site):
        site.values = [pattern(nbytes, seed) for seed in (1, 2)]

    def check_on_arrival(site):
        values = site.values[payloads(site, 1)[0][0]]
        site.expect(site.served[::-4093], values[::-4093])
        site.expect(site.served, values)

    remote = here.engine.open(owner.serve(nbytes))
    owner.call(prepare)
    sources = [here.filled(nbytes, seed) for seed in (1, 2)]
    for index in [0, 1] * 10:
        owner.begin(check_on_arrival)
        if attached:
            remote.write(sources[index], notify=bytes([index]))
        else:
            remote.start_write(sources[index])
            remote.notify(bytes([index]))
        owner.result()


@pytest.mark.parametrize("attached", [True, False], ids=["attached", "separate"])
def test_the_owner_may_reuse_memory_once_told_that_it_was_read(here, owner, attached):
    def refill_on_arrival(site, seed):
        values = pattern(BIG, seed)
        receive(site, 1)
        site.store(site.served[-MiB:], values[-MiB:])
        site.store(site.served, values)

    remote, dst = here.engine.open(owner.serve(BIG)), here.blank(BIG)
    for seed in range(8):
        owner.begin(refill_on_arrival, seed + 1)
        expected = pattern(BIG, seed)
        transfer = remote.start_read(dst, notify=b"done" if attached else None)
        if not attached:
            remote.notify(b"done")
        here.expect(transfer.wait(), expected)
        owner.result()


def test_a_refused_transfer_sends_no_notification(here, owner, verb):
    remote = here.engine.open(owner.serve())
    with pytest.raises(ferry.OutOfRangeError):
        getattr(remote, verb)(here.blank(SMALL + 1), notify=b"refused")
    remote.notify(b"next")
    assert owner.call(queued) == [b"next"]


def test_a_notification_fails_with_the_transfer_that_it_follows(here, owner, stalling_verb):
    remote = here.engine.open(owner.serve(BIG))
    with owner.frozen():
        transfer = getattr(remote, f"start_{stalling_verb}")(here.blank(BIG))
        notification = remote.start_notify(b"all done")
        assert transfer.cancel()
    with promptly(), pytest.raises(ferry.FerryError):
        notification.wait()
    remote.notify(b"next")
    settle()
    assert owner.call(queued) == [b"next"]


def test_a_long_line_of_notifications_is_cheap_to_keep_and_to_fail(spawn, owner):
    def line_up(site):
        before = usage().private_bytes
        site.line = [site.remote.start_notify(b"") for _ in range(2000)]
        return usage().private_bytes - before

    sender, ticket = spawn(fresh=True), owner.serve()
    sender.connect(ticket)
    with owner.frozen():
        growth = sender.call(line_up)
        with pytest.raises(ferry.TransferCancelledError) as caught:
            sender.call(lambda site: (site.line[0].cancel(), site.line[-1].wait()))
    assert SANITIZED or growth < 16 * MiB
    assert len(str(caught.value)) < 500


def test_a_cancelled_write_never_announces_wrong_bytes(here, owner):
    remote, src = here.engine.open(owner.serve(BIG)), here.filled(BIG, seed=1)
    here.check_round_trip(remote)
    with owner.frozen():
        transfer = remote.start_write(src, notify=b"written")
        settle()
        assert transfer.cancel()
        here.store(src, 0)
    remote.notify(b"next")
    settle()
    arrived = owner.call(queued)
    assert b"next" in arrived
    if b"written" in arrived:
        owner.expect_pattern(seed=1)
