"""Running other projects' libraries beside ours."""

import argparse
import os
import shutil
import sys
from collections.abc import Mapping

from benchmarks.harness.machine import outside_interfaces
from benchmarks.harness.workers import REPOSITORY

# The best that were found.
UCX_SETTINGS = {"UCX_NET_DEVICES": "lo", "UCX_MM_ERROR_HANDLING": "y"}
UCX_TCP_SETTINGS = {
    **UCX_SETTINGS,
    "UCX_TLS": "tcp",
    "UCX_TCP_TX_SEG_SIZE": "1M",
    "UCX_TCP_RX_SEG_SIZE": "1M",
}

_SETTING_PREFIXES = ("TENSORFERRY_", "UCX_", "UCXPY_", "NIXL_", "MC_")


def environment_with(settings: Mapping[str, str]) -> dict[str, str]:
    """Without the caller's own tuning, which must not change what a row stands for."""
    kept = {
        name: value for name, value in os.environ.items() if not name.startswith(_SETTING_PREFIXES)
    }
    return {**kept, **settings}


def their_ucx() -> dict[str, str]:
    """The setting that has tensorferry load the UCX that comes with ucxx, if that is installed."""
    found = REPOSITORY.glob(".venv-peers/lib/*/site-packages/libucx/lib/libucp.so.0")
    return {"TENSORFERRY_UCX_LIBRARY": str(next(found, ""))}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--peer-python",
        metavar="PATH",
        # Workers start in the repository. Resolving links would leave the virtual environment.
        type=lambda name: os.path.abspath(shutil.which(name) or name),
        default=str(REPOSITORY / ".venv-peers" / "bin" / "python"),
        help="the interpreter that has the peers (default: .venv-peers/bin/python)",
    )
    parser.add_argument(
        "--allow-network",
        action="store_true",
        help="start the peers even though an interface other than loopback is up",
    )


def check_ready(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if not options.allow_network and (interfaces := outside_interfaces()):
        parser.error(
            f"the peers listen on every interface without authentication, and these are up: "
            f"{', '.join(interfaces)}. Run in a network namespace that has only loopback, "
            "or pass --allow-network."
        )
    if not shutil.which(options.peer_python):
        print("benchmarks/install-peers.sh installs the missing peers.", file=sys.stderr)
