"""Times rounds in which one actor returns CPU tensors and a second one checksums every byte.

It starts a Ray cluster of two nodes on loopback. A missed target does not change the exit status.
"""

import argparse
import os
import sys
from dataclasses import asdict

from benchmarks.harness import json_file, machine
from benchmarks.harness.local_ray import IMPORT_SETTINGS, local_cluster
from benchmarks.harness.workers import REPOSITORY


def main() -> int:
    os.environ.update(IMPORT_SETTINGS)
    from benchmarks.ray_transport.contestants import CONTESTS
    from benchmarks.ray_transport.measure import measure, report
    from benchmarks.ray_transport.workloads import WORKLOADS

    rivals = [name for contest in CONTESTS for name in contest.rivals]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ray_transport", description=__doc__)
    parser.add_argument("-c", "--rivals", nargs="+", choices=rivals, default=rivals)
    parser.add_argument("-w", "--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("-r", "--turns", type=int, default=5, help="default: %(default)s")
    parser.add_argument(
        "--allow-network",
        action="store_true",
        help="run even though an interface other than loopback is up",
    )
    json_file.add_option(parser)
    options = parser.parse_args()
    if options.turns < 1:
        parser.error("--turns must be at least 1")
    if not options.allow_network and (interfaces := machine.outside_interfaces()):
        parser.error(
            f"Ray and NIXL listen on every interface, and these are up: {', '.join(interfaces)}. "
            "Run in a network namespace that has only loopback, or pass --allow-network."
        )

    variables = {"PYTHONPATH": str(REPOSITORY)}
    with local_cluster(
        ["127.0.0.1", "127.0.0.2"], variables, object_store_memory=1 << 30
    ) as cluster:
        duels = list(measure(cluster, options.rivals, options.workloads, options.turns))
    print(f"{machine.describe()}. Medians.\n\n{report(duels)}")
    json_file.write(options.json, turns=options.turns, duels=[asdict(duel) for duel in duels])
    return 0


if __name__ == "__main__":
    sys.exit(main())
