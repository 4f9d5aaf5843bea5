"""The verbs of a file, in each way that a request can take."""

import asyncio
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorferry as ferry
from tests.storage.faults import evict
from tests.storage.seeded import SEEDED
from tests.support import BIG, KiB, MiB, assert_marked, assert_same, in_threads, marked, pattern

DATA = pattern(BIG)


def near(*edges):
    return st.builds(lambda a, b: max(a + b, 0), st.sampled_from(edges), st.integers(-2, 2))


lengths = near(0, 512, 4 * KiB, 132 * KiB, MiB, 2 * MiB) | st.integers(0, 300 * KiB)
offsets = near(0, 8, 512, 4 * KiB, MiB, BIG) | st.integers(0, BIG + 9000)
shifts = near(0, 16, 512)


def contents(path):
    return np.fromfile(path, np.uint8)


def guarded(nbytes, shift):
    """Marked memory that starts `shift` bytes into a page, and the guards on either side."""
    whole = marked(nbytes + shift + 12 * KiB)
    start = -whole.ctypes.data % (4 * KiB) + 4 * KiB + shift
    return whole[start : start + nbytes], whole[:start], whole[start + nbytes :]


@SEEDED
@given(offset=offsets, length=lengths, shift=shifts, in_background=st.booleans())
def test_any_range_is_read_to_any_address(file, offset, length, shift, in_background):
    dst, before, after = guarded(length, shift)
    if in_background:
        count = file.start_read_some(dst, offset).wait()
    else:
        count = file.read_some(dst, offset)
    assert_same(dst[:count], DATA[offset : offset + length])
    for untouched in (before, dst[count:], after):
        assert_marked(untouched)


@settings(SEEDED, max_examples=12)
@given(writes=st.lists(st.tuples(offsets, lengths, shifts), min_size=1, max_size=6))
def test_any_range_is_written_and_overlapping_writes_land_in_order(file, path, writes):
    os.truncate(path, MiB + 7)
    expected = bytearray(path.read_bytes())
    started = []
    for seed, (offset, length, shift) in enumerate(writes, 1):
        src = guarded(length, shift)[0]
        src[:] = pattern(length, seed)
        started.append(file.start_write(src, offset))
        if length:
            expected += bytes(max(offset - len(expected), 0))
            expected[offset : offset + length] = src.data
    for transfer in started:
        transfer.wait()
    assert_same(contents(path), np.frombuffer(expected, np.uint8))


@pytest.mark.parametrize("start", ["", "start_"])
def test_shuffled_blocks_of_mixed_lengths_go_both_ways(file, path, start):
    def run(verb, *arguments):
        result = getattr(file, start + verb)(*arguments)
        return result.wait() if start else result

    random = np.random.default_rng(1)
    sizes = random.choice([0, 1, 511, 4096, 9000, 16384], 200)
    here = random.permutation(200) * 16 * KiB
    there = random.permutation(200) * 24 * KiB + random.choice([0, 0, 3], 200)
    dst, expected, source = marked(200 * 16 * KiB), marked(200 * 16 * KiB), pattern(BIG, 1)
    written = DATA.copy()
    for local, remote, size in zip(here, there, sizes, strict=True):
        expected[local : local + size] = DATA[remote : remote + size]
        written[remote : remote + size] = source[local : local + size]
    evict(path)
    assert run("read_blocks", dst, here, there, sizes) is dst
    assert_same(dst, expected)
    run("write_blocks", source, here.tolist(), there.tolist(), sizes.tolist())
    assert_same(contents(path), written)


@pytest.mark.parametrize(
    "view", [np.s_[:, ::2], np.s_[::-1], np.s_[::3, 5:3000], np.s_[:0], np.s_[3, 4, ...]]
)
def test_strided_arrays_count_in_c_order(file, path, view):
    whole = marked(300 * 8192).reshape(300, 8192)
    dst = file.read(whole[view], 3)
    assert_same(dst, DATA[3 : 3 + dst.size].reshape(dst.shape))
    file.write(dst.T, 4096)
    assert_same(contents(path)[4096 : 4096 + dst.size], dst.T.reshape(-1))
    dst[...] = marked(1)[0]
    assert_marked(whole)


def test_a_list_of_buffers_is_laid_end_to_end(file, path):
    parts = [marked(size) for size in [0, 1, 4096, 300 * KiB, *[700] * 1500, MiB + 1]]
    file.read(parts, 4096)
    joined = np.concatenate(parts)
    assert_same(joined, DATA[4096 : 4096 + joined.size])
    file.write([b"head", *parts])
    assert path.read_bytes()[: 4 + joined.size] == b"head" + joined.tobytes()


def test_with_no_destination_the_rest_of_the_file_is_returned(file):
    assert_same(file.read(), DATA)
    assert_same(file.start_read(offset=BIG - 5).wait(), DATA[-5:])
    assert file.read(offset=BIG).size == 0


def test_threads_share_a_file(file):
    def work(index):
        for seed in range(10):
            src = pattern(70_001, 10 * index + seed)
            file.write(src, index * 70_001)
            assert_same(file.read(marked(70_001), index * 70_001), src)

    in_threads(4, work)


def test_transfers_are_awaited(file):
    async def read_all():
        await file.start_sync()
        return await asyncio.gather(*(file.start_read(marked(999), 999 * i) for i in range(300)))

    assert_same(np.concatenate(asyncio.run(read_all())), DATA[: 999 * 300])


def test_sync_waits_for_earlier_writes(file, path):
    transfer = file.start_write(pattern(BIG, 1))
    file.sync()
    assert transfer.done() and transfer.nbytes == BIG
    assert_same(contents(path), pattern(BIG, 1))


def test_an_unmapped_address_is_an_error(file, path):
    nowhere = ferry.Buffer(4096, 2 * MiB)
    for verb in (file.read, file.write):
        for offset in (0, 1):
            with pytest.raises(ferry.OutOfRangeError, match="mapped"):
                verb(nowhere, offset)
    assert_same(file.read(marked(100), 3 * MiB), DATA[3 * MiB :][:100])


def test_offsets_past_four_gib(file, path):
    file.write(DATA[:9000], 2**32 + 1)
    assert file.nbytes == path.stat().st_size == 2**32 + 9001
    assert_same(file.read(marked(9001), 2**32), np.append(np.uint8(0), DATA[:9000]))


@pytest.mark.slow
def test_more_than_two_gib_are_read_at_once(engine, path):
    nbytes = 2**31 + 4097
    with engine.open_file(path, "r+") as file:
        file.write(DATA, nbytes - BIG)  # What lies between is a hole.
        dst = np.empty(nbytes + 5, np.uint8)
        assert file.read_some(dst) == nbytes
    assert_same(dst[:BIG], DATA)
    assert_same(dst[nbytes - BIG : nbytes], DATA)


def test_modes(engine, path, tmp_path):
    with (
        engine.open_file(path) as file,
        pytest.raises(ferry.AccessDeniedError, match="reading only"),
    ):
        file.write(b"x")
    with engine.open_file(os.fsencode(path), "r+") as file:
        assert (file.nbytes, file.writable, file.path) == (BIG, True, str(path))
    for target in (path, tmp_path / "new \udcff"):
        with engine.open_file(target, "w") as file:
            file.write(b"abc", 2)
        assert target.read_bytes() == b"\0\0abc"


def test_a_descriptor_that_appends_is_refused(path):
    with open(path, "ab") as plain, pytest.raises(ferry.InvalidArgumentError, match="O_APPEND"):
        ferry.File(plain.fileno(), str(path))


def test_what_is_no_file_is_refused(engine, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, mode, kind, cause in [
        ("absent", "r+", FileNotFoundError, "absent failed: No such file"),
        (".", "r", IsADirectoryError, "Is a directory"),
        ("pipe", "r", ValueError, "neither a regular file"),
        ("absent", "a", ValueError, "mode"),
        ("a\0b", "r", ValueError, "no file can have the name"),
        ("\ud800", "w", ValueError, "no file can have the name"),
    ]:
        with pytest.raises(kind, match=cause) as caught:
            engine.open_file(tmp_path / name, mode)
        assert isinstance(caught.value, ferry.FerryError)


@pytest.mark.parametrize(
    ("verb", "arguments", "kind"),
    [
        ("read", (BIG - 99,), ferry.OutOfRangeError),
        ("read", (-1,), ferry.OutOfRangeError),
        ("read", (2**70,), ferry.OutOfRangeError),
        ("read", (1.5,), TypeError),
        ("read_some", (-1,), ferry.OutOfRangeError),
        ("write", (2**63 - 5,), ferry.OutOfRangeError),
        ("read_blocks", ([0, 10], [0, BIG], 10), ferry.OutOfRangeError),
        ("read_blocks", ([0, 5], [0, 50], 10), ferry.InvalidArgumentError),
        ("read_blocks", ([0, 10], [0], 10), ferry.InvalidArgumentError),
        ("write_blocks", ([0, 95], [0, 50], 10), ferry.OutOfRangeError),
        ("write_blocks", ([0, 50], [0, 5], 10), ferry.InvalidArgumentError),
    ],
)
def test_a_bad_request_moves_nothing(engine, path, verb, arguments, kind):
    buffer = marked(100)
    with engine.open_file(path, "r+") as file:
        for form in (verb, f"start_{verb}"):
            with pytest.raises(kind):
                getattr(file, form)(buffer, *arguments)
    assert_marked(buffer)
    assert_same(contents(path), DATA)


def test_a_file_closes_with_its_engine(engine, path):
    file = engine.open_file(path)
    engine.close()
    assert file.closed
    for use in (file.read, file.sync, lambda: file.read(marked(1)), lambda: engine.open_file(path)):
        with pytest.raises(ferry.ClosedError):
            use()
