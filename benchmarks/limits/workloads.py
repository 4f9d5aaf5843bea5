"""Each makes its inputs, does work of a given size under the clock, and checks the result."""

import contextlib
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tensorferry as ferry
from benchmarks.harness import pattern

Clock = AbstractContextManager[None]
Engines = tuple[ferry.Engine, ferry.Engine]

_ROW_BYTES = 64


class Workload(NamedTuple):
    name: str
    usual: int
    run: Callable[[Engines, int, Clock], None]


def _rows(count: int, row_bytes: int = _ROW_BYTES) -> tuple[pattern.Bytes, pattern.Bytes]:
    """A source and a destination, both touched."""
    source, destination = np.full((2, count, row_bytes), 0, np.uint8)
    pattern.fill(source.reshape(-1))
    return source, destination


def _check(found: Any, expected: Any) -> None:
    if not np.array_equal(found, expected):
        raise pattern.WrongBytesError("what arrived is not what was sent")


@contextlib.contextmanager
def _channel(engines: Engines) -> Iterator[tuple[ferry.BlockingChannel, ferry.BlockingChannel]]:
    with (
        engines[0].listen_blocking() as listener,
        engines[1].connect_blocking(listener.address) as sender,
        listener.accept() as receiver,
    ):
        yield sender, receiver


def _message(engines: Engines, mebibytes: int, clock: Clock) -> None:
    source, destination = _rows(mebibytes, 1 << 20)
    with _channel(engines) as (sender, receiver), clock:
        sending = sender.start_send(source)
        receiver.recv(destination)
        sending.wait()
    _check(destination, source)


def _blocks(engines: Engines, count: int, clock: Clock) -> None:
    source, destination = _rows(count, 16 << 10)
    offsets = np.random.default_rng(0).permutation(count) * source.shape[1]
    with engines[0].register(source) as region, engines[1].open(region.ticket) as remote, clock:
        remote.read_blocks(destination, offsets, offsets, source.shape[1])
    _check(destination, source)


def _buffers(engines: Engines, count: int, clock: Clock) -> None:
    source, destination = _rows(count)
    sources, destinations = list(source[::-1]), list(destination[::-1])
    with clock, engines[0].register(sources) as region:
        engines[1].open(region.ticket).read(destinations)
    _check(destination, source)


def _share(engines: Engines, count: int, clock: Clock) -> None:
    source, _ = _rows(count)
    tree = {f"layer.{index}": row.copy() for index, row in enumerate(source)}
    with clock, engines[0].share(tree) as share:
        fetched = engines[1].fetch(share.ticket)
    _check(list(fetched.values()), source)


def _regions(engines: Engines, count: int, clock: Clock) -> None:
    source, destination = _rows(count)
    with clock, contextlib.ExitStack() as regions:
        tickets = [regions.enter_context(engines[0].register(row)).ticket for row in source]
        for ticket, row in zip(tickets, destination, strict=True):
            engines[1].open(ticket).read(row)
    _check(destination, source)


def _transfers(engines: Engines, count: int, clock: Clock) -> None:
    source, destination = _rows(count)
    with engines[0].register(source) as region, engines[1].open(region.ticket) as remote, clock:
        started = [remote.start_read(row, i * _ROW_BYTES) for i, row in enumerate(destination)]
        for transfer in started:
            transfer.wait()
    _check(destination, source)


def _notifications(engines: Engines, count: int, clock: Clock) -> None:
    payloads = [row.tobytes() for row in _rows(count)[0]]
    with engines[0].register(b"") as region, engines[1].open(region.ticket) as remote, clock:
        for payload in payloads:
            remote.notify(payload)
        arrived = engines[0].notifications()
    _check([each.payload for each in arrived], payloads)


def _receives(engines: Engines, count: int, clock: Clock) -> None:
    source, destination = _rows(count)
    with _channel(engines) as (sender, receiver), clock:
        started = [receiver.start_recv(row, tag) for tag, row in enumerate(destination)]
        for tag in reversed(range(count)):
            sender.send(source[tag], tag)
        for receive in started:
            receive.wait()
    _check(destination, source)


def _channels(engines: Engines, count: int, clock: Clock) -> None:
    source, destination = _rows(count)
    with engines[0].listen_blocking() as listener, clock, contextlib.ExitStack() as channels:
        for sent, received in zip(source, destination, strict=True):
            channels.enter_context(engines[1].connect_blocking(listener.address)).send(sent)
            channels.enter_context(listener.accept()).recv(received)
    _check(destination, source)


def _links(engines: Engines, count: int, clock: Clock) -> None:
    source, destination = _rows(count)
    with engines[0].register(source) as region, contextlib.ExitStack() as cleanup:
        clients = [
            cleanup.enter_context(ferry.Engine(transports=engines[1].transports)) for _ in source
        ]
        with clock:
            for index, client in enumerate(clients):
                client.open(region.ticket).read(destination[index], index * _ROW_BYTES)
    _check(destination, source)


def _handshakes(engines: Engines, count: int, clock: Clock) -> None:
    source, destination = _rows(1)
    host, _, port = engines[0].address.rpartition(":")
    with (
        engines[0].register(source) as region,
        ferry.Engine(transports=["tcp"]) as newcomer,
        contextlib.ExitStack() as silent,
        clock,
    ):
        for _ in range(count):
            silent.enter_context(socket.create_connection((host, int(port))))
        newcomer.open(region.ticket).read(destination)
    _check(destination, source)


def _arrays(engines: Engines, count: int, clock: Clock) -> None:
    with clock:
        # Every other one is dropped, which leaves gaps that none of the next ones fit.
        kept = [engines[0].empty(_ROW_BYTES, "u1") for _ in range(count)][::2]
        kept += [engines[0].empty(2 * _ROW_BYTES, "u1") for _ in range(count // 2)]
    _check(len({array.ctypes.data for array in kept}), count)


def _file_writes(engines: Engines, count: int, clock: Clock) -> None:
    source, destination = _rows(count)
    with tempfile.NamedTemporaryFile() as named, engines[0].open_file(named.name, "w") as file:
        with clock:
            started = [file.start_write(row, i * _ROW_BYTES) for i, row in enumerate(source)]
            for transfer in started:
                transfer.wait()
        _check(file.read(destination), source)


def _checkpoint(engines: Engines, count: int, clock: Clock) -> None:
    source, _ = _rows(count)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        tensors = {f"layer.{index}.weight": row for index, row in enumerate(source)}
        with clock:
            ferry.save(tensors, path)
            loaded = ferry.load(path, "numpy", names=[f"layer.{index}" for index in range(count)])
    _check(list(loaded.values()), source)


BETWEEN_ENGINES = [
    Workload("MiB in a message", 64, _message),
    Workload("16 KiB blocks in a batch", 4096, _blocks),
    Workload("buffers in a list", 10_000, _buffers),
    Workload("tensors in a share", 1000, _share),
    Workload("open regions", 1000, _regions),
    Workload("pending transfers", 2000, _transfers),
    Workload("pending receives", 2000, _receives),
    Workload("queued notifications", 6000, _notifications),
    Workload("channels", 100, _channels),
    Workload("engines linked to one owner", 30, _links),
    Workload("unfinished handshakes", 200, _handshakes),
]
IN_ONE_ENGINE = [
    Workload("small arrays from `engine.empty`", 10_000, _arrays),
    Workload("pending writes to a file", 2000, _file_writes),
    Workload("tensors in a checkpoint", 1000, _checkpoint),
]
