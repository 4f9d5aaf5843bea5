"""Times an allreduce of float32 with tensorferry, Gloo and MPICH in one run.

tensorferry and Gloo are both called through torch.distributed. The exit status is 1 if a
contestant is missing, fails or gives a wrong sum. A missed target does not change it.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence

from benchmarks.harness import machine
from benchmarks.harness.tables import figure, markdown_table
from benchmarks.harness.timing import alternate
from benchmarks.harness.workers import REPOSITORY, Worker, WorkerError

SIZES = {"4KiB": 4 << 10, "1MiB": 1 << 20, "64MiB": 64 << 20}
# How many times as fast as a rival, over two ranks.
TARGETS: dict[tuple[str, str], dict[str, float]] = {
    ("ferry", "gloo"): {"4KiB": 10, "1MiB": 4, "64MiB": 2},
    ("ferry-tcp", "gloo"): dict.fromkeys(SIZES, 1.2),
    ("ferry", "mpi"): {"4KiB": 0.5, "1MiB": 1.2, "64MiB": 1.5},
}
_TORCH = {
    "ferry": ("ferry", {}),
    "ferry-tcp": ("ferry", {"TENSORFERRY_TRANSPORTS": "tcp"}),
    "gloo": ("gloo", {"GLOO_SOCKET_IFNAME": "lo"}),
}
_PEERS = REPOSITORY / ".venv-peers/bin"

Turn = Callable[[], list[float]]
"""Gives the seconds for each size."""


def _with_torch(name: str, options: argparse.Namespace, cleanup: contextlib.ExitStack) -> Turn:
    backend, variables = _TORCH[name]
    place = os.path.join(cleanup.enter_context(tempfile.TemporaryDirectory()), "store")
    workers = []
    for rank in range(options.ranks):
        arguments = ("benchmarks.collectives.ranks:TorchRank", rank, options.ranks, place, backend)
        workers.append(Worker(sys.executable, *arguments, environment=os.environ | variables))
        cleanup.callback(workers[-1].close)

    def on_all(method: str, *arguments: object) -> list[float]:
        for worker in workers:
            worker.submit(method, *arguments)
        return [worker.result() for worker in workers]

    on_all("join")
    return lambda: [max(on_all("time", SIZES[size], options.duration)) for size in options.sizes]


def _with_mpi(options: argparse.Namespace) -> Turn:
    command = [_PEERS / "mpiexec", "-n", options.ranks, _PEERS / "python", "-m"]
    command += ["benchmarks.collectives.with_mpi", options.duration, *map(SIZES.get, options.sizes)]

    def turn() -> list[float]:
        # Its ranks poll without pause, so they live only for their turn.
        output = subprocess.check_output(list(map(str, command)), cwd=REPOSITORY, timeout=120)
        return list(map(float, json.loads(output)))

    return turn


def report(seconds: dict[str, list[float]], sizes: list[str], ranks: int) -> str:
    rows = [[name, *(figure(each * 1e6) for each in times)] for name, times in seconds.items()]
    tables = [markdown_table([f"allreduce over {ranks} ranks, µs", *sizes], rows)]
    checks = [
        [name, rival, size, figure(ratio), str(goal), "met" if ratio >= goal else "MISSED"]
        for (name, rival), goals in TARGETS.items()
        if ranks == 2 and {name, rival} <= seconds.keys()
        for size, ours, theirs in zip(sizes, seconds[name], seconds[rival], strict=True)
        for ratio, goal in [(theirs / ours, goals[size])]
    ]
    if checks:
        tables.append(
            markdown_table(["", "against", "size", "times as fast", "target", ""], checks)
        )
    return "\n\n".join([machine.describe(), *tables])


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.collectives", description=__doc__)
    names = [*_TORCH, "mpi"]
    parser.add_argument("-c", "--contestants", nargs="+", choices=names, default=names)
    parser.add_argument("-s", "--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("-n", "--ranks", type=int, default=2)
    parser.add_argument("-r", "--rounds", type=int, default=5)
    parser.add_argument("--duration", type=float, default=0.2, help="seconds a size, in each turn")
    parser.add_argument("--allow-network", action="store_true", help="let MPICH listen on it")
    options = parser.parse_args(arguments)
    if min(options.ranks, options.rounds) < 1:
        parser.error("--ranks and --rounds must be at least 1")
    if "mpi" in options.contestants and machine.outside_interfaces() and not options.allow_network:
        parser.error(
            "MPICH listens on every interface. Run in a network namespace that has only loopback, "
            "or pass --allow-network, or leave it out with --contestants."
        )

    samples: dict[str, list[list[float]]] = {name: [] for name in options.contestants}
    try:
        with contextlib.ExitStack() as cleanup:
            turns = {
                name: _with_mpi(options) if name == "mpi" else _with_torch(name, options, cleanup)
                for name in samples
            }
            for name in alternate(list(turns), options.rounds):
                samples[name].append(turns[name]())
    except (WorkerError, OSError, subprocess.SubprocessError) as error:
        print(f"{error}\nbenchmarks/install-peers.sh installs MPICH.", file=sys.stderr)
        return 1
    medians = {
        name: [statistics.median(column) for column in zip(*rounds, strict=True)]
        for name, rounds in samples.items()
    }
    print(report(medians, options.sizes, options.ranks))
    return 0


if __name__ == "__main__":
    sys.exit(main())
