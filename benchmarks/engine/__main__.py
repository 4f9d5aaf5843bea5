"""Times one-sided transfers with tensorferry, NIXL, Mooncake and ucxx in one run.

The exit status is 1 if a contestant is missing, fails or delivers wrong bytes. A missed target
does not change it.
"""

import argparse
import contextlib
import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.engine import report
from benchmarks.engine.contestants import BETWEEN_HOSTS, CONTESTANTS
from benchmarks.engine.measure import Plan, measure
from benchmarks.engine.workloads import READS, SMALL, SMALL_REPOSTED, WRITES
from benchmarks.harness import peers
from benchmarks.harness.hosts import NoNamespacesError, two_hosts

_WORKLOAD_NAMES = [*(workload.name for workload in READS + WRITES), "memory", "scaling"]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    plan = _plan(parser, options)
    # The two hosts have no network but the cable between them.
    options.allow_network |= options.two_hosts
    if any(contestant.is_installed_peer for contestant in plan.contestants):
        peers.check_ready(parser, options)

    with contextlib.ExitStack() as cleanup:
        try:
            hosts = cleanup.enter_context(two_hosts()) if options.two_hosts else []
        except NoNamespacesError as error:
            parser.error(str(error))
        results = measure(dataclasses.replace(plan, hosts=hosts))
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
        "--two-hosts",
        action="store_true",
        help="run between two network namespaces, which needs root, with these contestants: "
        + ", ".join(each.name for each in BETWEEN_HOSTS),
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
    peers.add_options(parser)
    return parser


def _plan(parser: argparse.ArgumentParser, options: argparse.Namespace) -> Plan:
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    available = BETWEEN_HOSTS if options.two_hosts else CONTESTANTS
    for prefix in options.contestants:
        if not any(each.name.startswith(prefix) for each in available):
            parser.error(f"no contestant's name starts with {prefix!r}")
    workloads = [each for each in READS + WRITES if each.name in options.workloads]
    if SMALL in workloads:
        workloads.append(SMALL_REPOSTED)
    return Plan(
        contestants=[
            each for each in available if each.name.startswith(tuple(options.contestants))
        ],
        workloads=workloads,
        memory="memory" in options.workloads,
        scaling="scaling" in options.workloads,
        rounds=options.rounds,
        duration=options.duration,
        peer_python=options.peer_python,
    )


if __name__ == "__main__":
    sys.exit(main())
