"""Making a tree like the source's, where the caller gave no ``into``."""

import functools
import json
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

from tensorferry._buffers import Spec
from tensorferry._buffers.arrays import array_over, new_array
from tensorferry._buffers.device_array import dense_strides
from tensorferry._plan.manifest import Branch, Leaf, Manifest, Node, Value
from tensorferry._plan.paths import Path
from tensorferry._plan.plan import Plan, Target, moves_for


class NewTree:
    """Tied tensors get one array. A view gets its own if the tensor that it is of is not wanted."""

    def __init__(self, manifest: Manifest, wanted: Mapping[Path, Node], source: str) -> None:
        self._manifest = manifest
        self._wanted = wanted
        self._specs: list[Spec] = []
        self._places: dict[
            Path, tuple[int, bool]
        ] = {}  # An array, and whether to cut a view from it.
        leaves = {path: node for path, node in wanted.items() if isinstance(node, Leaf)}
        hosts = {leaf.part: leaf for leaf in leaves.values() if leaf.strides is None}
        positions: dict[object, int] = {}
        targets = []
        for path, leaf in leaves.items():
            host = hosts.get(leaf.part, leaf)
            key = leaf.part if host.strides is None else repr(leaf)
            position = positions.setdefault(key, len(positions))
            self._places[path] = position, leaf.strides is not None and host is not leaf
            if position == len(self._specs):
                shape, itemsize = host.spec.shape, host.spec.itemsize
                strides, start = dense_strides(shape, itemsize), (0,) * len(shape)
                targets.append(Target(path, host, position, start, shape, strides, itemsize))
                self._specs.append(host.spec)
        self.plan = Plan(moves_for(manifest, targets, source))

    def allocate(self) -> list[Any]:
        return list(map(new_array, self._specs))

    def entry(self, path: Path, arrays: list[Any]) -> Any:
        leaf, (position, is_view) = self._wanted[path], self._places[path]
        assert isinstance(leaf, Leaf)
        array = arrays[position]
        return array_over(leaf.spec, array, leaf.offset, leaf.strides) if is_view else array

    def build(self, arrays: list[Any], values: list[Any]) -> Any:
        children: dict[Path, dict[str | int, Any]] = {}
        built: Any = None
        for path, node, length in self._backwards:
            if isinstance(node, Branch):
                built = _container(node, children.pop(path, {}), length)
            elif path in self._wanted:
                built = (
                    values[node.position] if isinstance(node, Value) else self.entry(path, arrays)
                )
            if path:
                children.setdefault(path[:-1], {})[path[-1]] = built
        return built

    @functools.cached_property
    def _backwards(self) -> list[tuple[Path, Node, int]]:
        """The wanted entries and their branches, each after its children and with their number."""
        lengths = Counter(path[:-1] for path in self._manifest.nodes if path)
        needed = {path[:depth] for path in self._wanted for depth in range(len(path) + 1)}
        nodes = reversed(self._manifest.nodes.items())
        return [(path, node, lengths[path]) for path, node in nodes if not path or path in needed]


def _container(branch: Branch, backwards: dict[str | int, Any], length: int) -> Any:
    if branch.kind in ("list", "tuple"):
        # Entries that were not asked for keep their place.
        items = [backwards.get(index) for index in range(length)]
        return items if branch.kind == "list" else tuple(items)
    mapping: Any = (dict if branch.kind == "dict" else OrderedDict)(reversed(backwards.items()))
    if branch.metadata is not None:
        mapping._metadata = OrderedDict(json.loads(branch.metadata))
    return mapping
