"""What both ends of a benchmark do, whatever the library."""

import os
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from benchmarks.engine.workloads import MIB, Workload
from benchmarks.harness import pattern, timing
from benchmarks.harness.pattern import Bytes

_HUGE_PAGE_BYTES = 2 * MIB


class Side(ABC):
    """One process's buffer. The owner exposes it; the initiator transfers and keeps the time."""

    def __init__(self, buffer: Bytes) -> None:
        self.buffer = buffer
        self.buffer.fill(0)  # The first touch of a page is no part of any figure.

    @abstractmethod
    def version(self) -> str:
        """The library's version."""

    @abstractmethod
    def expose(self) -> Any:
        """On the owner: returns what the initiator's `connect` needs."""

    @abstractmethod
    def connect(self, invitation: Any) -> None:
        """On the initiator: reaches the owner."""

    @abstractmethod
    def burst(self, workload: Workload) -> timing.Burst:
        """On the initiator: does what a user does only once, and returns what is timed."""

    def serve(self) -> None:  # noqa: B027
        """On the owner of a two-sided library: answers until the initiator's `dismiss_owner`."""

    def dismiss_owner(self) -> None:  # noqa: B027
        """On the initiator of a two-sided library: makes the owner's `serve` return."""

    def transport(self) -> str | None:
        """On the initiator: the transport of reads, if the library tells."""
        return None

    def transfers_per_operation(self, workload: Workload) -> int:
        return 1

    def transfer_once(self, workload: Workload) -> None:
        self.burst(workload)(1)

    def warm_up(self, workload: Workload) -> int:
        return timing.warm_up(self.burst(workload))

    def time(self, workload: Workload, count: int, duration: float) -> float:
        seconds = timing.median_seconds(self.burst(workload), count, duration)
        return seconds / self.transfers_per_operation(workload)

    def fill(self, workload: Workload) -> None:
        pattern.fill(self._extent(workload))

    def clear(self, workload: Workload) -> None:
        self._extent(workload).fill(0)

    def verify(self, workload: Workload) -> None:
        pattern.verify(self._extent(workload), *workload.ranges(self.buffer.nbytes))

    def _extent(self, workload: Workload) -> Bytes:
        return self.buffer[: workload.extent(self.buffer.nbytes)]


def own_host() -> str:
    """The IP address at which the other side reaches this one."""
    return os.environ.get("BENCHMARK_HOST", "127.0.0.1")


def ordinary_array(nbytes: int) -> Bytes:
    """A NumPy array without its start, where the page size depends on the address that it got.

    Small transfers would otherwise be much faster in some processes than in others.
    """
    return np.empty(_HUGE_PAGE_BYTES + nbytes, np.uint8)[_HUGE_PAGE_BYTES:]
