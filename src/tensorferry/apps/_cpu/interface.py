"""The interface tile: moves the bytes that a descriptor names between buffers and FIFOs."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from tensorferry.apps._cpu.fifo import Bytes, Fifo
from tensorferry.apps._errors import AppRunError
from tensorferry.apps._formats.dma import Descriptor
from tensorferry.apps._formats.graph import Tile

# Overlapping strides let a damaged descriptor ask for terabytes from a small buffer.
_LARGEST_REPEATING_TRANSFER = 1 << 30
# An output that overlaps itself is written piece by piece, and each piece is an array.
_MOST_OVERLAPPING_PIECES = 1 << 16
# A size and a step in words, outermost first.
_Axes = list[tuple[int, int]]


def _boxes(descriptor: Descriptor) -> Iterator[tuple[int, _Axes]]:
    """One run as boxes of words: whole planes, then whole rows, then what is left."""
    levels = [(descriptor.wrap0, descriptor.step0), (descriptor.wrap1, descriptor.step1)]
    inner: _Axes = []
    outer_step, box_words = descriptor.step2, 1
    for wrap, step in levels:
        if not wrap:
            outer_step = step
            break
        inner.insert(0, (wrap, step))
        box_words *= wrap
    start, left = 0, descriptor.length
    while left:
        count, left = divmod(left, box_words)
        if count:
            yield start, [(count, outer_step), *inner]
        start += count * outer_step
        if inner:
            wrap, outer_step = inner.pop(0)
            box_words //= wrap


def _span(axes: _Axes) -> int:
    return 1 + sum((size - 1) * step for size, step in axes)


def _may_overlap(axes: _Axes) -> bool:
    by_step = sorted((axis for axis in axes if axis[0] > 1), key=lambda axis: axis[1])
    return any(step < _span(by_step[:i]) for i, (_, step) in enumerate(by_step))


def _view(buffer: Bytes, start: int, axes: _Axes) -> Bytes:
    """A box of words as an array of bytes, whose last axis is as long as it can be."""
    outer, run = [axis for axis in axes if axis[0] > 1], 1
    while outer and outer[-1][1] == run:
        run *= outer.pop()[0]
    shape = (*(size for size, _ in outer), 4 * run)
    strides = (*(4 * step for _, step in outer), 1)
    return np.ndarray(shape, np.uint8, buffer.data, 4 * start, strides)


def windows(descriptor: Descriptor, runs: int, buffer: Bytes, writing: bool) -> list[Bytes]:
    """Views of ``buffer`` whose bytes, each in C order, are those of the transfer."""
    boxes = []
    for run in range(runs):
        iteration = (descriptor.first_iteration + run) % descriptor.iterations
        base = descriptor.offset // 4 + iteration * descriptor.iteration_step
        boxes += [(base + start, axes) for start, axes in _boxes(descriptor)]
    needed = max((4 * (start + _span(axes)) for start, axes in boxes), default=0)
    if needed > len(buffer):
        raise AppRunError(
            f"buffer {descriptor.argument} is too small: it has {len(buffer)} bytes, "
            f"and descriptor {descriptor.number} needs {needed}"
        )
    moved = 4 * descriptor.length * runs
    if moved > max(len(buffer), _LARGEST_REPEATING_TRANSFER):
        raise AppRunError(f"descriptor {descriptor.number} repeats itself to move {moved} bytes")
    views: list[Bytes] = []
    for start, axes in boxes:
        view = _view(buffer, start, axes)
        if not (writing and _may_overlap(axes)):
            views.append(view)
            continue
        if len(views) + view.size // view.shape[-1] > _MOST_OVERLAPPING_PIECES:
            raise AppRunError(
                f"descriptor {descriptor.number} overwrites its own output "
                f"in more than {_MOST_OVERLAPPING_PIECES} pieces"
            )
        # NumPy writes overlapping rows in any order, and the last one must win.
        views += [view[index] for index in np.ndindex(view.shape[:-1])]
    return views


class Output:
    """An array-to-host channel. It fills the windows of its queued tasks as elements arrive."""

    def __init__(self, fifo: Fifo, tile: Tile) -> None:
        self._queue = fifo.queues[tile]
        self._element_bytes = fifo.element_bytes
        if len(fifo.queues) == 1:
            fifo.host_memory = self._claim
        self._arrived: Bytes = np.empty(0, np.uint8)
        # None stands for the token that a task sends when it ends.
        self._pending: deque[Bytes | None] = deque()
        self.tokens = 0

    def start(self, targets: list[Bytes], sends_token: bool) -> None:
        self._pending.extend(targets)
        if sends_token:
            self._pending.append(None)

    @property
    def is_waiting(self) -> bool:
        return any(each is not None for each in self._pending)

    @property
    def missing_bytes(self) -> int:
        return sum(each.size for each in self._pending if each is not None)

    def advance(self) -> bool:
        """Write everything that has arrived, and say whether there was anything."""
        progressed = False
        while self._pending:
            target = self._pending[0]
            if target is None:
                self.tokens += 1
                self._pending.popleft()
            elif slabs := min(len(target), len(self._arrived) // target[0].size):
                filled = self._take(target, slabs)
                filled[...] = self._arrived[: filled.size].reshape(filled.shape)
                self._arrived = self._arrived[filled.size :]
            elif self._queue.length:
                more = self._queue.take(self._queue.adjacent).reshape(-1)
                self._arrived = (
                    np.concatenate([self._arrived, more]) if self._arrived.size else more
                )
            else:
                break
            progressed = True
        return progressed

    def _take(self, target: Bytes, count: int) -> Bytes:
        """Remove ``count`` slabs from ``target``, the first pending window, and return them."""
        self._pending.popleft()
        if count < len(target):
            self._pending.appendleft(target[count:])
        return target[:count]

    def _claim(self, count: int, piece_bytes: int) -> Bytes | None:
        target = self._pending[0] if self._pending else None
        shape = (count, self._element_bytes // piece_bytes, piece_bytes)
        if target is None or self._arrived.size or target.size < count * self._element_bytes:
            return None
        if target.ndim == 1:
            return self._take(target, count * self._element_bytes).reshape(shape)
        if target.shape[1:] in (shape[1:], (self._element_bytes,)):
            return self._take(target, count).reshape(shape)
        return None

    def detach(self) -> None:
        """Copy the bytes that no task has asked for yet, as they may lie in a caller's buffer."""
        self._arrived = self._arrived.copy()
