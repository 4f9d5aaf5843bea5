"""One rank of a contestant, in a process of its own."""

import functools
import statistics
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_MIN_CALLS = 5


class Rank:
    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size

    def allreduce_of(self, array: Floats) -> Callable[[], object]:
        raise NotImplementedError

    def time(self, nbytes: int, duration: float) -> float:
        """The median seconds of a call, among calls that follow each other without pause."""
        words = np.arange(nbytes // 4, dtype=np.uint32) % np.uint32(1_000_003)
        array = (words + np.uint32(self._rank)).astype(np.float32)
        allreduce = self.allreduce_of(array)
        allreduce()
        expected = words * np.uint32(self._size) + np.uint32(sum(range(self._size)))
        if not np.array_equal(array, expected):
            raise ValueError("the sum is wrong")
        array[:] = 0  # Any other values would overflow as they are added again and again.

        # Every rank must make the same number of calls.
        estimate = np.array([_median_seconds(allreduce, _MIN_CALLS)], np.float32)
        self.allreduce_of(estimate)()
        return _median_seconds(allreduce, max(int(duration * self._size / estimate[0]), _MIN_CALLS))


class TorchRank(Rank):
    def __init__(self, rank: int, size: int, meeting_place: str, backend: str) -> None:
        import torch.distributed as dist

        import tensorferry.integrations.torch  # noqa: F401

        super().__init__(rank, size)
        self._join = functools.partial(
            dist.init_process_group, backend, f"file://{meeting_place}", rank=rank, world_size=size
        )

    def join(self) -> None:
        self._join()

    def allreduce_of(self, array: Floats) -> Callable[[], object]:
        import torch

        tensor = torch.from_numpy(array)
        return lambda: torch.distributed.all_reduce(tensor)


def _median_seconds(call: Callable[[], object], count: int) -> float:
    samples = []
    for _ in range(count):
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)
