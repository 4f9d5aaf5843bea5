"""Where the bytes of a fetch go, and the tree that comes out."""

import itertools
from collections.abc import Iterable, Mapping, MutableMapping
from dataclasses import replace
from typing import Any

import numpy as np

from tensorferry._buffers import View, copy, is_buffer, on_stream, view_of
from tensorferry._buffers.arrays import array_over, new_array
from tensorferry._engine.manifest import Branch, Leaf, Manifest, Node, Path, dotted, walk
from tensorferry._errors import InvalidArgumentError


class FetchPlan:
    """Making one checks ``names`` and ``into`` against the manifest, and changes nothing."""

    def __init__(
        self, manifest: Manifest, names: Iterable[str] | None, into: Any, stream: object = None
    ) -> None:
        self._manifest = manifest
        self._stream = stream
        self._into = into
        self._wanted = _select(manifest.root, names)
        self._arrays: dict[int, Any] = {}  # New ones, by part.
        self._targets: dict[int, View] = {}  # What each part is read into.
        self._copies: list[tuple[View, Leaf]] = []  # Tensors tied there and apart in `into`.
        if into is None:
            for leaf in self._leaves().values():
                self._allocate(leaf.part)
        else:
            self._aim_at_into(everything=names is None)

    def blocks(self) -> tuple[list[View], list[int], list[int], list[int]]:
        """The arguments of the ``read_blocks`` that moves it all."""
        starts = [0, *itertools.accumulate(part.nbytes for part in self._manifest.parts)]
        parts = sorted(self._targets)
        lengths = [self._manifest.parts[part].nbytes for part in parts]
        local = [0, *itertools.accumulate(lengths)][:-1]
        return [self._targets[p] for p in parts], local, [starts[p] for p in parts], lengths

    def finish(self) -> Any:
        if self._into is None:
            return self._build(self._manifest.root, ())
        for target, leaf in self._copies:
            source = self._targets[leaf.part]
            if leaf.strides is not None:
                source = replace(
                    source,
                    spec=leaf.spec,
                    address=source.address + leaf.offset,
                    strides=leaf.strides,
                )
            copy(target, source)
        for path, node in self._wanted.items():
            if path and not isinstance(node, Leaf | Branch):
                parent = _find(self._into, path[:-1])
                if isinstance(parent, MutableMapping | list):
                    parent[path[-1]] = node  # type: ignore[index]
        return self._into

    def _leaves(self) -> dict[Path, Leaf]:
        return {path: node for path, node in self._wanted.items() if isinstance(node, Leaf)}

    def _allocate(self, part: int, device: str | None = None) -> None:
        if part not in self._targets:
            spec = self._manifest.parts[part]
            self._arrays[part] = new_array(replace(spec, device=device) if device else spec)
            self._targets[part] = view_of(self._arrays[part])

    def _build(self, node: Node, path: Path) -> Any:
        if isinstance(node, Leaf):
            array = self._arrays[node.part]
            return array if node.whole else array_over(node.spec, array, node.offset, node.strides)
        if not isinstance(node, Branch):
            return node
        values = {}
        for key, child in node.children.items():
            below = (*path, key)
            if any(found in self._wanted for found, _ in walk(child, below)):
                values[key] = self._build(child, below)
        return node.build(values)

    def _aim_at_into(self, everything: bool) -> None:
        leaves = self._leaves()
        targets = {
            path: on_stream(_target_for(self._into, path, leaf), self._stream)
            for path, leaf in leaves.items()
        }
        for path, node in self._wanted.items():
            if not isinstance(node, Leaf | Branch):
                _check_plain(self._into, path, node)
        if everything:
            _refuse_extra_tensors(self._into, self._manifest.root, ())

        viewed = {leaf.part for leaf in leaves.values() if not leaf.whole}
        for path, leaf in leaves.items():
            # Views are cut from their part by its own strides.
            if leaf.whole and (targets[path].contiguous or leaf.part not in viewed):
                self._targets.setdefault(leaf.part, targets[path])
        for path, leaf in leaves.items():
            self._allocate(leaf.part, targets[path].device)
            if leaf.spec.nbytes and not _already_is(targets[path], self._targets[leaf.part], leaf):
                if targets[path].raw or self._targets[leaf.part].raw:
                    raise InvalidArgumentError(
                        f"{dotted(path)!r} is tied, so it cannot be a Buffer"
                    )
                self._copies.append((targets[path], leaf))
        _refuse_ties_of_its_own(targets, leaves)


def _refuse_ties_of_its_own(targets: dict[Path, View], leaves: dict[Path, Leaf]) -> None:
    """Memory that two tensors share in ``into`` must get the same values from both."""
    nearby: list[Path] = []
    for path in sorted(targets, key=lambda path: targets[path].reach()):
        target, leaf = targets[path], leaves[path]
        if leaf.spec.nbytes == 0:
            continue
        nearby = [other for other in nearby if targets[other].reach()[1] > target.reach()[0]]
        for other in nearby:
            agree = _placement(target, leaf) == _placement(targets[other], leaves[other])
            if not agree and target.overlaps(targets[other]):
                raise InvalidArgumentError(
                    f"{dotted(other)!r} and {dotted(path)!r} overlap in `into`, "
                    "and not in that way in the share"
                )
        nearby.append(path)


def _placement(target: View, leaf: Leaf) -> object:
    """Equal for two targets only if they put each byte of a part at the same address."""
    as_in_part = target.contiguous if leaf.strides is None else _same_steps(target, leaf.strides)
    if as_in_part:
        return leaf.part, target.address - leaf.offset
    return leaf, target.address, target.strides


def _select(root: Node, names: Iterable[str] | None) -> dict[Path, Node]:
    everything = dict(walk(root))
    if names is None:
        return everything
    asked = {names} if isinstance(names, str) else set(names)
    wanted, found = {}, set()
    for path, node in everything.items():
        matches = asked.intersection(itertools.accumulate(dotted(path).split("."), "{}.{}".format))
        if matches:
            wanted[path] = node
            found |= matches
    if missing := asked - found:
        raise InvalidArgumentError(f"the share has nothing named {sorted(map(str, missing))}")
    return wanted


def _find(tree: Any, path: Path) -> Any:
    for key in path:
        in_list = isinstance(tree, list | tuple) and key in range(len(tree))
        if not (in_list or (isinstance(tree, Mapping) and key in tree)):
            raise InvalidArgumentError(
                f"`into` has no {dotted(path)!r}: pass names= to fetch only a part of the share"
            )
        tree = tree[key]
    return tree


def _target_for(into: Any, path: Path, leaf: Leaf) -> View:
    found = _find(into, path)
    if not is_buffer(found):
        raise InvalidArgumentError(
            f"{dotted(path)!r} is {leaf.spec} in the share and {type(found).__name__} in `into`"
        )
    target = view_of(found)
    fits = (
        target.spec.nbytes == leaf.spec.nbytes
        if target.raw
        else target.spec.holds_the_same_as(leaf.spec)
    )
    if not fits:
        raise InvalidArgumentError(
            f"{dotted(path)!r} is {leaf.spec} in the share and {target.spec} in `into`"
        )
    if target.readonly:
        raise InvalidArgumentError(f"{dotted(path)!r} is read-only in `into`")
    return target


def _check_plain(into: Any, path: Path, value: object) -> None:
    parent = _find(into, path[:-1])
    if isinstance(parent, MutableMapping):
        return
    found = _find(into, path)
    if not isinstance(parent, list) and not _same(found, value):
        raise InvalidArgumentError(f"{dotted(path)!r} differs, and cannot be replaced in `into`")


def _same(found: object, value: object) -> bool:
    if is_buffer(found) and not isinstance(found, np.generic):
        return False
    return found == value or (found != found and value != value)  # NaN equals nothing.


def _refuse_extra_tensors(into: Any, node: Node, path: Path) -> None:
    """A tensor that no fetch would fill would silently keep its old values."""
    if not isinstance(node, Branch):
        return
    if not isinstance(into, Mapping | list | tuple):
        raise InvalidArgumentError(
            f"{dotted(path)!r} is a container in the share, but not in `into`"
        )
    for key in into if isinstance(into, Mapping) else range(len(into)):
        if key not in node.children:
            raise InvalidArgumentError(
                f"the share has no {dotted((*path, key))!r}: pass names= to fill part of `into`"
            )
        _refuse_extra_tensors(into[key], node.children[key], (*path, key))


def _already_is(target: View, part: View, leaf: Leaf) -> bool:
    """Whether reading the part fills the target too."""
    strides = part.strides if leaf.strides is None else leaf.strides
    return target.address == part.address + leaf.offset and _same_steps(target, strides)


def _same_steps(target: View, strides: tuple[int, ...]) -> bool:
    return all(
        size == 1 or ours == theirs
        for size, ours, theirs in zip(target.shape, target.strides, strides, strict=False)
    )
