"""A tree of tensors as plain data: its structure, and which memory has to move for each leaf."""

import bisect
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np

from tensorferry._buffers import Spec, View, is_buffer, view_of
from tensorferry._errors import InvalidArgumentError

Path: TypeAlias = tuple[str | int, ...]

_MAX_DEPTH = 100
_PLAIN = (type(None), bool, int, float, str)


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


@dataclass(frozen=True, slots=True)
class Leaf:
    """A tensor of the tree: all of one part of the region, or a view into that part."""

    spec: Spec
    part: int
    offset: int = 0
    strides: tuple[int, ...] | None = None  # None for the whole part.

    @property
    def whole(self) -> bool:
        return self.strides is None


@dataclass(frozen=True, slots=True)
class Branch:
    kind: str  # "dict", "ordered", "list" or "tuple"
    children: dict[str | int, "Node"]

    def build(self, values: dict[str | int, Any]) -> Any:
        if self.kind in ("dict", "ordered"):
            return values if self.kind == "dict" else OrderedDict(values)
        # Entries that were not asked for keep their place.
        items = [values.get(index) for index in range(len(self.children))]
        return items if self.kind == "list" else tuple(items)


Node: TypeAlias = Branch | Leaf | bool | int | float | str | None


def walk(node: Node, path: Path = ()) -> Iterator[tuple[Path, Node]]:
    """Every node that has no children, with its path."""
    if isinstance(node, Branch) and node.children:
        for key, child in node.children.items():
            yield from walk(child, (*path, key))
    else:
        yield path, node


@dataclass(frozen=True, slots=True)
class Manifest:
    root: Node
    parts: list[Spec]  # They lie end to end in the region.

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        parts = [Spec.from_json(spec) for spec in fields["parts"]]
        leaves = [_leaf_from_json(leaf, parts) for leaf in fields["leaves"]]
        return cls(_node_from_json(fields["tree"], leaves), parts)


def describe(tree: object) -> tuple[dict[str, Any], list[View]]:
    """Return the manifest as JSON, and the memory to register for it."""
    views: list[View] = []
    structure = _structure_of(tree, (), views)
    parts, leaves = _tie(views)
    fields = {"tree": structure, "leaves": leaves, "parts": [part.spec.to_json() for part in parts]}
    return fields, parts


def _structure_of(node: Any, path: Path, views: list[View]) -> Any:
    if len(path) > _MAX_DEPTH:
        raise InvalidArgumentError(f"the tree is over {_MAX_DEPTH} levels deep, or contains itself")
    if isinstance(node, Mapping):
        kind, items = "ordered" if isinstance(node, OrderedDict) else "dict", node.items()
    elif isinstance(node, list | tuple):
        kind, items = "list" if isinstance(node, list) else "tuple", dict(enumerate(node)).items()
    elif isinstance(node, _PLAIN) and not isinstance(node, np.generic):
        return node
    elif is_buffer(node):
        try:
            views.append(view_of(node))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{dotted(path)!r} cannot be moved: {error}") from None
        return {"leaf": len(views) - 1}
    else:
        raise TypeError(
            f"{dotted(path)!r} is a {type(node).__name__}, not a tensor or a plain value"
        )
    for key, _ in items:
        if not isinstance(key, str | int):
            raise TypeError(
                f"a key under {dotted(path)!r} is a {type(key).__name__}, not str or int"
            )
    return {kind: [[key, _structure_of(child, (*path, key), views)] for key, child in items]}


def _tie(views: list[View]) -> tuple[list[View], list[Any]]:
    """Find the fewest tensors to move, and say how each view lies in one of them."""
    hosts = _outermost_contiguous(views)
    starts = [host.address for host in hosts]
    parts: list[View] = []
    numbers: dict[object, int] = {}
    leaves = []
    for view in views:
        low, high = view.reach()
        host = hosts[bisect.bisect_right(starts, low) - 1] if hosts else view
        inside = low < high and host.address <= low and high <= host.address + host.spec.nbytes
        if not inside or view.raw or (view.address - host.address) % max(view.itemsize, 1):
            host = view
        # Empty tensors have no memory in common, whatever their addresses.
        identity = _identity(host) if low < high else id(host)
        if identity not in numbers:
            numbers[identity] = len(parts)
            parts.append(host)
        leaf = [view.spec.to_json(), numbers[identity]]
        if _identity(view) != _identity(host):
            leaf += [view.address - host.address, view.strides]
        leaves.append(leaf)
    return parts, leaves


def _identity(view: View) -> object:
    strides = None if view.contiguous else view.strides
    return view.address, view.shape, strides, str(view.spec.dtype), view.spec.torch, view.raw


def _outermost_contiguous(views: list[View]) -> list[View]:
    """Return the contiguous views that no other contiguous view contains, sorted by address."""
    candidates = [view for view in views if view.contiguous and view.spec.nbytes and not view.raw]
    hosts: list[View] = []
    for view in sorted(candidates, key=lambda view: (view.address, -view.spec.nbytes)):
        if not hosts or view.reach()[1] > hosts[-1].reach()[1]:
            hosts.append(view)
    return hosts


def _leaf_from_json(fields: Any, parts: list[Spec]) -> Leaf:
    spec, part, place = Spec.from_json(fields[0]), _index_into(parts, fields[1]), fields[2:]
    if not place:
        if spec != parts[part]:
            raise ValueError("a tensor differs from its part")
        return Leaf(spec, part)
    offset, strides = place[0], tuple(place[1])
    numbers = offset, *strides
    if not all(type(number) is int and abs(number) < 1 << 62 for number in numbers):
        raise ValueError("a view's offset or stride is impossible")
    if spec.nbytes == 0 or (spec.torch and any(n < 0 or n % spec.itemsize for n in numbers)):
        raise ValueError("a view is empty, or has steps that torch cannot take")
    low, high = View(spec, offset, strides, None).reach()
    if low < 0 or high > parts[part].nbytes:
        raise ValueError("a view lies outside its part")
    return Leaf(spec, part, offset, strides)


def _index_into(items: list[Any], index: Any) -> int:
    if type(index) is not int or not 0 <= index < len(items):
        raise ValueError("it names a tensor or a part that does not exist")
    return index


def _node_from_json(node: Any, leaves: list[Leaf], depth: int = 0) -> Node:
    if isinstance(node, _PLAIN):
        return node
    ((kind, contents),) = node.items()
    if kind == "leaf":
        return leaves[_index_into(leaves, contents)]
    if depth > _MAX_DEPTH:
        raise ValueError("the tree is too deep")
    children = {key: _node_from_json(child, leaves, depth + 1) for key, child in contents}
    in_order = kind in ("list", "tuple") and list(children) == list(range(len(children)))
    keys_fit = all(isinstance(key, str | int) for key in children)
    if not (keys_fit and (in_order or kind in ("dict", "ordered"))):
        raise ValueError("a container has an impossible kind or key")
    return Branch(kind, children)
