"""Which way device memory travels, and what is held meanwhile."""

import asyncio

import numpy as np
import pytest

import tensorferry as ferry
from tensorferry.compat import ucxx
from tests.devices.counts import count_there, through_host
from tests.support import BIG, HUGE, MiB, assert_same, eventually, marked, outside, pattern
from tests.support.device_arrays import Array
from tests.support.drivers import driver_of


@pytest.fixture(params=["another process", "this process"])
def either_owner(request, spawn, new_site):
    return spawn() if request.param == "another process" else new_site()


def test_a_local_read_stays_on_the_device(here, either_owner, double):
    remote = here.engine.open(either_owner.serve(BIG))
    dst = here.blank(BIG)
    before = through_host(double)
    remote.read(dst)
    assert (remote.transport, through_host(double)) == ("mapped", before)
    here.expect(dst, pattern(BIG))


def test_a_local_write_stays_on_the_device(here, either_owner, double):
    remote = here.engine.open(either_owner.serve(BIG))
    src = here.filled(BIG, seed=1)
    before = through_host(double)
    transfer = remote.start_write(src)
    transfer.wait()
    assert (transfer.transport, through_host(double)) == ("mapped", before)
    here.expect(remote.read(), pattern(BIG, seed=1))


def test_a_local_message_stays_on_the_device(here, owner, double):
    def receive(site):
        site.channel = site.listener.accept()
        dst, driver = site.blank(BIG), driver_of(site.case.name)
        before = through_host(driver)
        site.channel.recv(dst)
        assert through_host(driver) == before
        site.expect(dst, pattern(BIG))

    def listen(site):
        site.listener = site.engine.listen_blocking()
        return site.listener.address

    with here.engine.connect_blocking(owner.call(listen)) as channel:
        owner.begin(receive)
        channel.send(here.filled(BIG))
        owner.result()


@pytest.mark.parametrize("transport", ["mapped", "ring", "tcp"])
def test_host_and_device_memory_mix_in_every_direction(spawn, new_site, transport):
    here, owner = new_site(transports=[transport]), spawn(transports=[transport])
    remote = here.engine.open(owner.serve(3 * BIG))
    dst = [marked(BIG + 1), here.blank(BIG), marked(BIG - 1)]
    remote.read(dst)
    assert_same(np.concatenate([here.load(part) for part in dst]), pattern(3 * BIG))
    remote.write(pattern(3 * BIG, seed=1))
    owner.expect_pattern(seed=1)

    def serve_on_host(site):
        site.served = site.engine.empty(BIG, "u1")
        return site.engine.register(site.served, writable=True).ticket

    remote = here.engine.open(owner.call(serve_on_host))
    remote.write(here.filled(BIG, seed=2))
    here.expect(remote.read(here.blank(BIG)), pattern(BIG, seed=2))


def test_a_tree_with_a_few_host_values_still_has_its_tensors_mapped(here, owner, double):
    def share(site):
        tree = {"step": np.arange(3), "weight": site.filled(BIG)}
        site.shared = site.engine.share(tree, snapshot=False)
        return site.shared.ticket

    ticket, before = owner.call(share), through_host(double)
    tree = here.engine.fetch(ticket)
    assert through_host(double) == before
    assert tree["weight"].device == f"{double.kind}:0"
    assert_same(tree["weight"], pattern(BIG))
    assert isinstance(tree["step"], np.ndarray)
    assert_same(tree["step"], np.arange(3))


def test_snapshots_on_a_device_stay_off_the_host(here, owner, double):
    def share(site):
        site.shared = site.engine.share({"weight": site.filled(BIG)}, device=f"{kind}:0")
        return site.shared.ticket

    kind = double.kind
    ticket, into = owner.call(share), {"weight": here.blank(BIG)}
    before = through_host(double)
    here.engine.fetch(ticket, into=into, atomic=False)
    assert through_host(double) == before
    here.expect(into["weight"], pattern(BIG))


def test_a_device_that_exports_nothing_is_staged_and_says_why(here, spawn, double):
    export = {"cuda": "cuIpcGetMemHandle", "npu": "aclrtIpcMemGetExportKey"}[double.kind]

    def serve(site):
        site.failing = driver_of(site.case.name).failing(export, 1)
        site.failing.__enter__()
        return site.serve(BIG)

    owner = spawn(fresh=True)
    remote = here.engine.open(owner.call(serve))
    assert remote.transport == "ring"
    assert "cannot be exported" in remote.passed_over["mapped"]
    assert f"{double.soname}'s {export}" in remote.passed_over["mapped"]
    here.expect(remote.read(), pattern(BIG))

    with double.failing(export, 1):
        transfer = remote.start_write(here.filled(BIG, seed=1))
        transfer.wait()
    assert transfer.transport == "ring"
    assert "cannot be exported" in transfer.passed_over["mapped"]
    owner.expect_pattern(seed=1)


@pytest.mark.parametrize("same_process", [False, True])
def test_bytes_cross_between_devices(spawn, new_site, here, double, same_process):
    remote = here.engine.open((new_site() if same_process else spawn()).serve(BIG))
    dst = Array.empty(double.kind, BIG, "u1", index=1)
    assert_same(remote.read(dst), pattern(BIG))
    remote.write(Array.of(double.kind, pattern(BIG, seed=1), index=1))
    assert_same(remote.read(marked(BIG)), pattern(BIG, seed=1))


def test_a_reader_keeps_to_its_own_device(spawn, owner, double):
    def read_on_second_device(site, ticket):
        driver = driver_of(site.case.name)
        with driver.on(1):
            remote = site.engine.open(ticket)
            result, strided = remote.read(), marked(2 * BIG)[::2]
            assert (driver.current(), result.device) == (1, f"{driver.kind}:1")
            assert driver.count("contexts on 0") == 0
        assert_same(result, pattern(BIG))
        assert_same(remote.read(strided), pattern(BIG))

    spawn(fresh=True).call(read_on_second_device, owner.serve(BIG))


def test_an_idle_reader_lets_go_of_a_closed_regions_memory(spawn, owner, double):
    reader = spawn(fresh=True)
    ticket = owner.serve(BIG)
    for _ in range(3):
        reader.connect(ticket)
    opens = {"cuda": "cuIpcOpenMemHandle_v2", "npu": "aclrtIpcMemImportByKey"}[double.kind]
    assert (count_there(reader, opens), count_there(reader, "open imports")) == (1, 1)
    owner.revoke()
    eventually(lambda: count_there(reader, "open imports") == 0)
    with pytest.raises(ferry.StaleTicketError):
        reader.check_round_trip()


def test_nothing_stays_open_after_writes(spawn, double):
    owner, writer = spawn(fresh=True), spawn(fresh=True)
    writer.connect(owner.serve(BIG))
    writer.check_round_trip()
    eventually(lambda: count_there(owner, "open imports") == 0)
    for what in ("open exports", "freed while exported", "live events"):
        assert count_there(writer, what) == 0


def test_stalled_peers_take_bounded_pinned_memory_and_block_nobody(spawn, double):
    owner, stuck, writer = (spawn(fresh=True, transports=["tcp"]) for _ in range(3))

    def connect_many(site, ticket):
        site.engines = [ferry.Engine(transports=["tcp"]) for _ in range(20)]
        site.remotes = [engine.open(ticket) for engine in site.engines]
        site.src = site.filled(HUGE)
        for remote in site.remotes:
            remote.write(site.src[: 4 * MiB])

    def pin_all(site):
        site.transfers = [remote.start_write(site.src) for remote in site.remotes]
        eventually(lambda: driver_of(site.case.name).count("pinned bytes") >= 64 * MiB)

    writer.call(connect_many, stuck.serve(HUGE))
    with stuck.frozen():
        writer.call(pin_all)
        writer.connect(owner.serve(BIG))
        writer.check_round_trip()
        assert count_there(writer, "pinned bytes") < 65 * MiB
        assert writer.call(lambda site: all(each.cancel() for each in site.transfers))


def test_a_batch_of_small_blocks_shares_its_waits(here, owner, double):
    remote = here.engine.open(owner.serve(4 * MiB))
    places = np.random.default_rng(0).permutation(1024) * 4096
    dst = marked(4 * MiB)
    wait = {"cuda": "cuStreamSynchronize", "npu": "aclrtSynchronizeStream"}[double.kind]
    before = double.count(wait)
    remote.read_blocks(dst, np.sort(places), places, 4096)
    assert_same(dst, pattern(4 * MiB).reshape(1024, -1)[places // 4096].ravel())
    if double.kind == "cuda":  # An NPU relays imported memory block by block.
        assert double.count(wait) - before <= 8


def test_the_ucxx_drop_in_echoes_a_device_array(spawn):
    async def round_trip(site):
        async def echo(endpoint):
            await endpoint.recv(buffer := site.blank(BIG))
            await endpoint.send(buffer)

        listener = ucxx.create_listener(echo)
        endpoint = await ucxx.create_endpoint("127.0.0.1", listener.port)
        await endpoint.send(site.filled(BIG))
        await endpoint.recv(answer := site.blank(BIG))
        site.expect(answer, pattern(BIG))

    # It listens on every interface.
    spawn(launcher=outside.confined()).call(lambda site: asyncio.run(round_trip(site)))
