"""Reading a caller's tree again and again, at little cost while its layout stands."""

from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from tensorferry import _native
from tensorferry._buffers import View, on_stream, view_of
from tensorferry._errors import FerryError, InvalidArgumentError
from tensorferry._plan import fsdp, modules
from tensorferry._plan.manifest import Branch, Value
from tensorferry._plan.paths import Path, Selection, dotted
from tensorferry._plan.rebinding import RebindingGuard
from tensorferry._plan.skeleton import Array, Skeleton


def hold(arrays: list[Any], writable: bool = False) -> _native.HeldArrays:
    return _native.HeldArrays(arrays, writable, modules.tensor_types())


@dataclass(frozen=True, eq=False)
class Layout:
    """What a plan depends on. It keeps no memory alive: addresses only show what overlaps."""

    nodes: dict[Path, Branch | Value | Array]
    views: list[View]
    signature: bytes


class Reading(NamedTuple):
    layout: Layout  # The same object as the last time, unless the layout has changed.
    skeleton: Skeleton
    held: _native.HeldArrays
    gathered: list[Any]  # The FSDP2 modules that have a copy of some of its tensors.


class TreeReader:
    """With ``guarded``, it refuses tensors whose model has moved on to others."""

    def __init__(self, selection: Selection, fills: bool, guarded: bool = False) -> None:
        self.layout: Layout | None = None
        self._selection = selection
        self._fills = fills
        self._guard = RebindingGuard() if guarded else None
        self._skeleton: Skeleton | None = None

    def read(self, tree: object, stream: object = None) -> Reading:
        skeleton, layout = self._skeleton, self.layout
        if skeleton is None or skeleton.root is not tree or not skeleton.is_current():
            self._skeleton = None
            skeleton = Skeleton(tree, self._selection, self._fills)
            if layout is not None and layout.nodes != skeleton.nodes:
                layout = None
        if self._guard:
            self._guard.check(skeleton.loose)
        gathered = fsdp.gathered_from(skeleton.loose)
        try:
            held = hold(on_stream(skeleton.arrays, stream), self._fills)
        except (TypeError, FerryError) as error:
            self._blame(skeleton, error)
        signature = held.signature
        if layout is None or layout.signature != signature:
            layout = Layout(skeleton.nodes, list(map(_bare_view, skeleton.arrays)), signature)
        self._skeleton, self.layout = skeleton, layout
        return Reading(layout, skeleton, held, gathered)

    def let_go(self) -> None:
        """Drop the references to the tree."""
        self._skeleton = None
        self._guard = self._guard and RebindingGuard()

    def _blame(self, skeleton: Skeleton, error: Exception) -> NoReturn:
        for path, node in skeleton.nodes.items():
            if not isinstance(node, Array):
                continue
            name = dotted(path)
            try:
                readonly = view_of(skeleton.arrays[node.position]).readonly
            except (TypeError, FerryError) as cause:
                failure = "of `into` cannot be filled" if self._fills else "cannot be moved"
                raise type(cause)(f"{name!r} {failure}: {cause}") from None
            if readonly and self._fills:
                raise InvalidArgumentError(f"{name!r} is read-only in `into`") from None
        raise error


def _bare_view(array: object) -> View:
    view = view_of(array)
    return View(view.spec, view.address, view.strides, None, raw=view.raw, placement=view.placement)
