"""Times each kind of work at its usual size and at ten times that."""

import argparse
import contextlib
import resource
import statistics
import sys
import time
from collections.abc import Iterator

import tensorferry as ferry
from benchmarks.harness import machine, tables, timing
from benchmarks.limits.workloads import BETWEEN_ENGINES, IN_ONE_ENGINE, Workload

FACTOR = 10
# Linear cost would give 10 and quadratic cost 100. Caches and noise explain up to this.
MOST_GROWTH = 15


@contextlib.contextmanager
def _clock(samples: list[float]) -> Iterator[None]:
    start = time.perf_counter()
    yield
    samples.append(time.perf_counter() - start)


def measure(workload: Workload, transports: list[str] | None, rounds: int) -> tuple[float, float]:
    """The median seconds at both sizes."""
    samples: dict[int, list[float]] = {workload.usual: [], FACTOR * workload.usual: []}
    with ferry.Engine(transports=transports) as one, ferry.Engine(transports=transports) as other:
        workload.run((one, other), workload.usual, contextlib.nullcontext())
        for size in timing.alternate(list(samples), rounds):
            workload.run((one, other), size, _clock(samples[size]))
    usual, large = map(statistics.median, samples.values())
    return usual, large


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.limits", description=__doc__)
    parser.add_argument("-r", "--rounds", type=int, default=7)
    parser.add_argument("-k", default="", metavar="TEXT", help="only work whose name holds this")
    options = parser.parse_args()
    _, descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))

    rows, worst = [], 0.0
    for workload in [*BETWEEN_ENGINES, *IN_ONE_ENGINE]:
        if options.k not in workload.name:
            continue
        row = [workload.name, f"{workload.usual:,}"]
        for transports in [None, ["tcp"]] if workload in BETWEEN_ENGINES else [None]:
            usual, large = measure(workload, transports, options.rounds)
            row += [tables.figure(1000 * usual), f"{large / usual:.1f}"]
            worst = max(worst, large / usual)
        rows.append([*row, "", ""][:6])
    header = ["work", "usual size", "ms", f"growth at {FACTOR} times", "tcp, ms", "tcp, growth"]
    print(f"{machine.describe()}\n\n{tables.markdown_table(header, rows)}")
    return int(worst > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
