"""What the rdma transport does beyond the conformance suite."""

import logging
import os
import resource

import numpy as np
import pytest

import tensorferry as ferry
from tensorferry import _rdma
from tests.collectives.ranks import check_allreduce, join
from tests.support import (
    CASES,
    MARK,
    PATIENCE,
    SMALL,
    KiB,
    MiB,
    assert_marked,
    assert_same,
    channels,
    eventually,
    marked,
    pattern,
    verbs,
)

pytestmark = verbs.needs("double", "guest", "card")
cuts_links = verbs.needs("double", "guest")

LARGE = 8 * MiB + 5


@pytest.fixture
def case():
    return CASES[0]


def ends(*links):
    """The options of two engines that these links join. A card's host keeps all its devices."""
    if verbs.KIND == "card":
        return {}, {}
    return tuple({"rdma_devices": devices} for devices in zip(*map(verbs.link, links), strict=True))


@pytest.fixture
def pair(spawn, new_site):
    def pair(*links, **options):
        theirs, ours = ends(*links or [0])
        return spawn(**theirs, **options), new_site(**ours, **options)

    return pair


def counted(site, operation, field="bytes", device=""):
    rows = site.engine.stats()["operations"]
    return sum(
        row[field]
        for row in rows
        if row["operation"] == operation and row["peer"].startswith(device)
    )


def test_a_large_read_goes_straight_from_one_array_into_the_other(pair):
    owner, here = pair()
    remote = here.engine.open(owner.serve(LARGE))
    with owner.frozen():
        assert_same(remote.read(marked(LARGE)), pattern(LARGE))
    assert (remote.transport, remote.encrypted) == ("rdma", False)
    assert "rdma" not in remote.passed_over
    assert (counted(here, "nic_direct"), counted(here, "nic_staged")) == (LARGE, 0)


def test_the_owner_pulls_a_large_write_straight_from_its_source(pair):
    owner, here = pair()
    here.engine.open(owner.serve(LARGE)).write(pattern(LARGE, 1))
    owner.expect_pattern(1)
    assert (owner.call(counted, "nic_direct"), owner.call(counted, "nic_staged")) == (LARGE, 0)


def test_a_large_message_goes_straight_into_its_receive(pair):
    sender, here = pair()
    channel = channels.connected_to(here, sender)
    sender.begin(lambda site: site.channel.send(pattern(LARGE)))
    channel.recv(buffer := marked(LARGE))
    sender.result()
    assert_same(buffer, pattern(LARGE))
    assert (channel.transport, counted(here, "nic_direct")) == ("rdma", LARGE)


@pytest.mark.parametrize("registered", [False, True])
def test_a_batch_of_blocks_takes_no_round_trip_for_each(pair, registered):
    count, size = 4096, KiB
    owner, here = pair()
    remote = here.engine.open(owner.serve(count * size))
    cache = marked(8 * count * size).reshape(count, 8, size)
    region = here.engine.register(cache) if registered else None
    order = np.random.default_rng(0).permutation(count)
    with owner.frozen():
        remote.read_blocks(cache, order * 8 * size, np.arange(count) * size, size)
    assert_same(cache[order, 0], pattern(count * size).reshape(count, size))
    assert_marked(cache[:, 1:])
    assert counted(here, "nic_direct" if region else "nic_staged") == count * size
    assert counted(here, "request", "count") == 1


def test_a_key_covers_no_byte_between_the_blocks_of_a_write_or_a_region(pair):
    owner, here = pair()
    rows = pattern(4096 * KiB).reshape(4096, KiB)
    transfer = here.engine.open(owner.serve(LARGE)).start_write(rows[::2])
    transfer.wait()
    assert "too many small pieces" in transfer.passed_over["rdma"]
    assert_same(owner.contents()[: rows.nbytes // 2], rows[::2].reshape(-1))

    with here.engine.register(rows[::2]) as region:
        owner.connect(region.ticket)
        assert_same(owner.call(lambda site: site.remote.read()), rows[::2])
        assert "too many small pieces" in owner.call(lambda site: site.remote.passed_over["rdma"])
    assert owner.call(counted, "nic_direct") == 0


def test_a_stale_key_reads_nothing_of_what_is_registered_next(pair):
    def register_again(site):
        site.region.close()
        site.served[:] = MARK
        site.region = site.engine.register(site.served)
        return site.region.ticket

    owner, here = pair()
    stale = here.engine.open(owner.serve(SMALL))
    fresh = here.engine.open(owner.call(register_again))
    buffer = pattern(SMALL, 1)
    with pytest.raises(ferry.StaleTicketError):
        stale.read(buffer)
    assert_same(buffer, pattern(SMALL, 1))
    assert_marked(fresh.read())


def test_closing_a_region_or_cancelling_fails_no_other_transfer(pair):
    def serve_another(site):
        site.other = site.engine.register(pattern(MiB))
        return site.other.ticket

    owner, here = pair()
    steady = here.engine.open(owner.serve(LARGE))
    for _ in range(3):
        doomed = here.engine.open(owner.call(serve_another))
        owner.call(lambda site: site.other.close())
        refused = doomed.start_read(marked(MiB))
        reading = steady.start_read(buffer := marked(LARGE))
        writing = steady.start_write(pattern(LARGE))
        steady.start_read(marked(LARGE)).cancel()
        with pytest.raises(ferry.StaleTicketError):
            refused.wait()
        reading.wait(), writing.wait()
        assert_same(buffer, pattern(LARGE))
        assert "rdma" not in reading.passed_over | writing.passed_over


def test_8_mib_of_locked_memory_are_enough_and_staging_is_named(spawn):
    def start(site, options):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (8 * MiB, 8 * MiB))
        site.start(CASES[0], **options)

    def use(site, ticket):
        with site.engine.open(ticket) as remote:
            assert_same(remote.read(), pattern(remote.nbytes))
            (write := remote.start_write(pattern(remote.nbytes, 1))).wait()
            return remote.transport, remote.passed_over["rdma"], write.passed_over["rdma"]

    launcher = ["setpriv", "--bounding-set", "-ipc_lock"] if os.geteuid() == 0 else ["env"]
    owner, user = (spawn(launcher=launcher, engine=False) for _ in range(2))
    for child, options in zip((owner, user), ends(0), strict=True):
        child.call(start, options)
    transport, *reasons = user.call(use, owner.serve(12 * MiB))
    owner.expect_pattern(1)
    assert transport == "rdma"
    assert all("stage" in reason and "`ulimit -l` is 8192 KiB" in reason for reason in reasons)
    # What is left over of a small ring takes the socket.
    assert user.call(counted, "nic_staged") >= 4 * MiB


def test_collectives_read_the_other_ranks_memory(spawn, tmp_path):
    def reduce(site):
        check_allreduce(site.group, 1_000_001)
        used = {each.transport for each in site.group._mesh.channels.values()}
        site.group.close()
        return used, sum(
            row["bytes"] for row in ferry.operation_stats() if row["operation"] == "nic_direct"
        )

    ranks = [spawn(fresh=True, engine=False) for _ in range(2)]
    for rank, child in enumerate(ranks):
        child.call(join, rank, 2, tmp_path, transport="rdma")
    for child in ranks:
        child.begin(reduce)
    for used, direct in [child.result() for child in ranks]:
        assert used == {"rdma"} and direct >= 1_000_001


@cuts_links
@pytest.mark.parametrize("verb", ["read", "write"])
def test_a_transfer_outlasts_one_of_two_links_which_is_used_once_it_is_back(
    pair, verb, monkeypatch
):
    def moved(link):
        reader = verbs.link(link)[verb == "read"]
        if verb == "read":
            return counted(here, "nic_direct", device=reader)
        return owner.call(counted, "nic_direct", device=reader)

    def both_carry():
        before = moved(0), moved(1)
        getattr(remote, verb)(buffer[:LARGE])
        return moved(0) > before[0] and moved(1) > before[1]

    def outlasts_a_cut(seed):
        """False if the transfer was over before the link was down."""
        owner.call(lambda site: site.store(site.served, pattern(nbytes, seed)))
        before, on_second = moved(0) + moved(1), moved(1)
        transfer = getattr(remote, f"start_{verb}")(buffer)
        eventually(lambda: moved(1) > on_second, PATIENCE)
        with verbs.cut(1):
            interrupted = not transfer.done()
            transfer.wait()
        assert_same(owner.contents(), buffer)
        assert moved(0) + moved(1) - before == nbytes
        eventually(both_carry, PATIENCE)
        return interrupted

    monkeypatch.setenv("DOUBLE_RDMA_RATE", str(16 * MiB))
    owner, here = pair(0, 1, timeout=PATIENCE)
    owner.call(lambda site: os.environ.update(DOUBLE_RDMA_RATE=str(16 * MiB)))
    nbytes = 3 * LARGE
    remote, buffer = here.engine.open(owner.serve(nbytes)), pattern(nbytes, 1)
    eventually(both_carry, PATIENCE)
    assert any(outlasts_a_cut(seed) for seed in range(2, 7))
    owner.call(lambda site: os.environ.pop("DOUBLE_RDMA_RATE"))


@cuts_links
def test_a_fabric_that_drops_everything_gives_way_to_tcp_or_is_named(pair, new_site):
    owner, here = pair(transports=["rdma", "tcp"])
    ticket = owner.serve(SMALL)
    with verbs.dropping(0):
        remote = here.engine.open(ticket)
        with pytest.raises(ferry.UnavailableError, match="no RDMA read works"):
            new_site(**ends(0)[1]).engine.open(ticket)
    assert remote.transport == "tcp"
    assert "no RDMA read works" in remote.passed_over["rdma"]
    here.check_round_trip(remote)
    eventually(lambda: here.engine.open(ticket).transport == "rdma", PATIENCE)


@cuts_links
def test_an_open_remote_goes_on_over_tcp_while_the_fabric_is_dead(pair, caplog):
    def reads_directly():
        (transfer := remote.start_read(marked(MiB))).wait()
        return "rdma" not in transfer.passed_over

    def has_warned():
        warnings = [each.message for each in caplog.records if each.levelno == logging.WARNING]
        return any("an RDMA link to" in each and "is down" in each for each in warnings)

    owner, here = pair(transports=["rdma", "tcp"])
    remote = here.engine.open(owner.serve(2 * MiB))
    with verbs.dropping(0):
        here.check_round_trip(remote)
        eventually(lambda: not reads_directly())
    eventually(reads_directly, PATIENCE)
    eventually(has_warned)


@verbs.needs("double")
def test_a_timeout_names_the_dead_fabric(pair):
    owner, here = pair()
    remote = here.engine.open(owner.serve(MiB))
    with verbs.dropping(0), pytest.raises(ferry.TransferTimeoutError, match="no RDMA read works"):
        remote.read(timeout=5)


@verbs.needs("double")
@pytest.mark.parametrize("case", CASES[2:], ids=lambda case: case.name)
@pytest.mark.parametrize("way", ["DOUBLE_DMABUF=1", "DOUBLE_PEERMEM=1", "DOUBLE_DMABUF=0"])
def test_gpu_memory_registers_as_a_dmabuf_or_through_peermem_or_is_staged(spawn, way):
    def use(site, ticket):
        from tests.support.drivers import driver_of

        with site.engine.open(ticket) as remote:
            site.expect(remote.read(site.blank(LARGE)), pattern(LARGE))
            flushes = driver_of("cuda").count("cuFlushGPUDirectRDMAWrites")
            return remote.passed_over.get("rdma"), counted(site, "nic_direct"), flushes

    owner, user = (spawn(launcher=["env", way]) for _ in range(2))
    reason, direct, flushes = user.call(use, owner.serve(LARGE))
    if way == "DOUBLE_DMABUF=0":
        assert "neither dma-buf nor nvidia-peermem" in reason and direct == 0
    else:
        assert (reason, direct) == (None, LARGE) and flushes > 0


@verbs.needs("double", "guest")
def test_a_port_gets_its_routable_roce_v2_address():
    ports, unusable = _rdma.ports()
    assert ports and not unusable
    assert all(port.kind == "RoCE v2" and not port.gid.startswith("fe80") for port in ports)


def test_an_unknown_device_is_named():
    with pytest.raises(ferry.UnavailableError, match="absent0: this host has no such device"):
        ferry.Engine(transports=["rdma"], rdma_devices=["absent0"])
