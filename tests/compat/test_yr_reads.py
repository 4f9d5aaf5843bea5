"""Reads by raw address, from a real second process."""

import gc
import os
import socket
import threading

import numpy as np
import pytest

from tensorferry.compat.yr import ErrorCode, TransferEngine
from tests.support import pattern

SIZE = 1 << 20


def at(array):
    return array.ctypes.data


def start_owner(site, address, count, seed, environment):
    os.environ.update(environment)
    site.yr = TransferEngine()
    site.arrays = [pattern(SIZE, seed + index).copy() for index in range(count)]
    addresses = [array.ctypes.data for array in site.arrays]
    assert site.yr.initialize(address, "ascend", "npu:0").is_ok()
    assert site.yr.batch_register_memory(addresses, [SIZE] * count).is_ok()
    return f"{address.rpartition(':')[0]}:{site.yr.get_rpc_port()}", addresses


@pytest.fixture
def serve(spawn):
    def serve(address="127.0.0.1:0", count=1, seed=0, **environment):
        child = spawn(fresh=True, engine=False)
        return child, *child.call(start_owner, address, count, seed, environment)

    return serve


@pytest.fixture
def new_reader():
    readers = []

    def new_reader(device="npu:1"):
        readers.append(TransferEngine())
        assert readers[-1].initialize("127.0.0.1:0", "ascend", device).is_ok()
        return readers[-1]

    yield new_reader
    for reader in readers:
        reader.finalize()


@pytest.fixture(params=["", "ring", "tcp"])
def reader(request, new_reader, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TENSORFERRY_TRANSPORTS", request.param)
        return new_reader()


def expect(result, code):
    assert result.get_code() is code, result


def test_a_read_takes_the_fastest_transport(serve, new_reader):
    _, target, (remote,) = serve()
    reader, dst = new_reader(), np.zeros(SIZE - 7, np.uint8)
    expect(reader.transfer_sync_read(target, at(dst), remote + 7, dst.size), ErrorCode.kOk)
    assert np.array_equal(dst, pattern(SIZE, 0)[7:])
    assert reader._running.engine.stats()["transports"]["cma"]["bytes_read"] == dst.size


@pytest.mark.parametrize("count", [1, 5])
def test_a_batch_gathers_from_many_registrations(serve, reader, count):
    _, target, remotes = serve(count=count)
    random = np.random.default_rng(count)
    sources, offsets = random.integers(count, size=200), random.integers(SIZE - 999, size=200)
    buffers = [np.zeros(length, np.uint8) for length in random.integers(1, 1000, size=200)]
    result = reader.batch_transfer_sync_read(
        target_hostname=target,
        buffers=[at(buffer) for buffer in buffers],
        peer_buffer_addresses=np.array(remotes)[sources] + offsets,
        lengths=tuple(buffer.size for buffer in buffers),
    )
    expect(result, ErrorCode.kOk)
    values = [pattern(SIZE, source) for source in range(count)]
    for buffer, source, offset in zip(buffers, sources, offsets, strict=True):
        assert np.array_equal(buffer, values[source][offset : offset + buffer.size])


@pytest.mark.slow
def test_a_read_above_two_gib(serve, reader):
    def register(site):
        site.large = np.zeros(nbytes, np.uint8)
        site.large[-SIZE:] = pattern(SIZE)
        assert site.yr.register_memory(site.large.ctypes.data, nbytes).is_ok()
        return site.large.ctypes.data

    nbytes = (1 << 31) + SIZE // 2
    (owner, target, _), dst = serve(), np.empty(nbytes, np.uint8)
    assert reader.transfer_sync_read(target, at(dst), owner.call(register), nbytes).is_ok()
    assert np.array_equal(dst[-SIZE:], pattern(SIZE)) and not dst[:-SIZE].any()


def test_the_last_entry_wins_where_destinations_overlap(serve, reader):
    _, target, remotes = serve(count=3)
    dst = np.zeros(SIZE, np.uint8)
    expect(
        reader.batch_transfer_sync_read(target, [at(dst)] * 3, remotes, [SIZE] * 3), ErrorCode.kOk
    )
    assert np.array_equal(dst, pattern(SIZE, 2))


@pytest.mark.parametrize(("offset", "length"), [(-1, 8), (1, SIZE), (SIZE, 1)])
def test_only_registered_ranges_are_served(serve, reader, offset, length):
    _, target, (remote,) = serve()
    good, bad = np.zeros(8, np.uint8), np.zeros(SIZE, np.uint8)
    refused = ErrorCode.kNotAuthorized
    expect(reader.transfer_sync_read(target, at(bad), remote + offset, length), refused)
    batch = [at(good), at(bad)], [remote, remote + offset], [8, length]
    expect(reader.batch_transfer_sync_read(target, *batch), refused)
    assert not good.any() and not bad.any()
    expect(reader.transfer_sync_read(target, at(good), remote, 8), ErrorCode.kOk)


def test_reads_follow_the_owners_registrations(serve, reader):
    owner, target, (remote,) = serve()
    dst = np.zeros(64, np.uint8)

    def register(*lengths):
        starts = [remote + sum(lengths[:index]) for index in range(len(lengths))]
        assert owner.call(lambda site: site.yr.unregister_memory(remote).is_ok())
        assert owner.call(lambda site: site.yr.batch_register_memory(starts, lengths).is_ok())

    def read_halves():
        halves = [at(dst), at(dst) + 8], [remote, remote + 8], [8, 56]
        return reader.batch_transfer_sync_read(target, *halves)

    register(32)
    expect(reader.transfer_sync_read(target, at(dst), remote, 32), ErrorCode.kOk)
    register(64)
    expect(read_halves(), ErrorCode.kOk)
    assert np.array_equal(dst, pattern(SIZE, 0)[:64])
    register(32, 32)
    expect(read_halves(), ErrorCode.kNotAuthorized)
    assert owner.call(lambda site: site.yr.unregister_memory(remote).is_ok())
    expect(reader.transfer_sync_read(target, at(dst), remote, 8), ErrorCode.kNotAuthorized)


def test_unmapped_addresses_are_errors_on_either_side(serve, reader):
    owner, target, (remote,) = serve()
    dst = np.zeros(64, np.uint8)
    assert owner.call(lambda site: site.yr.register_memory(4096, 64).is_ok())
    expect(reader.transfer_sync_read(target, at(dst), 4096, 64), ErrorCode.kRuntimeError)
    expect(reader.transfer_sync_read(target, 4096, remote, 64), ErrorCode.kRuntimeError)
    expect(reader.transfer_sync_read(target, at(dst), remote, 64), ErrorCode.kOk)


def test_a_dead_owner_is_an_error_and_its_successor_is_read(serve, reader):
    owner, target, (remote,) = serve()
    dst = np.zeros(SIZE, np.uint8)
    expect(reader.transfer_sync_read(target, at(dst), remote, SIZE), ErrorCode.kOk)
    owner.kill()
    result = reader.transfer_sync_read(target, at(dst), remote, SIZE)
    expect(result, ErrorCode.kRuntimeError)
    assert target in result.get_msg()
    _, _, (remote,) = serve(target, seed=9)
    expect(reader.transfer_sync_read(target, at(dst), remote, SIZE), ErrorCode.kOk)
    assert np.array_equal(dst, pattern(SIZE, 9))


def test_the_owner_serves_while_it_holds_the_gil(serve, reader):
    owner, target, (remote,) = serve()
    dst = np.zeros(SIZE, np.uint8)
    with owner.holding_the_gil():
        expect(reader.transfer_sync_read(target, at(dst), remote, SIZE), ErrorCode.kOk)
    assert np.array_equal(dst, pattern(SIZE, 0))


@pytest.mark.parametrize(
    ("key", "code"),
    [
        (None, ErrorCode.kNotAuthorized),
        ("guess", ErrorCode.kNotAuthorized),
        ("open", ErrorCode.kOk),
    ],
)
def test_a_key_keeps_others_out(serve, new_reader, monkeypatch, key, code):
    _, target, (remote,) = serve(TENSORFERRY_KEY="open")
    if key:
        monkeypatch.setenv("TENSORFERRY_KEY", key)
    dst = np.zeros(64, np.uint8)
    expect(new_reader().transfer_sync_read(target, at(dst), remote, 64), code)
    assert dst.any() == (code is ErrorCode.kOk)


def test_an_empty_key_is_refused(monkeypatch):
    monkeypatch.setenv("TENSORFERRY_KEY", "")
    result = TransferEngine().initialize("127.0.0.1:0", "ascend", "npu:0")
    assert result.is_error() and "TENSORFERRY_KEY is empty" in result.to_string()


def test_an_ordinary_engine_serves_nothing_by_address(owner, new_reader):
    owner.serve()
    remote, dst = owner.call(lambda site: site.served.ctypes.data), np.zeros(8, np.uint8)
    assert new_reader().transfer_sync_read(owner.address, at(dst), remote, 8).is_error()
    assert not dst.any()


@pytest.mark.parametrize(
    ("address", "device"), [("localhost:0", "cpu"), ("[::1]:0", "cuda:3"), ("127.0.0.2:0", "npu:7")]
)
def test_names_ipv6_and_other_devices_are_accepted(serve, new_reader, address, device):
    _, target, (remote,) = serve(address)
    dst = np.zeros(64, np.uint8)
    expect(new_reader(device).transfer_sync_read(target, at(dst), remote, 64), ErrorCode.kOk)
    assert np.array_equal(dst, pattern(SIZE, 0)[:64])


def test_finalize_waits_for_its_own_reads(serve, new_reader):
    owner, target, (remote,) = serve()
    reader, dst, results = new_reader(), np.zeros(64, np.uint8), []
    reading = threading.Thread(
        target=lambda: results.append(reader.transfer_sync_read(target, at(dst), remote, 64))
    )
    finalizing = threading.Thread(target=reader.finalize)
    with owner.frozen():
        reading.start()
        while not reader._running.reads:
            reading.join(0.01)
        finalizing.start()
        finalizing.join(0.3)
        assert finalizing.is_alive()
    reading.join()
    finalizing.join()
    expect(results[0], ErrorCode.kOk)


def test_a_dropped_engine_frees_its_port():
    engine = TransferEngine()
    engine.initialize("127.0.0.1:0", "ascend", "npu:0")
    engine.register_memory(4096, 8)
    port = engine.get_rpc_port()
    del engine
    gc.collect()
    with socket.create_server(("127.0.0.1", port)) as server:
        assert server.getsockname()[1] == port


def test_a_forked_child_starts_over(serve):
    owner, target, (remote,) = serve()

    def in_fork(site):
        if pid := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        dst = np.zeros(SIZE, np.uint8)
        steps = [
            site.yr.transfer_sync_read(target, dst.ctypes.data, remote, SIZE).get_code().name,
            site.yr.finalize().get_code().name,
            site.yr.initialize("127.0.0.1:0", "ascend", "npu:1").get_code().name,
            site.yr.transfer_sync_read(target, dst.ctypes.data, remote, SIZE).get_code().name,
        ]
        right = steps == ["kNotReady", "kOk", "kOk", "kOk"] and (dst == site.arrays[0]).all()
        os._exit(0 if right else 1)

    assert owner.call(in_fork) == 0
