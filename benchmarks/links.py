"""Transfers between two hosts over one link and over two, and what RDMA's reads cost in counts."""

import argparse
import contextlib
import statistics
import sys
import time

import numpy as np
from numpy.typing import NDArray

import tensorferry as ferry
from benchmarks.harness import hosts, machine, tables, timing
from benchmarks.harness.workers import Worker

_RATE = "200mbit"
_NBYTES = 64 << 20
_LEAST_GAIN = 1.8
_ADDRESSES = [hosts.IPV4[0], hosts.SECOND_IPV4[0]]
_BLOCKS, _BLOCK_BYTES = 4096, 4096


def _values(nbytes: int = _NBYTES) -> NDArray[np.uint32]:
    return np.arange(nbytes // 4, dtype=np.uint32)


def _check(got: NDArray[np.uint32], expected: NDArray[np.uint32]) -> None:
    if not np.array_equal(got, expected):
        raise AssertionError("a transfer gave wrong bytes")


class Owner:
    def __init__(self) -> None:
        self._array = _values()

    def serve(self, links: int) -> ferry.Ticket:
        engine = ferry.Engine("0.0.0.0:0", advertise=_ADDRESSES[:links])
        return engine.register(self._array, writable=True).ticket

    def clear(self) -> None:
        self._array[:] = 0

    def check(self) -> None:
        _check(self._array, _values())


class User:
    def __init__(self) -> None:
        self._engine = ferry.Engine()

    def move(self, verb: str, ticket: ferry.Ticket) -> float:
        array = _values() if verb == "write" else np.ones(_NBYTES // 4, np.uint32)
        with self._engine.open(ticket) as remote:
            start = time.perf_counter()
            getattr(remote, verb)(array)
            seconds = time.perf_counter() - start
        _check(array, _values())
        return seconds


def compare_links(rounds: int) -> int:
    with hosts.two_hosts() as names, contextlib.ExitStack() as cleanup:
        hosts.add_second_link(names)
        workers = []
        for name, role in zip(names, ("Owner", "User"), strict=True):
            for link in ("wire", "wire2"):
                hosts.limit(name, link, _RATE)
            factory = f"benchmarks.links:{role}"
            workers.append(Worker(sys.executable, factory, launcher=hosts.launcher(name)))
            cleanup.callback(workers[-1].close)
        owner, user = workers
        tickets = {links: owner.call("serve", links) for links in (1, 2)}
        rows, gains = [], []
        for verb in ("read", "write"):
            samples: dict[int, list[float]] = {1: [], 2: []}
            for links in timing.alternate(list(samples), rounds):
                if verb == "write":
                    owner.call("clear")
                samples[links].append(user.call("move", verb, tickets[links]))
                owner.call("check")
            one, two = map(statistics.median, samples.values())
            gains.append(one / two)
            rows.append([verb, *map(tables.figure, (one, two, one / two))])
    header = ["64 MiB", "one link, s", "two links, s", "ratio"]
    print(f"{machine.describe()}\n\n{tables.markdown_table(header, rows)}")
    return int(min(gains) < _LEAST_GAIN)


def _counts(*engines: ferry.Engine) -> NDArray[np.int64]:
    rows = [row for engine in engines for row in engine.stats()["operations"]]
    columns = [
        (("nic_direct",), "bytes"),
        (("nic_staged",), "bytes"),
        (("serve_read", "serve_request"), "count"),
        (("nic_direct", "nic_staged"), "count"),
        (("nic_post",), "count"),
    ]
    return np.array(
        [sum(row[field] for row in rows if row["operation"] in names) for names, field in columns]
    )


def count_rdma() -> int:
    source = _values(_BLOCKS * _BLOCK_BYTES).reshape(_BLOCKS, -1)
    order = np.random.default_rng(0).permutation(_BLOCKS)
    offsets = np.arange(_BLOCKS) * _BLOCK_BYTES
    with ferry.Engine(transports=["rdma"]) as owner, ferry.Engine(transports=["rdma"]) as user:
        remote = user.open(owner.register(source).ticket)
        cache = np.zeros_like(source)
        user.register(cache)
        before = _counts(owner, user)
        _check(remote.read(np.zeros_like(source)), source)
        between = _counts(owner, user)
        remote.read_blocks(cache, offsets[order], offsets, _BLOCK_BYTES)
        _check(cache[order], source)
        costs = {"16 MiB": between - before, "4096 blocks of 4 KiB": _counts(owner, user) - between}
    header = [
        "read",
        "bytes direct",
        "bytes copied",
        "requests to the owner",
        "RDMA reads",
        "posts",
    ]
    rows = [[name, *(f"{count:,}" for count in cost)] for name, cost in costs.items()]
    print(tables.markdown_table(header, rows))
    return int(any(cost[1] or cost[2] for cost in costs.values()))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.links", description=__doc__)
    parser.add_argument("-r", "--rounds", type=int, default=3)
    parser.add_argument("--rdma", action="store_true", help="count on this host's RDMA devices")
    options = parser.parse_args()
    return count_rdma() if options.rdma else compare_links(options.rounds)


if __name__ == "__main__":
    sys.exit(main())
