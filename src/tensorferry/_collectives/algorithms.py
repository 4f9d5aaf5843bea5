"""Who sends what to whom, on contiguous host memory.

Each element is reduced in the order of the ranks, by all of them if the tensor is small and by
one otherwise. So its bits depend on neither the rank nor the size of the tensor.
"""

import array
from collections.abc import Callable, Sequence

from tensorferry._buffers import copy
from tensorferry._collectives.mesh import Mesh, Messages
from tensorferry._collectives.rounds import NOTHING, Rounds
from tensorferry._native import Reduction

# A piece is still in the cache when it is reduced, and again when its result is sent on.
_MAX_PIECE_BYTES = 2 << 20
_MIN_PIECE_BYTES = 64 << 10
_SCRATCH_BYTES = 16 << 20
_SMALL_BYTES = 1 << 20
_ALIGNMENT = 64


class Algorithms:
    def __init__(self, mesh: Mesh) -> None:
        self.rounds = Rounds(mesh)
        self._rank, self._size = mesh.rank, mesh.size
        # Each rank starts with its successor, so that they do not all turn to the same one.
        self._peers = [(mesh.rank + step) % mesh.size for step in range(1, mesh.size)]
        self._silence = [NOTHING] * mesh.size
        share = _SCRATCH_BYTES // mesh.size // _ALIGNMENT * _ALIGNMENT
        self._piece = min(max(share, _MIN_PIECE_BYTES), _MAX_PIECE_BYTES)
        self._engine = mesh.engine
        self._scratch: list[memoryview] = []

    def barrier(self, header: bytes) -> None:
        self.rounds.open(header, self._silence, [0] * self._size)

    def share(self, header: bytes, small: memoryview) -> list[memoryview]:
        """Every rank's payload of this size, in one round."""
        return self.rounds.open(header, [small] * self._size, [len(small)] * self._size)

    def allreduce(self, header: bytes, memory: memoryview, reduction: Reduction) -> None:
        if len(memory) <= self.rounds.inline_bytes:
            reduction.apply(memory, self.share(header, memory))
            return
        self.barrier(header)
        slices = self._cut(memory)

        def spread(piece: slice, total: memoryview) -> tuple[Messages, Messages]:
            slices[self._rank][piece] = total
            return [(peer, total) for peer in self._peers], self._pieces(slices, piece)

        self._reduce_slices(slices, reduction, spread)

    def reduce(self, header: bytes, memory: memoryview, reduction: Reduction, root: int) -> None:
        if len(memory) <= self.rounds.inline_bytes:
            expected = [len(memory) if self._rank == root else 0] * self._size
            sources = self.rounds.open(header, self.only_for(root, memory), expected)
            if self._rank == root:
                reduction.apply(memory, sources)
            return
        self.barrier(header)
        slices = self._cut(memory)

        def collect(piece: slice, total: memoryview) -> tuple[Messages, Messages]:
            if self._rank != root:
                return [(root, total)], []
            slices[root][piece] = total
            return [], self._pieces(slices, piece)

        self._reduce_slices(slices, reduction, collect)

    def reducescatter(
        self, header: bytes, result: memoryview, parts: list[memoryview], reduction: Reduction
    ) -> None:
        if max(map(len, parts)) <= self.rounds.inline_bytes:
            reduction.apply(result, self.rounds.open(header, parts, [len(result)] * self._size))
            return
        self.barrier(header)

        def keep(piece: slice, total: memoryview) -> tuple[Messages, Messages]:
            result[piece] = total
            return [], []

        self._reduce_slices(parts, reduction, keep)

    def broadcast(self, header: bytes, memory: memoryview, root: int) -> None:
        if len(memory) * self._size <= _SMALL_BYTES or self._size <= 2:
            parts = [memory] * self._size if self._rank == root else self._silence
            self.deliver(header, parts, self.only_for(root, memory))
            return
        # The root sends each byte once, and the others pass their slices on to each other.
        self.barrier(header)
        slices = self._cut(memory, skipping=root)
        own, others = slices[self._rank], self._pieces(slices, slice(None))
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
                    raise self.rounds.disagreement(
                        f"in alltoall, rank {sender} sends {row[receiver]} bytes to rank "
                        f"{receiver}, which expects {column[self._size + sender]}"
                    )
        self._transfer(outgoing, incoming, above=0)

    def free_scratch(self) -> None:
        self._scratch = []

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

    def _pieces(self, slices: list[memoryview], piece: slice) -> Messages:
        return [(peer, slices[peer][piece]) for peer in self._peers]

    def _cut(self, memory: memoryview, skipping: int | None = None) -> list[memoryview]:
        """A slice for each rank, each of whole elements. The last ones may be empty."""
        count = self._size - (skipping is not None)
        step = -(-len(memory) // (count * _ALIGNMENT)) * _ALIGNMENT
        slices = [memory[index * step : (index + 1) * step] for index in range(count)]
        if skipping is not None:
            slices.insert(skipping, NOTHING)
        return slices

    def _reduce_slices(
        self,
        slices: list[memoryview],
        reduction: Reduction,
        pass_on: Callable[[slice, memoryview], tuple[Messages, Messages]],
    ) -> None:
        """Reduce every rank's slice for this one, a piece at a time.

        ``pass_on`` takes the total of a piece, and its messages travel with the next piece.
        """
        if not self._scratch:
            # Local peers map it, which is a faster way to a total than reading the tensor.
            self._scratch = [
                row.data for row in self._engine.empty((self._size, self._piece), "u1")
            ]
        rooms, successor = self._scratch, (self._rank + 1) % self._size
        sends: Messages = []
        receives: Messages = []
        for start in range(0, max(map(len, slices)), self._piece):
            piece = slice(start, start + self._piece)
            own = slices[self._rank][piece]
            sources = [room[: len(own)] for room in rooms]
            total, sources[self._rank] = sources[successor], own
            self.rounds.transfer(
                sends + self._pieces(slices, piece), receives + self._pieces(sources, slice(None))
            )
            # Over a piece that has just arrived, since no other core has that in its cache.
            reduction.apply(total, sources)
            sends, receives = pass_on(piece, total)
            # This rank's own room is spare, and holds the total until it has been sent.
            rooms[self._rank], rooms[successor] = rooms[successor], rooms[self._rank]
        self.rounds.transfer(sends, receives)


def _move(target: memoryview, source: memoryview) -> None:
    if len(target) <= _SMALL_BYTES:
        target[:] = source
    else:
        copy(target, source)  # Without the GIL.
