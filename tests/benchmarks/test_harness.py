import sys

import numpy as np
import pytest

from benchmarks.harness import pattern
from benchmarks.harness.memory import peak_growth
from benchmarks.harness.timing import alternate
from benchmarks.harness.workers import Worker, WorkerError

MIB = 1 << 20
LENGTH = 300_000  # More than one chunk of the pattern, and no multiple of it.
OFFSETS = np.array([400_000, 8])
SOURCE_OFFSETS = np.array([16, 700_000])


@pytest.fixture
def source():
    buffer = np.empty(MIB, np.uint8)
    pattern.fill(buffer)
    return buffer


@pytest.fixture
def destination(source):
    buffer = np.zeros_like(source)
    for offset, source_offset in zip(OFFSETS, SOURCE_OFFSETS, strict=True):
        buffer[offset : offset + LENGTH] = source[source_offset : source_offset + LENGTH]
    return buffer


@pytest.fixture
def remote_list():
    worker = Worker(sys.executable, "builtins:list", [1, 2])
    yield worker
    worker.close()


def test_every_word_differs_and_none_is_zero(source):
    words = source.view(np.uint64)
    assert len(np.unique(words)) == len(words)
    assert words.all()


def test_a_right_copy_passes(destination):
    pattern.verify(destination, OFFSETS, SOURCE_OFFSETS, LENGTH)


@pytest.mark.parametrize("position", [0, 8, 8 + LENGTH - 1, 8 + LENGTH, 690_000, MIB - 1])
def test_one_wrong_byte_inside_or_outside_the_ranges_is_caught(destination, position):
    destination[position] ^= 1
    with pytest.raises(pattern.WrongBytesError):
        pattern.verify(destination, OFFSETS, SOURCE_OFFSETS, LENGTH)


def test_swapped_ranges_are_caught(destination):
    with pytest.raises(pattern.WrongBytesError):
        pattern.verify(destination, OFFSETS, SOURCE_OFFSETS[::-1], LENGTH)


def test_rounds_alternate_their_order():
    assert "".join(alternate("abc", 3)) == "abccbaabc"


def test_a_worker_answers_after_a_pause_and_reports_exceptions(remote_list):
    remote_list.pause()
    remote_list.resume()
    assert remote_list.call("pop") == 2
    with pytest.raises(WorkerError, match="IndexError"):
        remote_list.call("pop", 5)


def test_private_memory_that_a_worker_adds_is_seen(remote_list):
    (growth,) = peak_growth([remote_list.pid], lambda: remote_list.call("append", b"x" * 40 * MIB))
    assert growth >= 39 * MIB
