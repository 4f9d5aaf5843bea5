"""The group that torch holds. It sends each call to our backend, or to that of another device."""

import collections
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from tensorferry._errors import InvalidArgumentError
from tensorferry.integrations.torch import _mixed, _options
from tensorferry.integrations.torch._backend import Backend
from tensorferry.integrations.torch._dispatch import VERBS, count_modes, dispatch, is_profiling

BACKEND = "ferry"
DEVICES = ["cpu", "cuda"]

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_NO_OPTIONS = _options.Options()
_NO_TIME = timedelta(0)
_OPERATIONS = _options.OPERATIONS
_AllreduceOptions = torch._C._distributed_c10d.AllreduceOptions


def _method(name: str, torchs_name: str | None = None) -> Callable[..., Any]:
    """A method with all the overloads of torch's. Its usual form skips the dispatcher."""
    verb, run = VERBS[name], getattr(Backend, name)
    count = len(verb.depths) + len(verb.others)
    kinds = verb.others
    if verb.options:
        kinds += (getattr(torch._C._distributed_c10d, f"{verb.options}Options"),)

    def call(self: "ProcessGroup", *args: Any, **kwargs: Any) -> Any:
        if self._others and (device := _device_of(args, kwargs)).type in self._others:
            return self._call_other(device, torchs_name or name, args, kwargs)
        self._sequence_number += 1
        given = (*args, *kwargs.values())
        if (
            kwargs.keys() <= {"opts"}
            and len(given) == len(verb.depths) + len(kinds)
            and all(map(_is_plain, given, verb.depths))
            and all(map(isinstance, given[len(verb.depths) :], kinds))
            and not (count_modes() or is_profiling())
        ):
            options = _options.from_object(given[-1]) if verb.options else _NO_OPTIONS
            return run(self._backend, options, *given[:count])
        return dispatch(self._backend, getattr(self._plain, torchs_name or name), *args, **kwargs)

    return call


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._store, self._timeout = store, timeout
        self._name = self._description = ""
        self._sequence_number = 0
        self._splits: collections.Counter[tuple[int, ...]] = collections.Counter()
        # A group of torch's own class, whose methods lead to the dispatcher and not back here.
        self._plain = dist.ProcessGroup(store, rank, size)
        self._plain._set_default_backend(self.BackendType.CUSTOM)
        self._others: dict[str, Any] = {}
        self._batches = _mixed.Batches()
        making = _mixed.locals_of_torch()
        config = making["backend_config"].get_device_backend_map() if making else {}
        self._devices = list(config or DEVICES)
        for device, name in config.items():
            if name != BACKEND:
                self._add_other(device, name, _mixed.make_backend(name, device, timeout, making))
        self._backend = Backend(store, rank, size, timeout.total_seconds())

    def allreduce(self, *args: Any, **kwargs: Any) -> Any:
        # The form of `dist.all_reduce` is spelled out, since the general way slows a small call.
        if len(args) == 2 and not (kwargs or self._others or count_modes() or is_profiling()):
            tensors, opts = args
            if (
                type(opts) is _AllreduceOptions
                and type(tensors) is list
                and len(tensors) == 1
                and type(tensors[0]) is torch.Tensor
                and not (opts.asyncOp or tensors[0].is_sparse or opts.timeout > _NO_TIME)
            ):
                self._sequence_number += 1
                return self._backend.allreduce_now(tensors, _OPERATIONS[opts.reduceOp.op.value])
        return self._allreduce(*args, **kwargs)

    _allreduce = _method("allreduce")
    allreduce_coalesced = _method("allreduce_coalesced")
    reduce = _method("reduce")
    broadcast = _method("broadcast")
    allgather = _method("allgather")
    allgather_coalesced = _method("allgather_coalesced")
    reduce_scatter = _method("reduce_scatter")
    alltoall = _method("alltoall")
    gather = _method("gather")
    scatter = _method("scatter")
    barrier = _method("barrier")
    send = _method("send")
    recv = _method("recv")
    recv_anysource = _method("recv_anysource")

    # The second name of each is that before torch 2.13.
    all_gather_single = _allgather_base = _method("all_gather_single", "_allgather_base")
    all_gather_single_coalesced = allgather_into_tensor_coalesced = _method(
        "all_gather_single_coalesced", "allgather_into_tensor_coalesced"
    )
    reduce_scatter_single = _reduce_scatter_base = _method(
        "reduce_scatter_single", "_reduce_scatter_base"
    )
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = _method(
        "reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"
    )
    all_to_all_single = alltoall_base = _method("all_to_all_single", "alltoall_base")

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Any barrier of ours names a rank that is missing."""
        seconds = None if timeout is None else _options.seconds_of(timeout)
        self._backend.barrier(_options.Options(timeout=seconds, is_async=False))

    def set_timeout(self, timeout: timedelta) -> None:
        self._set_own_timeout(timeout)
        for backend in self._others.values():
            backend.set_timeout(timeout)

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Any = None,
    ) -> "ProcessGroup | None":
        members = tuple(ranks)
        if len(set(members) & set(range(self.size()))) != len(members):
            raise InvalidArgumentError(f"{list(members)} are not different ranks of this group")
        if self.rank() not in members:
            return None
        self._splits[members] += 1
        name = f"{self._name}:split:{list(members)}:{self._splits[members]}"
        store = dist.PrefixStore(name, self._store)
        place = (store, members.index(self.rank()), len(members))
        return self._derive(place, timeout or self._timeout, group_name or name, group_desc)

    def merge_remote_group(
        self,
        store: Any,
        size: int,
        timeout: timedelta = dist.default_pg_timeout,
        group_name: str | None = None,
        group_desc: str | None = None,
    ) -> "ProcessGroup":
        """As in torch, the ranks are numbered in the order in which they reach the store."""
        place = (store, store.add("ferry/merged", 1) - 1, size)
        return self._derive(place, timeout, group_name or f"{self._name}:merge", group_desc)

    def shutdown(self) -> None:
        try:
            self._backend.shutdown()
        finally:
            if self._others:
                self._plain.shutdown()

    def abort(self) -> None:
        self._backend.abort()
        if self._others:
            self._plain.abort()

    def get_group_store(self) -> Any:
        return self._store

    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name
        self._plain._set_group_name(name)

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
        self._plain._set_group_desc(description)

    @property
    def _device_types(self) -> list[Any]:
        return [torch.device(device) for device in self._devices]

    def _get_backend(self, device: Any) -> Any:
        return self._others.get(torch.device(device).type) or _BackendFacts(self)

    def _get_sequence_number_for_group(self) -> int:
        return self._sequence_number

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from 0, so the ranks have nothing to agree on."""

    def _set_own_timeout(self, timeout: timedelta) -> None:
        if timeout <= timedelta(0):
            raise InvalidArgumentError(f"a group's timeout must be positive, not {timeout}")
        self._timeout = timeout
        self._backend.group.set_timeout(timeout.total_seconds())

    def _add_other(self, device: str, name: str, backend: Any) -> None:
        kind = dist.Backend.backend_type_map[name]
        self._others[device] = backend
        for group in (self, self._plain):
            group._register_backend(torch.device(device), kind, backend)

    def _call_other(self, device: Any, name: str, args: Any, kwargs: Any) -> Any:
        coalesces = getattr(self._others[device.type], "supports_coalescing", device.type != "cpu")
        if coalesces and name in ("send", "recv"):
            return self._batches.call(self._plain, device, name, *args, **kwargs)
        return getattr(self._plain, name)(*args, **kwargs)

    def _derive(
        self, place: tuple[Any, int, int], timeout: timedelta, name: str, description: str | None
    ) -> "ProcessGroup":
        if self._others:
            raise InvalidArgumentError("a group of several backends can only use new_group")
        group = ProcessGroup(*place, timeout)
        group.setGroupName(name)
        group.setGroupDesc(description or name)
        return group


class _BackendFacts:
    """What torch asks of the backend of a device."""

    supports_splitting = supports_coalescing = supports_shrinking = supports_time_estimate = False

    def __init__(self, group: ProcessGroup) -> None:
        self.rank, self.size, self.name = group.rank, group.size, group.name
        self.set_timeout = self._set_default_timeout = group._set_own_timeout

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        # torch's `_set_pg_timeout` passes over a backend unless it is an instance of Gloo or NCCL.
        return getattr(dist, "ProcessGroupGloo", _BackendFacts)

    def supports_tensor_alloc(self, device: Any) -> bool:
        return False


def _is_plain(argument: Any, depth: int) -> bool:
    if depth == 0:
        return type(argument) in _PLAIN_TENSORS
    return type(argument) is list and all(_is_plain(each, depth - 1) for each in argument)


def _device_of(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """That of the first tensor, or the one that a barrier's options name."""
    pending = [*args, *kwargs.values()]
    while pending:
        first = pending.pop(0)
        if isinstance(first, list | tuple):
            pending[:0] = first
        elif (device := getattr(first, "device", None)) is not None:
            return device
    return torch.device("cpu")
