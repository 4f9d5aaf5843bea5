"""Making the manifest of one process's tree, and one manifest of those of a group's ranks."""

import bisect
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from tensorferry._buffers import Spec, View
from tensorferry._errors import InvalidArgumentError
from tensorferry._plan.casts import cast_to
from tensorferry._plan.manifest import Leaf, Manifest, Node, Shard, Value, find_overlap, whole
from tensorferry._plan.paths import Path, dotted
from tensorferry._plan.skeleton import Array
from tensorferry._plan.slices import Index, lies_within
from tensorferry._plan.trees import Layout


class Description(NamedTuple):
    manifest: Manifest
    arrays: list[int]  # For each part, the position of the array that has its bytes.


def describe(layout: Layout, floats: Spec | None = None) -> Description:
    """Find the fewest tensors to move, and say how each entry lies in one of them."""
    views = layout.views
    boxes = {
        node.position: box
        for path, node in layout.nodes.items()
        if isinstance(node, Array) and (box := _box_of(path, node, views[node.position]))
    }
    hosts = _hosts(views, boxes, floats)
    nodes: dict[Path, Node] = {}
    parts: list[tuple[Spec, tuple[Shard, ...]]] = []
    arrays: list[int] = []
    numbers: dict[object, int] = {}
    for path, node in layout.nodes.items():
        if not isinstance(node, Array):
            nodes[path] = node
            continue
        position = hosts[node.position]
        view, host, box = views[node.position], views[position], boxes.get(position)
        identity = _identity(host)
        # Empty tensors have no memory in common, whatever their addresses.
        part = numbers.setdefault((identity, box) if host.spec.nbytes else position, len(parts))
        if part == len(parts):
            spec = replace(host.spec, shape=box[1]) if box else host.spec
            spec = spec if _counts_steps(path, view, host) else cast_to(spec, floats)
            shards = (
                whole(host.spec)
                if box is None or not host.spec.nbytes
                else (Shard(0, box[0], host.shape),)
            )
            parts.append((spec, shards))
            arrays.append(position)
        if view is host or _identity(view) == identity:
            nodes[path] = Leaf(parts[part][0], part)
        else:
            spec = cast_to(view.spec, floats)
            steps = view.address - host.address, *view.strides
            offset, *strides = (step * spec.itemsize // view.itemsize for step in steps)
            nodes[path] = Leaf(spec, part, offset, tuple(strides))
    return Description(Manifest.packed(nodes, parts, 1), arrays)


def _counts_steps(path: Path, view: View, host: View) -> bool:
    """torch's optimizers count their steps in floats, which a cast would round."""
    return path[-3::2] == ("state", "step") and view.shape == host.shape == ()


def _box_of(path: Path, node: Array, view: View) -> tuple[Index, Index] | None:
    """Its start and its tensor's shape. None if it is all of its tensor."""
    if node.start is None:
        return None
    if node.shape is None:
        raise InvalidArgumentError(f"{dotted(path)!r} is a Slice that lacks its tensor's shape")
    if view.spec.nbytes and not lies_within(node.start, view.shape, node.shape):
        raise InvalidArgumentError(
            f"{dotted(path)!r} is a box of {list(view.shape)} at {list(node.start)}, which does "
            f"not lie in a tensor of the shape {list(node.shape)}"
        )
    return None if view.shape == node.shape else (node.start, node.shape)


def _identity(view: View) -> object:
    strides = None if view.contiguous else view.strides
    return view.address, view.shape, strides, str(view.spec.dtype), view.spec.torch, view.raw


def _hosts(
    views: list[View], boxes: dict[int, tuple[Index, Index]], floats: Spec | None
) -> list[int]:
    """For each array, the outermost contiguous one that it can be cut from, or else itself."""
    candidates = [
        (view.address, -view.spec.nbytes, position)
        for position, view in enumerate(views)
        if view.spec.nbytes and view.contiguous and not view.raw and position not in boxes
    ]
    starts: list[int] = []
    outermost: list[int] = []
    end = 0
    for address, minus_nbytes, position in sorted(candidates):
        if address - minus_nbytes > end:
            starts.append(address)
            outermost.append(position)
            end = address - minus_nbytes
    hosts = list(range(len(views)))
    for position in set(hosts).difference(outermost, boxes) if outermost else ():
        view = views[position]
        host = outermost[bisect.bisect_right(starts, view.reach()[0]) - 1]
        if _can_be_cut(view, views[host], floats):
            hosts[position] = host
    return hosts


def _can_be_cut(view: View, host: View, floats: Spec | None) -> bool:
    low, high = view.reach()
    if view.raw or not host.address <= low < high <= host.address + host.spec.nbytes:
        return False
    steps: tuple[int, ...] = (view.address - host.address,)
    if any(cast_to(each.spec, floats) is not each.spec for each in (view, host)):
        if view.spec.dtype != host.spec.dtype:
            return False
        steps += view.strides
    return not any(step % view.itemsize for step in steps)


class Merged(NamedTuple):
    manifest: Manifest
    stored: list[list[int]]  # For each rank, which of its own parts make up its bytes.
    values: list[tuple[int, int]]  # For each plain value, a rank and a position in its values.


def merge(manifests: list[Manifest]) -> Merged:
    """The union of the ranks' trees. One rank stores each shard that several have."""
    if len(manifests) == 1:
        (only,) = manifests
        positions = [(0, position) for position in range(only.value_count)]
        return Merged(only, [list(range(len(only.parts)))], positions)
    holders: dict[Path, list[tuple[int, Node]]] = defaultdict(list)
    for rank, manifest in enumerate(manifests):
        for path, node in manifest.nodes.items():
            holders[path].append((rank, node))
    nodes: dict[Path, Node] = {}
    parts: list[tuple[Spec, tuple[Shard, ...]]] = []
    stored: list[list[int]] = [[] for _ in manifests]
    values: list[tuple[int, int]] = []
    numbers: dict[object, int] = {}
    for path, held in holders.items():
        _require_alike(path, held)
        rank, first = held[0]
        if not isinstance(first, Leaf):
            nodes[path] = Value(len(values)) if isinstance(first, Value) else first
            values += [(rank, first.position)] if isinstance(first, Value) else []
            continue
        boxes = _boxes(held, manifests)
        if list(boxes) == [((0,) * len(first.spec.shape), first.spec.shape)]:
            # The lowest rank's copy counts, as in DDP, since replicas of a buffer may differ.
            rank, first = next(iter(boxes.values()))[0]
            spec = manifests[rank].parts[first.part].spec
            shards, owners = whole(spec, rank), [(rank, first)]
            key: object = rank, first.part
        else:
            owners = [copies[len(parts) % len(copies)] for copies in boxes.values()]
            spec, first = first.spec, Leaf(first.spec, 0)
            shards = tuple(
                Shard(owner, *box) for (owner, _), box in zip(owners, boxes, strict=True)
            )
            _require_disjoint(path, shards)
            # Two names are tied only if they are tied on every rank.
            key = tuple((owner, leaf.part) for each in boxes.values() for owner, leaf in each) or (
                path,
            )
        part = numbers.setdefault(key, len(parts))
        if part == len(parts):
            parts.append((spec, shards))
            for owner, leaf in owners:
                stored[owner].append(leaf.part)
        nodes[path] = first._replace(part=part)
    return Merged(Manifest.packed(nodes, parts, len(manifests)), stored, values)


def _boxes(
    held: list[tuple[int, Node]], manifests: list[Manifest]
) -> dict[tuple[Index, Index], list[tuple[int, Leaf]]]:
    """Which ranks have each box of a tensor."""
    boxes: dict[tuple[Index, Index], list[tuple[int, Leaf]]] = defaultdict(list)
    for rank, leaf in held:
        assert isinstance(leaf, Leaf)
        shards = (
            manifests[rank].parts[leaf.part].shards if leaf.strides is None else whole(leaf.spec)
        )
        for shard in shards:
            boxes[shard.start, shard.shape].append((rank, leaf))
    return boxes


def _require_alike(path: Path, held: list[tuple[int, Node]]) -> None:
    def kind_of(node: Node) -> str:
        if isinstance(node, Leaf):
            return str(node.spec)
        if isinstance(node, Value):
            return "a plain value"
        return "a list" if node.kind in ("list", "tuple") else "a dict"

    (first_rank, first), *others = held
    for rank, node in others:
        if node != first and kind_of(node) != kind_of(first):
            raise InvalidArgumentError(
                f"{dotted(path)!r} is {kind_of(first)} on rank {first_rank} "
                f"and {kind_of(node)} on rank {rank}"
            )


def _require_disjoint(path: Path, shards: tuple[Shard, ...]) -> None:
    if pair := find_overlap(shards):
        one, other = (
            f"{list(each.shape)} at {list(each.start)} on rank {each.rank}" for each in pair
        )
        raise InvalidArgumentError(
            f"two boxes of {dotted(path)!r} overlap without being equal: {one}, and {other}"
        )
