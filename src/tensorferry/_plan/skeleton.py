"""Walking a caller's tree once, and telling later at C speed whether it has changed."""

import json
import operator
import sys
from collections import OrderedDict
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from tensorferry._buffers import is_buffer
from tensorferry._errors import InvalidArgumentError
from tensorferry._plan import modules
from tensorferry._plan.manifest import PLAIN_TYPES, Branch, Value
from tensorferry._plan.paths import MAX_DEPTH, Path, Selection, dotted
from tensorferry._plan.slices import Index, Slice, is_dtensor, local_part


class Array(NamedTuple):
    """One of the tree's arrays. Only a box of a larger tensor has ``start``."""

    position: int
    start: Index | None = None
    shape: Index | None = None


class _Slots:
    """Items or attributes, and the objects that they were."""

    def __init__(self, get: Any) -> None:
        self._get = get
        self._owners: list[Any] = []
        self._keys: list[Any] = []
        self.seen: list[Any] = []

    def add(self, owner: object, key: object, seen: object) -> None:
        self._owners.append(owner)
        self._keys.append(key)
        self.seen.append(seen)

    def now(self) -> "map[Any]":
        return map(self._get, self._owners, self._keys)

    def unchanged(self) -> bool:
        return all(map(operator.is_, self.now(), self.seen))


class Skeleton:
    """The entries of a tree that a selection reaches. ``fills`` says that it is a destination."""

    def __init__(self, root: object, selection: Selection, fills: bool) -> None:
        self.root = root
        self.nodes: dict[Path, Branch | Value | Array] = {}
        self.arrays: list[Any] = []
        self.containers: dict[Path, Any] = {}
        # The torch tensors that did not come by way of a module, but may be of one.
        self.loose: dict[Path, Any] = {}
        self._selection = selection
        self._fills = fills
        self._torch: Any = sys.modules.get("torch")
        self._array_types = {np.ndarray, *modules.tensor_types()}
        self._computed = False  # Code of the caller's made some entries, and has to run again.
        self._items, self._attributes = _Slots(operator.getitem), _Slots(getattr)
        self._values = _Slots(operator.getitem)
        self._sized: list[Any] = []
        self._visit([root], 0, root, ())
        self._lengths = list(map(len, self._sized))
        self._value_types = {*PLAIN_TYPES, *map(type, self._values.seen)}

    def values(self) -> list[Any]:
        return list(self._values.now())

    def is_current(self) -> bool:
        """Whether the tree still has the same objects, apart from its plain values."""
        try:
            return (
                not self._computed
                and list(map(len, self._sized)) == self._lengths
                and self._items.unchanged()
                and self._attributes.unchanged()
                and set(map(type, self._values.now())) <= self._value_types
            )
        except (LookupError, AttributeError):
            return False

    def _visit(self, parent: Any, key: str | int, node: Any, path: Path) -> None:
        if type(node) in self._array_types:
            self._add_array(node, path)
        elif self._fills if isinstance(node, np.generic) else isinstance(node, PLAIN_TYPES):
            self.nodes[path] = Value(len(self._values.seen))
            return self._values.add(parent, key, node)
        elif isinstance(node, Mapping | list | tuple):
            self._visit_container(node, path)
        elif isinstance(node, Slice):
            self._add_array(node.array, path, node.start, node.shape)
        elif is_dtensor(node):
            self._add_dtensor(node, path)
        elif modules.is_module(node):
            self._visit_module(node, path)
        elif self._torch and isinstance(node, self._torch.optim.Optimizer):
            if self._fills:
                raise TypeError("an optimizer cannot be filled: fetch its state and load that")
            self._computed = True
            self._visit_state(node.state_dict(), path)
        elif is_buffer(node):
            self._add_array(node, path)
        else:
            name = repr(dotted(path)) if path else "`into`" if self._fills else "the tree"
            raise TypeError(f"{name} is a {type(node).__name__}, not a tensor or a plain value")
        self._items.add(parent, key, node)

    def _add_array(
        self, array: object, path: Path, start: Index | None = None, shape: Index | None = None
    ) -> None:
        self.nodes[path] = Array(len(self.arrays), start, shape)
        self.arrays.append(array)
        if self._torch and isinstance(array, self._torch.Tensor):
            self.loose[path] = array

    def _add_dtensor(self, tensor: Any, path: Path) -> None:
        try:
            local = local_part(tensor)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{dotted(path)!r} cannot be moved: {error}") from None
        self._add_array(local.array, path, local.start, local.shape)
        self.loose[path] = tensor
        for name in ("_local_tensor", "_spec"):
            self._attributes.add(tensor, name, getattr(tensor, name))

    def _visit_container(self, container: Any, path: Path) -> None:
        if len(path) >= MAX_DEPTH:
            raise InvalidArgumentError(
                f"the tree is over {MAX_DEPTH} levels deep, or contains itself"
            )
        self.containers[path] = container
        self._sized.append(container)
        self.nodes[path] = _branch_for(container)
        everything = self._selection.picks(path)
        for key, child in (
            container.items() if isinstance(container, Mapping) else enumerate(container)
        ):
            below = (*path, key)
            if not (everything or self._selection.reaches(below)):
                continue
            if not isinstance(key, str | int):
                raise TypeError(
                    f"a key under {dotted(path)!r} is a {type(key).__name__}, not str or int"
                )
            self._visit(container, key, child, below)

    def _visit_state(self, state: Any, path: Path) -> None:
        loose, self.loose = self.loose, {}
        self._visit_container(state, path)
        self.loose = loose

    def _visit_module(self, module: Any, path: Path) -> None:
        module = modules.unwrapped(module)
        state = modules.state_of(module)
        self._visit_state(state, path)
        self.containers[path] = MappingProxyType(state)
        if modules.computes_state(module):
            self._computed = True
            if self._fills:
                picked = {key: each for key, each in state.items() if (*path, key) in self.nodes}
                modules.require_own_memory(module, picked)
            return
        for prefix, each in module.named_modules(remove_duplicate=False):
            place = (*path, modules.plain_name(prefix)) if prefix else path
            if self._selection.reaches(place):
                self._watch_module(each, place)

    def _watch_module(self, module: Any, path: Path) -> None:
        self._sized += [getattr(module, name) for name in modules.STATE_SETTINGS]
        for name in modules.TABLES:
            table = getattr(module, name)
            self._sized.append(table)
            self._attributes.add(module, name, table)
            for key, child in table.items():
                if not modules.plain_name(key) or self._selection.reaches((*path, key)):
                    self._items.add(table, key, child)


def _branch_for(container: object) -> Branch:
    if not isinstance(container, Mapping):
        return Branch("list" if isinstance(container, list) else "tuple")
    if not isinstance(container, OrderedDict):
        return Branch("dict")
    metadata = getattr(container, "_metadata", None)
    return Branch(
        "ordered", json.dumps(metadata, default=str) if isinstance(metadata, dict) else None
    )
