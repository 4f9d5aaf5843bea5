"""Reads the program of one core."""

from tensorferry.apps._formats import graph
from tensorferry.apps._formats.graph import IntegerType, MemoryType, Statement, Tile
from tensorferry.apps._formats.mlir_scanner import Scanner, Subview, items, number

_SUBVIEW_TYPE = r"!AIE\.objectFifoSubview< MEMREF >"


class CoreReader:
    def __init__(self, scanner: Scanner, fifos: dict[str, graph.Fifo], tile: Tile) -> None:
        self._scanner = scanner
        self._fifos = fifos
        self._tile = tile

    def block(self) -> tuple[Statement, ...]:
        return tuple(
            self._statement(result, name)
            for result, name in self._scanner.statements()
            if name not in ("aie.end", "scf.yield")
        )

    def _statement(self, result: str, name: str) -> Statement:
        scanner = self._scanner
        match name:
            case "arith.constant":
                return graph.Constant(result, scanner.constant(result))
            case "arith.trunci":
                source, _, narrow = scanner.expect(r"VALUE : SCALAR\s to\s SCALAR")
                scanner.lookup(source, IntegerType)
                integer = scanner.integer_type(narrow)
                return graph.Truncate(scanner.define(result, integer), source, integer)
            case "memref.alloc":
                memory = scanner.tile_memory_type(*scanner.expect(r"\( \) : MEMREF"))
                return graph.Allocate(scanner.define(result, memory), memory.nbytes)
            case "memref.load":
                cell = self._cell()
                return graph.Load(scanner.define(result, cell.integer), cell)
            case "memref.store":
                (source,) = scanner.expect("VALUE ,")
                scanner.lookup(source, IntegerType)
                return graph.Store(source, self._cell())
            case "scf.for":
                return self._loop()
            case "func.call":
                return self._call()
            case "aie.objectfifo.acquire":
                port, count = self._port()
                scanner.expect(f": {_SUBVIEW_TYPE}")
                subview = Subview(count, self._fifos[port.fifo].element)
                return graph.Acquire(scanner.define(result, subview), port, count)
            case "aie.objectfifo.subview.access":
                return self._access(result)
            case "aie.objectfifo.release":
                return graph.Release(*self._port())
        raise scanner.unknown_operation()

    def _cell(self) -> graph.Cell:
        scanner = self._scanner
        name, index_list, _ = scanner.expect(r"VALUE \[LIST\] : MEMREF")
        memory, indices = scanner.lookup(name, MemoryType), tuple(items(index_list))
        if memory.integer is None:
            raise scanner.error(f"{name} does not hold integers")
        if len(indices) != len(memory.shape):
            raise scanner.error(f"{name} takes {len(memory.shape)} indices, not {len(indices)}")
        for index in indices:
            scanner.lookup(index, IntegerType)
        return graph.Cell(name, indices, memory.shape, memory.integer)

    def _loop(self) -> graph.Loop:
        scanner = self._scanner
        counter, start, stop, step = scanner.expect("VALUE = VALUE to VALUE step VALUE")
        for bound in (start, stop, step):
            scanner.lookup(bound, IntegerType)
        scanner.define(counter, scanner.integer_type("index"))
        body = self.block()
        scanner.forget(counter)
        return graph.Loop(counter, start, stop, step, body)

    def _call(self) -> graph.Call:
        scanner = self._scanner
        kernel, argument_list, _ = scanner.expect(r"SYMBOL \(LIST\) : \(LIST\) -> \( \)")
        arguments = tuple(items(argument_list))
        buffers = []
        for position, argument in enumerate(arguments):
            if isinstance(scanner.kind_of(argument), MemoryType):
                buffers.append(position)
            else:
                scanner.lookup(argument, IntegerType)
        return graph.Call(kernel, arguments, tuple(buffers))

    def _port(self) -> tuple[graph.Port, int]:
        scanner = self._scanner
        name, role, digits = scanner.expect(r"SYMBOL \( (Produce|Consume) , NUMBER \)")
        fifo, produces, count = self._fifos.get(name), role.lower() == "produce", number(digits)
        if fifo is None:
            raise scanner.error(f"there is no FIFO named {name}")
        if self._tile not in ((fifo.producer,) if produces else fifo.consumers):
            raise scanner.error(f"{self._tile} is not a {role.lower()}r of {name}")
        if not 1 <= count <= 64:
            raise scanner.error(f"a core holds 1 to 64 elements of a FIFO, not {count}")
        return graph.Port(name, produces), count

    def _access(self, result: str) -> graph.Access:
        scanner = self._scanner
        name, digits, *_ = scanner.expect(rf"VALUE \[ NUMBER \] : {_SUBVIEW_TYPE} -> MEMREF")
        subview, index = scanner.lookup(name, Subview), number(digits)
        if not 0 <= index < subview.length:
            raise scanner.error(f"{name} has {subview.length} elements, so none at {index}")
        return graph.Access(scanner.define(result, subview.element), name, index)
