"""One trainer and many replicas, each host behind a slow link of its own."""

import contextlib
import statistics
import sys
import time

import numpy as np
from numpy.typing import NDArray

import tensorferry as ferry
from benchmarks.harness.timing import alternate
from benchmarks.harness.workers import Worker
from benchmarks.weights.network import switched_hosts

RATE = "200mbit"
_TENSORS = 64


def _weights(nbytes: int, version: int) -> NDArray[np.uint32]:
    count = nbytes // 4
    return (np.arange(count, dtype=np.uint32) + np.uint32(version)).reshape(_TENSORS, -1)


class Host:
    def __init__(self, ip: str, nbytes: int) -> None:
        self._engine = ferry.Engine(f"{ip}:0")
        self._weights = _weights(nbytes, 0)
        self._tree = {f"layers.{n}": row for n, row in enumerate(self._weights)}

    def share(self) -> ferry.Ticket:
        self._share = self._engine.share(self._tree)
        return self._share.ticket

    def step(self) -> int:
        self._weights += 1
        return self._share.publish()

    def subscribe(self, ticket: ferry.Ticket) -> None:
        self._subscriptions = {
            relay: self._engine.subscribe(ticket, into=self._tree, relay=relay)
            for relay in (True, False)
        }

    def sync(self, relay: bool) -> tuple[float, float]:
        start = time.monotonic()
        self._subscriptions[relay].sync()
        return start, time.monotonic()

    def check(self, version: int) -> None:
        if not np.array_equal(self._weights, _weights(self._weights.nbytes, version)):
            raise AssertionError("a replica has wrong bytes")


def measure(count: int, nbytes: int, rounds: int) -> dict[str, float]:
    """The median seconds until all have a version: "one" replica, "all", and all "unrelayed"."""
    with switched_hosts(count + 1, RATE) as hosts, contextlib.ExitStack() as cleanup:
        workers = []
        for host in hosts:
            arguments = f"{__name__}:Host", host.ip, nbytes
            workers.append(Worker(sys.executable, *arguments, launcher=host.launcher))
            cleanup.callback(workers[-1].close)
        trainer, *replicas = workers
        ticket = trainer.call("share")
        for replica in replicas:
            replica.call("subscribe", ticket)

        samples: dict[str, list[float]] = {"one": [], "all": [], "unrelayed": []}
        for name in alternate(list(samples), rounds):
            version, syncing = trainer.call("step"), replicas[:1] if name == "one" else replicas
            for replica in syncing:
                replica.submit("sync", name != "unrelayed")
            starts, ends = zip(*(replica.result() for replica in syncing), strict=True)
            samples[name].append(max(ends) - min(starts))
            for replica in syncing:
                replica.call("check", version)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}
