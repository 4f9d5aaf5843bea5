"""Reads ``func.func @sequence``, the source of an application's instruction sequence."""

import math

from tensorferry.apps._formats.dma import Channel, Descriptor, Task
from tensorferry.apps._formats.graph import Graph, MemoryType, ParameterWrite, Transfer
from tensorferry.apps._formats.mlir_scanner import Scanner, items, number


class HostReader:
    def __init__(self, scanner: Scanner, graph: Graph, parameter_list: str) -> None:
        self._scanner = scanner
        self._graph = graph
        self._constants = dict(graph.constants)
        self._buffers: dict[str, MemoryType] = {}
        for parameter in items(parameter_list):
            name, _, type_text = parameter.partition(":")
            self._buffers[name.strip()] = scanner.memory_type(type_text)

    def read(self) -> None:
        steps = self._graph.host_steps
        for result, name in self._scanner.statements():
            if name == "arith.constant":
                self._constants[result] = self._scanner.constant(result)
            elif name == "aiex.ipu.rtp_write":
                steps.append(self._parameter_write())
            elif name == "aiex.ipu.dma_memcpy_nd":
                steps.append(self._transfer())
            elif name == "aiex.ipu.sync":
                steps.append(self._wait())
            elif name not in ("return", "func.return"):
                raise self._scanner.unknown_operation()

    def _parameter_write(self) -> ParameterWrite:
        scanner = self._scanner
        *_, slot, value = map(number, scanner.expect(r"\( NUMBER , NUMBER , NUMBER , NUMBER \)"))
        symbol = scanner.attributes().get("buffer_sym_name")
        buffer = next((each for each in self._graph.buffers if each.symbol == symbol), None)
        if buffer is None:
            raise scanner.error(f"there is no buffer named {symbol}")
        if not 0 <= slot < buffer.type.nbytes // 4:
            raise scanner.error(f"buffer {symbol} has no slot {slot}")
        return ParameterWrite(buffer, slot, value)

    def _numbers(self, text: str, count: int) -> list[int]:
        """A list of constants, innermost dimension first."""
        names = items(text)
        if len(names) != count or not all(name in self._constants for name in names):
            raise self._scanner.error(f"[{text}] is not a list of {count} constants")
        return [self._constants[name] for name in reversed(names)]

    def _integer_attribute(self, attributes: dict[str, str], name: str) -> int:
        text = attributes.get(name, "")
        if not (text.isdecimal() and len(text) <= 2):
            raise self._scanner.error(f"the attribute {name} must be a small integer")
        return int(text)

    def _transfer(self) -> Transfer:
        scanner = self._scanner
        *_, name, offset_list, length_list, stride_list = scanner.expect(
            r"\( VALUE , VALUE , VALUE \[LIST\] \[LIST\] \[LIST\] \)"
        )
        attributes = scanner.attributes()
        scanner.expect(r": \([^()]*\)")
        if name not in self._buffers:
            raise scanner.error(f"{name} is not a parameter of the sequence")
        fifo = attributes.get("metadata")
        channels = [key for key, each in self._graph.channels().items() if each.name == fifo]
        if not channels:
            raise scanner.error(f"no FIFO named {fifo} touches an interface tile")

        offsets, lengths = self._numbers(offset_list, 4), self._numbers(length_list, 4)
        step1, step2, iteration_step = self._numbers(stride_list, 3)
        sizes = self._buffers[name].shape[::-1]
        descriptor = Descriptor(
            column=channels[0].column,
            argument=list(self._buffers).index(name),
            number=self._integer_attribute(attributes, "id"),
            length=math.prod(lengths[:3]),
            offset=4 * sum(at * math.prod(sizes[:axis]) for axis, at in enumerate(offsets)),
            # A stride of 0 leaves its dimension, and the wrap below it, unused.
            wrap0=lengths[0] if step1 else 0,
            step1=step1 or 1,
            wrap1=lengths[1] if step2 else 0,
            step2=step2 or 1,
            iterations=lengths[3] if iteration_step else 1,
            iteration_step=iteration_step or 1,
        )
        task = Task(channels[0], descriptor.number, lengths[3], not channels[0].to_array)
        return Transfer(descriptor, task)

    def _wait(self) -> Channel:
        attributes = self._scanner.attributes()
        column, direction, channel = (
            self._integer_attribute(attributes, name) for name in ("column", "direction", "channel")
        )
        return Channel(column, bool(direction), channel)
