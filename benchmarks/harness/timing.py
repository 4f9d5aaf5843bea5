"""Times operations from nanoseconds to seconds long, and alternates contestants."""

import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Contestant = TypeVar("Contestant")

Burst = Callable[[int], object]
"""Runs an operation the given number of times, so that the clock is read once for all of them."""

_MIN_BURST_SECONDS = 0.01
_MIN_BURSTS = 3


def repeating(operation: Callable[[], object]) -> Burst:
    def burst(count: int) -> None:
        for _ in itertools.repeat(None, count):
            operation()

    return burst


def warm_up(burst: Burst) -> int:
    """Returns a count at which a burst is long enough to time."""
    burst(1)  # The first call may connect or map memory.
    count = 1
    while _seconds(burst, count) < _MIN_BURST_SECONDS:
        count *= 2
    return count


def median_seconds(burst: Burst, count: int, duration: float) -> float:
    """The time of one operation: the median over bursts repeated for about `duration` seconds."""
    samples: list[float] = []
    deadline = time.perf_counter() + duration
    while len(samples) < _MIN_BURSTS or time.perf_counter() < deadline:
        samples.append(_seconds(burst, count) / count)
    return statistics.median(samples)


def alternate(contestants: Sequence[Contestant], rounds: int) -> Iterator[Contestant]:
    """Gives each contestant one turn a round, reversing the order so that drift favours none."""
    for number in range(rounds):
        show_progress(f"round {number + 1} of {rounds}")
        yield from reversed(contestants) if number % 2 else contestants


def show_progress(step: str) -> None:
    if sys.stderr.isatty():
        print(step, file=sys.stderr)


def _seconds(burst: Burst, count: int) -> float:
    start = time.perf_counter()
    burst(count)
    return time.perf_counter() - start
