"""What a run measured."""

import statistics
from dataclasses import dataclass, field

from benchmarks.engine.contestants import Contestant
from benchmarks.engine.workloads import Workload


@dataclass
class Result:
    """One contestant's measurements. The dictionaries are keyed by workload name."""

    contestant: Contestant
    version: str | None = None
    transport: str | None = None
    failure: str | None = None
    # Seconds per transfer, one for each round.
    seconds: dict[str, list[float]] = field(default_factory=dict)
    # The same in the large region, for comparing batch sizes.
    scaling_seconds: dict[str, list[float]] = field(default_factory=dict)
    # Bytes added to the owner and to the initiator.
    added_memory: dict[str, list[int]] = field(default_factory=dict)

    def median(self, workload: Workload) -> float | None:
        samples = self.seconds.get(workload.name)
        return statistics.median(samples) if samples else None

    def fail(self, reason: str) -> None:
        """Drops the figures too: those of a contestant that went wrong are not to be trusted."""
        self.failure = reason
        self.seconds.clear()
        self.scaling_seconds.clear()
        self.added_memory.clear()
