"""What an application's .mlir file describes: tiles, FIFOs, core programs and transfers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorferry.apps._formats.dma import Channel, Descriptor, Task


class Tile(NamedTuple):
    col: int
    row: int

    def __str__(self) -> str:
        return f"tile ({self.col}, {self.row})"


class IntegerType(NamedTuple):
    bits: int
    signed: bool

    def wrap(self, value: int) -> int:
        """``value`` cut to this type's width."""
        half = 1 << self.bits - 1 if self.signed else 0
        return (value + half) % (1 << self.bits) - half


class MemoryType(NamedTuple):
    shape: tuple[int, ...]
    item_bytes: int
    # None for floating point, which kernels may use but a core's own operations may not.
    integer: IntegerType | None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes


class Port(NamedTuple):
    """A core's end of a FIFO."""

    fifo: str
    produces: bool


@dataclass(frozen=True)
class Constant:
    result: str
    value: int


@dataclass(frozen=True)
class Truncate:
    result: str
    source: str
    to: IntegerType


@dataclass(frozen=True)
class Allocate:
    result: str
    nbytes: int


@dataclass(frozen=True)
class Cell:
    """One integer inside a memory."""

    memory: str
    indices: tuple[str, ...]
    shape: tuple[int, ...]
    integer: IntegerType


@dataclass(frozen=True)
class Load:
    result: str
    cell: Cell


@dataclass(frozen=True)
class Store:
    source: str
    cell: Cell


@dataclass(frozen=True)
class Call:
    kernel: str
    arguments: tuple[str, ...]
    # The positions of the arguments that are memory.
    buffers: tuple[int, ...]


@dataclass(frozen=True)
class Acquire:
    """Hold ``count`` elements in total, counting those held already."""

    result: str
    port: Port
    count: int


@dataclass(frozen=True)
class Access:
    result: str
    subview: str
    index: int


@dataclass(frozen=True)
class Release:
    port: Port
    count: int


@dataclass(frozen=True, eq=False)
class Loop:
    counter: str
    start: str
    stop: str
    step: str
    body: tuple["Statement", ...]


Statement = Constant | Truncate | Allocate | Load | Store | Call | Acquire | Access | Release | Loop


def walk(body: tuple[Statement, ...]) -> Iterator[Statement]:
    """Every statement in program order, those inside loops included."""
    for statement in body:
        yield statement
        if isinstance(statement, Loop):
            yield from walk(statement.body)


@dataclass(frozen=True)
class Fifo:
    name: str
    producer: Tile
    consumers: tuple[Tile, ...]
    element: MemoryType


@dataclass(frozen=True)
class Link:
    """A tile that forwards, splits or joins elements."""

    tile: Tile
    sources: tuple[str, ...]
    targets: tuple[str, ...]


@dataclass(frozen=True)
class TileBuffer:
    # The name that statements use, and the name that parameter writes use.
    value: str
    symbol: str
    tile: Tile
    type: MemoryType


@dataclass(frozen=True)
class ParameterWrite:
    buffer: TileBuffer
    slot: int
    value: int


@dataclass(frozen=True)
class Transfer:
    descriptor: Descriptor
    task: Task


@dataclass
class Graph:
    path: str
    constants: dict[str, int] = field(default_factory=dict)
    buffers: list[TileBuffer] = field(default_factory=list)
    fifos: dict[str, Fifo] = field(default_factory=dict)
    links: list[Link] = field(default_factory=list)
    cores: dict[Tile, tuple[Statement, ...]] = field(default_factory=dict)
    # The source of the .seq file; a channel stands for a wait on it.
    host_steps: list[ParameterWrite | Transfer | Channel] = field(default_factory=list)

    def channels(self) -> dict[Channel, Fifo]:
        """The FIFOs that touch the host. They get their channels in order of declaration."""
        assigned: dict[Channel, Fifo] = {}
        for fifo in self.fifos.values():
            for tile, to_array in [(fifo.producer, True), *((c, False) for c in fifo.consumers)]:
                if tile.row == 0:
                    taken = sum(channel[:2] == (tile.col, to_array) for channel in assigned)
                    assigned[Channel(tile.col, to_array, taken)] = fifo
        return assigned

    def calls(self, tile: Tile) -> list[Call]:
        return [each for each in walk(self.cores.get(tile, ())) if isinstance(each, Call)]
