"""Runs the contestants and collects their figures."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from benchmarks.engine.contestants import Contestant
from benchmarks.engine.pair import Pair
from benchmarks.engine.results import Result
from benchmarks.engine.workloads import (
    BATCH,
    HUGE,
    LARGE,
    LARGE_REGION_BYTES,
    REGION_BYTES,
    TENFOLD_BATCH,
    Workload,
)
from benchmarks.harness.timing import alternate, show_progress
from benchmarks.harness.workers import WorkerError


@dataclass(frozen=True)
class Plan:
    contestants: Sequence[Contestant]
    workloads: Sequence[Workload]
    memory: bool
    scaling: bool
    rounds: int
    duration: float  # Seconds for each contestant, workload and round.
    peer_python: str
    hosts: Sequence[str] = ()  # The network namespaces of the owner and the initiator.


def measure(plan: Plan) -> list[Result]:
    results = [Result(contestant) for contestant in plan.contestants]
    _race(plan, results)
    if plan.memory or plan.scaling:
        for result in results:
            if not result.contestant.is_peer and result.failure is None:
                with _recording_failure(result):
                    _measure_costs(plan, result)
    return results


def _race(plan: Plan, results: Sequence[Result]) -> None:
    with ExitStack() as pairs:
        turns: list[tuple[Workload, Result, Pair]] = []
        for result in results:
            workloads = [each for each in plan.workloads if each in result.contestant.workloads]
            if workloads:
                with _recording_failure(result):
                    pair = pairs.enter_context(closing(_start(plan, result, REGION_BYTES)))
                    turns += [(workload, result, pair) for workload in workloads]

        # A machine's speed drifts within seconds, so figures that are compared are taken together.
        turns.sort(key=lambda turn: turn[0].nbytes)
        for workload, result, pair in alternate(turns, plan.rounds):
            if result.failure is None:
                with _recording_failure(result), pair.running():
                    seconds = pair.seconds(workload, plan.duration)
                    result.seconds.setdefault(workload.name, []).append(seconds)


def _measure_costs(plan: Plan, result: Result) -> None:
    with closing(_start(plan, result, LARGE_REGION_BYTES)) as pair, pair.running():
        # Memory comes first, while the processes are fresh: a buffer that is allocated by the
        # first transfer and then kept must count.
        if plan.memory:
            for workload in (LARGE, LARGE.as_write(), HUGE, HUGE.as_write()):
                result.added_memory[workload.name] = pair.added_memory(workload)
        if plan.scaling:
            # Preparing and checking the large region is slow, so this has at most three rounds.
            for workload in alternate((BATCH, TENFOLD_BATCH), min(plan.rounds, 3)):
                seconds = pair.seconds(workload, plan.duration)
                result.scaling_seconds.setdefault(workload.name, []).append(seconds)


def _start(plan: Plan, result: Result, region_bytes: int) -> Pair:
    contestant = result.contestant
    show_progress(f"starting {contestant.name}")
    python = plan.peer_python if contestant.is_installed_peer else sys.executable
    pair = Pair(contestant, python, region_bytes, plan.hosts)
    result.version, result.transport = pair.version, pair.transport
    return pair


@contextmanager
def _recording_failure(result: Result) -> Iterator[None]:
    """One contestant's failure goes into the report and leaves the others running."""
    try:
        yield
    except WorkerError as error:
        print(f"{result.contestant.name}: {error}", file=sys.stderr)
        result.fail(str(error).splitlines()[0])
