"""The array of tiles: runs an instruction buffer against a graph."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np

from tensorferry.apps._cpu import kernels as _builtin_kernels  # noqa: F401 (registers them)
from tensorferry.apps._cpu.core import Core
from tensorferry.apps._cpu.fifo import Bytes, Fifo, Link
from tensorferry.apps._cpu.interface import Output, windows
from tensorferry.apps._cpu.parameters import ParameterMap
from tensorferry.apps._cpu.registry import HostKernel, resolve
from tensorferry.apps._errors import AppFileError, AppRunError, MissingAppFileError, RunStopped
from tensorferry.apps._formats import operations
from tensorferry.apps._formats.dma import Channel, Descriptor, Task, decode_wait
from tensorferry.apps._formats.files import sibling
from tensorferry.apps._formats.graph import Graph, Tile
from tensorferry.apps._formats.mlir import read_graph
from tensorferry.apps._formats.sequence import Sequence, parse_operations


class Application:
    """A loaded graph. Its cores keep their state between runs, and restart after a failed one."""

    def __init__(self, xclbin_path: str) -> None:
        try:
            self._graph = graph = read_graph(sibling(xclbin_path, ".mlir"))
        except MissingAppFileError as error:
            raise MissingAppFileError(
                f"{error}. Without an NPU, {xclbin_path} runs from that graph, "
                "since an xclbin holds only machine code"
            ) from None
        calls = [call for tile in graph.cores for call in graph.calls(tile)]
        self._kernels = {call.kernel: resolve(call, graph.path) for call in calls}
        self._parameters = ParameterMap(graph)
        # The application's own sequence places the parameters for one that writes only some.
        with suppress(AppFileError):
            self._parameters.learn(Sequence(sibling(xclbin_path, ".seq")).operations)
        self._array: _Array | None = None

    def run(
        self, words: list[int], buffers: Mapping[int, Bytes], stopped: Callable[[], bool]
    ) -> None:
        """Execute ``words`` on the device copies of the host buffers."""
        program = parse_operations(words, lambda at: f"word {at} of the instructions")
        if not program or program[-1].opcode != operations.WAIT_FOR_TOKEN:
            raise AppFileError("the instructions do not end with a wait, so they may be cut off")
        self._parameters.learn(program)
        array, self._array = self._array or _Array(self._graph, self._kernels), None
        _Run(array, self._parameters, buffers, stopped).execute(program)
        self._array = array


class _Array:
    """Everything that lasts from one run to the next."""

    def __init__(self, graph: Graph, kernels: dict[str, HostKernel]) -> None:
        self.path = graph.path
        self.fifos = {name: Fifo(declaration) for name, declaration in graph.fifos.items()}
        self.memory = {each.value: np.zeros(each.type.nbytes, np.uint8) for each in graph.buffers}
        self.cores = [Core(tile, graph, self.memory, self.fifos, kernels) for tile in graph.cores]
        self.inputs: dict[Channel, Fifo] = {}
        self.outputs: dict[Channel, Output] = {}
        for channel, declaration in graph.channels().items():
            fifo = self.fifos[declaration.name]
            if channel.to_array:
                self.inputs[channel] = fifo
            else:
                self.outputs[channel] = Output(fifo, Tile(channel.column, 0))
        links = [Link(declaration, self.fifos) for declaration in graph.links]
        self._stages: list[Core | Link | Output] = [
            *links,
            *(core for core in self.cores if not core.is_source),
            *links,
            *self.outputs.values(),
        ]

    def advance(self, stopped: Callable[[], bool]) -> bool:
        """Give each stage a turn, and say whether any got further."""
        progressed = False
        for stage in self._stages:
            _check(stopped)
            progressed |= stage.advance()
        # Nothing holds back a core without inputs, so it runs only when the others need it.
        return progressed or sum(core.advance() for core in self.cores if core.is_source) > 0

    def detach(self) -> None:
        for fifo in self.fifos.values():
            fifo.detach()
        for core in self.cores:
            core.detach()
        for output in self.outputs.values():
            output.detach()


class _Run:
    def __init__(
        self,
        array: _Array,
        parameters: ParameterMap,
        buffers: Mapping[int, Bytes],
        stopped: Callable[[], bool],
    ) -> None:
        self._array = array
        self._parameters = parameters
        self._buffers = buffers
        self._stopped = stopped
        self._descriptors: dict[tuple[int, int], Descriptor] = {}
        self._input_tokens: Counter[Channel] = Counter()
        # Buffers, by their argument.
        self._read: dict[int, Bytes] = {}
        self._written: dict[int, Bytes] = {}

    def execute(self, program: list[operations.Operation]) -> None:
        for operation in program:
            _check(self._stopped)
            if isinstance(operation, operations.RTPOp):
                buffer, offset = self._parameters.locate(operation)
                slot = self._array.memory[buffer.value][offset : offset + 4]
                slot.view("<u4")[0] = operation.value
            elif operation.opcode == operations.DEFINE_DESCRIPTOR:
                descriptor = Descriptor.decode(operation.config)
                self._descriptors[descriptor.column, descriptor.number] = descriptor
            elif operation.opcode == operations.WRITE_WORD:
                self._start(Task.decode(operation.config))
            elif operation.opcode == operations.WAIT_FOR_TOKEN:
                for channel in decode_wait(operation.config):
                    self._wait(channel)
            else:
                raise AppFileError(f"opcode {operation.opcode} has no known meaning")
        # Riallto's builder waits for the first output only, however many there are.
        for channel, output in self._array.outputs.items():
            while output.is_waiting:
                self._advance(channel)
            output.advance()
            output.tokens = 0
        self._array.detach()

    def _start(self, task: Task) -> None:
        array, channel = self._array, task.channel
        descriptor = self._descriptors.get((channel.column, task.descriptor))
        if descriptor is None:
            raise AppFileError(f"descriptor {task.descriptor} is started before it is defined")
        if channel not in array.inputs and channel not in array.outputs:
            raise AppFileError(f"the instructions use {channel}, which {array.path} does not")
        buffer = self._buffers.get(descriptor.argument)
        if buffer is None:
            raise AppRunError(
                f"descriptor {descriptor.number} uses buffer {descriptor.argument} "
                "(counting from 0), which the call did not pass"
            )
        views = windows(descriptor, task.runs, buffer, writing=not channel.to_array)
        # Input is normally read in place, which would let an output overwrite it too early.
        if channel.to_array:
            must_copy = _overlaps(buffer, self._written)
            for view in views:
                array.inputs[channel].push_stream(view.copy() if must_copy else view)
            self._input_tokens[channel] += task.sends_token
            self._read[descriptor.argument] = buffer
        else:
            if _overlaps(buffer, self._read):
                array.detach()
            array.outputs[channel].start(views, task.sends_token)
            self._written[descriptor.argument] = buffer

    def _wait(self, channel: Channel) -> None:
        output = self._array.outputs.get(channel)
        if output is not None:
            while not output.tokens:
                self._advance(channel)
            output.tokens -= 1
        elif self._input_tokens[channel]:
            self._input_tokens[channel] -= 1
        else:
            raise AppRunError(f"the instructions wait for a token that {channel} will never send")

    def _advance(self, awaited: Channel) -> None:
        if self._array.advance(self._stopped):
            return
        missing = self._array.outputs[awaited].missing_bytes
        if not missing:
            raise AppRunError(f"the instructions wait for a token that {awaited} will never send")
        waits = [f"{c.tile} waits for {c.waiting_for}" for c in self._array.cores if c.waiting_for]
        raise AppRunError(
            f"the graph stalled with {missing} bytes still due on {awaited}: "
            f"{', '.join(waits) or 'no core is running'}"
        )


def _check(stopped: Callable[[], bool]) -> None:
    if stopped():
        raise RunStopped("the run was stopped")


def _overlaps(buffer: Bytes, others: dict[int, Bytes]) -> bool:
    return any(np.may_share_memory(buffer, other) for other in others.values())
