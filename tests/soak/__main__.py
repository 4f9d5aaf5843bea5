"""Checks random transfers against a model, while processes are killed, frozen and cut off."""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path

from tests.soak.driver import Soak
from tests.soak.plants import PLANTS
from tests.soak.weights import WeightsSoak
from tests.support.hosts import NoNamespacesError, two_hosts


def main():
    parser = argparse.ArgumentParser(prog="make soak ARGS=", description=__doc__)
    parser.add_argument("--operations", type=int, default=1_000_000, help="stop after this many")
    parser.add_argument("--seconds", type=float, default=600, help="or after this long")
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    parser.add_argument("--plant", choices=PLANTS, help="a bug that the soak must catch")
    parser.add_argument("--weights-seconds", type=float, default=120, help="then soak shares")
    arguments = parser.parse_args()
    print(f"seed {arguments.seed}", flush=True)
    started = time.monotonic()
    with (
        two_hosts() as hosts,
        tempfile.TemporaryDirectory() as folder,
        Soak(hosts, Path(folder), arguments.seed, arguments.plant) as soak,
    ):
        before, after = soak.run(arguments.seconds, arguments.operations)
    for name, count in [*sorted(soak.counts.items()), *soak.faults.items()]:
        print(f"{count:>10,} {name}")
    for seat, held in before.items():
        trend = ", ".join(f"{what} {held[what]:,} to {after[seat][what]:,}" for what in held)
        print(f"process {seat} at rest: {trend}")
    took = time.monotonic() - started
    print(f"{soak.counts.total():,} operations in {took:.0f} s: no wrong byte, crash, hang or leak")
    with (
        two_hosts() as hosts,
        tempfile.TemporaryDirectory() as folder,
        WeightsSoak(hosts, Path(folder), arguments.seed) as weights,
    ):
        weights.run(arguments.weights_seconds)
    for name, count in [*sorted(weights.counts.items()), *weights.faults.items()]:
        print(f"{count:>10,} {name}")
    print("every replica always held one published version")


if __name__ == "__main__":
    try:
        main()
    except NoNamespacesError as error:
        sys.exit(str(error))
