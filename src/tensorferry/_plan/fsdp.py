"""FSDP2 keeps a gathered copy of some parameters after a forward pass, and computes with that."""

import sys
from collections.abc import Iterator
from typing import Any

from tensorferry._errors import InvalidArgumentError
from tensorferry._plan.modules import storage_of
from tensorferry._plan.paths import Path, dotted


def gathered_from(entries: dict[Path, Any]) -> list[Any]:
    """The modules that have to drop their copies once these tensors have changed.

    Raises if one of the tensors is itself such a copy, which the next pass would replace.
    """
    gathered = list(_gathered_groups()) if entries else []
    paths = {storage_of(each): path for path, each in entries.items()} if gathered else {}
    modules = []
    for module, group in gathered:
        for parameter in group.fsdp_params:
            copy = getattr(parameter, "_unsharded_param", None)
            shard = storage_of(parameter.sharded_param)
            if copy is not None and (storage := storage_of(copy)) != shard and storage in paths:
                raise InvalidArgumentError(
                    f"{dotted(paths[storage])!r} is a copy that FSDP2 has gathered for one pass: "
                    "pass the module itself"
                )
        if any(storage_of(each.sharded_param) in paths for each in group.fsdp_params):
            modules.append(module)
    return modules


def _gathered_groups() -> Iterator[tuple[Any, Any]]:
    fsdp: Any = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    registry = sys.modules.get("torch.distributed._composable_state")
    for module in list(registry._module_state_mapping) if fsdp and registry else ():
        if isinstance(module, fsdp):
            state = module._get_fsdp_state()
            for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
                if group is not None and not group.is_sharded:
                    yield module, group
