"""Times each rival in turns with tensorferry, and reports the ratios."""

import contextlib
import statistics
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from benchmarks.harness.local_ray import LocalCluster
from benchmarks.harness.tables import figure, markdown_table
from benchmarks.harness.timing import alternate
from benchmarks.ray_transport.contestants import CONTESTS, Contestant, Pair, pair_of
from tensorferry.compat.ray_ascend import register_yr_tensor_transport
from tensorferry.integrations.ray import register

_WARM_UP_ROUNDS = 2
_TURN_SECONDS = 0.15


@dataclass(frozen=True)
class Duel:
    workload: str
    ours: Contestant
    rival: Contestant
    our_seconds: float
    rival_seconds: float

    def cells(self) -> list[str]:
        ratio, target = self.rival_seconds / self.our_seconds, self.rival.target
        verdict = f"{target:g}, {'met' if ratio >= target else 'MISSED'}"
        return [
            self.workload,
            self.ours.title,
            figure(self.our_seconds * 1e3),
            self.rival.title,
            figure(self.rival_seconds * 1e3),
            figure(ratio),
            "" if self.workload == "1KiB" else verdict,
        ]


def report(duels: Sequence[Duel]) -> str:
    header = ["workload", "tensorferry", "ms", "rival", "ms", "times as fast", "target"]
    return markdown_table(header, [duel.cells() for duel in duels])


def measure(
    cluster: LocalCluster, rivals: Collection[str], workloads: Sequence[str], turns: int
) -> Iterator[Duel]:
    """One rival lives at a time, since together they would need a great deal of memory."""
    register()
    for contest in CONTESTS:
        if not (chosen := [rival for name, rival in contest.rivals.items() if name in rivals]):
            continue
        if any(each.transport == "YR" for each in contest.ours):
            register_yr_tensor_transport(["cpu"])
        with contextlib.ExitStack() as actors:
            node = contest.consumer_node
            ours = [actors.enter_context(pair_of(each, cluster, node)) for each in contest.ours]
            for rival in chosen:
                with pair_of(rival, cluster, node) as theirs:
                    for workload in workloads:
                        *our_times, their_time = _medians([*ours, theirs], workload, turns)
                        for pair, seconds in zip(ours, our_times, strict=True):
                            yield Duel(workload, pair.contestant, rival, seconds, their_time)


def _medians(pairs: Sequence[Pair], workload: str, turns: int) -> list[float]:
    samples: dict[Pair, list[float]] = {pair: [] for pair in pairs}
    with contextlib.ExitStack() as loaded:
        for pair in pairs:
            loaded.enter_context(pair.holding(workload))
            for _ in range(_WARM_UP_ROUNDS):
                pair.time_round()
        for pair in alternate(pairs, turns):
            with contextlib.ExitStack() as pauses:
                for other in set(pairs) - {pair}:
                    pauses.enter_context(other.paused())
                end = time.perf_counter() + _TURN_SECONDS
                while time.perf_counter() < end:
                    samples[pair].append(pair.time_round())
    return [statistics.median(times) for times in samples.values()]
