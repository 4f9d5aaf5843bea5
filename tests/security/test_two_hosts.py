"""With default settings, on hosts that share no home folder."""

import asyncio

import numpy as np
import pytest

import tensorferry as ferry
from tensorferry._engine import key_file
from tests.collectives import ranks
from tests.support import BIG, SMALL, assert_same, pattern
from tests.support.channels import check_delivery, join
from tests.support.hosts import IPV4, IPV6, launcher

HOW_TO_SHARE = r"run `tensorferry key`.*TENSORFERRY_KEY"


@pytest.fixture
def spawn_on(hosts, spawn, tmp_path):
    def spawn_on(host, *variables, **options):
        home = f"XDG_CONFIG_HOME={tmp_path / str(host)}"
        return spawn(launcher=[*launcher(hosts[host]), "env", home, *variables], **options)

    return spawn_on


def key_variable(child):
    return "TENSORFERRY_KEY=" + child.call(lambda _: key_file.read().decode())


@pytest.mark.parametrize("host", [IPV4[0], f"[{IPV6[0]}]"])
def test_a_ticket_needs_no_key_and_only_tcp_that_leaves_the_host_is_encrypted(
    spawn_on, tmp_path, host
):
    owner = spawn_on(0, address=f"{host}:0")
    ticket = owner.serve(BIG)
    for reader, encrypted in ((spawn_on(1), True), (spawn_on(0, transports=["tcp"]), False)):
        reader.connect(ticket)
        reader.check_round_trip()
        assert reader.call(lambda site: site.remote.encrypted) == encrypted
    assert list(tmp_path.iterdir()) == []


def test_a_channel_takes_the_key(spawn_on):
    listener = spawn_on(0)
    with pytest.raises(ferry.AccessDeniedError, match=HOW_TO_SHARE):
        join(spawn_on(1), listener, f"{IPV4[0]}:0")
    with pytest.raises(ferry.TransferTimeoutError):
        listener.call(lambda site: site.listener.accept(0))

    friend = spawn_on(1, key_variable(listener))
    join(friend, listener, f"{IPV4[0]}:0")
    assert check_delivery(friend, listener) == check_delivery(listener, friend) == "tcp"
    assert all(end.call(lambda site: site.channel.encrypted) for end in (friend, listener))


def test_a_shares_name_takes_the_key_and_its_ticket_does_not(spawn_on):
    def share(site):
        site.share = site.engine.share({"w": pattern(BIG).copy()}, name="policy")
        return site.share.ticket, f"ferry://{site.engine.address}/policy"

    def fetch(site, source):
        assert_same(np.asarray(site.engine.fetch(source)["w"]), pattern(BIG))

    trainer, stranger = spawn_on(0, address=f"{IPV4[0]}:0"), spawn_on(1)
    ticket, url = trainer.call(share)
    stranger.call(fetch, ticket)
    with pytest.raises(ferry.AccessDeniedError, match=HOW_TO_SHARE):
        stranger.call(fetch, url)
    spawn_on(0).call(fetch, url)
    spawn_on(1, key_variable(trainer)).call(fetch, url)


def test_the_transfer_engine_drop_in_takes_the_key(spawn_on):
    def start(site, host):
        from tensorferry.compat.yr import TransferEngine

        site.yr, site.memory = TransferEngine(), pattern(SMALL).copy()
        assert site.yr.initialize(f"{host}:0", "ascend", "npu:0").is_ok()
        assert site.yr.register_memory(site.memory.ctypes.data, SMALL).is_ok()
        return f"{host}:{site.yr.get_rpc_port()}", site.memory.ctypes.data

    def read(site, target, address):
        start(site, IPV4[1])
        got = np.zeros(SMALL, np.uint8)
        return site.yr.transfer_sync_read(target, got.ctypes.data, address, SMALL).to_string(), got

    owner = spawn_on(0, engine=False)
    served = owner.call(start, IPV4[0])
    said, got = spawn_on(1, engine=False).call(read, *served)
    assert "tensorferry key" in said and not got.any()
    _, got = spawn_on(1, key_variable(owner), engine=False).call(read, *served)
    assert_same(got, pattern(SMALL))


def test_the_ucxx_drop_in_takes_the_key(spawn_on):
    def listen(site):
        from tensorferry.compat import ucxx

        async def give(endpoint):
            await endpoint.send(pattern(SMALL))
            site.given.set()

        async def start():
            site.given, site.listener = asyncio.Event(), ucxx.create_listener(give)
            return site.listener.port

        site.runner = asyncio.Runner()
        return site.runner.run(start())

    def take(_, port):
        from tensorferry.compat import ucxx

        async def receive():
            endpoint = await ucxx.create_endpoint(IPV4[0], port)
            await endpoint.recv(got := np.zeros(SMALL, np.uint8))
            return got

        try:
            return asyncio.run(receive())
        except ucxx.exceptions.UCXRejectedError as error:
            return str(error)

    server = spawn_on(0, engine=False)
    port, key = server.call(listen), key_variable(server)
    server.begin(lambda site: site.runner.run(site.given.wait()))
    assert "tensorferry key" in spawn_on(1, engine=False).call(take, port)
    assert_same(spawn_on(1, key, engine=False).call(take, port), pattern(SMALL))
    server.result()


def test_a_group_needs_no_key_and_is_encrypted(spawn_on, tmp_path):
    members = ranks.Ranks(spawn_on(host, engine=False) for host in range(2))
    (folder := tmp_path / "ranks").mkdir()
    for rank, member in enumerate(members):
        member.call(ranks.join, rank, 2, folder, host=IPV4[rank])

    @members.run
    def _(group):
        group.allreduce(total := np.ones(BIG, np.int32))
        assert (total == 2).all()
        assert group._mesh.channels[1 - group.rank].encrypted

    assert list(tmp_path.iterdir()) == [folder]
