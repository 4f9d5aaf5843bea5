"""A contestant's two processes, driven from a third."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from benchmarks.engine.contestants import Contestant
from benchmarks.engine.workloads import Workload
from benchmarks.harness.hosts import IPV4, launcher
from benchmarks.harness.memory import peak_growth
from benchmarks.harness.peers import environment_with
from benchmarks.harness.workers import Worker


class Pair:
    """An owner and an initiator, connected, and paused except inside `running`.

    Every measurement is verified. Any failure, wrong bytes included, raises `WorkerError`.
    `hosts` names their two network namespaces, or is empty.
    """

    def __init__(
        self, contestant: Contestant, python: str, region_bytes: int, hosts: Sequence[str]
    ) -> None:
        with ExitStack() as workers:
            self._owner = _start_side(contestant, python, region_bytes, hosts, 0)
            workers.callback(self._owner.close)
            self._initiator = _start_side(contestant, python, region_bytes, hosts, 1)
            workers.callback(self._initiator.close)
            self._initiate("connect", self._owner.call("expose"))
            self.version: str = self._initiator.call("version")
            self.transport: str | None = self._initiator.call("transport")
            self._pause()
            self._workers = workers.pop_all()

    def close(self) -> None:
        self._workers.close()

    @contextmanager
    def running(self) -> Iterator[None]:
        self._owner.resume()
        self._initiator.resume()
        try:
            yield
        finally:
            self._pause()

    def seconds(self, workload: Workload, duration: float) -> float:
        """The median time of one transfer, over about `duration` seconds."""
        source, destination = self._ends(workload)
        source.call("fill", workload)
        count = self._initiate("warm_up", workload)
        destination.call("clear", workload)
        seconds: float = self._initiate("time", workload, count, duration)
        destination.call("verify", workload)
        return seconds

    def added_memory(self, workload: Workload) -> list[int]:
        """The private bytes that one transfer adds to the owner and to the initiator."""
        source, destination = self._ends(workload)
        source.call("fill", workload)
        destination.call("clear", workload)
        growth = peak_growth(
            [self._owner.pid, self._initiator.pid],
            lambda: self._initiate("transfer_once", workload),
        )
        destination.call("verify", workload)
        return growth

    def _ends(self, workload: Workload) -> tuple[Worker, Worker]:
        return (self._initiator, self._owner) if workload.write else (self._owner, self._initiator)

    def _initiate(self, method: str, *arguments: object) -> Any:
        self._owner.submit("serve")
        result = self._initiator.call(method, *arguments)
        self._initiator.call("dismiss_owner")
        self._owner.result()
        return result

    def _pause(self) -> None:
        self._initiator.pause()
        self._owner.pause()


def _start_side(
    contestant: Contestant, python: str, region_bytes: int, hosts: Sequence[str], end: int
) -> Worker:
    place = {"BENCHMARK_HOST": IPV4[end], "UCX_NET_DEVICES": "wire", "UCXPY_IFNAME": "wire"}
    return Worker(
        python,
        f"benchmarks.engine.sides.{contestant.side}",
        region_bytes,
        *contestant.arguments,
        environment=environment_with({**contestant.settings, **(place if hosts else {})}),
        launcher=launcher(hosts[end]) if hosts else (),
    )
