"""Who sends what to whom, on contiguous host memory. Reductions are in native/collectives."""

import array
from collections.abc import Sequence

from tensorferry._buffers import copy
from tensorferry._collectives.mesh import Mesh
from tensorferry._collectives.rounds import NOTHING
from tensorferry._errors import InvalidArgumentError

_SMALL_BYTES = 1 << 20
_ALIGNMENT = 64


class Algorithms:
    def __init__(self, mesh: Mesh) -> None:
        self.rounds = mesh.rounds
        self._rank, self._size = mesh.rank, mesh.size
        # Each rank starts with its successor, so that they do not all turn to the same one.
        self._peers = [(mesh.rank + step) % mesh.size for step in range(1, mesh.size)]
        self._silence = [NOTHING] * mesh.size

    def barrier(self, header: bytes) -> None:
        self.rounds.open(header, self._silence, [0] * self._size)

    def share(self, header: bytes, small: memoryview) -> list[memoryview]:
        """Every rank's payload of this size, in one round."""
        return self.rounds.open(header, [small] * self._size, [len(small)] * self._size)

    def broadcast(self, header: bytes, memory: memoryview, root: int) -> None:
        if len(memory) * self._size <= _SMALL_BYTES or self._size <= 2:
            parts = [memory] * self._size if self._rank == root else self._silence
            self.deliver(header, parts, self.only_for(root, memory))
            return
        # The root sends each byte once, and the others pass their slices on to each other.
        self.barrier(header)
        slices = self._cut(memory, skipping=root)
        own, others = slices[self._rank], [(peer, slices[peer]) for peer in self._peers]
        if self._rank == root:
            self.rounds.transfer(others, [])
        else:
            self.rounds.transfer([], [(root, own)])
            self.rounds.transfer([(peer, own) for peer in self._peers if peer != root], others)

    def deliver(
        self, header: bytes, outgoing: Sequence[memoryview], incoming: Sequence[memoryview]
    ) -> None:
        """Send a part to each rank and fill one from each. The header must imply their sizes."""
        limit = self.rounds.inline_bytes
        small = [part if len(part) <= limit else NOTHING for part in outgoing]
        expected = [len(part) if len(part) <= limit else 0 for part in incoming]
        arrived = self.rounds.open(header, small, expected)
        self._transfer(outgoing, incoming, above=limit)
        for peer in self._peers:
            if len(arrived[peer]):
                incoming[peer][:] = arrived[peer]

    def alltoall(
        self, header: bytes, outgoing: list[memoryview], incoming: list[memoryview]
    ) -> None:
        # Only its two ends know the size of a part, and every rank has to notice if they differ.
        sizes = memoryview(array.array("Q", map(len, outgoing + incoming))).cast("B")
        table = [row.cast("Q") for row in self.share(header, sizes)]
        for sender, row in enumerate(table):
            for receiver, column in enumerate(table):
                if row[receiver] != column[self._size + sender]:
                    self.rounds.in_step = True  # Every rank raises this right after the opening.
                    raise InvalidArgumentError(
                        f"the ranks disagree: in alltoall, rank {sender} sends {row[receiver]} "
                        f"bytes to rank {receiver}, which expects {column[self._size + sender]}"
                    )
        self._transfer(outgoing, incoming, above=0)

    def only_for(self, rank: int, memory: memoryview) -> list[memoryview]:
        return [memory if each == rank else NOTHING for each in range(self._size)]

    def _transfer(
        self, outgoing: Sequence[memoryview], incoming: Sequence[memoryview], above: int
    ) -> None:
        sends, receives = (
            [(peer, parts[peer]) for peer in self._peers if len(parts[peer]) > above]
            for parts in (outgoing, incoming)
        )
        self.rounds.transfer(sends, receives)
        source, target = outgoing[self._rank], incoming[self._rank]
        if source is not target:
            _move(target, source)

    def _cut(self, memory: memoryview, skipping: int) -> list[memoryview]:
        """A slice for each rank. That of ``skipping`` is empty, and the last ones may be."""
        count = self._size - 1
        step = -(-len(memory) // (count * _ALIGNMENT)) * _ALIGNMENT
        slices = [memory[index * step : (index + 1) * step] for index in range(count)]
        slices.insert(skipping, NOTHING)
        return slices


def _move(target: memoryview, source: memoryview) -> None:
    if len(target) <= _SMALL_BYTES:
        target[:] = source
    else:
        copy(target, source)  # Without the GIL.
