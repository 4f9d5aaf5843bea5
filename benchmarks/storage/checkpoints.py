"""Loading one checkpoint with every loader, cached and evicted."""

import contextlib
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.harness.tables import figure, markdown_table
from benchmarks.harness.timing import alternate
from benchmarks.harness.workers import Worker
from benchmarks.storage.conditions import HUGE_PAGES, tuned
from benchmarks.storage.targets import Target

_STATES = {"evicted": False, "cached": True}
_SPEEDUPS = {"cached": 4.0, "evicted": 1.7}
_MAX_PEAK = 1.1


@dataclass(frozen=True)
class Contestant:
    title: str
    function: str
    rival: bool = False  # Does the same job with default settings, so it is a figure to beat.
    tunables: str = ""


OURS = Contestant("tensorferry", "with_tensorferry")
_RIVALS = (
    Contestant("safetensors, mmap and clone", "with_mmap_and_clone", rival=True),
    Contestant("safetensors, pread", "with_pread", rival=True),
    Contestant("fastsafetensors", "with_fastsafetensors", rival=True),
    Contestant("Run:ai streamer", "with_runai", rival=True),
)
PEERS = (*_RIVALS, Contestant("safetensors, lazy mmap (not owned)", "with_lazy_mmap"))
TUNED_PEERS = tuple(
    Contestant(f"{each.title}, malloc on huge pages", each.function, False, HUGE_PAGES)
    for each in _RIVALS
)


def run(path: str, contestants: list[Contestant], rounds: int) -> tuple[str, list[Target]]:
    samples: dict[tuple[Contestant, str], list[float]] = defaultdict(list)
    peaks: dict[Contestant, float] = defaultdict(float)
    with contextlib.ExitStack() as cleanup:
        workers = {
            each: cleanup.enter_context(contextlib.closing(_start(each, path)))
            for each in contestants
        }
        for each in alternate(contestants, rounds):
            workers[each].resume()
            for state, cached in _STATES.items():
                seconds, peak = workers[each].call("sample", cached)
                samples[each, state].append(seconds)
                peaks[each] = max(peaks[each], peak / os.path.getsize(path))
            workers[each].pause()

    medians = {key: statistics.median(seconds) for key, seconds in samples.items()}
    rows = [
        [each.title, *(figure(1e3 * medians[each, s]) for s in _SPEEDUPS), f"{peaks[each]:.2f}"]
        for each in contestants
    ]
    table = markdown_table(["", "cached (ms)", "evicted (ms)", "peak memory / file"], rows)
    memory = Target("load: peak memory / file", peaks[OURS], _MAX_PEAK, at_most=True)
    return table, [*_speedups(medians, contestants), memory]


def _start(contestant: Contestant, path: str) -> Worker:
    environment = tuned(contestant.tunables)
    factory = "benchmarks.storage.loaders:Loader"
    worker = Worker(sys.executable, factory, contestant.function, path, environment=environment)
    worker.pause()
    return worker


def _speedups(
    medians: dict[tuple[Contestant, str], float], contestants: list[Contestant]
) -> Iterator[Target]:
    rivals = [each for each in contestants if each.rival]
    for state, goal in _SPEEDUPS.items() if rivals else ():
        seconds, title = min((medians[each, state], each.title) for each in rivals)
        yield Target(f"load, {state}: speed / {title}", seconds / medians[OURS, state], goal)
