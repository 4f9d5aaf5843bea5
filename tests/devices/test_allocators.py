"""Memory that has no IPC handle: torch's expandable segments, and what must be bounced."""

import functools
import time

import numpy as np
import pytest

import tensorferry as ferry
from tests.devices.counts import cost, count_there
from tests.support import BRIEF, SMALL, MiB, assert_same, eventually, marked, pattern
from tests.support.device_arrays import Array, Expandable
from tests.support.drivers import driver_of

SIZE = 7 * MiB


def filled(site, allocator, seed=0, nbytes=SIZE):
    kind = site.case.name
    if allocator == "sealed":
        array = site.filled(nbytes, seed)
        driver_of(kind).forbid_export(array.address)
        return array
    allocate = functools.partial(Expandable, exportable=allocator == "expandable")
    array = Array.empty(kind, nbytes + 4099, "u1", allocate=allocate)[4099:]
    array.store(pattern(nbytes, seed))
    return array


def serve(site, allocator, nbytes=SIZE):
    site.served = filled(site, allocator, nbytes=nbytes)
    site.region = site.engine.register(site.served, writable=True)
    return site.region.ticket


@pytest.fixture(params=["expandable", "expandable, not for export", "sealed"])
def allocator(request, kind):
    if request.param == "sealed":
        request.getfixturevalue("double")
    elif kind != "cuda":
        pytest.skip("only CUDA's virtual memory is modelled")
    return request.param


def test_it_is_read_and_written(here, owner, allocator):
    remote = here.engine.open(owner.call(serve, allocator))
    here.expect(remote.read(), pattern(SIZE))
    assert_same(remote.read(marked(SMALL), 9), pattern(SMALL + 9)[9:])
    assert (remote.transport, remote.passed_over) == ("mapped", {})
    transfer = remote.start_write(filled(here, allocator, seed=1))
    transfer.wait()
    assert transfer.transport == "mapped"
    owner.expect_pattern(seed=1)


def test_nothing_goes_through_the_host(here, owner, allocator, double):
    def listen(site):
        site.listener = site.engine.listen_blocking()
        return site.listener.address

    remote = here.engine.open(owner.call(serve, allocator))
    src, dst = filled(here, allocator, seed=1), here.blank(SIZE)
    with here.engine.connect_blocking(owner.call(listen)) as channel, cost(here, owner) as spent:
        remote.read(dst)
        remote.write(dst)
        owner.begin(lambda site: site.listener.accept().recv(site.served))
        channel.send(src)
        owner.result()
    assert spent.host_bytes == 0
    assert spent.calls <= (4 if allocator == "expandable" else 6)
    here.expect(dst, pattern(SIZE))
    owner.expect_pattern(seed=1)


def test_a_list_mixes_it_with_other_memory(here, owner, allocator):
    def serve_list(site):
        odd, on_host = filled(site, allocator), site.engine.empty(SMALL, "u1")
        on_host[:] = pattern(SMALL, 2)
        parts = [odd[5 * MiB :], site.filled(SIZE, 1), on_host, odd[: 4 * MiB][::-2], odd[3:MiB]]
        return site.engine.register(parts).ticket, [np.asarray(part) for part in parts]

    ticket, parts = owner.call(serve_list)
    remote = here.engine.open(ticket)
    here.expect(remote.read(here.blank(remote.nbytes)), np.concatenate(parts))
    assert remote.transport == "mapped"


def test_more_is_bounced_than_one_buffer_or_request_holds(here, owner, double):
    remote = here.engine.open(owner.call(serve, "sealed", 70 * MiB))
    here.expect(remote.read(), pattern(70 * MiB))
    order, dst = np.random.default_rng(0).permutation(5000), here.blank(5000 * 64)
    remote.read_blocks(dst, np.arange(5000) * 64, order * 64, 64)
    here.expect(dst, pattern(5000 * 64).reshape(-1, 64)[order].ravel())
    assert remote.transport == "mapped"


def test_a_bounced_read_notices_a_frozen_owner_and_a_closed_region(here, owner, double):
    ticket, dst = owner.call(serve, "sealed"), here.blank(SIZE)
    remote, other = here.engine.open(ticket), here.engine.open(ticket)
    with owner.frozen():
        transfer, began = remote.start_read(dst), time.monotonic()
        time.sleep(BRIEF / 4)
        assert transfer.cancel()
        assert time.monotonic() - began < 0.9
        with pytest.raises(ferry.TransferTimeoutError):
            remote.read(dst, timeout=BRIEF)
    here.expect(remote.read(dst), pattern(SIZE))
    owner.revoke()
    with pytest.raises(ferry.StaleTicketError):
        other.read(dst)


@pytest.mark.parametrize("kind", ["cuda"])
def test_chunks_are_mapped_once_and_given_back(spawn, owner, double):
    reader, ticket = spawn(fresh=True), owner.call(serve, "expandable")
    for _ in range(3):
        reader.connect(ticket)
    assert (count_there(reader, "cuMemMap"), count_there(reader, "reserved ranges")) == (4, 1)
    owner.revoke()
    eventually(lambda: count_there(reader, "reserved ranges") == 0)
    assert count_there(reader, "chunk handles") == count_there(owner, "chunk handles") == 0


@pytest.mark.parametrize("kind", ["cuda"])
def test_chunks_cross_between_devices(here, owner, double):
    remote = here.engine.open(owner.call(serve, "expandable"))
    dst, order = Array.empty("cuda", SIZE, "u1", index=1), np.arange(7)[::-1]
    remote.read_blocks(dst, np.arange(7) * MiB, order * MiB, MiB)
    assert_same(dst, pattern(SIZE).reshape(7, -1)[order].ravel())
