"""Noticing that a model has moved on from the tensors that a tree took from it."""

import bisect
import gc
import itertools
import operator
import sys
import weakref
from typing import Any

from tensorferry._errors import InvalidArgumentError
from tensorferry._plan.modules import TABLES, local_of, tensor_types
from tensorferry._plan.paths import Path, dotted
from tensorferry._plan.slices import is_dtensor


def _address_of(tensor: Any) -> int:
    tensor = local_of(tensor)
    plain = type(tensor) in tensor_types() and tensor.layout is sys.modules["torch"].strided
    return int(tensor.data_ptr()) if plain else 0


class _Bindings:
    """The tensors of a tree that lie in a module's, and where the module keeps each of those."""

    def __init__(self, entries: dict[Path, Any], modules: list[Any]) -> None:
        ours = sorted(
            ((address, path) for path, each in entries.items() if (address := _address_of(each))),
            key=operator.itemgetter(0),
        )
        addresses = [address for address, _ in ours]
        self.owners: list[weakref.ref[Any]] = []
        self._tables: list[str] = []
        self._names: list[str] = []
        self._paths: list[Path] = []
        self._distances: list[int] = []
        self._sharded: list[bool] = []
        for module, table in itertools.product(modules, TABLES[:2]):
            for name, tensor in vars(module).get(table, {}).items():
                if not (start := _address_of(tensor)):
                    continue
                ends = (
                    bisect.bisect_left(addresses, start + n) for n in (0, local_of(tensor).nbytes)
                )
                for address, path in ours[slice(*ends)]:
                    self.owners.append(weakref.ref(module))
                    self._tables.append(table)
                    self._names.append(name)
                    self._paths.append(path)
                    self._distances.append(address - start)
                    self._sharded.append(is_dtensor(tensor))
        self._entries = [entries[path] for path in self._paths]
        self._address = _address_of if any(self._sharded) else operator.methodcaller("data_ptr")

    def check(self, entries: dict[Path, Any]) -> None:
        try:
            tables = map(getattr, map(operator.call, self.owners), self._tables)
            theirs = map(self._address, map(operator.getitem, tables, self._names))
            if (
                list(map(operator.sub, map(self._address, self._entries), theirs))
                == self._distances
            ):
                return
        except (AttributeError, KeyError, RuntimeError):
            pass  # A module or a parameter is gone, and the loop below sees which.
        for n, (path, entry) in enumerate(zip(self._paths, self._entries, strict=True)):
            now = getattr(self.owners[n](), self._tables[n], {}).get(self._names[n])
            # Between a forward and a backward pass, FSDP2 shows a gathered copy of its DTensor.
            if now is None or entries.get(path) is not entry or is_dtensor(now) != self._sharded[n]:
                continue
            if _address_of(entry) - _address_of(now) != self._distances[n]:
                raise InvalidArgumentError(
                    f"the model has replaced the tensor that {dotted(path)!r} was taken from: "
                    "pass the module itself, or put the new tensors in the tree"
                )


class RebindingGuard:
    """A tensor does not name its model, so the first tree sets off a search of the heap."""

    def __init__(self) -> None:
        self._modules: list[weakref.ref[Any]] | None = None
        self._entries: dict[Path, Any] | None = None
        self._bindings: _Bindings | None = None

    def check(self, entries: dict[Path, Any]) -> None:
        """``entries`` is the same object for as long as the tree has the same tensors."""
        if self._bindings:
            self._bindings.check(entries)
        if entries is self._entries:
            return
        self._entries, self._bindings = entries, None
        if entries:
            self._bindings = _Bindings(entries, self._candidates())
            if self._modules is None:
                self._modules = self._bindings.owners

    def _candidates(self) -> list[Any]:
        if self._modules is not None:
            found = {id(module): module for ref in self._modules if (module := ref()) is not None}
            return list(found.values())
        base, objects = sys.modules["torch"].nn.Module, gc.get_objects()
        kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, base)}
        return list(itertools.compress(objects, map(kinds.__contains__, map(type, objects))))
