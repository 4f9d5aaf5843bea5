"""A tree of tensors as plain data: its structure, and where each tensor's bytes lie."""

import functools
import json
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from tensorferry._buffers import Spec, View
from tensorferry._plan.paths import MAX_DEPTH, Path
from tensorferry._plan.slices import Index, lies_within

PLAIN_TYPES = (type(None), bool, int, float, str)
_MAX_RANKS = 1 << 20


class Branch(NamedTuple):
    kind: str  # "dict", "ordered", "list" or "tuple"
    metadata: str | None = None  # The `_metadata` of a state dict, as JSON.


class Value(NamedTuple):
    """A number, a string or None. Each version has its own list of these."""

    position: int


class Leaf(NamedTuple):
    """A tensor of the tree: all of one part, or a view into a part that is not sharded."""

    spec: Spec
    part: int
    offset: int = 0
    strides: Index | None = None  # None for the whole part.


Node: TypeAlias = Branch | Value | Leaf


class Shard(NamedTuple):
    rank: int
    start: Index
    shape: Index


class Part(NamedTuple):
    """Memory that moves. Each shard lies in C order, at its offset in its rank's bytes."""

    spec: Spec
    shards: tuple[Shard, ...]  # None is empty, and no two overlap.
    offsets: list[int]


@dataclass(frozen=True, eq=False)
class Manifest:
    nodes: dict[Path, Node]  # A branch comes before its children.
    parts: list[Part]
    sizes: list[int]  # How many bytes each rank has.

    @classmethod
    def packed(
        cls, nodes: dict[Path, Node], parts: list[tuple[Spec, tuple[Shard, ...]]], ranks: int
    ) -> Self:
        """Lay each rank's shards end to end."""
        sizes, placed = [0] * ranks, []
        for spec, shards in parts:
            placed.append(Part(spec, shards, [sizes[shard.rank] for shard in shards]))
            for shard in shards:
                sizes[shard.rank] += math.prod(shard.shape) * spec.itemsize
        return cls(nodes, placed, sizes)

    @functools.cached_property
    def value_count(self) -> int:
        return sum(isinstance(node, Value) for node in self.nodes.values())

    def checked_values(self, values: Any) -> list[Any]:
        """Check a version's plain values, which came from a peer."""
        if len(values) != self.value_count or not set(map(type, values)) <= set(PLAIN_TYPES):
            raise ValueError("the plain values do not fit the tree")
        return list(values)

    def to_json(self) -> dict[str, Any]:
        """For a packed manifest. Tensors of one shape and sharding are described once."""
        specs: dict[object, tuple[int, Spec]] = {}
        shardings: dict[tuple[Shard, ...], int] = {}

        def number_of(spec: Spec) -> int:
            key = spec if isinstance(spec.dtype, str) else repr(spec)
            return specs.setdefault(key, (len(specs), spec))[0]

        def encoded(node: Node) -> list[Any]:
            if not isinstance(node, Leaf):
                return ["value"] if isinstance(node, Value) else list(node)
            view = [] if node.strides is None else [number_of(node.spec), node.offset, node.strides]
            return ["tensor", node.part, *view]

        nodes = [[path, *encoded(node)] for path, node in self.nodes.items()]
        parts = [
            [number_of(part.spec), shardings.setdefault(part.shards, len(shardings))]
            for part in self.parts
        ]
        return {
            "ranks": len(self.sizes),
            "specs": [spec.to_json() for _, spec in specs.values()],
            "shardings": list(shardings),
            "parts": parts,
            "nodes": nodes,
        }

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        ranks = 1 + _below(_MAX_RANKS, fields["ranks"] - 1)
        specs = [Spec.from_json(spec) for spec in fields["specs"]]
        shardings = [_sharding_from_json(shards, ranks) for shards in fields["shardings"]]
        pairs = [(_below(len(specs), a), _below(len(shardings), b)) for a, b in fields["parts"]]
        for spec, sharding in set(pairs):
            for shard in shardings[sharding]:
                if not lies_within(shard.start, shard.shape, specs[spec].shape):
                    raise ValueError("a shard lies outside its tensor")
        parts = [(specs[spec], shardings[sharding]) for spec, sharding in pairs]
        manifest = cls.packed(_nodes_from_json(fields["nodes"], specs, parts), parts, ranks)
        if sum(manifest.sizes) >> 61:
            raise ValueError("the tensors are too large")
        return manifest


def whole(spec: Spec, rank: int = 0) -> tuple[Shard, ...]:
    """The shards of a tensor that one rank has all of."""
    return (Shard(rank, (0,) * len(spec.shape), spec.shape),) if spec.nbytes else ()


@functools.lru_cache(maxsize=256)
def find_overlap(shards: tuple[Shard, ...]) -> tuple[Shard, Shard] | None:
    if len(shards) < 2:
        return None
    starts = np.array([shard.start for shard in shards], np.int64)
    ends = starts + np.array([shard.shape for shard in shards], np.int64)
    for index in range(1, len(shards)):
        meets = ((starts[:index] < ends[index]) & (starts[index] < ends[:index])).all(axis=1)
        if meets.any():
            return shards[int(meets.argmax())], shards[index]
    return None


def _below(limit: int, number: Any) -> int:
    if type(number) is not int or not 0 <= number < limit:
        raise ValueError("a count or an index is impossible")
    return number


def _sharding_from_json(fields: Any, ranks: int) -> tuple[Shard, ...]:
    def index(numbers: Any) -> Index:
        return tuple(_below(1 << 62, number) for number in numbers)

    shards = tuple(
        Shard(_below(ranks, rank), index(start), index(shape)) for rank, start, shape in fields
    )
    if len({shard.rank for shard in shards}) < len(shards):
        raise ValueError("a rank has two shards of one tensor")
    if any(0 in shard.shape for shard in shards) or find_overlap(shards):
        raise ValueError("a shard is empty, or overlaps another")
    return shards


def _nodes_from_json(
    fields: Any, specs: list[Spec], parts: list[tuple[Spec, tuple[Shard, ...]]]
) -> dict[Path, Node]:
    nodes: dict[Path, Node] = {}
    lengths: dict[Path, int] = {}
    values = 0
    for keys, kind, *details in fields:
        path = tuple(keys)
        if path in nodes or len(path) > MAX_DEPTH:
            raise ValueError("an entry comes twice, or the tree is too deep")
        if path:
            parent = nodes[path[:-1]]
            length = lengths[path[:-1]] = lengths.get(path[:-1], 0) + 1
            if not isinstance(parent, Branch) or not isinstance(path[-1], str | int):
                raise ValueError("an entry has an impossible parent or key")
            if parent.kind in ("list", "tuple") and path[-1] != length - 1:
                raise ValueError("a list is out of order")
        if kind == "tensor":
            nodes[path] = _leaf_from_json(details, specs, parts)
        elif kind == "value":
            nodes[path] = Value(values)
            values += 1
        elif kind in ("dict", "ordered", "list", "tuple"):
            (metadata,) = details
            if metadata is not None and not (
                kind == "ordered" and type(json.loads(metadata)) is dict
            ):
                raise ValueError("a state dict's metadata is no dict")
            nodes[path] = Branch(kind, metadata)
        else:
            raise ValueError("an entry has an impossible kind")
    if not nodes:
        raise ValueError("the tree has no root")
    return nodes


def _leaf_from_json(
    fields: Any, specs: list[Spec], parts: list[tuple[Spec, tuple[Shard, ...]]]
) -> Leaf:
    part = _below(len(parts), fields[0])
    host, shards = parts[part]
    if len(fields) == 1:
        return Leaf(host, part)
    spec, offset, strides = specs[_below(len(specs), fields[1])], fields[2], tuple(fields[3])
    numbers = offset, *strides
    if not all(type(number) is int and abs(number) < 1 << 62 for number in numbers):
        raise ValueError("a view's offset or stride is impossible")
    if spec.nbytes == 0 or (spec.torch and any(n < 0 or n % spec.itemsize for n in numbers)):
        raise ValueError("a view is empty, or has steps that torch cannot take")
    low, high = View(spec, offset, strides, None).reach()
    if low < 0 or high > host.nbytes or [shard.shape for shard in shards] != [host.shape]:
        raise ValueError("a view lies outside its part")
    return Leaf(spec, part, offset, strides)
