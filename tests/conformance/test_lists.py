"""A list of buffers stands for those buffers laid end to end."""

import numpy as np
import pytest

from tests.support import MiB, assert_same, pattern

SPLITS = {
    "few": [100, 0, 1, 4096, 777],
    "large": [3 * MiB + 1, 0, 17, 2 * MiB + 5],
    # More pieces than one vectored system call accepts.
    "many": [1, 50, 333] * 500,
}


@pytest.fixture(params=SPLITS)
def sizes(request):
    return SPLITS[request.param]


def scattered(site, values, sizes):
    """Buffers that hold `values` between them, out of order in memory and with gaps."""
    backing = site.blank(sum(sizes) + 3 * len(sizes))
    pieces, end, done = [], len(backing), 0
    for size in sizes:
        pieces.append(backing[end - size : end])
        site.store(pieces[-1], values[done : done + size])
        end, done = end - size - 3, done + size
    return pieces


def joined(site, pieces):
    return np.concatenate([site.load(piece) for piece in pieces])


def serve_list(site, sizes):
    site.pieces = scattered(site, pattern(sum(sizes)), sizes)
    return site.engine.register(site.pieces, writable=True).ticket


def test_a_read_scatters_over_a_list(here, owner, sizes):
    remote = here.engine.open(owner.serve(sum(sizes) + 9))
    dst = scattered(here, pattern(sum(sizes), seed=1), sizes)
    assert remote.read(dst, 9) is dst
    assert_same(joined(here, dst), pattern(sum(sizes) + 9)[9:])


def test_a_write_gathers_from_a_list(here, owner, sizes):
    remote = here.engine.open(owner.serve(sum(sizes)))
    remote.write(scattered(here, pattern(sum(sizes), seed=1), sizes))
    owner.expect_pattern(seed=1)


def test_a_list_can_be_registered_as_one_region(case, here, owner, sizes):
    total = sum(sizes)
    remote = here.engine.open(owner.call(serve_list, sizes))
    assert (remote.transport, remote.nbytes) == (case.transport, total)
    here.expect(remote.read(here.blank(total)), pattern(total))
    here.expect(remote.read(here.blank(total - 60), 55), pattern(total)[55:-5])

    remote.write(here.filled(total - 60, seed=1), 55)
    expected = pattern(total)
    expected[55:-5] = pattern(total - 60, seed=1)
    assert_same(owner.call(lambda site: joined(site, site.pieces)), expected)


def test_the_two_ends_may_be_split_differently(here, owner, sizes):
    total = sum(sizes)
    remote = here.engine.open(owner.call(serve_list, sizes))
    pieces = scattered(here, pattern(total, seed=1), sizes[::-1])
    assert_same(joined(here, remote.read(pieces)), pattern(total))

    remote.write(scattered(here, pattern(total, seed=2), sizes[::-1]))
    assert_same(owner.call(lambda site: joined(site, site.pieces)), pattern(total, seed=2))


def test_one_batch_spans_the_separate_layers_of_a_cache(here, owner):
    layers, blocks, block = 6, 32, 16384

    def serve_cache(site):
        site.cache = [site.filled(blocks * block, seed) for seed in range(layers)]
        return site.engine.register(site.cache, writable=True).ticket

    remote = here.engine.open(owner.call(serve_cache))
    model = np.stack([pattern(blocks * block, seed) for seed in range(layers)])
    model = model.reshape(layers * blocks, block)
    order = np.random.default_rng(0).permutation(layers * blocks)
    slots = np.arange(layers * blocks) * block
    cache = [here.blank(blocks * block) for _ in range(layers)]

    remote.read_blocks(cache, slots, order * block, block)
    assert_same(joined(here, cache), model[order].ravel())
    remote.write_blocks(cache, slots, slots, block)
    assert_same(owner.call(lambda site: joined(site, site.cache)), model[order].ravel())


def test_a_list_may_mix_dtypes_and_layouts(here, owner):
    remote = here.engine.open(owner.serve())
    dst = [np.zeros((4, 3), np.int16).T, np.zeros((), np.float64), here.blank(20)[::-2]]
    remote.read(dst)
    assert b"".join(piece.tobytes() for piece in dst) == pattern(42).tobytes()


def test_a_source_list_may_repeat_a_buffer(here, owner):
    piece = here.filled(100, seed=1)
    here.engine.open(owner.serve(300)).write([piece] * 3)
    assert_same(owner.contents(), np.tile(pattern(100, seed=1), 3))
