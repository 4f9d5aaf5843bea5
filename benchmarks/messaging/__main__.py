"""Times the ucxx drop-in, with default settings, beside the real ucxx at its best.

The exit status is 1 if a contestant is missing, fails or delivers wrong bytes. A missed target
does not change it.
"""

import argparse
import contextlib
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from benchmarks.harness import json_file, machine, peers
from benchmarks.harness.tables import figure, markdown_table
from benchmarks.harness.timing import alternate
from benchmarks.harness.workers import Worker, WorkerError
from benchmarks.messaging.side import Workload

_DROP_IN = "tensorferry.compat.ucxx"

WORKLOADS = {
    "64B": Workload("64 B (µs)", 64),
    "1MiB": Workload("1 MiB (GB/s)", 1 << 20),
    "256MiB": Workload("256 MiB (GB/s)", 256 << 20),
    "multi": Workload("4096 x 16 KiB (GB/s)", 64 << 20, frames=4096),
}
# How many times as fast as the best real ucxx the drop-in is meant to be.
TARGETS = {
    "local": {"64B": 2, "1MiB": 1.2, "256MiB": 1.1, "multi": 8},
    "tcp": {"64B": 1.2, "1MiB": 1.0, "256MiB": 1.15, "multi": 4},
}


@dataclass(frozen=True, eq=False)
class Contestant:
    name: str
    path: str
    module: str
    settings: Mapping[str, str]


def _ucxx(path: str, mode: str) -> Contestant:
    tuning = peers.UCX_TCP_SETTINGS if path == "tcp" else peers.UCX_SETTINGS
    settings = {**tuning, "UCXPY_PROGRESS_MODE": mode, "UCXPY_IFNAME": "lo"}
    return Contestant(f"ucxx-{path}-{mode}", path, "ucxx", settings)


CONTESTANTS = (
    Contestant("ferry-local", "local", _DROP_IN, {}),
    _ucxx("local", "blocking"),
    _ucxx("local", "polling"),
    Contestant("ferry-tcp", "tcp", _DROP_IN, {"TENSORFERRY_TRANSPORTS": "tcp"}),
    _ucxx("tcp", "blocking"),
    _ucxx("tcp", "polling"),
    # Wire mode has no target. It stands beside what it replaces, both untuned and on one UCX.
    Contestant("wire-ferry", "wire", _DROP_IN, {"TENSORFERRY_UCXX_WIRE": "1", **peers.their_ucx()}),
    Contestant("wire-ucxx", "wire", "ucxx", {"UCXPY_IFNAME": "lo"}),
)

Seconds = dict[Contestant, dict[str, float]]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    chosen = [each for each in CONTESTANTS if each.name.startswith(tuple(options.contestants))]
    if not chosen or options.rounds < 1:
        parser.error("there must be a contestant and a round")
    peers.check_ready(parser, options)  # The drop-in listens on every interface too.
    try:
        seconds = _measure(chosen, options)
    except WorkerError as error:
        print(error, file=sys.stderr)
        return 1
    print(f"{machine.describe()}. Half a round trip, median of {options.rounds} rounds.\n")
    print(report(seconds, options.workloads))
    medians = {contestant.name: row for contestant, row in seconds.items()}
    json_file.write(options.json, rounds=options.rounds, median_seconds=medians)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.messaging", description=__doc__)
    names = ", ".join(each.name for each in CONTESTANTS)
    parser.add_argument(
        "-c",
        "--contestants",
        nargs="+",
        metavar="PREFIX",
        default=["ferry", "ucxx"],
        help=f"of: {names}; by default all but wire",
    )
    parser.add_argument("-w", "--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("-r", "--rounds", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--duration", type=float, default=0.2, help="least seconds for a sample")
    json_file.add_option(parser)
    peers.add_options(parser)
    return parser


def _measure(contestants: list[Contestant], options: argparse.Namespace) -> Seconds:
    samples: dict[Contestant, dict[str, list[float]]] = {
        each: {name: [] for name in options.workloads} for each in contestants
    }
    # New processes each round, since where their memory lies shifts every figure.
    for contestant in alternate(contestants, options.rounds):
        with _pair(contestant, options) as (server, client):
            for name, times in samples[contestant].items():
                server.submit("serve", WORKLOADS[name])
                times.append(client.call("measure", WORKLOADS[name], options.duration))
                server.result()
    return {
        each: {name: statistics.median(times) for name, times in row.items()}
        for each, row in samples.items()
    }


@contextlib.contextmanager
def _pair(contestant: Contestant, options: argparse.Namespace) -> Iterator[tuple[Worker, Worker]]:
    def start() -> contextlib.closing[Worker]:
        worker = Worker(
            sys.executable if contestant.module == _DROP_IN else options.peer_python,
            "benchmarks.messaging.side:Side",
            contestant.module,
            max(WORKLOADS[name].source_bytes for name in options.workloads),
            environment=peers.environment_with(contestant.settings),
        )
        return contextlib.closing(worker)

    with start() as server, start() as client:
        port = server.call("listen")
        server.submit("accept")
        client.call("connect", port)
        server.result()
        yield server, client


def report(seconds: Seconds, workloads: Sequence[str]) -> str:
    rows = [
        [each.name, *(_cell(WORKLOADS[name], row[name]) for name in workloads)]
        for each, row in seconds.items()
    ]
    for ours in [each for each in seconds if each.module == _DROP_IN]:
        rivals = [row for each, row in seconds.items() if each.path == ours.path and each != ours]
        cells = []
        for name in workloads if rivals else []:
            ratio = min(row[name] for row in rivals) / seconds[ours][name]
            cells.append(figure(ratio))
            if target := TARGETS.get(ours.path, {}).get(name):
                cells[-1] += f" ({'meets' if ratio >= target else 'MISSES'} {target})"
        if cells:
            rows.append([f"times as fast, {ours.path}", *cells])
    return markdown_table(["", *(WORKLOADS[name].title for name in workloads)], rows)


def _cell(workload: Workload, seconds: float) -> str:
    return figure(
        seconds * 1e6 if workload is WORKLOADS["64B"] else workload.nbytes / seconds / 1e9
    )


if __name__ == "__main__":
    sys.exit(main())
