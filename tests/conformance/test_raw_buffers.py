"""Memory given by its address. An address that is not mapped is an error, never a crash."""

import contextlib
import ctypes
import gc
import mmap
import weakref

import numpy as np
import pytest

import tensorferry as ferry
from tests.support import BIG, SMALL, assert_same, marked, pattern, promptly, verbs

sizes = pytest.mark.parametrize("nbytes", [SMALL, 16 << 10, BIG])


def raw(array):
    if isinstance(array, np.ndarray):
        return ferry.Buffer(array.ctypes.data, array.nbytes, owner=array)
    return ferry.Buffer(array.address, array.nbytes, array.device, owner=array)


def with_bad_end(nbytes, protection=0):
    """A raw buffer whose last 100 bytes lie in a page with that protection.

    Unmapping the page instead would let the next allocation fill the hole.
    """
    good = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, good + mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
    edge = memory.ctypes.data + good
    if ctypes.CDLL(None).mprotect(ctypes.c_void_p(edge), mmap.PAGESIZE, protection):
        raise OSError("mprotect failed")
    return ferry.Buffer(edge + 100 - nbytes, nbytes, owner=memory)


def skip_if_readable(case, make, is_source):
    if case.name == "procmem" and make is with_bad_end and is_source:
        pytest.skip("/proc/<pid>/mem reads a page whatever its protection")
    if verbs.KIND in ("guest", "card") and make is with_bad_end and is_source:
        pytest.skip("before 6.2, Linux pins a page for reading whatever its protection")


def unmapped(nbytes):
    # Nothing is ever placed this low.
    return ferry.Buffer(mmap.PAGESIZE, nbytes)


@sizes
def test_a_raw_buffer_is_a_destination_and_a_source(here, owner, nbytes):
    remote = here.engine.open(owner.serve(nbytes))
    memory = marked(nbytes + 2)
    dst = raw(memory[1:-1])
    assert remote.read(dst) is dst
    assert_same(memory, np.concatenate([marked(1), pattern(nbytes), marked(1)]))
    remote.write(raw(pattern(nbytes, seed=1)))
    owner.expect_pattern(seed=1)


@sizes
def test_a_raw_buffer_can_be_registered(case, here, owner, nbytes):
    def serve(site):
        site.served = site.filled(nbytes)
        return site.engine.register(raw(site.served), writable=True).ticket

    remote = here.engine.open(owner.call(serve))
    assert remote.transport == case.transport
    assert_same(remote.read(), pattern(nbytes))
    remote.write(here.filled(nbytes, seed=1))
    owner.expect_pattern(seed=1)


def test_raw_buffers_go_into_lists_and_batches(here, owner):
    remote = here.engine.open(owner.serve())
    first, second = marked(30), marked(30)
    remote.read_blocks([raw(first), second], [20, 0], [500, 100], [40, 20])
    expected = np.concatenate([pattern(SMALL)[100:120], pattern(SMALL)[500:540]])
    assert_same(np.concatenate([first, second]), expected)


@pytest.mark.needs(serves_any_address=True)
def test_a_region_keeps_the_owner_of_a_raw_buffer_alive(here, new_site):
    memory = pattern(BIG).copy()
    alive = weakref.ref(memory)
    region = here.engine.register(raw(memory))
    del memory
    gc.collect()
    assert alive() is not None
    assert_same(new_site().engine.open(region.ticket).read(), pattern(BIG))


@sizes
@pytest.mark.parametrize("make", [unmapped, with_bad_end])
def test_a_bad_local_address_is_an_error(case, spawn, owner, verb, make, nbytes):
    skip_if_readable(case, make, is_source=verb == "write")

    def attempt(site, ticket):
        site.remote = site.engine.open(ticket)
        getattr(site.remote, verb)(make(nbytes))

    user, ticket = spawn(), owner.serve(nbytes)
    with promptly(), pytest.raises(ferry.OutOfRangeError):
        user.call(attempt, ticket)
    user.check_round_trip()


@sizes
def test_a_write_protected_destination_is_an_error(spawn, owner, nbytes):
    def attempt(site, ticket):
        site.remote = site.engine.open(ticket)
        site.remote.read(with_bad_end(nbytes, mmap.PROT_READ))

    user, ticket = spawn(), owner.serve(nbytes)
    with promptly(), pytest.raises(ferry.OutOfRangeError):
        user.call(attempt, ticket)
    user.check_round_trip()


@sizes
@pytest.mark.parametrize("make", [unmapped, with_bad_end])
@pytest.mark.needs(serves_any_address=True)
def test_a_bad_registered_address_is_an_error_and_the_owner_lives(
    case, here, owner, verb, make, nbytes
):
    skip_if_readable(case, make, is_source=verb == "read")

    ticket = owner.call(lambda site: site.engine.register(make(nbytes), writable=True).ticket)
    with promptly(), pytest.raises(ferry.OutOfRangeError):
        getattr(here.engine.open(ticket), verb)(here.blank(nbytes))
    here.check_round_trip(here.engine.open(owner.serve(nbytes)))


@sizes
def test_a_source_unmapped_after_its_write_was_cancelled_harms_nobody(spawn, owner, nbytes):
    def write_cancel_and_unmap(site):
        with contextlib.closing(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)) as memory:
            address = np.frombuffer(memory, np.uint8).ctypes.data
            return site.remote.start_write(ferry.Buffer(address, nbytes)).cancel()

    writer, ticket = spawn(), owner.serve(nbytes)
    writer.connect(ticket)
    with owner.frozen():
        assert writer.call(write_cancel_and_unmap)
    writer.check_round_trip()


@pytest.mark.needs(serves_any_address=True)
def test_good_reads_between_bad_ones_get_their_bytes(case, here, owner):
    skip_if_readable(case, with_bad_end, is_source=True)
    nbytes = 40_001

    def serve(site):
        site.served = site.filled(nbytes)
        buffers = raw(site.served), with_bad_end(nbytes)
        return [site.engine.register(each).ticket for each in buffers]

    good, bad = map(here.engine.open, owner.call(serve))
    targets = [marked(nbytes) for _ in range(200)]
    with owner.frozen():
        reads = [(good, bad)[n % 2].start_read(raw(each)) for n, each in enumerate(targets)]
    for read, target in zip(reads[::2], targets[::2], strict=True):
        read.wait()
        assert_same(target, pattern(nbytes))
    for read in reads[1::2]:
        with pytest.raises(ferry.OutOfRangeError):
            read.wait()
