"""Times weight sync: many small tensors, resharding beside its rivals, and many replicas.

The exit status is 1 if a contestant fails or gives wrong bytes. A missed target does not change it.
"""

import argparse
import importlib.util
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.harness import json_file, machine
from benchmarks.harness.tables import figure, markdown_table
from benchmarks.harness.workers import WorkerError
from benchmarks.weights import bookkeeping, replicas, resharding


class Row(NamedTuple):
    job: str
    seconds: float
    baseline: str
    baseline_seconds: float
    most: float | None = None  # The target for the first time over the second.

    def cells(self) -> list[str]:
        ratio = self.seconds / self.baseline_seconds
        verdict = "met" if ratio <= (self.most or 0) else "MISSED"
        times = [figure(1000 * seconds) for seconds in (self.seconds, self.baseline_seconds)]
        target = "" if self.most is None else f"{self.most:g}, {verdict}"
        return [self.job, times[0], self.baseline, times[1], figure(ratio), target]


def _tensors(options: argparse.Namespace) -> Iterator[Row]:
    count = int(20_000 * options.scale)
    seconds = bookkeeping.many_tensors(count, 3 * options.rounds)
    for verb, most in ("sync", 0.7), ("publish", 1):
        yield Row(
            f"{verb} {count:,} tensors", seconds[verb], "a loop of copy_", seconds["copy_"], most
        )
    few, many = 300, int(30_000 * options.scale)
    among_few, among_many = bookkeeping.one_name([few, many], 6 * options.rounds)
    yield Row(f"sync one name among {many:,}", among_many, f"among {few}", among_few, 1.2)


def _resharding(options: argparse.Namespace) -> Iterator[Row]:
    rivals = ["Gloo", "DCP", *(["torchstore"] if importlib.util.find_spec("torchstore") else [])]
    seconds = resharding.measure(["tensorferry", *rivals], int(30 * options.scale), options.rounds)
    for rival in rivals:
        most = None if rival == "torchstore" else 0.1
        yield Row("reshard SmolLM2", seconds["tensorferry"], rival, seconds[rival], most)


def _replicas(options: argparse.Namespace) -> Iterator[Row]:
    mebibytes = max(int(64 * options.scale), 1)
    seconds = replicas.measure(8, mebibytes << 20, min(options.rounds, 3))
    job = f"8 replicas of {mebibytes} MiB"
    yield Row(job, seconds["all"], "one replica", seconds["one"], 1.6)
    yield Row(f"{job}, relay=False", seconds["unrelayed"], "one replica", seconds["one"])


JOBS = {"tensors": _tensors, "resharding": _resharding, "replicas": _replicas}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.weights", description=__doc__)
    parser.add_argument("-j", "--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("-r", "--rounds", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="of the number of tensors and bytes")
    parser.add_argument("--allow-network", action="store_true")
    json_file.add_option(parser)
    options = parser.parse_args()
    if "resharding" in options.jobs and machine.outside_interfaces() and not options.allow_network:
        sys.exit(
            "The rivals listen on every interface. "
            "Run in a network namespace that has only loopback"
        )
    if "replicas" in options.jobs and os.geteuid() != 0:
        sys.exit("The replicas' hosts are network namespaces, which need root")
    try:
        rows = [row for job in options.jobs for row in JOBS[job](options)]
    except WorkerError as error:
        sys.exit(str(error))
    header = ["job", "ms", "compared with", "ms", "ratio", "at most"]
    print(f"{machine.describe()}\n\n{markdown_table(header, map(Row.cells, rows))}")
    json_file.write(options.json, rows=[row._asdict() for row in rows])
    return 0


if __name__ == "__main__":
    sys.exit(main())
