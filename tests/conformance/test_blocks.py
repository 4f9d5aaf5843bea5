"""Batches of blocks, checked against a NumPy model."""

import numpy as np
import pytest

from tests.support import SMALL, KiB, MiB, assert_same, marked, pattern


def copy_blocks(dst, src, dst_offsets, src_offsets, lengths):
    lengths = np.broadcast_to(lengths, len(dst_offsets))
    for to, start, length in zip(dst_offsets, src_offsets, lengths, strict=True):
        dst[to : to + length] = src[start : start + length]


def random_batch(rng, nbytes):
    """Destination offsets, source offsets and lengths.

    Destinations are disjoint and sources may overlap. Some neighbours are adjacent at one end or
    at both, which is where merging goes wrong.
    """
    count = int(rng.choice([1, 2, 30, 1500]))
    longest = nbytes // count // 2 // int(rng.choice([1, 1, 20]))
    lengths = rng.integers(0, longest + 2, count)
    if rng.random() < 0.3:
        lengths[:] = lengths[0]
    gaps = rng.integers(0, longest // 2 + 1, count) * (rng.random(count) < 0.5)
    dst_offsets = np.cumsum(lengths + gaps) - lengths
    src_offsets = rng.integers(0, nbytes - lengths + 1)
    for index in np.flatnonzero(rng.random(count - 1) < 0.5):
        follows = src_offsets[index] + lengths[index]
        src_offsets[index + 1] = min(follows, nbytes - lengths[index + 1])
    order = rng.permutation(count) if rng.random() < 0.5 else np.arange(count)
    return dst_offsets[order], src_offsets[order], lengths[order]


def contiguous(site, nbytes, seed):
    return site.filled(nbytes, seed)


def in_pieces(site, nbytes, seed):
    cuts = [5, 5, nbytes // 3, nbytes // 3 + 1, nbytes - 4097]
    return [site.array(piece) for piece in np.split(pattern(nbytes, seed), cuts)]


def strided(site, nbytes, seed):
    view = site.blank(2 * nbytes).reshape(-1, 2, 256)[::-1, 1]
    view[...] = pattern(nbytes, seed).reshape(view.shape)
    return view


def flatten(site, buffers):
    buffers = buffers if isinstance(buffers, list) else [buffers]
    return np.concatenate([site.load(buffer).ravel() for buffer in buffers])


@pytest.mark.parametrize("nbytes", [64 * KiB, 12 * MiB])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (contiguous, contiguous),
        (in_pieces, in_pieces),
        (strided, in_pieces),
        (contiguous, strided),
    ],
)
def test_random_batches_match_the_model(here, owner, ours, theirs, nbytes):
    def serve(site):
        site.buffers = theirs(site, nbytes, 0)
        return site.engine.register(site.buffers, writable=True).ticket

    remote = here.engine.open(owner.call(serve))
    local = ours(here, nbytes, 1)
    local_model, remote_model = pattern(nbytes, 1), pattern(nbytes, 0)
    rng = np.random.default_rng([nbytes, len(ours.__name__), len(theirs.__name__)])
    for _ in range(6 if nbytes > MiB else 30):
        to, start, lengths = random_batch(rng, nbytes)
        remote.write_blocks(local, start, to, lengths)
        copy_blocks(remote_model, local_model, to, start, lengths)

        to, start, lengths = random_batch(rng, nbytes)
        remote.read_blocks(local, to, start, lengths)
        copy_blocks(local_model, remote_model, to, start, lengths)
        assert_same(flatten(here, local), local_model)
    assert_same(owner.call(lambda site: flatten(site, site.buffers)), remote_model)


INDEX_FORMS = {
    "list": list,
    "tuple": tuple,
    "int32": lambda values: np.array(values, np.int32),
    "uint64": lambda values: np.array(values, np.uint64),
    "strided": lambda values: np.repeat(values, 2)[::2],
}


@pytest.mark.parametrize("form", INDEX_FORMS)
def test_offsets_and_lengths_may_be_any_sequence_of_integers(here, owner, perform, form):
    remote = here.engine.open(owner.serve())
    ours, theirs, lengths = [50, 0, 20], [7, 900, 300], [10, 3, 25]
    batch = [INDEX_FORMS[form](column) for column in (ours, theirs, lengths)]

    dst, expected = here.blank(100), marked(100)
    assert perform(remote, "read_blocks", dst, *batch) is dst
    copy_blocks(expected, pattern(SMALL), ours, theirs, lengths)
    here.expect(dst, expected)

    assert perform(remote, "write_blocks", here.filled(100, seed=1), *batch) is None
    expected = pattern(SMALL)
    copy_blocks(expected, pattern(100, seed=1), theirs, ours, lengths)
    assert_same(owner.contents(), expected)


@pytest.mark.parametrize(("count", "length"), [(15_000, 4 * KiB), (300_000, 8)])
def test_one_call_moves_very_many_shuffled_blocks(here, owner, count, length):
    remote = here.engine.open(owner.serve(count * length))
    order = np.random.default_rng(0).permutation(count)
    slots = np.arange(count) * length
    expected = pattern(count * length).reshape(count, length)[order].ravel()

    dst = remote.read_blocks(here.blank(count * length), slots, order * length, length)
    here.expect(dst, expected)
    remote.write_blocks(dst, order * length, order * length, length)
    here.expect(remote.read(dst), expected)


def test_an_empty_batch_moves_nothing(here, owner, perform, verb):
    buffer = here.blank(SMALL)
    perform(here.engine.open(owner.serve()), f"{verb}_blocks", buffer, [], [], [])
    here.expect(buffer, marked(SMALL))
    owner.expect_pattern()


def test_a_started_batch_does_not_depend_on_the_callers_index_arrays(here, owner, stalling_verb):
    count, length = 1024, 8 * KiB
    remote = here.engine.open(owner.serve(count * length))
    buffer = here.filled(count * length, seed=1)
    offsets = np.random.default_rng(0).permutation(count) * length
    lengths = np.full(count, length)
    with owner.frozen():
        start = getattr(remote, f"start_{stalling_verb}_blocks")
        transfer = start(buffer, offsets, offsets, lengths)
        offsets[:] = lengths[:] = 2**40
    transfer.wait()
    seed = 0 if stalling_verb == "read" else 1
    here.expect(buffer, pattern(count * length, seed))
    owner.expect_pattern(seed)
