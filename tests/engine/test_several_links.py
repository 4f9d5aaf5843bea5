"""An owner with two addresses, on two links between two network namespaces."""

import contextlib
import time
from pathlib import Path

import numpy as np
import pytest

import tensorferry as ferry
from tests.support import (
    BIG,
    MARK,
    PATIENCE,
    SMALL,
    KiB,
    Loop,
    MiB,
    assert_same,
    eventually,
    pattern,
    promptly,
    verbs,
)
from tests.support.hosts import IPV4, SECOND_IPV4, add_second_link, ip, launcher, limit

LINKS = ("wire", "wire2")
ADDRESSES = [IPV4[0], SECOND_IPV4[0]]
NBYTES = 24 * MiB + 7
TRANSPORT = "rdma" if verbs.KIND else "tcp"
over_tcp = pytest.mark.skipif(TRANSPORT != "tcp", reason="the bytes must take the links")


@pytest.fixture
def ends(hosts, spawn):
    add_second_link(hosts)
    for host in hosts:
        for link in LINKS:
            limit(host, link, "100mbit")
    options = {"address": "0.0.0.0:0", "advertise": ADDRESSES}, {}
    return [
        spawn(launcher=launcher(host), transports=[TRANSPORT], **own)
        for host, own in zip(hosts, options, strict=True)
    ]


@contextlib.contextmanager
def down(host, link):
    ip("-n", host, "link", "set", link, "down")
    try:
        yield
    finally:
        ip("-n", host, "link", "set", link, "up")


def carried(child):
    """The bytes that each link has carried, either way."""
    rows = [line.split() for line in Path(f"/proc/{child.pid}/net/dev").read_text().splitlines()]
    totals = {row[0].rstrip(":"): int(row[1]) + int(row[9]) for row in rows[2:]}
    return np.array([totals[link] for link in LINKS])


def both_carry(user, verb="read"):
    before = carried(user)
    user.call(lambda site: getattr(site.remote, verb)(pattern(2 * BIG)))
    return min(carried(user) - before) > BIG / 2


@over_tcp
@pytest.mark.parametrize("verb", ["read", "write"])
@pytest.mark.parametrize(("side", "link"), [(0, 0), (1, 1)], ids=["owner-first", "user-second"])
def test_a_transfer_outlasts_a_link_which_is_used_once_it_is_back(hosts, ends, verb, side, link):
    def start(site):
        site.buffer = pattern(NBYTES, 1)
        site.transfer = getattr(site.remote, f"start_{verb}")(site.buffer)

    owner, user = ends
    user.connect(owner.serve(NBYTES))
    before = carried(user)
    user.call(start)
    eventually(lambda: min(carried(user) - before) > MiB, PATIENCE)
    with down(hosts[side], LINKS[link]), promptly(25):
        assert not user.call(lambda site: site.transfer.done())
        user.call(lambda site: site.transfer.wait())
    assert_same(user.call(lambda site: site.buffer), pattern(NBYTES, verb == "write"))
    owner.expect_pattern(verb == "write")
    eventually(lambda: both_carry(user, verb), PATIENCE)


@over_tcp
def test_no_byte_of_a_write_lands_twice_or_late(hosts, ends):
    def mark_what_lands(site):
        """Takes each byte once it has landed, so that a second landing would show."""
        site.served[:], expected = MARK, pattern(NBYTES, 1)
        site.landings = np.zeros(NBYTES // KiB, int)

        def take():
            landed = np.flatnonzero(site.served[: NBYTES - KiB : KiB] != MARK)
            assert_same(site.served[landed * KiB], expected[landed * KiB])
            site.served[landed * KiB] = MARK
            site.landings[landed] += 1
            time.sleep(0.01)

        site.loop = Loop(take)

    owner, user = ends
    user.connect(owner.serve(NBYTES))
    owner.call(mark_what_lands)
    before = carried(user)
    user.begin(lambda site: site.remote.write(pattern(NBYTES, 1)))
    eventually(lambda: min(carried(user) - before) > 2 * MiB, PATIENCE)
    with down(hosts[0], LINKS[1]):
        user.result()
    user.call(lambda site: site.remote.read(np.empty(SMALL, np.uint8)))
    time.sleep(2)  # The kernel sends again what it still holds, now that the link is back.
    owner.call(lambda site: (site.loop.advance(), site.loop.stop()))
    assert set(owner.call(lambda site: site.landings)) == {1}


def test_small_writes_and_notifications_arrive_once_and_in_order(hosts, ends):
    def keep_writing(site):
        site.sent = 0

        def step():
            numbers = range(site.sent + 1, site.sent + 9)
            writes = [site.remote.start_write(np.full(8, n).view(np.uint8)) for n in numbers]
            site.remote.notify(b"%d" % numbers[-1])
            assert all(write.done() for write in writes)
            site.sent = numbers[-1]
            assert site.remote.read(np.empty(64, np.uint8)).view(int).tolist() == [site.sent] * 8
            time.sleep(0.002)

        site.loop = Loop(step)
        site.loop.advance()

    owner, user = ends
    user.connect(owner.serve(SMALL))
    user.call(keep_writing)
    for link in LINKS:
        with down(hosts[0], link):
            user.call(lambda site: site.loop.advance(20))
    sent = user.call(lambda site: (site.loop.stop(), site.sent)[1])
    heard = owner.call(lambda site: [int(each.payload) for each in site.engine.notifications()])
    assert heard == list(range(8, sent + 1, 8))


@verbs.needs("double")
def test_reads_become_one_sided_again_on_the_connection_that_takes_over(hosts, ends):
    def read_is_direct(site):
        site.remote.notify(b"")
        (transfer := site.remote.start_read(buffer := np.empty(MiB, np.uint8))).wait()
        assert_same(buffer, pattern(MiB))
        return "rdma" not in transfer.passed_over

    owner, user = ends
    user.connect(owner.serve(MiB))
    for link in LINKS:
        with down(hosts[0], link):
            eventually(lambda: user.call(read_is_direct), PATIENCE)


@pytest.mark.parametrize("link", LINKS)
def test_a_ticket_opens_while_either_link_is_down(hosts, ends, link):
    owner, user = ends
    ticket = ferry.Ticket.parse(str(owner.serve(SMALL)))
    assert ticket.address == owner.address and owner.address.startswith(f"{ADDRESSES[0]}:")
    with down(hosts[0], link), promptly():
        user.connect(ticket)
        user.check_round_trip()


def test_an_owner_that_dies_is_noticed_at_once_even_with_a_link_down(hosts, ends):
    owner, user = ends
    user.keep_moving(ticket := owner.serve(BIG), "write")
    with down(hosts[0], LINKS[1]):
        owner.kill()
        with pytest.raises(ferry.PeerLostError):
            user.call(lambda site: site.loop.join(15))
        with pytest.raises(ferry.PeerLostError), promptly(15):
            user.connect(ticket)


@over_tcp
def test_a_transfer_outlasts_a_short_loss_of_every_link(hosts, ends):
    owner, user = ends
    user.connect(owner.serve(NBYTES))
    before = carried(user)
    user.begin(lambda site: site.expect(site.remote.read(), pattern(NBYTES)))
    eventually(lambda: min(carried(user) - before) > MiB, PATIENCE)
    with down(hosts[0], LINKS[0]), down(hosts[0], LINKS[1]):
        time.sleep(5)
    user.result()


@over_tcp
def test_a_slow_link_is_given_little(hosts, ends):
    owner, user = ends
    limit(hosts[0], LINKS[1], "1mbit")
    user.connect(owner.serve(NBYTES))
    before = carried(user)
    user.call(lambda site: site.expect(site.remote.read(), pattern(NBYTES)))
    assert (carried(user) - before)[1] < NBYTES / 12


@over_tcp
def test_a_subscription_by_url_takes_both_links_and_outlasts_that_of_its_url(hosts, ends):
    def share(site):
        site.weights = pattern(NBYTES)
        site.share = site.engine.share({"w": site.weights}, name="policy")
        return site.share.url

    def subscribe(site, url):
        site.into = {"w": np.empty(NBYTES, np.uint8)}
        site.subscription = site.engine.subscribe(url, into=site.into)

    def sync(site, version):
        site.subscription.sync(min_version=version)
        assert_same(site.into["w"], pattern(NBYTES, version))

    owner, user = ends
    user.call(subscribe, owner.call(share))
    before = carried(user)
    user.call(sync, 0)
    assert min(carried(user) - before) > NBYTES / 5
    with down(hosts[0], LINKS[0]):
        owner.call(
            lambda site: (site.store(site.weights, pattern(NBYTES, 1)), site.share.publish())
        )
        user.call(sync, 1)


@over_tcp
def test_a_frozen_owner_keeps_its_connections(ends):
    owner, user = ends
    user.connect(owner.serve(NBYTES))
    assert both_carry(user, "write")
    with owner.frozen():
        user.begin(lambda site: site.remote.write(pattern(NBYTES, 1)))
        time.sleep(4)
    user.result()
    owner.expect_pattern(1)
    rows = user.call(lambda site: site.engine.stats()["operations"])
    assert sum(row["count"] for row in rows if row["operation"] == "request") == 1


@pytest.mark.parametrize(
    ("address", "advertise", "cause"),
    [
        ("127.0.0.1:0", [], "1 to 16 addresses"),
        ("127.0.0.1:0", ["127.0.0.1", "127.0.0.2"], "cannot be reached at several"),
        ("127.0.0.1:0", ["127.0.0.1:5", "0.0.0.0:5"], "no peer can reach"),
        ("127.0.0.1:0", ["127.0.0.1:5", "not an address"], "is not an address"),
    ],
)
def test_a_bad_list_of_addresses_is_refused(address, advertise, cause):
    with pytest.raises(ferry.InvalidArgumentError, match=cause):
        ferry.Engine(address, advertise=advertise)
