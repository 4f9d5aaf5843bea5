"""Reads and writes of contiguous buffers."""

import numpy as np
import pytest

from tests.support import BIG, PATIENCE, SMALL, MiB, assert_same, eventually, marked, pattern

# Chunks, rings and thresholds are powers of two, so mistakes gather around those.
EDGES = sorted({2**power + step for power in range(24) for step in (-1, 0, 1)})


def test_a_remote_describes_its_region(case, here, owner):
    def serve(site):
        return site.engine.register(site.array(np.zeros((3, 5), np.float16))).ticket

    remote = here.engine.open(owner.call(serve))
    assert remote.transport == case.transport
    assert (remote.nbytes, tuple(remote.shape), remote.dtype) == (30, (3, 5), np.float16)
    assert remote.peer == owner.address
    assert not remote.writable
    assert not remote.closed


@pytest.mark.parametrize("nbytes", [1, SMALL, BIG])
def test_a_read_fills_its_destination_and_returns_it(here, owner, perform, nbytes):
    remote = here.engine.open(owner.serve(nbytes))
    dst = here.blank(nbytes)
    assert perform(remote, "read", dst) is dst
    here.expect(dst, pattern(nbytes))


@pytest.mark.parametrize("nbytes", [1, SMALL, BIG])
def test_a_write_fills_the_region_and_keeps_its_source(here, owner, perform, nbytes):
    remote = here.engine.open(owner.serve(nbytes))
    src = here.filled(nbytes, seed=1)
    assert perform(remote, "write", src) is None
    owner.expect_pattern(seed=1)
    here.expect(src, pattern(nbytes, seed=1))


def test_reads_of_any_size_and_alignment_touch_only_their_range(here, owner):
    values = pattern(EDGES[-1] + 128)
    remote = here.engine.open(owner.serve(len(values)))
    backing = here.blank(len(values))
    for index, nbytes in enumerate(EDGES):
        local, offset = index * 7 % 64, index * 11 % 64
        expected = marked(nbytes + 128)
        here.store(backing[: len(expected)], expected)
        remote.read(backing[local : local + nbytes], offset)
        expected[local : local + nbytes] = values[offset : offset + nbytes]
        here.expect(backing[: len(expected)], expected)


def test_writes_of_any_size_and_alignment_touch_only_their_range(here, owner):
    model, values = pattern(EDGES[-1] + 128), pattern(EDGES[-1] + 256, seed=1)
    remote = here.engine.open(owner.serve(len(model)))
    backing, seen = here.array(values), here.blank(len(model))
    for index, nbytes in enumerate(EDGES):
        local, offset = index * 7 % 256, index * 11 % 64
        remote.write(backing[local : local + nbytes], offset)
        model[offset : offset + nbytes] = values[local : local + nbytes]
        here.expect(remote.read(seen[: nbytes + 128]), model[: nbytes + 128])
    assert_same(owner.contents(), model)


def test_offsets_count_bytes_whatever_the_dtype(here, owner):
    values = np.arange(100, dtype=np.int64)
    ticket = owner.call(lambda site: site.engine.register(site.array(values)).ticket)
    dst = here.array(np.zeros(10, np.int64))
    here.expect(here.engine.open(ticket).read(dst, offset=16), values[2:12])


def test_a_read_without_a_destination_makes_a_private_copy(here, owner):
    values = pattern(4 * 6 * 7 * 4).view(np.float32).reshape(4, 6, 7)
    ticket = owner.call(lambda site: site.engine.register(site.array(values)).ticket)
    remote = here.engine.open(ticket)
    first = remote.read()
    here.expect(first, values)
    here.store(first, 0)
    here.expect(remote.read(), values)
    here.expect(first, np.zeros_like(values))


def test_a_region_is_live_and_not_a_copy(here, owner):
    remote = here.engine.open(owner.serve())
    for seed in range(3):
        owner.call(lambda site, seed: site.store(site.served, pattern(SMALL, seed)), seed)
        here.expect(remote.read(), pattern(SMALL, seed))


def test_nothing_can_be_moved_at_the_very_end(here, owner, perform, verb):
    remote = here.engine.open(owner.serve())
    perform(remote, verb, here.blank(0), SMALL)
    owner.expect_pattern()


@pytest.mark.parametrize("nbytes", [SMALL, BIG])
def test_the_local_buffer_may_be_any_numpy_array(here, owner, nbytes):
    remote = here.engine.open(owner.serve(nbytes))
    assert_same(remote.read(marked(nbytes)), pattern(nbytes))
    remote.write(pattern(nbytes, seed=1))
    owner.expect_pattern(seed=1)


def test_a_large_transfer_takes_the_transport_under_test(case, here, owner, verb):
    remote = here.engine.open(owner.serve(BIG))
    transfer = getattr(remote, f"start_{verb}")(here.blank(BIG))
    transfer.wait()
    assert (transfer.transport, transfer.nbytes) == (case.transport, BIG)


def test_polling_alone_finishes_a_transfer(here, owner):
    dst = here.blank(BIG)
    transfer = here.engine.open(owner.serve(BIG)).start_read(dst)
    eventually(transfer.done, PATIENCE)
    here.expect(dst, pattern(BIG))


def test_a_finished_transfer_keeps_its_result(here, owner):
    dst = here.blank(SMALL)
    transfer = here.engine.open(owner.serve()).start_read(dst)
    assert transfer.wait() is dst
    assert transfer.cancel() is False
    assert transfer.done()
    assert transfer.wait(timeout=0) is dst


def test_many_transfers_can_be_in_flight(here, owner):
    sizes = [1, 64, 5000, 70_000, 300] * 100 + [BIG]
    remote = here.engine.open(owner.serve(BIG + len(sizes)))
    values = pattern(remote.nbytes)
    backing = here.blank(sum(sizes))
    dsts = [backing[end - size : end] for size, end in zip(sizes, np.cumsum(sizes), strict=True)]
    transfers = [remote.start_read(dst, offset) for offset, dst in enumerate(dsts)]
    for offset, transfer in reversed(list(enumerate(transfers))):
        here.expect(transfer.wait(), values[offset : offset + sizes[offset]])


def test_writes_land_in_the_order_in_which_they_were_started(here, owner):
    # Large and small writes travel by different routes.
    sizes = [BIG, 10, BIG - MiB, MiB, 100_000, 4 * MiB, SMALL, 3]
    ticket = owner.serve(BIG)
    remotes = [here.engine.open(ticket), here.engine.open(ticket)]
    sources = [here.filled(nbytes, seed) for seed, nbytes in enumerate(sizes, 1)]
    model = pattern(BIG)
    for order in (range(8), range(7, -1, -1), (0, 2, 5, 3, 4, 6, 1, 7)):
        transfers = [remotes[index % 2].start_write(sources[index]) for index in order]
        for index, transfer in zip(order, transfers, strict=True):
            transfer.wait()
            model[: sizes[index]] = here.load(sources[index])
        assert_same(owner.contents(), model)


def test_two_engines_in_one_process_work(case, here, new_site):
    remote = here.engine.open(new_site().serve(BIG))
    assert remote.transport == case.transport
    here.expect(remote.read(), pattern(BIG))
    here.check_round_trip(remote)


def test_an_engine_can_open_its_own_ticket(here):
    remote = here.engine.open(here.serve(BIG))
    here.expect(remote.read(), pattern(BIG))
    here.check_round_trip(remote)
