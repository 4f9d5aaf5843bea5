"""Finds which tile buffer, and which slot of it, a parameter write addresses.

No file says where a tile's parameter buffer lies. The graph lists the slots that get written and
the sequence their addresses, and the base is the one that makes the two agree.
"""

from collections import defaultdict

from tensorferry.apps._errors import AppFileError
from tensorferry.apps._formats.graph import Graph, ParameterWrite, Tile, TileBuffer
from tensorferry.apps._formats.operations import Operation, RTPOp


def _tile_of(write: RTPOp) -> Tile:
    return Tile(write.coords.col, write.coords.row)


class ParameterMap:
    def __init__(self, graph: Graph) -> None:
        self._path = graph.path
        self._buffers: dict[Tile, TileBuffer] = {}
        self._slots: defaultdict[Tile, set[int]] = defaultdict(set)
        self._bases: dict[Tile, int] = {}
        for step in graph.host_steps:
            if isinstance(step, ParameterWrite):
                tile = step.buffer.tile
                if self._buffers.setdefault(tile, step.buffer) != step.buffer:
                    raise AppFileError(f"{graph.path}: {tile} has two parameter buffers")
                self._slots[tile].add(step.slot)

    def learn(self, operations: list[Operation]) -> None:
        """Work out the bases not yet known. Writing all of a tile's slots always settles one."""
        addresses = defaultdict(set)
        for operation in operations:
            if isinstance(operation, RTPOp) and _tile_of(operation) not in self._bases:
                addresses[_tile_of(operation)].add(operation.addr)
        for tile, written in addresses.items():
            offsets = {4 * slot for slot in self._slots[tile]}
            candidates = (min(written) - offset for offset in offsets)
            bases = [base for base in candidates if {at - base for at in written} <= offsets]
            if len(bases) == 1:
                self._bases[tile] = bases[0]

    def locate(self, write: RTPOp) -> tuple[TileBuffer, int]:
        """The buffer that a write lands in, and its offset in bytes."""
        tile = _tile_of(write)
        if tile in self._bases:
            buffer, offset = self._buffers[tile], write.addr - self._bases[tile]
            if 0 <= offset <= buffer.type.nbytes - 4 and offset % 4 == 0:
                return buffer, offset
        raise AppFileError(
            f"the write to {write.addr:#x} of {tile} cannot be matched "
            f"to one of the parameters in {self._path}"
        )
