"""The rules by which ``into`` is matched with a source, whatever that source is.

Every tensor of ``into`` is filled, or is tied to one that is. Every tensor of the source is taken,
or is tied to one that is. Memory that two entries of ``into`` share gets the same values from both.
"""

import math
import operator
from collections.abc import Mapping

from tensorferry._buffers import View
from tensorferry._buffers.device_array import dense_strides
from tensorferry._errors import InvalidArgumentError
from tensorferry._plan import casts
from tensorferry._plan.manifest import Branch, Leaf, Manifest, Node, Value
from tensorferry._plan.paths import Path, dotted
from tensorferry._plan.plan import Comparison, Plan, Target, moves_for
from tensorferry._plan.skeleton import Array
from tensorferry._plan.slices import lies_within
from tensorferry._plan.trees import Layout


class Match:
    """Errors call the source ``source``. ``cast`` is None where there is no such option."""

    def __init__(self, manifest: Manifest, into: Layout, source: str, cast: bool | None) -> None:
        self._manifest = manifest
        self._into = into
        self._source = source
        self._cast = cast

    def plan(self, wanted: Mapping[Path, Node], all_of_into: bool) -> Plan:
        places: dict[object, Target] = {}
        comparisons = []
        for target in self._targets(wanted):
            first = places.setdefault(self._place(target.position), target)
            if first is not target and _origin(first) != _origin(target):
                comparisons.append(self._comparison(first, target))
        if all_of_into:
            self._refuse_extras(places)
        targets = [target for target in places.values() if 0 not in target.shape]
        moves = moves_for(self._manifest, targets, self._source, self._overlap(targets))
        return Plan(moves, tuple(comparisons))

    def _targets(self, wanted: Mapping[Path, Node]) -> list[Target]:
        targets, absent = [], []
        for path, node in wanted.items():
            ours = self._into.nodes.get(path)
            if isinstance(node, Leaf) and isinstance(ours, Array):
                targets.append(self._target(path, node, ours))
            elif isinstance(node, Leaf) and ours is None:
                absent.append((path, node))
            elif isinstance(node, Leaf):
                kind = "a plain value" if isinstance(ours, Value) else "a container"
                raise self._misfit(path, node, kind)
            elif isinstance(node, Branch) and not isinstance(ours, Branch | None):
                raise InvalidArgumentError(
                    f"{dotted(path)!r} is a container in {self._source}, but not in `into`"
                )
        taken = {_tie(target.leaf) for target in targets} if absent else set()
        for path, leaf in absent:
            if _tie(leaf) not in taken:
                raise missing_in_into(path, self._source)
        return targets

    def _target(self, path: Path, leaf: Leaf, array: Array) -> Target:
        view, spec = self._into.views[array.position], leaf.spec
        start = (0,) * len(spec.shape) if array.start is None else array.start
        if view.raw and array.start is None and view.spec.nbytes == spec.nbytes:
            strides = dense_strides(spec.shape, spec.itemsize)
            return Target(path, leaf, array.position, start, spec.shape, strides, spec.itemsize)
        shape = view.shape if array.start is None else array.shape
        if shape is not None and shape != spec.shape:
            raise self._misfit(path, leaf, f"{view.spec.dtype}{list(shape)}")
        if view.spec.nbytes and not lies_within(start, view.shape, spec.shape):
            raise self._misfit(path, leaf, f"a box of {list(view.shape)} at {list(start)}")
        cast = casts.code_for(spec, view.spec)
        if cast is None or (cast and not self._cast):
            hint = ": pass cast=True to convert it" if cast and self._cast is False else ""
            hint = f": casts are among {casts.LISTED}" if self._cast else hint
            raise self._misfit(path, leaf, f"{view.spec.dtype}{list(shape or view.shape)}", hint)
        if not view.contiguous and _overlaps_itself(view):
            raise InvalidArgumentError(
                f"{dotted(path)!r} overlaps itself in `into`, as a broadcast array does"
            )
        return Target(
            path, leaf, array.position, start, view.shape, view.strides, view.itemsize, cast
        )

    def _misfit(self, path: Path, leaf: Leaf, ours: str, hint: str = "") -> Exception:
        return InvalidArgumentError(
            f"{dotted(path)!r} is {leaf.spec} in {self._source} and {ours} in `into`{hint}"
        )

    def _place(self, position: int) -> object:
        """Equal for two arrays of `into` that are tied."""
        view = self._into.views[position]
        if view.spec.nbytes == 0:
            return position
        return view.address, view.shape, view.strides, str(view.spec.dtype)

    def _comparison(self, first: Target, other: Target) -> Comparison:
        complaint = (
            f"{dotted(first.path)!r} and {dotted(other.path)!r} are tied in `into`, "
            f"but differ in {self._source}"
        )
        moves = moves_for(self._manifest, [first.alone(0), other.alone(1)], self._source)
        return Comparison(moves, math.prod(first.shape) * first.itemsize, complaint)

    def _refuse_extras(self, filled: Mapping[object, Target]) -> None:
        """An entry that nothing fills would silently keep its old values."""
        for path, node in self._into.nodes.items():
            if path in self._manifest.nodes or isinstance(node, Branch):
                continue
            if isinstance(node, Array) and self._place(node.position) in filled:
                continue
            # A rank's empty shard of a tied weight has no address by which to see the tie.
            if (
                isinstance(node, Array)
                and node.shape
                and not self._into.views[node.position].spec.nbytes
            ):
                continue
            raise InvalidArgumentError(
                f"{self._source} has no {dotted(path)!r}: pass names= to fill only a part of `into`"
            )

    def _overlap(self, targets: list[Target]) -> bool:
        """Whether any two share memory. Raises unless they do so as they do in the source."""
        views, found = self._into.views, False
        nearby: list[tuple[int, Target]] = []
        reaches = sorted(
            (*views[each.position].reach(), index) for index, each in enumerate(targets)
        )
        for low, high, index in reaches:
            target = targets[index]
            nearby = [each for each in nearby if each[0] > low]
            for _, other in nearby:
                if not views[target.position].overlaps(views[other.position]):
                    continue
                if self._placement(target) != self._placement(other):
                    raise InvalidArgumentError(
                        f"{dotted(other.path)!r} and {dotted(target.path)!r} overlap in `into`, "
                        f"and not in that way in {self._source}"
                    )
                found = True
            nearby.append((high, target))
        return found

    def _placement(self, target: Target) -> object:
        """Equal for two targets only if they put each byte of a part at the same address."""
        leaf = target.leaf
        strides = leaf.strides or dense_strides(leaf.spec.shape, leaf.spec.itemsize)
        theirs, ours = leaf.spec.itemsize, target.itemsize
        steps = zip(target.shape, strides, target.strides, strict=True)
        if any(size > 1 and there * ours != here * theirs for size, there, here in steps):
            return target.path
        offset = leaf.offset + sum(map(operator.mul, target.start, strides))
        address = self._into.views[target.position].address
        return leaf.part, target.cast, address - offset * ours // theirs


def missing_in_into(path: Path, source: str) -> Exception:
    return InvalidArgumentError(
        f"`into` has no {dotted(path)!r}: pass names= to take only a part of {source}"
    )


def _tie(leaf: Leaf) -> object:
    return leaf.part, leaf.offset, leaf.strides, leaf.spec.shape, str(leaf.spec.dtype)


def _origin(target: Target) -> object:
    return _tie(target.leaf), target.start


def _overlaps_itself(view: View) -> bool:
    covered = view.itemsize
    for stride, size in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if size > 1 and stride < covered:
            return view.spec.nbytes > 0
        covered += stride * (size - 1)
    return False
