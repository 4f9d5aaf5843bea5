"""The nixl and mooncake.engine drop-ins: the originals' answers, and our promises beyond those."""

import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from tensorferry._engine import settings
from tensorferry.compat import nixl
from tensorferry.compat.mooncake.engine import TransferEngine
from tests.compat.test_ucxx import RUN
from tests.support import MARK, KiB, MiB, eventually, pattern, promptly, settle
from tests.support.outside import confined, peer_python

NBYTES = 256 * KiB


@pytest.mark.parametrize("library", ["nixl", "mooncake"])
@pytest.mark.parametrize("on", ["local", "tcp", "original"])
def test_the_shared_cases(library, on):
    python = [peer_python(library)] if on == "original" else RUN
    variables = {"UCX_MODULES": "^ib", "TENSORFERRY_TRANSPORTS": "tcp" if on == "tcp" else ""}
    done = subprocess.run(
        [*confined(), *python, Path(__file__).with_name(f"{library}_cases.py")],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=170,
    )
    assert done.returncode == 0, done.stderr


@pytest.fixture(autouse=True)
def _on_loopback_by_tcp(monkeypatch):
    """Over tcp a read needs its owner, which a test can then freeze."""
    monkeypatch.setenv("TENSORFERRY_HOST", "127.0.0.1")
    monkeypatch.setenv("TENSORFERRY_TRANSPORTS", "tcp")


def nixl_agent(name, array):
    agent = nixl.nixl_agent(name)
    return agent, agent.register_memory([(array.ctypes.data, array.nbytes, 0, "")], "DRAM")


def serve_nixl(site, **variables):
    site.served = pattern(NBYTES).copy()
    with mock.patch.dict(os.environ, TENSORFERRY_HOST="127.0.0.1", **variables):
        site.agent, site.descs = nixl_agent("owner", site.served)
    return site.agent.get_agent_metadata(), site.descs.trim()


class Reader:
    def __init__(self, owner, **variables):
        self.array = np.full(NBYTES, MARK, np.uint8)
        self.agent, self.descs = nixl_agent("reader", self.array)
        metadata, self.theirs = owner.call(serve_nixl, **variables)
        self.agent.add_remote_agent(metadata)

    def post(self, operation="READ", note=b""):
        request = self.agent.initialize_xfer(
            operation, self.descs.trim(), self.theirs, "owner", note
        )
        self.agent.transfer(request)
        return request

    def complete(self, *arguments):
        request = self.post(*arguments)
        eventually(lambda: self.agent.check_xfer_state(request) == "DONE")


@pytest.fixture
def owner(spawn):
    return spawn(engine=False)


@pytest.mark.parametrize("connected", [False, True])
@pytest.mark.parametrize("end", ["release", "deregister"])
def test_nixl_never_waits_for_a_frozen_owner_and_no_byte_lands_late(owner, connected, end):
    reader = Reader(owner)
    if connected:
        reader.complete()
        reader.array[:] = MARK
    with owner.frozen(), promptly():
        request = reader.post(note=b"read")
        reader.agent.send_notif("owner", b"heartbeat")
        assert reader.agent.check_xfer_state(request) == "PROC"
        with pytest.raises(nixl.nixlRepostActiveError):
            reader.agent.transfer(request)
        request.release() if end == "release" else reader.agent.deregister_memory(reader.descs)
    eventually(
        lambda: owner.call(lambda site: site.agent.update_notifs()) == {"reader": [b"heartbeat"]}
    )
    settle()
    assert (reader.array == MARK).all()
    with pytest.raises(nixl.nixlCancelledError):
        reader.agent.check_xfer_state(request)


def released(request):
    try:
        request.release()
    except nixl.nixlRepostActiveError:
        return False
    return True


@pytest.mark.parametrize("transports", ["", "ring", "tcp"])
@pytest.mark.parametrize("then", ["thaw", "kill"])
def test_nixl_releases_a_write_only_once_it_cannot_land(owner, monkeypatch, transports, then):
    monkeypatch.setenv("TENSORFERRY_TRANSPORTS", transports)
    reader = Reader(owner, TENSORFERRY_TRANSPORTS=transports)
    reader.complete("WRITE")
    reader.array[:] = 1
    owner.freeze()
    with promptly():
        request = reader.post("WRITE")
        with pytest.raises(nixl.nixlRepostActiveError, match="may still reach the agent 'owner'"):
            request.release()
        assert not released(request)
    reader.array[:] = 2
    getattr(owner, then)()
    eventually(lambda: released(request))
    if then == "thaw":
        assert 2 not in owner.call(lambda site: site.served)
        owner.call(lambda site: site.served.fill(3))
        settle()
        assert (owner.call(lambda site: site.served) == 3).all()


def test_nixl_releases_at_once_a_write_that_never_left(owner):
    reader = Reader(owner)
    with owner.frozen():
        reader.post("WRITE").release()
    reader.complete()
    assert np.array_equal(reader.array, pattern(NBYTES))


@pytest.mark.parametrize("transports", ["", "tcp"])
def test_nixl_checks_a_small_read_at_each_post(owner, monkeypatch, transports):
    monkeypatch.setenv("TENSORFERRY_TRANSPORTS", transports)
    reader = Reader(owner, TENSORFERRY_TRANSPORTS=transports)
    agent, sides = reader.agent, (reader.descs.trim(), reader.theirs)
    pages = [nixl.nixlXferDList(nixl.DRAM_SEG, [(descs[0][0], 100, 0)]) for descs in sides]
    request = agent.initialize_xfer("READ", *pages, "owner")

    def complete():
        reader.array[:] = MARK
        agent.transfer(request)
        eventually(lambda: agent.check_xfer_state(request) == "DONE")

    for _ in range(2):  # The second time, the region is open.
        complete()
        assert np.array_equal(reader.array[:101], [*pattern(NBYTES)[:100], MARK])
    agent.deregister_memory(reader.descs)
    with pytest.raises(nixl.nixlNotFoundError):
        complete()
    assert (reader.array == MARK).all()
    agent.register_memory(reader.descs)
    complete()
    owner.call(lambda site: site.agent.deregister_memory(site.descs))
    with pytest.raises(nixl.nixlNotFoundError):
        complete()
    assert (reader.array == MARK).all()


def test_partial_metadata_ends_a_registration_around_the_new_one(owner):
    def register_inside(site):
        site.agent.deregister_memory(site.descs)
        inner = site.agent.register_memory([(site.served.ctypes.data + 64, 100, 0, "")], "DRAM")
        return site.agent.get_partial_agent_metadata(inner, True, ["UCX"]), inner.trim()

    reader = Reader(owner)
    metadata, theirs = owner.call(register_inside)
    reader.agent.add_remote_agent(metadata)
    ours = nixl.nixlXferDList(nixl.DRAM_SEG, [(reader.array.ctypes.data, 100, 0)])
    request = reader.agent.initialize_xfer("READ", ours, theirs, "owner")
    reader.agent.transfer(request)
    eventually(lambda: reader.agent.check_xfer_state(request) == "DONE")
    assert np.array_equal(reader.array[:100], pattern(NBYTES)[64:164])


def test_nixl_refuses_an_agent_that_was_inherited(spawn):
    def run(site):
        serve_nixl(site)
        request = site.agent.initialize_xfer("READ", *[site.descs.trim()] * 2, "owner")
        if (child := os.fork()) == 0:
            try:
                site.agent.transfer(request)
            except nixl.nixlBackendError as error:
                os._exit("inherited through fork" not in str(error))
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1]

    assert spawn(engine=False, fresh=True).call(run) == 0


@pytest.mark.parametrize("operation", ["READ", "WRITE"])
def test_nixl_leaves_deregistered_memory_alone(owner, operation):
    reader = Reader(owner)
    reader.complete()
    reader.array[:] = MARK
    owner.call(lambda site: site.agent.deregister_memory(site.descs))
    with pytest.raises(nixl.nixlNotFoundError):
        reader.complete(operation)
    assert (reader.array == MARK).all()
    assert np.array_equal(owner.call(lambda site: site.served), pattern(NBYTES))


def test_nixl_takes_metadata_in_any_order(owner):
    def register_again(site):
        old = site.agent.get_agent_metadata()
        site.agent.deregister_memory(site.descs)
        site.agent.register_memory(site.descs)
        return site.agent.get_agent_metadata(), old

    reader = Reader(owner)
    for metadata in owner.call(register_again):
        reader.agent.add_remote_agent(metadata)
        reader.complete()
    assert np.array_equal(reader.array, pattern(NBYTES))


def test_nixl_reports_a_dead_owner_and_does_not_take_its_successor_for_it(owner, spawn):
    reader = Reader(owner)
    old = reader.post()
    eventually(lambda: reader.agent.check_xfer_state(old) == "DONE")
    owner.kill()
    with promptly():
        with pytest.raises(nixl.nixlRemoteDisconnectError):
            reader.complete()
        with pytest.raises(nixl.nixlRemoteDisconnectError):
            eventually(lambda: reader.agent.send_notif("owner", b""))
    assert reader.agent.check_remote_metadata("owner")
    metadata, reader.theirs = spawn(engine=False).call(serve_nixl)
    reader.agent.add_remote_agent(metadata)
    with pytest.raises(nixl.nixlNotFoundError, match="another agent has taken the name"):
        reader.agent.transfer(old)
    reader.complete()


def test_nixl_metadata_lets_no_stranger_in(owner, tmp_path):
    reader = Reader(owner, XDG_CONFIG_HOME=str(tmp_path))
    with pytest.raises(nixl.nixlBackendError, match="key"):
        reader.complete()
    assert (reader.array == MARK).all()


def listen_for_metadata(site, **variables):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with mock.patch.dict(os.environ, TENSORFERRY_HOST="127.0.0.1", **variables):
        site.agent = nixl.nixl_agent("owner", nixl.nixl_agent_config(True, True, port))
    return "127.0.0.1", port


def test_the_nixl_listener_lets_no_stranger_in(owner, caplog):
    address, agent = (
        owner.call(listen_for_metadata, TENSORFERRY_KEY="another"),
        nixl.nixl_agent("x"),
    )
    agent.fetch_remote_metadata("owner", *address)
    agent.send_local_metadata(*address)
    eventually(lambda: caplog.text.count("exchanging metadata") == 2)
    assert "key" in caplog.text
    assert not agent.check_remote_metadata("owner")
    assert not owner.call(lambda site: site.agent.check_remote_metadata("x"))


def test_a_frozen_nixl_listener_holds_up_nobody_and_a_dropped_one_frees_its_port(owner, spawn):
    other, agent = spawn(engine=False), nixl.nixl_agent("x")
    frozen, live = owner.call(listen_for_metadata), other.call(listen_for_metadata)
    with owner.frozen(), promptly():
        agent.send_local_metadata(*frozen)
        agent.fetch_remote_metadata("owner", *live)
        eventually(lambda: agent.check_remote_metadata("owner"))
    eventually(lambda: owner.call(lambda site: site.agent.check_remote_metadata("x")))
    other.call(lambda site: delattr(site, "agent"))

    def refused():
        with socket.socket() as probe:
            return probe.connect_ex(live) != 0

    eventually(refused)


def test_nixl_notes_that_nobody_collects_fail_nothing(owner):
    """Together they are more than the 64 MiB that the engine queues."""
    reader, count = Reader(owner), 70
    for _ in range(count):
        reader.complete("READ", bytes(MiB))
    eventually(lambda: owner.call(lambda site: len(site.agent.update_notifs()["reader"])) == count)


def mooncake_engine():
    engine = TransferEngine()
    assert engine.initialize("127.0.0.1:7:npu_0", "P2PHANDSHAKE", "rdma", "") == 0
    return engine


def serve_mooncake(site, **variables):
    with mock.patch.dict(os.environ, variables):
        site.mooncake, site.served = mooncake_engine(), pattern(NBYTES).copy()
    assert site.mooncake.register_memory(site.served.ctypes.data, NBYTES) == 0
    return f"127.0.0.1:{site.mooncake.get_rpc_port()}", site.served.ctypes.data


def test_mooncake_never_reports_a_bad_entry_as_done_and_takes_long_batches(owner):
    (name, remote), engine = owner.call(serve_mooncake), mooncake_engine()
    local = np.full(NBYTES, MARK, np.uint8)
    pair = [local.ctypes.data, local.ctypes.data + 8], [remote, remote + NBYTES], [8, 8]
    batch, statuses = engine.batch_transfer_async_read(name, *pair), []
    eventually(lambda: statuses.append(engine.transfer_check_status(batch)) or statuses[-1])
    assert (statuses[-1], (local == MARK).all()) == (-1, True)
    offsets = np.arange(0, NBYTES, 16)
    columns = (local.ctypes.data + offsets).tolist(), (remote + offsets[::-1]).tolist()
    assert engine.batch_transfer_sync_read(name, *columns, [16] * len(offsets)) == 0
    assert np.array_equal(local.reshape(-1, 16)[::-1].ravel(), pattern(NBYTES))


def test_mooncake_leaves_unregistered_local_memory_alone(owner):
    (name, remote), engine = owner.call(serve_mooncake), mooncake_engine()
    local = np.full(NBYTES, MARK, np.uint8)
    assert engine.register_memory(local.ctypes.data, NBYTES) == 0
    with owner.frozen():
        batch = engine.batch_transfer_async_read(name, [local.ctypes.data], [remote], [NBYTES])
        assert engine.unregister_memory(local.ctypes.data) == 0
    assert engine.get_batch_transfer_status([batch]) == -1
    settle()
    assert (local == MARK).all()


@pytest.mark.parametrize("connected", [False, True])
def test_unregistering_ends_a_blocking_mooncake_read_of_another_thread(owner, connected):
    (name, remote), engine = owner.call(serve_mooncake), mooncake_engine()
    local, other = np.full((2, NBYTES), MARK, np.uint8)
    assert engine.batch_register_memory([local.ctypes.data, other.ctypes.data], [NBYTES] * 2) == 0
    if connected:
        assert engine.transfer_sync_read(name, other.ctypes.data, remote, 1) == 0
    with ThreadPoolExecutor() as pool, owner.frozen(), promptly():
        reads = [
            pool.submit(engine.transfer_sync_read, name, each.ctypes.data, remote, NBYTES)
            for each in (local, other)
        ]
        eventually(lambda: len(engine._blocking) == 2)
        settle()
        assert engine.unregister_memory(local.ctypes.data) == 0
    assert [read.result() for read in reads] == [-1, 0]
    assert (local == MARK).all()
    assert np.array_equal(other, pattern(NBYTES))


@pytest.mark.parametrize("blocking", [False, True])
def test_a_cancelled_mooncake_write_fails_only_once_it_cannot_land(owner, blocking):
    (name, remote), engine = owner.call(serve_mooncake), mooncake_engine()
    local = np.full(NBYTES, MARK, np.uint8)
    block = name, local.ctypes.data, remote, NBYTES
    assert engine.register_memory(local.ctypes.data, NBYTES) == 0
    assert engine.transfer_sync_write(*block) == 0
    with ThreadPoolExecutor() as pool, owner.frozen(), promptly():
        if blocking:
            write = pool.submit(engine.transfer_sync_write, *block)
        else:
            batch = engine.transfer_submit_write(*block)
            write = pool.submit(engine.get_batch_transfer_status, [batch])
        settle()
        assert engine.unregister_memory(local.ctypes.data) == 0
        local[:] = 1
        settle()
        assert not write.done()
        assert blocking or engine.transfer_check_status(batch) == 0
    assert write.result() == -1
    assert (owner.call(lambda site: site.served) == MARK).all()


def test_mooncake_falls_back_from_an_rdma_device_that_is_not_there(monkeypatch):
    monkeypatch.delenv("TENSORFERRY_TRANSPORTS")
    monkeypatch.setattr(settings, "_AUTOMATIC", ["tcp"])  # As between two hosts.
    owner, engine = TransferEngine(), TransferEngine()
    assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "no/name") == -1
    for each in (owner, engine):
        assert each.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "absent_0, absent_1") == 0
    served, local = pattern(NBYTES).copy(), np.zeros(NBYTES, np.uint8)
    assert owner.register_memory(served.ctypes.data, NBYTES) == 0
    name = f"127.0.0.1:{owner.get_rpc_port()}"
    assert engine.transfer_sync_read(name, local.ctypes.data, served.ctypes.data, NBYTES) == 0
    assert np.array_equal(local, served)


@pytest.mark.slow
def test_mooncake_times_out_and_no_byte_lands_later(owner, monkeypatch):
    monkeypatch.setenv("MC_TRANSFER_TIMEOUT", "5")
    (name, remote), engine = owner.call(serve_mooncake), mooncake_engine()
    local = np.full(NBYTES, MARK, np.uint8)
    assert engine.transfer_sync_read(name, local.ctypes.data, remote, 1) == 0
    with owner.frozen():
        write = engine.transfer_submit_write(name, local.ctypes.data, remote, NBYTES)
        assert engine.transfer_sync_read(name, local.ctypes.data + 1, remote, NBYTES - 1) == -1
        assert engine.get_batch_transfer_status([write]) == -1
    assert engine.send_probe(name) == 0
    settle()
    assert np.array_equal(owner.call(lambda site: site.served), pattern(NBYTES))
    assert (local[1:] == MARK).all()
    owner.kill()
    assert engine.send_probe(name) == -102


def test_mooncake_logs_why_a_call_failed_and_lets_no_stranger_in(owner, caplog):
    name, remote = owner.call(serve_mooncake, TENSORFERRY_KEY="another")
    local = np.zeros(8, np.uint8)
    assert mooncake_engine().transfer_sync_write(name, local.ctypes.data, remote, 8) == -1
    assert np.array_equal(owner.call(lambda site: site.served), pattern(NBYTES))
    engine = TransferEngine()
    assert (engine.get_rpc_port(), engine.initialize("127.0.0.1", "etcd://x", "tcp", "")) == (
        -1,
        -1,
    )
    assert all(cause in caplog.text for cause in ("key", "P2PHANDSHAKE"))
