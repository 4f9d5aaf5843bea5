"""The planner's front: it fills ``into``, or makes a new tree, from any source's manifest."""

from collections.abc import Callable, Iterable, MutableMapping
from typing import Any, NamedTuple

from tensorferry import _native
from tensorferry._buffers import on_stream
from tensorferry._errors import InvalidArgumentError
from tensorferry._plan.manifest import PLAIN_TYPES, Manifest, Value
from tensorferry._plan.moves import Moves, Reader
from tensorferry._plan.new_trees import NewTree
from tensorferry._plan.paths import Path, Selection, dotted
from tensorferry._plan.plan import Carry, Plan
from tensorferry._plan.rules import Match, missing_in_into
from tensorferry._plan.trees import Layout, TreeReader, hold


class Filling(NamedTuple):
    """A destination that has been checked, and is held in place."""

    plan: Plan
    arrays: _native.HeldArrays
    finish: Callable[[], Any]  # Sets the plain values, and returns the tree.

    def run(self, carry: Carry, on_filled: Callable[[Any], object] = lambda _: None) -> Any:
        copied: list[bool] = []
        try:
            self.plan.run(self.arrays, carry, copied)
        finally:
            # Ctrl-C during the copy is raised after it, and must not leave the plain values behind.
            if copied:
                tree = self.finish()
                on_filled(tree)
        return tree


def reading(
    reader: Reader, read: Callable[[Moves, _native.HeldArrays, Reader], None] = Moves.read
) -> Carry:
    """Carry moves out by reading straight into their arrays."""

    def carry(moves: Moves, dst: _native.HeldArrays, copied: list[bool]) -> None:
        read(moves, dst, reader)
        copied.append(True)

    return carry


def copying(arrays: list[Any]) -> Carry:
    """Carry moves out by copying from an array for each rank."""
    src = hold(arrays)
    return lambda moves, dst, copied: moves.copy(dst, src, None, copied)


class _Planned(NamedTuple):
    manifest: Manifest
    layout: Layout | None
    plan: Plan
    new: NewTree | None
    values: list[tuple[Path, int]]


class Destination:
    """It keeps its plan for as long as the manifest and the layout of ``into`` stand.

    ``source`` is what errors call the source, and ``cast`` is None where it has no such option.
    """

    def __init__(
        self,
        source: str,
        names: Iterable[str] | None = None,
        cast: bool | None = None,
        guarded: bool = False,
    ) -> None:
        self.selection = Selection(names)
        self._source = source
        self._cast = cast
        self._reader = TreeReader(self.selection, fills=True, guarded=guarded)
        self._layout: Layout | None = None
        self._planned: _Planned | None = None

    def look_at(self, into: Any) -> Iterable[Path]:
        """Note the layout of ``into``, for ``plan``. Return the entries that ``names`` reach."""
        self._layout = None if into is None else self._reader.read(into).layout
        return self._layout.nodes if self._layout else ()

    def plan(self, manifest: Manifest) -> Plan:
        """The plan for ``into`` as it was last seen. It does not touch ``into``."""
        return self._plan(manifest, self._layout).plan

    def begin(
        self, into: Any, manifest: Manifest, values: list[Any], stream: object = None
    ) -> Filling:
        """Check everything, and change nothing."""
        if into is None:
            self._layout = None
            new = self._plan(manifest, None).new
            assert new is not None
            arrays = new.allocate()
            held = hold(on_stream(arrays, stream, new=True), writable=True)
            return Filling(new.plan, held, lambda: new.build(arrays, values))
        self._layout, skeleton, held, gathered = self._reader.read(into, stream)
        planned = self._plan(manifest, self._layout)
        changes = [
            (parent, path[-1], values[position])
            for path, position in planned.values
            if (parent := self._replaceable(skeleton.containers, path, values[position]))
            is not None
        ]

        def finish() -> Any:
            for parent, key, value in changes:
                parent[key] = value
            for module in gathered:
                module.reshard()
            return into

        return Filling(planned.plan, held, finish)

    def let_go(self) -> None:
        """Keep the plan, and drop the references to ``into``."""
        self._reader.let_go()

    def _plan(self, manifest: Manifest, layout: Layout | None) -> _Planned:
        planned = self._planned
        if planned and planned.manifest is manifest and planned.layout is layout:
            return planned
        self._planned = None
        wanted = self.selection.among(manifest.nodes, self._source)
        if layout is None:
            new = NewTree(manifest, wanted, self._source)
            planned = _Planned(manifest, None, new.plan, new, [])
        else:
            match = Match(manifest, layout, self._source, self._cast)
            plan = match.plan(wanted, all_of_into=self.selection.names is None)
            values = [
                (path, node.position) for path, node in wanted.items() if isinstance(node, Value)
            ]
            planned = _Planned(manifest, layout, plan, None, values)
        self._planned = planned
        return planned

    def _replaceable(self, containers: dict[Path, Any], path: Path, value: object) -> Any:
        """The container in which to set a plain value. None if it has the value for good."""
        if not path:
            raise InvalidArgumentError(f"{self._source} is a plain value, which fills nothing")
        parent = containers.get(path[:-1])
        if isinstance(parent, MutableMapping):
            return parent
        try:
            found = parent[path[-1]]  # type: ignore[index]
        except (LookupError, TypeError):
            raise missing_in_into(path, self._source) from None
        if isinstance(parent, list):
            return parent
        # NaN equals nothing.
        if isinstance(found, PLAIN_TYPES) and (
            found == value or (found != found and value != value)
        ):
            return None
        raise InvalidArgumentError(f"{dotted(path)!r} differs, and cannot be replaced in `into`")
