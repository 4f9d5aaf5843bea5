"""The speeds and costs that tensorferry aims for, and how a run compares with them."""

import operator
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks.engine.contestants import (
    FERRY_AUTHENTICATE,
    FERRY_EMPTY,
    FERRY_ENCRYPT,
    FERRY_NUMPY,
    FERRY_TCP,
)
from benchmarks.engine.results import Result
from benchmarks.engine.workloads import (
    BATCH,
    HUGE,
    LARGE,
    MIB,
    READS,
    READS_ALSO_WRITTEN,
    TENFOLD_BATCH,
    Workload,
)

# How many times as fast as the best peer, in the order of READS.
_SPEEDUPS = {
    FERRY_EMPTY.name: (10, 1.2, 1.6, 3.5),
    FERRY_NUMPY.name: (2.5, 0.9, 1.15, 2),
    FERRY_TCP.name: (1.8, 1.0, 1.15, 1.6),
    FERRY_AUTHENTICATE.name: (1, 1, 1, 1),
    FERRY_ENCRYPT.name: (0.85, 0.85, 0.85, 0.85),
}
_MIN_WRITE_SPEED_OVER_READ = 0.8
_MAX_ADDED_MIB = 32
_MAX_TENFOLD_COST = 12

_RELATIONS = {">=": operator.ge, "<=": operator.le, "<": operator.lt}


@dataclass(frozen=True)
class Check:
    contestant: str
    measure: str
    value: float
    relation: str
    target: float
    against: str | None = None
    # The same ratio from each side's fastest round. Far from `value`, it shows a noisy run.
    of_best_rounds: float | None = None

    @property
    def met(self) -> bool:
        return bool(_RELATIONS[self.relation](self.value, self.target))


def speed_checks(results: Sequence[Result]) -> Iterator[Check]:
    for ours in results:
        if ours.contestant.is_peer:
            continue
        for workload, target in zip(READS, _SPEEDUPS[ours.contestant.name], strict=True):
            seconds = ours.median(workload)
            rivals = _rival_rounds(ours, workload, results)
            if seconds is None or not rivals:
                continue
            best_peer = min(rivals, key=lambda title: statistics.median(rivals[title]))
            yield Check(
                ours.contestant.title,
                workload.title,
                statistics.median(rivals[best_peer]) / seconds,
                ">=",
                target,
                against=best_peer,
                of_best_rounds=min(map(min, rivals.values())) / min(ours.seconds[workload.name]),
            )


def cost_checks(results: Sequence[Result]) -> Iterator[Check]:
    for result in results:
        yield from _write_checks(result)
        yield from _memory_checks(result)
        yield from _scaling_checks(result)


def _rival_rounds(
    ours: Result, workload: Workload, results: Sequence[Result]
) -> dict[str, list[float]]:
    """On one host a peer may use any transport; against our tcp rows, only tcp, encrypted alike."""
    rounds = {}
    for result in results:
        rival = result.contestant
        eligible = rival.is_peer and (rival.over_tcp or not ours.contestant.over_tcp)
        eligible &= rival.encrypts == ours.contestant.encrypts
        if eligible and workload.name in result.seconds and workload not in rival.not_comparable:
            rounds[rival.title] = result.seconds[workload.name]
    return rounds


def _write_checks(result: Result) -> Iterator[Check]:
    for read in READS_ALSO_WRITTEN:
        read_seconds, write_seconds = result.median(read), result.median(read.as_write())
        if read_seconds is not None and write_seconds is not None:
            measure = f"{read.title}: write speed / read speed"
            ratio = read_seconds / write_seconds
            yield Check(result.contestant.title, measure, ratio, ">=", _MIN_WRITE_SPEED_OVER_READ)


def _memory_checks(result: Result) -> Iterator[Check]:
    if not result.added_memory:
        return
    for read in (LARGE, HUGE):
        most = max(*result.added_memory[read.name], *result.added_memory[read.as_write().name])
        measure = f"{read.title}: most private MiB added to a side"
        yield Check(result.contestant.title, measure, most / MIB, "<", _MAX_ADDED_MIB)


def _scaling_checks(result: Result) -> Iterator[Check]:
    if not result.scaling_seconds:
        return
    few = statistics.median(result.scaling_seconds[BATCH.name])
    many = statistics.median(result.scaling_seconds[TENFOLD_BATCH.name])
    measure = f"time of {TENFOLD_BATCH.title} / {BATCH.title}"
    yield Check(result.contestant.title, measure, many / few, "<=", _MAX_TENFOLD_COST)
