"""Measure reads and writes on this host, or between two with --listen and --connect."""

import argparse
import contextlib
import dataclasses
import json
import signal
from collections.abc import Iterator

import tensorferry as ferry
from tensorferry._engine.address import Address
from tensorferry._engine.settings import choose_transports
from tensorferry.cli import _workloads
from tensorferry.cli._child import in_child
from tensorferry.cli._terminal import Progress, print_table

_MIB = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    role = parser.add_mutually_exclusive_group()
    role.add_argument(
        "--listen",
        metavar="HOST:PORT",
        help="serve a test buffer, to peers that have the same key, until interrupted",
    )
    role.add_argument("--connect", metavar="HOST:PORT", help="measure against a listener")
    parser.add_argument(
        "--mib", type=int, default=256, help="size of the owner's buffer (default: %(default)s)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")


def run(arguments: argparse.Namespace) -> int:
    if arguments.mib < 1:
        arguments.parser.error("--mib must be 1 or more")
    if arguments.listen:
        _listen(arguments.listen, arguments.mib * _MIB)
    rows = _between_hosts(arguments.connect) if arguments.connect else _here(arguments.mib * _MIB)
    if arguments.json:
        print(json.dumps({"results": [dataclasses.asdict(row) for row in rows]}, indent=2))
    else:
        _print(rows)
    return 0 if rows and all(row.verified for row in rows) else 1


def _listen(address: str, nbytes: int) -> None:
    with ferry.Engine(address) as engine:
        engine._publish(_test_region(engine, nbytes), 0)
        print(
            f"Listening. On the other host: tensorferry bench --connect {engine.address}",
            flush=True,
        )
        while True:
            signal.pause()


def _between_hosts(target: str) -> list[_workloads.Result]:
    with ferry.Engine() as engine, Progress("Measuring", _workloads.COUNT) as progress:
        found = engine._peers.look_up(Address.parse(target), 0)
        if found is None:
            raise ferry.UnavailableError(f"{target} is not `tensorferry bench --listen`")
        return list(_workloads.measure(engine, engine.open(found.ticket), progress))


def _here(nbytes: int) -> list[_workloads.Result]:
    transports = choose_transports(None)
    rows: list[_workloads.Result] = []
    with (
        in_child(_own, nbytes) as ticket,
        Progress("Measuring", len(transports) * _workloads.COUNT) as progress,
    ):
        for name in transports:
            with ferry.Engine(transports=[name]) as engine:
                try:
                    remote = engine.open(ticket)
                except ferry.UnavailableError:
                    progress.note(f"{name} is unavailable: `tensorferry doctor` says why")
                    progress.advance(_workloads.COUNT)
                else:
                    rows += _workloads.measure(engine, remote, progress)
    return rows


@contextlib.contextmanager
def _own(nbytes: int) -> Iterator[ferry.Ticket]:
    with ferry.Engine() as engine:
        yield _test_region(engine, nbytes).ticket


def _test_region(engine: ferry.Engine, nbytes: int) -> ferry.Region:
    return engine.register(_workloads.filled(engine.empty(nbytes // 8, "u8")), writable=True)


def _print(rows: list[_workloads.Result]) -> None:
    header = ["transport", "verb", "workload", "µs", "GB/s", "bytes"]
    cells = [
        [
            row.transport,
            row.verb,
            row.workload,
            f"{row.microseconds:.2f}",
            f"{row.gigabytes_per_second:.2f}",
            "verified" if row.verified else "WRONG",
        ]
        for row in rows
    ]
    print_table([header, *cells])
