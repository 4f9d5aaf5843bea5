"""What ``tensorferry bench`` times."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import tensorferry as ferry
from tensorferry.cli._terminal import Progress

Words = NDArray[np.uint64]

COUNT = 8  # Four workloads, read and written.
_BLOCK = 16 << 10
_MAX_BLOCKS = 4096
_SECONDS = 0.1
_SAMPLES = 5


@dataclass(frozen=True)
class Result:
    transport: str
    verb: str
    workload: str
    nbytes: int
    microseconds: float
    gigabytes_per_second: float
    verified: bool


def filled(words: Words) -> Words:
    """Make every word differ from every other, and from zero."""
    words[:] = np.arange(1, words.size + 1, dtype=np.uint64)
    words *= np.uint64(0x9E3779B97F4A7C15)
    return words


def measure(engine: ferry.Engine, remote: ferry.Remote, progress: Progress) -> Iterator[Result]:
    expected = filled(np.empty(remote.nbytes // 8, np.uint64))
    local = engine.empty(expected.shape, np.uint64)
    for workload, offsets, length in _workloads(remote.nbytes):
        if len(offsets) == 1:
            read = functools.partial(remote.read, local[: length // 8])
            write = functools.partial(remote.write, local[: length // 8])
        else:
            read = functools.partial(remote.read_blocks, local, offsets, offsets, length)
            write = functools.partial(remote.write_blocks, local, offsets, offsets, length)
        places = [slice(offset // 8, (offset + length) // 8) for offset in offsets]
        nbytes = length * len(offsets)

        def arrives(read: Callable[[], object] = read, places: list[slice] = places) -> bool:
            for place in places:
                local[place] = 0
            read()
            return all(np.array_equal(local[place], expected[place]) for place in places)

        for verb, move in (("read", read), ("write", write)):
            if verb == "write":
                # Spoil the owner's copy, so that only the timed writes can make it right again.
                remote.write_blocks(np.zeros_like(expected), offsets, offsets, length)
            seconds = _time(move)
            yield Result(
                remote.transport,
                verb,
                workload,
                nbytes,
                seconds * 1e6,
                nbytes / seconds / 1e9,
                arrives(),
            )
            progress.advance()


def _workloads(nbytes: int) -> list[tuple[str, NDArray[np.int64], int]]:
    start = np.zeros(1, np.int64)
    every_other_block = np.arange(0, nbytes, 2 * _BLOCK)
    scattered = np.random.default_rng(0).permutation(every_other_block)[:_MAX_BLOCKS]
    return [
        ("64 B", start, 64),
        ("1 MiB", start, 1 << 20),
        (f"{nbytes >> 20} MiB", start, nbytes),
        (f"{len(scattered)} x 16 KiB", scattered, _BLOCK),
    ]


def _time(move: Callable[[], object]) -> float:
    """The median of a few samples, each long enough for the clock."""

    def sample(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            move()
        return (time.perf_counter() - start) / calls

    move()
    calls = max(1, round(_SECONDS / _SAMPLES / sample(1)))
    return statistics.median(sample(calls) for _ in range(_SAMPLES))
