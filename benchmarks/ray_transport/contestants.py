"""Each way of moving the tensors, and the pair of fresh actors that uses it."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import ray
import ray.experimental.collective

from benchmarks.harness.local_ray import LocalCluster
from benchmarks.harness.pattern import WrongBytesError
from benchmarks.harness.workers import REPOSITORY
from benchmarks.ray_transport.workloads import Side


@dataclass(frozen=True)
class Contestant:
    title: str
    transport: str | None = None
    variables: dict[str, str] = field(default_factory=dict)
    zero_copy: bool = False
    target: float = 0.0
    """For a rival, how many times as fast we aim to be with a large object."""


@dataclass(frozen=True)
class Contest:
    consumer_node: int
    ours: list[Contestant]
    rivals: dict[str, Contestant]


# The best settings found for NIXL.
_UCX = {"UCX_MODULES": "^ib", "UCX_NET_DEVICES": "lo", "UCX_MM_ERROR_HANDLING": "y"}
# Both nodes share a kernel, so the network has to be asked for.
_TCP = {"TENSORFERRY_TRANSPORTS": "tcp"}

CONTESTS = [
    Contest(
        0,
        [Contestant("FERRY", "FERRY")],
        {
            "store": Contestant("object store", target=10),
            "gloo": Contestant("Gloo transport", "GLOO", target=3),
            "nixl": Contestant("NIXL transport", "NIXL", _UCX, target=2.5),
            "zero-copy": Contestant("zero-copy store", zero_copy=True, target=0.9),
        },
    ),
    Contest(
        1,
        [Contestant("FERRY, two nodes", "FERRY", _TCP), Contestant("YR, two nodes", "YR", _TCP)],
        {"two-nodes": Contestant("zero-copy store, two nodes", zero_copy=True, target=2)},
    ),
]


class Pair:
    def __init__(self, contestant: Contestant, producer: Any, consumer: Any) -> None:
        self.contestant = contestant
        self._producer = producer
        self._consumer = consumer
        self._expected = 0
        self._pids = ray.get([producer.pid.remote(), consumer.pid.remote()])

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Idle actors may spin, as NIXL's do, which would slow whoever has the turn."""
        try:
            for pid in self._pids:
                os.kill(pid, signal.SIGSTOP)
            yield
        finally:
            for pid in self._pids:
                os.kill(pid, signal.SIGCONT)

    @contextlib.contextmanager
    def holding(self, workload: str) -> Iterator[None]:
        self._expected = ray.get(self._producer.load.remote(workload))
        self._check(self._consumer.verify.remote(self._produce(), workload))
        yield
        ray.get(self._producer.load.remote(None))

    def time_round(self) -> float:
        start = time.perf_counter()
        self._check(self._consumer.checksum.remote(self._produce()))
        return time.perf_counter() - start

    def _produce(self) -> Any:
        self._expected = (self._expected + 1) % (1 << 64)
        return self._producer.produce.options(tensor_transport=self.contestant.transport).remote()

    def _check(self, checksum: Any) -> None:
        if ray.get(checksum) != self._expected:
            raise WrongBytesError(f"{self.contestant.title} delivered a wrong checksum")


@contextlib.contextmanager
def pair_of(contestant: Contestant, cluster: LocalCluster, consumer_node: int) -> Iterator[Pair]:
    side_class = ray.remote(enable_tensor_transport=contestant.transport is not None)(Side)
    options = {}
    if contestant.zero_copy:  # Ray reads it as the worker starts.
        options["runtime_env"] = {"env_vars": {"RAY_ENABLE_ZERO_COPY_TORCH_TENSORS": "1"}}
    packages = [str(path) for path in REPOSITORY.glob(".venv-peers/lib/*/site-packages")]
    actors = [
        cluster.on(node, side_class, **options).remote(contestant.variables, packages)
        for node in (0, consumer_node)
    ]
    with contextlib.ExitStack() as cleanup:
        for actor in actors:
            cleanup.callback(ray.kill, actor)
        if contestant.transport == "GLOO":
            collective = ray.experimental.collective
            group = collective.create_collective_group(actors, backend="torch_gloo")
            cleanup.callback(collective.destroy_collective_group, group)
        yield Pair(contestant, *actors)
