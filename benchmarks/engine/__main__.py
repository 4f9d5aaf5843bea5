"""Times one-sided transfers with tensorferry, NIXL, Mooncake and ucxx in one run.

The exit status is 1 if a contestant is missing, fails or delivers wrong bytes. A missed target
does not change it.
"""

import argparse
import json
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.engine import report
from benchmarks.engine.contestants import CONTESTANTS
from benchmarks.engine.measure import Plan, measure
from benchmarks.engine.workloads import READS, SMALL, SMALL_REPOSTED, WRITES
from benchmarks.harness.machine import outside_interfaces
from benchmarks.harness.workers import REPOSITORY

_WORKLOAD_NAMES = [*(workload.name for workload in READS + WRITES), "memory", "scaling"]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    plan = _plan(parser, options)
    if any(contestant.is_peer for contestant in plan.contestants):
        if not options.allow_network and (interfaces := outside_interfaces()):
            parser.error(
                f"the peers listen on every interface without authentication, and these are up: "
                f"{', '.join(interfaces)}. Run in a network namespace that has only loopback, "
                "or pass --allow-network, or leave the peers out with --contestants ferry."
            )
        if not shutil.which(plan.peer_python):
            print("benchmarks/install-peers.sh installs the missing peers.", file=sys.stderr)

    results = measure(plan)
    print(report.as_markdown(results, plan.rounds))
    if options.json:
        options.json.write_text(json.dumps(report.as_json(results, plan.rounds), indent=2) + "\n")
    return 1 if any(result.failure for result in results) else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engine", description=__doc__)
    parser.add_argument(
        "-c",
        "--contestants",
        nargs="+",
        metavar="PREFIX",
        default=[""],
        help=f"those whose names start so, of: {', '.join(each.name for each in CONTESTANTS)}",
    )
    parser.add_argument(
        "-w",
        "--workloads",
        nargs="+",
        metavar="NAME",
        choices=_WORKLOAD_NAMES,
        default=_WORKLOAD_NAMES,
        help=f"some of: {', '.join(_WORKLOAD_NAMES)}",
    )
    parser.add_argument("-r", "--rounds", type=int, default=5, help="default: %(default)s")
    parser.add_argument(
        "--duration",
        type=float,
        default=0.1,
        metavar="SECONDS",
        help="least time on each workload in each turn (default: %(default)s)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample here")
    parser.add_argument(
        "--peer-python",
        metavar="PATH",
        default=str(REPOSITORY / ".venv-peers" / "bin" / "python"),
        help="the interpreter that has the peers (default: .venv-peers/bin/python)",
    )
    parser.add_argument(
        "--allow-network",
        action="store_true",
        help="start the peers even though an interface other than loopback is up",
    )
    return parser


def _plan(parser: argparse.ArgumentParser, options: argparse.Namespace) -> Plan:
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    for prefix in options.contestants:
        if not any(each.name.startswith(prefix) for each in CONTESTANTS):
            parser.error(f"no contestant's name starts with {prefix!r}")
    workloads = [each for each in READS + WRITES if each.name in options.workloads]
    if SMALL in workloads:
        workloads.append(SMALL_REPOSTED)
    return Plan(
        contestants=[
            each for each in CONTESTANTS if each.name.startswith(tuple(options.contestants))
        ],
        workloads=workloads,
        memory="memory" in options.workloads,
        scaling="scaling" in options.workloads,
        rounds=options.rounds,
        duration=options.duration,
        # Workers start in the repository. Resolving links would leave the virtual environment.
        peer_python=os.path.abspath(shutil.which(options.peer_python) or options.peer_python),
    )


if __name__ == "__main__":
    sys.exit(main())
