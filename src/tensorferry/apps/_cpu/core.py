"""Interprets one core's program, as a generator that pauses wherever the core would wait."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorferry.apps._cpu.batching import Plan, first_needs, plan_loop
from tensorferry.apps._cpu.fifo import Bytes, Fifo, Queue, as_rows
from tensorferry.apps._cpu.registry import HostKernel
from tensorferry.apps._errors import AppRunError
from tensorferry.apps._formats import graph
from tensorferry.apps._formats.graph import Port, Tile

# Strips this small keep a kernel's temporaries in the cache, which beats whole frames.
_STRIP_BYTES = 768 << 10
_ENDLESS = 0xFFFFFFFF


class Core:
    """Its state outlives a call, as on the NPU."""

    def __init__(
        self,
        tile: Tile,
        design: graph.Graph,
        memory: dict[str, Bytes],
        fifos: dict[str, Fifo],
        kernels: dict[str, HostKernel],
    ) -> None:
        self.tile = tile
        self.waiting_for: str | None = None
        body = design.cores[tile]
        statements = list(graph.walk(body))
        ports = {each.port for each in statements if isinstance(each, graph.Acquire)}
        self.is_source = all(Port(port.fifo, True) in ports for port in ports)
        self._values: dict[str, Any] = {**design.constants, **memory}
        self._fifos = fifos
        self._kernels = kernels
        loops = [each for each in statements if isinstance(each, graph.Loop)]
        self._plans = {loop: plan_loop(loop, kernels) for loop in loops}
        self._first_needs = first_needs(body, design.constants)
        self._held_inputs: Counter[str] = Counter()
        self._held_outputs: defaultdict[str, list[Bytes]] = defaultdict(list)
        self._progressed = False
        self._program = self._run(body)

    def advance(self) -> bool:
        """Run one iteration or one strip, and say whether the core got any further."""
        self._progressed = False
        next(self._program, None)
        return self._progressed

    def detach(self) -> None:
        """Copy the consumed elements in use, so that they no longer change with a buffer."""
        for name, value in self._values.items():
            if isinstance(value, list):
                self._values[name] = [_detached(element) for element in value]
            elif isinstance(value, np.ndarray):
                self._values[name] = _detached(value)

    def _queue(self, port: Port) -> Queue:
        return self._fifos[port.fifo].queues[self.tile]

    def _run(self, body: tuple[graph.Statement, ...]) -> Iterator[None]:
        for statement in body:
            match statement:
                case graph.Loop():
                    yield from self._loop(statement)
                case graph.Acquire(result, port, count):
                    if not port.produces:
                        yield from self._wait(port, count)
                    self._values[result] = self._acquire(port, count)
                case graph.Access(result, subview, index):
                    self._values[result] = self._values[subview][index]
                case graph.Release(port, count):
                    self._release(port, count)
                case graph.Call():
                    self._call(statement, {}, 1)
                case _:
                    self._compute(statement)
            self._progressed = True

    def _wait(self, port: Port, count: int) -> Iterator[None]:
        while self._queue(port).length < count:
            self.waiting_for = port.fifo
            yield
        self.waiting_for = None

    def _loop(self, loop: graph.Loop) -> Iterator[None]:
        counter, stop, step = (self._values[name] for name in (loop.start, loop.stop, loop.step))
        if step <= 0:
            raise AppRunError(f"{self.tile} has a loop with the step {step}")
        plan, need = self._plans[loop], self._first_needs[loop]
        while counter < stop or stop >= _ENDLESS:
            # Starting only once there is input makes the core see that call's parameters.
            if need is not None:
                yield from self._wait(need.port, need.count)
            left = _ENDLESS if stop >= _ENDLESS else len(range(counter, stop, step))
            iterations = min(left, self._ready_iterations(plan)) if plan else 0
            if plan and iterations:
                self._run_strip(loop, plan, iterations)
            else:
                self._values[loop.counter] = counter
                yield from self._run(loop.body)
            counter += step * max(iterations, 1)
            self._progressed = True
            yield

    def _acquire(self, port: Port, count: int) -> list[Bytes]:
        if not port.produces:
            return list(self._inputs(port, count))
        held = self._held_outputs[port.fifo]
        while len(held) < count:
            held.append(np.zeros(self._fifos[port.fifo].element_bytes, np.uint8))
        return held[:count]

    def _inputs(self, port: Port, count: int) -> Bytes:
        self._held_inputs[port.fifo] = max(self._held_inputs[port.fifo], count)
        rows = as_rows(self._queue(port).peek(count))
        rows.flags.writeable = False
        return rows

    def _release(self, port: Port, count: int) -> None:
        name = port.fifo
        held = len(self._held_outputs[name]) if port.produces else self._held_inputs[name]
        if count > held:
            raise AppRunError(f"{self.tile} releases {count} elements of {name} but holds {held}")
        if port.produces:
            self._fifos[name].push(np.array(self._held_outputs[name][:count]))
            del self._held_outputs[name][:count]
        else:
            self._queue(port).drop(count)
            self._held_inputs[name] -= count

    def _ready_iterations(self, plan: Plan) -> int:
        if any(self._held_outputs[port.fifo] for port in plan.flows if port.produces):
            return 0
        widest = max(
            flow.released * self._fifos[port.fifo].element_bytes
            for port, flow in plan.flows.items()
        )
        ready = max(1, _STRIP_BYTES // widest)
        for port in plan.inputs:
            flow, queue = plan.flows[port], self._queue(port)
            # A strip that ends where its block does needs no copy.
            elements = queue.adjacent if queue.adjacent >= flow.reach else queue.length
            ready = min(ready, (elements - flow.reach) // flow.released + 1)
        return max(ready, 0)

    def _run_strip(self, loop: graph.Loop, plan: Plan, iterations: int) -> None:
        """Run several iterations at once: each element is an array with a row for each."""
        blocks: dict[Port, Bytes] = {}
        elements: dict[str, Bytes] = {}
        delivered: set[Port] = set()
        for position, statement in enumerate(loop.body):
            match statement:
                case graph.Acquire(_, port):
                    flow = plan.flows[port]
                    if position == flow.first_acquire:
                        rows = (iterations - 1) * flow.released + flow.reach
                        blocks[port] = self._open_block(port, rows, delivered)
                case graph.Access(result):
                    port, start = plan.elements[result]
                    elements[result] = blocks[port][start :: plan.flows[port].released][:iterations]
                case graph.Release(port):
                    flow = plan.flows[port]
                    if position != flow.last_release or port in delivered:
                        continue
                    if port.produces:
                        self._fifos[port.fifo].push(blocks[port])
                    else:
                        self._release(port, iterations * flow.released)
                case graph.Call():
                    self._call(statement, elements, iterations)
                case _:
                    self._compute(statement)

    def _open_block(self, port: Port, rows: int, delivered: set[Port]) -> Bytes:
        """A strip's elements. Outputs made right in host memory are noted in ``delivered``."""
        if not port.produces:
            return self._inputs(port, rows)
        fifo = self._fifos[port.fifo]
        claimed = fifo.claim(rows, fifo.element_bytes)
        if claimed is None:
            return np.zeros((rows, fifo.element_bytes), np.uint8)
        delivered.add(port)
        claimed.fill(0)
        return claimed[:, 0]

    def _call(self, call: graph.Call, strips: dict[str, Bytes], rows: int) -> None:
        kernel = self._kernels[call.kernel]
        arguments = [strips[n] if n in strips else self._values[n] for n in call.arguments]
        for position in call.buffers:
            memory = arguments[position]
            if kernel.batched and memory.ndim == 1:
                shape = (rows, len(memory))
                arguments[position] = memory[None] if rows == 1 else np.broadcast_to(memory, shape)
        try:
            returned = kernel.function(*arguments)
        except Exception as error:
            raise AppRunError(
                f"kernel {call.kernel} on {self.tile} raised {type(error).__name__}: {error}"
            ) from error
        if returned is not None:
            raise AppRunError(
                f"kernel {call.kernel} returned a value; it must write into its output argument"
            )

    def _compute(self, statement: graph.Statement) -> None:
        values = self._values
        match statement:
            case graph.Constant(result, value):
                values[result] = value
            case graph.Truncate(result, source, integer):
                values[result] = integer.wrap(values[source])
            case graph.Allocate(result, nbytes):
                values[result] = np.zeros(nbytes, np.uint8)
            case graph.Load(result, cell):
                stored = self._bytes_of(cell).tobytes()
                values[result] = int.from_bytes(stored, "little", signed=cell.integer.signed)
            case graph.Store(source, cell):
                target = self._bytes_of(cell)
                if not target.flags.writeable:
                    raise AppRunError(f"{self.tile} stores into {cell.memory}, which it consumes")
                stored = (values[source] % (1 << cell.integer.bits)).to_bytes(len(target), "little")
                target[:] = np.frombuffer(stored, np.uint8)

    def _bytes_of(self, cell: graph.Cell) -> Bytes:
        flat = 0
        for name, size in zip(cell.indices, cell.shape, strict=True):
            index = self._values[name]
            if not 0 <= index < size:
                raise AppRunError(f"{self.tile} uses index {index} of {size} in {cell.memory}")
            flat = flat * size + index
        width = cell.integer.bits // 8
        memory: Bytes = self._values[cell.memory]
        return memory[flat * width : (flat + 1) * width]


def _detached(element: Bytes) -> Bytes:
    if element.flags.writeable:
        return element
    copy = element.copy()
    copy.flags.writeable = False
    return copy
