"""Reads the subset of MLIR-AIE in which applications are written."""

import os

from tensorferry.apps._errors import AppFileError
from tensorferry.apps._formats.files import StrPath, read_text
from tensorferry.apps._formats.graph import Fifo, Graph, Link, Tile, TileBuffer
from tensorferry.apps._formats.mlir_core import CoreReader
from tensorferry.apps._formats.mlir_host import HostReader
from tensorferry.apps._formats.mlir_scanner import Scanner, items, number

_CHANNELS_PER_DIRECTION = 2


def read_graph(path: StrPath) -> Graph:
    return parse_graph(os.fspath(path), read_text(path))


def parse_graph(path: str, text: str) -> Graph:
    """The graph in ``text``. Errors call it ``path``."""
    graph = Graph(path)
    scanner = Scanner(path, text)
    scanner.expect(r"module\b (?:SYMBOL)?")
    _DeviceReader(scanner, graph).block()
    scanner.expect(r"\Z")
    if not graph.fifos:
        raise AppFileError(f"{path}: the graph has no FIFOs")
    return graph


class _DeviceReader:
    def __init__(self, scanner: Scanner, graph: Graph) -> None:
        self._scanner = scanner
        self._graph = graph

    def block(self) -> None:
        scanner = self._scanner
        for result, name in scanner.statements():
            match name:
                case "aie.device":
                    scanner.expect(r"\( SCALAR \)")
                    self.block()
                case "aie.tile":
                    col, row = map(number, scanner.expect(r"\( NUMBER , NUMBER \)"))
                    if not (0 <= col < 32 and 0 <= row < 32):
                        raise scanner.error(f"no array has a tile ({col}, {row})")
                    scanner.define(result, Tile(col, row))
                case "arith.constant":
                    self._graph.constants[result] = scanner.constant(result)
                case "aie.buffer":
                    self._buffer(result)
                case "aie.objectfifo":
                    self._fifo()
                case "aie.objectfifo.link":
                    self._link()
                case "aie.core":
                    self._core()
                case "func.func":
                    self._function()
                case _:
                    raise scanner.unknown_operation()

    def _tile_operand(self) -> Tile:
        (name,) = self._scanner.expect(r"\( VALUE \)")
        return self._scanner.lookup(name, Tile)

    def _buffer(self, result: str) -> None:
        scanner = self._scanner
        tile = self._tile_operand()
        symbol = scanner.attributes().get("sym_name", result[1:])
        memory = scanner.tile_memory_type(*scanner.expect(": MEMREF"))
        self._graph.buffers.append(TileBuffer(scanner.define(result, memory), symbol, tile, memory))

    def _fifo(self) -> None:
        scanner = self._scanner
        name, producer, consumers = scanner.expect(r"SYMBOL \( VALUE , \{LIST\} ,")
        # Depths limit how far cores run ahead of each other, and never change a result.
        scanner.expect(r"(?:NUMBER : i32|\[LIST\]) \)")
        element = scanner.tile_memory_type(*scanner.expect(r": !AIE\.objectFifo< MEMREF >"))
        if name in self._graph.fifos:
            raise scanner.error(f"the FIFO {name} is declared twice")
        tiles = tuple(scanner.lookup(consumer, Tile) for consumer in items(consumers))
        source = scanner.lookup(producer, Tile)
        self._graph.fifos[name] = Fifo(name, source, tiles, element)
        if all(tile.row != 0 for tile in (source, *tiles)):
            return
        if any(channel.number >= _CHANNELS_PER_DIRECTION for channel in self._graph.channels()):
            raise scanner.error(f"the interface tile has no DMA channel left for {name}")

    def _named_fifos(self, text: str) -> list[Fifo]:
        names = [item.removeprefix("@") for item in items(text)]
        if not names or not all(name in self._graph.fifos for name in names):
            raise self._scanner.error(f"[{text}] is not a list of declared FIFOs")
        return [self._graph.fifos[name] for name in names]

    def _link(self) -> None:
        scanner = self._scanner
        sources, targets = map(self._named_fifos, scanner.expect(r"\[LIST\] -> \[LIST\] \( \)"))
        tile = targets[0].producer
        if any(tile not in fifo.consumers for fifo in sources) or any(
            fifo.producer != tile for fifo in targets
        ):
            raise scanner.error("the FIFOs of a link must meet at one tile")
        if len({*sources, *targets}) < len(sources) + len(targets):
            raise scanner.error("a link names one FIFO twice")
        if len(sources) > 1 and len(targets) > 1:
            raise scanner.error("a link either splits or joins, not both")
        taken, given = (sum(fifo.element.nbytes for fifo in side) for side in (sources, targets))
        if len(sources) != len(targets) and taken != given:
            raise scanner.error(f"a link takes {taken} bytes at a time but gives {given}")
        source_names, target_names = (tuple(f.name for f in side) for side in (sources, targets))
        self._graph.links.append(Link(tile, source_names, target_names))

    def _core(self) -> None:
        tile = self._tile_operand()
        if tile in self._graph.cores or tile.row < 2:
            raise self._scanner.error(f"{tile} has no core free")
        self._graph.cores[tile] = CoreReader(self._scanner, self._graph.fifos, tile).block()
        self._scanner.attributes()

    def _function(self) -> None:
        scanner = self._scanner
        private, name, parameters = scanner.expect(r"(private)? SYMBOL \(LIST\) (?:-> \( \))?")
        if name == "sequence":
            HostReader(scanner, self._graph, parameters).read()
        elif not private or scanner.accept(r"\{") is not None:
            raise scanner.error(f"the function {name} has a body; kernels come from the registry")
