"""What many small tensors cost: a trainer, and a replica in another process."""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

import tensorferry as ferry
from benchmarks.harness.workers import Worker

_ELEMENTS = 3200  # 20,000 tensors of float32 make 244 MiB.
_WARM_UP = 4  # Until each of the share's blocks of memory has been used once.


def _tensors(count: int, elements: int, version: int) -> dict[str, Any]:
    ramp = torch.arange(elements, dtype=torch.float32)
    return {f"experts.{n}.weight": ramp + (n + version) for n in range(count)}


def _timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class Trainer:
    def __init__(self, count: int, elements: int) -> None:
        self._weights = _tensors(count, elements, 0)
        self._share = ferry.Engine().share(self._weights)

    def ticket(self) -> ferry.Ticket:
        return self._share.ticket

    def step(self) -> float:
        torch._foreach_add_(list(self._weights.values()), 1)
        time.sleep(0.05)  # torch's threads spin for a while after their work.
        return _timed(self._share.publish)


class Replica:
    def __init__(self, ticket: ferry.Ticket, count: int) -> None:
        self._weights, self._expected = (_tensors(count, _ELEMENTS, 0) for _ in range(2))
        self._subscription = ferry.Engine().subscribe(ticket, into=self._weights)

    def step(self) -> tuple[float, float]:
        """The seconds of a sync, and of a loop of `copy_` with the same result."""

        def copy() -> None:
            for name, tensor in self._weights.items():
                tensor.copy_(self._expected[name])

        syncing = _timed(self._subscription.sync)
        torch._foreach_add_(list(self._expected.values()), 1)
        if not all(map(torch.equal, self._weights.values(), self._expected.values())):
            raise AssertionError("the replica has wrong bytes")
        return syncing, _timed(copy)


def many_tensors(count: int, rounds: int) -> dict[str, float]:
    """The median seconds of "publish", "sync" and "copy_"."""
    with contextlib.ExitStack() as cleanup:
        trainer = Worker(sys.executable, f"{__name__}:Trainer", count, _ELEMENTS)
        cleanup.callback(trainer.close)
        replica = Worker(sys.executable, f"{__name__}:Replica", trainer.call("ticket"), count)
        cleanup.callback(replica.close)
        samples = [(trainer.call("step"), *replica.call("step")) for _ in range(_WARM_UP + rounds)]
    medians = map(statistics.median, zip(*samples[_WARM_UP:], strict=True))
    return dict(zip(["publish", "sync", "copy_"], medians, strict=True))


def one_name(counts: list[int], rounds: int) -> list[float]:
    """The median seconds of a sync of one tensor's next version, for each size of share."""
    name, elements = "experts.7.weight", 1024
    with contextlib.ExitStack() as cleanup:
        engine, turns = cleanup.enter_context(ferry.Engine()), []
        for count in counts:
            trainer = Worker(sys.executable, f"{__name__}:Trainer", count, elements)
            cleanup.callback(trainer.close)
            turns.append((trainer, engine.subscribe(trainer.call("ticket"), names=[name])))
        samples: list[list[float]] = [[] for _ in counts]
        for version in range(1, 1 + _WARM_UP + rounds):
            # Both publish first, so that each sync finds the processor's caches as cold.
            for trainer, _ in turns:
                trainer.call("step")
            order = list(zip(turns, samples, strict=True))
            for (_, subscription), seconds in reversed(order) if version % 2 else order:
                seconds.append(_timed(subscription.sync))
                if not torch.equal(subscription.tree[name], _tensors(8, elements, version)[name]):
                    raise AssertionError("the replica has wrong bytes")
    return [statistics.median(seconds[_WARM_UP:]) for seconds in samples]
