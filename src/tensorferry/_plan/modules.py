"""How a torch module's state dict relates to the memory that the module computes with."""

import itertools
import sys
from collections import OrderedDict
from typing import Any

from tensorferry._errors import InvalidArgumentError
from tensorferry._plan.slices import is_dtensor

TABLES = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_state_dict_hooks", "_state_dict_pre_hooks")
STATE_SETTINGS = (*_HOOKS, "_non_persistent_buffers_set")
_COMPILED = "_orig_mod"
_STATE_METHODS = ("state_dict", "_save_to_state_dict", "get_extra_state")


def tensor_types() -> tuple[type, ...]:
    torch = sys.modules.get("torch")
    return (torch.Tensor, torch.nn.Parameter) if torch else ()


def is_module(candidate: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(candidate, torch.nn.Module)


def unwrapped(module: Any) -> Any:
    """The module inside DDP, DataParallel and ``torch.compile``, whose names it does not share."""
    nn = sys.modules["torch"].nn
    while True:
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            module = module.module
        elif _COMPILED in module._modules:
            module = module._modules[_COMPILED]
        else:
            return module


def plain_name(name: str) -> str:
    """Without the step that ``torch.compile`` adds for each submodule that it wraps."""
    return (
        ".".join(step for step in name.split(".") if step != _COMPILED)
        if _COMPILED in name
        else name
    )


def state_of(module: Any) -> Any:
    state = unwrapped(module).state_dict(keep_vars=True)
    if not any(_COMPILED in name for name in state):
        return state
    renamed: Any = OrderedDict((plain_name(name), each) for name, each in state.items())
    renamed._metadata = {
        plain_name(name): each for name, each in getattr(state, "_metadata", {}).items()
    }
    return renamed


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
    own = {storage_of(each) for each in itertools.chain(module.parameters(), module.buffers())}
    for name, entry in state.items():
        if not isinstance(entry, tensor_types()) or storage_of(entry) not in own:
            raise InvalidArgumentError(
                f"the module computes {name!r} of its state dict, so that cannot be filled in "
                "place: leave it out with names=, or pass new tensors to load_state_dict"
            )


def local_of(tensor: Any) -> Any:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def storage_of(tensor: Any) -> int | None:
    local = local_of(tensor)
    return local.untyped_storage()._cdata if local.layout is sys.modules["torch"].strided else None
