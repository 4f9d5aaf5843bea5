"""How a torch module's state dict relates to the memory that the module computes with."""

import gc
import itertools
import operator
import sys
import weakref
from collections.abc import Iterable
from typing import Any

from tensorferry._errors import InvalidArgumentError
from tensorferry._plan.slices import is_dtensor

TABLES = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_state_dict_hooks", "_state_dict_pre_hooks")
STATE_SETTINGS = (*_HOOKS, "_non_persistent_buffers_set")
_STATE_METHODS = ("state_dict", "_save_to_state_dict", "get_extra_state")


def tensor_types() -> tuple[type, ...]:
    torch = sys.modules.get("torch")
    return (torch.Tensor, torch.nn.Parameter) if torch else ()


def is_module(candidate: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(candidate, torch.nn.Module)


def computes_state(module: Any) -> bool:
    """Whether its state dict may be anything but its parameters and buffers."""
    base, parts = sys.modules["torch"].nn.Module, list(module.modules())
    return any(getattr(part, name) for part in parts for name in _HOOKS) or any(
        getattr(kind, name) is not getattr(base, name)
        for kind in set(map(type, parts))
        for name in _STATE_METHODS
    )


def require_own_memory(module: Any, state: dict[str, Any]) -> None:
    """Filling an entry that a hook has computed would leave the module as it was."""
    own = {_storage_of(each) for each in itertools.chain(module.parameters(), module.buffers())}
    for name, entry in state.items():
        if not isinstance(entry, tensor_types()) or _storage_of(entry) not in own:
            raise InvalidArgumentError(
                f"the module computes {name!r} of its state dict, so that cannot be filled in "
                "place: leave it out with names=, or pass new tensors to load_state_dict"
            )


def _local(tensor: Any) -> Any:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def _storage_of(tensor: Any) -> int | None:
    local = _local(tensor)
    return local.untyped_storage()._cdata if local.layout is sys.modules["torch"].strided else None


def _address_of(tensor: Any) -> int:
    tensor = _local(tensor)
    return int(tensor.data_ptr()) if type(tensor) in tensor_types() and not tensor.is_sparse else 0


class _Bindings:
    """The entries of one state dict that are a module's memory, and where the module keeps each."""

    def __init__(self, state: Any, modules: Iterable[Any]) -> None:
        self.state = state
        self.owners: list[weakref.ref[Any]] = []
        self._tables: list[str] = []
        self._names: list[str] = []
        self._keys: list[str] = []
        keys = {
            (_address_of(entry), str(key).rpartition(".")[2]): key for key, entry in state.items()
        }
        for module, table in itertools.product(modules, TABLES[:2]):
            for name, tensor in vars(module).get(table, {}).items():
                if (address := _address_of(tensor)) and (address, name) in keys:
                    self.owners.append(weakref.ref(module))
                    self._tables.append(table)
                    self._names.append(name)
                    self._keys.append(keys[address, name])
        self._entries = [state[key] for key in self._keys]
        sharded = any(map(is_dtensor, self._entries))
        self._address = _address_of if sharded else operator.methodcaller("data_ptr")

    def check(self) -> None:
        try:
            tables = map(getattr, map(operator.call, self.owners), self._tables)
            theirs = map(self._address, map(operator.getitem, tables, self._names))
            if all(map(operator.eq, theirs, map(self._address, self._entries))):
                return
        except (AttributeError, KeyError, RuntimeError):
            pass  # A module or a parameter is gone, and the loop below sees which.
        places = zip(self.owners, self._tables, self._names, strict=True)
        for (owner, table, name), key, entry in zip(places, self._keys, self._entries, strict=True):
            now = getattr(owner(), table, {}).get(name)
            # Between a forward and a backward pass, FSDP2 shows a gathered copy of its DTensor.
            if (
                now is None
                or self.state.get(key) is not entry
                or is_dtensor(now) != is_dtensor(entry)
            ):
                continue
            if _address_of(now) != _address_of(entry):
                raise InvalidArgumentError(
                    f"the model has replaced {key!r}, and this state_dict() still has the old "
                    "tensor: pass the module itself"
                )


class RebindingGuard:
    """Notices when a state dict that is used again and again has been left behind by its model.

    A state dict does not say which model it is of, so the first one sets off a search of the heap.
    """

    def __init__(self) -> None:
        self._modules: list[weakref.ref[Any]] | None = None
        self._known: dict[int, _Bindings] = {}

    def check(self, state_dicts: list[Any]) -> None:
        if not state_dicts or "torch" not in sys.modules:
            return
        modules: Iterable[Any] = ()
        if any(id(state) not in self._known for state in state_dicts):
            modules = _all_modules() if self._modules is None else self._live_modules()
        self._known = {
            id(state): self._known.get(id(state)) or _Bindings(state, modules)
            for state in state_dicts
        }
        if self._modules is None:
            self._modules = [ref for each in self._known.values() for ref in each.owners]
        for bindings in self._known.values():
            bindings.check()

    def _live_modules(self) -> list[Any]:
        found = {id(module): module for ref in self._modules or () if (module := ref()) is not None}
        return list(found.values())


def _all_modules() -> list[Any]:
    base, objects = sys.modules["torch"].nn.Module, gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, base)}
    return list(itertools.compress(objects, map(kinds.__contains__, map(type, objects))))
