"""FIFOs that hand over many elements at a time, as the rows of an array, without copying.

A block of elements is usually two-dimensional. One that comes from a strided transfer may have a
third axis, for elements that lie in several pieces.
"""

from collections import deque
from collections.abc import Callable
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from tensorferry.apps._errors import AppRunError
from tensorferry.apps._formats import graph

Bytes = NDArray[np.uint8]

# Depth is not modelled, so this is what stops a graph whose consumer never takes its elements.
_LARGEST_BACKLOG = 1 << 30


class Queue:
    """The elements of a FIFO that one consumer has yet to release."""

    def __init__(self) -> None:
        self._blocks: deque[Bytes] = deque()
        self.length = 0

    def append(self, block: Bytes) -> None:
        self._blocks.append(block)
        self.length += len(block)

    @property
    def adjacent(self) -> int:
        """How many elements ``peek`` can return without a copy."""
        return len(self._blocks[0]) if self._blocks else 0

    def peek(self, count: int) -> Bytes:
        """The first ``count`` elements, read-only."""
        if self.adjacent < count:
            parts, missing = [], count
            while missing:
                block = self._blocks.popleft()
                if len(block) > missing:
                    self._blocks.appendleft(block[missing:])
                parts.append(as_rows(block[:missing]))
                missing -= len(parts[-1])
            self._blocks.appendleft(_read_only(np.concatenate(parts)))
        return self._blocks[0][:count]

    def drop(self, count: int) -> None:
        self.length -= count
        while count:
            block = self._blocks.popleft()
            if len(block) > count:
                self._blocks.appendleft(block[count:])
            count -= min(count, len(block))

    def take(self, count: int) -> Bytes:
        elements = self.peek(count)
        self.drop(count)
        return elements


def as_rows(block: Bytes) -> Bytes:
    """A block with each element in one piece, which takes a copy if it was not."""
    return block if block.ndim == 2 else block.reshape(len(block), -1)


def _read_only(block: Bytes) -> Bytes:
    # Consumers share a block with each other, and sometimes with the caller's input buffer.
    view = block.view()
    view.flags.writeable = False
    return view


class Fifo:
    def __init__(self, declaration: graph.Fifo) -> None:
        self.name = declaration.name
        self.element_bytes = declaration.element.nbytes
        self.queues = {tile: Queue() for tile in declaration.consumers}
        self._partial_element: Bytes = np.empty(0, np.uint8)
        # Set where the elements go only to the host: see ``claim``.
        self.host_memory: Callable[[int, int], Bytes | None] | None = None

    def claim(self, count: int, piece_bytes: int) -> Bytes | None:
        """The host memory in which the next elements would end up, if none are ahead of them.

        Its shape is (count, pieces, piece_bytes). Filling it replaces ``push``, and saves a copy.
        """
        if self.host_memory is None or len(self._partial_element):
            return None
        if any(queue.length for queue in self.queues.values()):
            return None
        return self.host_memory(count, piece_bytes)

    def push(self, elements: Bytes) -> None:
        """Give every consumer these rows, which must not change afterwards."""
        block = _read_only(elements)
        for tile, queue in self.queues.items():
            if queue.length * self.element_bytes > _LARGEST_BACKLOG:
                raise AppRunError(f"{tile} has left {queue.length} elements of {self.name} unread")
            queue.append(block)

    def push_stream(self, data: Bytes) -> None:
        """Cut a run of bytes into elements. What is left over starts the next one."""
        aligned = not len(self._partial_element) and data[0].size == self.element_bytes
        if aligned and data.ndim in (2, 3):
            self.push(data)
            return
        data = data.reshape(-1)
        if len(self._partial_element):
            data = np.concatenate([self._partial_element, data])
        whole = len(data) - len(data) % self.element_bytes
        self._partial_element = data[whole:].copy()
        if whole:
            self.push(data[:whole].reshape(-1, self.element_bytes))

    def detach(self) -> None:
        """Copy the waiting elements, so that they no longer change with a caller's buffer."""
        for queue in self.queues.values():
            if queue.length:
                queue.append(_read_only(queue.take(queue.length).copy()))


class Link:
    """Forwards, splits or joins elements."""

    def __init__(self, declaration: graph.Link, fifos: dict[str, Fifo]) -> None:
        self._sources = [fifos[name].queues[declaration.tile] for name in declaration.sources]
        self._targets = [fifos[name] for name in declaration.targets]
        sides = (self._targets, [fifos[name] for name in declaration.sources])
        self._widths = [fifo.element_bytes for fifo in max(sides, key=len)]
        self._even = len(set(self._widths)) == 1
        source = fifos[declaration.sources[0]]
        if len(self._widths) == len(source.queues) == 1 and self._widths == [source.element_bytes]:
            source.host_memory = self._targets[0].claim

    def advance(self) -> bool:
        """Move everything that can move, and say whether anything did."""
        moved = False
        while count := min(source.adjacent for source in self._sources):
            parts = [source.take(count) for source in self._sources]
            if len(parts) > 1:
                self._join([as_rows(part) for part in parts])
            elif len(self._targets) > 1:
                self._split(parts[0])
            else:
                self._targets[0].push_stream(parts[0])
            moved = True
        return moved

    def _join(self, parts: list[Bytes]) -> None:
        (target,) = self._targets
        claimed = target.claim(len(parts[0]), self._widths[0]) if self._even else None
        if claimed is None:
            target.push(np.concatenate(parts, axis=1))
            return
        for index, part in enumerate(parts):
            claimed[:, index] = part

    def _split(self, block: Bytes) -> None:
        if self._even and block.shape[1:] == (len(self._widths), self._widths[0]):
            parts = list(block.swapaxes(0, 1))
        else:
            parts = np.split(as_rows(block), list(accumulate(self._widths[:-1])), axis=1)
        for target, part in zip(self._targets, parts, strict=True):
            target.push(part)
