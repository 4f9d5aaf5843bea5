"""The backends of ``ray.util.collective``: "FERRY", and "HCCL", which adds libhccl to it."""

import contextlib
import os
from typing import Any, ClassVar

import ray
from ray.util.collective import backend_registry
from ray.util.collective.collective_group.base_collective_group import BaseGroup

from tensorferry._collectives import Group, HcclGroup
from tensorferry._errors import InvalidArgumentError
from tensorferry.integrations.ray import _internals

_TIMEOUT_VARIABLE = "TENSORFERRY_COLLECTIVE_TIMEOUT"
_DEFAULT_TIMEOUT = "600"


class _Directory:
    """Ray's own key-value store."""

    def __init__(self, group_name: str) -> None:
        self._name = group_name
        self._prefix = f"tensorferry/collective/{ray.get_runtime_context().namespace}/{group_name}"

    def publish(self, rank: int, entry: str) -> None:
        _internals.put_entry(f"{self._prefix}/{rank}", entry)

    def lookup(self, rank: int) -> str | None:
        return _internals.get_entry(f"{self._prefix}/{rank}")

    def withdraw(self, rank: int) -> None:
        _internals.delete_entry(f"{self._prefix}/{rank}")

    def is_dead(self, rank: int) -> bool:
        """Only ``create_collective_group`` says in advance which actor a rank is."""
        with contextlib.suppress(ValueError, ray.exceptions.RayActorError):
            return _internals.actor_is_dead(_internals.declared_actor_id(self._name, rank))
        return False


class FerryGroup(BaseGroup):  # type: ignore[misc]
    """Ray wraps each argument in a list of one. They may also come bare."""

    _NAME: ClassVar = "FERRY"
    _GROUP: ClassVar[type[Group]] = Group

    def __init__(self, world_size: int, rank: int, group_name: str) -> None:
        super().__init__(world_size, rank, group_name)
        self._directory = _Directory(group_name)
        host = ray.util.get_node_ip_address()
        self._group = self._GROUP(rank, world_size, self._directory, host, _timeout())

    @classmethod
    def backend(cls) -> str:
        return str(cls._NAME)

    @classmethod
    def check_backend_availability(cls) -> bool:
        return True

    def destroy_group(self) -> None:
        self._group.close()
        self._directory.withdraw(self.rank)

    def allreduce(self, tensor: Any, allreduce_options: Any = None) -> None:
        self._group.allreduce(_bare(tensor), _operation(allreduce_options))

    def barrier(self, barrier_options: Any = None) -> None:
        self._group.barrier()

    def reduce(self, tensor: Any, reduce_options: Any = None) -> None:
        self._group.reduce(_bare(tensor), _root(reduce_options), _operation(reduce_options))

    def broadcast(self, tensor: Any, broadcast_options: Any = None) -> None:
        self._group.broadcast(_bare(tensor), _root(broadcast_options))

    def allgather(self, tensor_list: Any, tensor: Any, allgather_options: Any = None) -> None:
        self._group.allgather(_bare_list(tensor_list), _bare(tensor))

    def reducescatter(
        self, tensor: Any, tensor_list: Any, reducescatter_options: Any = None
    ) -> None:
        op = _operation(reducescatter_options)
        self._group.reducescatter(_bare(tensor), _bare_list(tensor_list), op)

    def alltoall(self, output_list: Any, input_list: Any) -> None:
        """Ray has no function for this: call it on ``get_group_handle(name)``."""
        self._group.alltoall(_bare_list(output_list), _bare_list(input_list))

    def send(self, tensor: Any, send_options: Any) -> None:
        self._group.send(_whole(_bare(tensor), send_options), send_options.dst_rank)

    def recv(self, tensor: Any, recv_options: Any) -> None:
        self._group.recv(_whole(_bare(tensor), recv_options), recv_options.src_rank)


class HCCLGroup(FerryGroup):
    _NAME = "HCCL"
    _GROUP = HcclGroup


def register_collective_backend(name: str) -> None:
    """Make "FERRY" or "HCCL" known in this process. Calling it again is harmless."""
    group_class = {"FERRY": FerryGroup, "HCCL": HCCLGroup}[name]
    try:
        backend_registry.register_collective_backend(name, group_class)
    except ValueError:
        if _internals.collective_backend(name) is not group_class:
            raise


def _timeout() -> float:
    text = os.environ.get(_TIMEOUT_VARIABLE) or _DEFAULT_TIMEOUT
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise InvalidArgumentError(f"{_TIMEOUT_VARIABLE} must be a number of seconds, not {text!r}")


def _bare(tensor: Any) -> Any:
    """A longer list is left for the group to refuse, which tells the other ranks too."""
    return tensor[0] if isinstance(tensor, list) and len(tensor) == 1 else tensor


def _bare_list(tensors: Any) -> Any:
    return tensors[0] if len(tensors) == 1 and isinstance(tensors[0], list) else tensors


def _whole(tensor: Any, options: Any) -> Any:
    if getattr(options, "n_elements", 0):
        raise InvalidArgumentError("n_elements is not supported: pass a slice of the tensor")
    return tensor


def _operation(options: Any) -> str:
    return "sum" if options is None else str(options.reduceOp.name).lower()


def _root(options: Any) -> int:
    return 0 if options is None else int(options.root_rank)
