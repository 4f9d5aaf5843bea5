"""Calls that go through torch's dispatcher on their way to the backend.

The dispatcher is where torch resolves overloads, unwraps tensor subclasses, and shows a call to the
profiler and to modes such as ``CommDebugMode``. Its kernels need a backend in C++, so a mode below
all of the user's takes the call in their place.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tensorferry.integrations.torch import _options
from tensorferry.integrations.torch._backend import Backend
from tensorferry.integrations.torch._work import Work


class Verb(NamedTuple):
    operator: str  # In torch's namespace `c10d`.
    event: str  # In a profile. These are Gloo's names.
    options: str | None  # The start of the name of its options' class.
    depths: tuple[int, ...]  # How deep in lists the tensors of each leading argument are.
    others: tuple[type, ...] = ()  # The types of the arguments between those and the options.


VERBS = {
    "allreduce": Verb("allreduce_", "all_reduce", "Allreduce", (1,)),
    "allreduce_coalesced": Verb("allreduce_coalesced_", "all_reduce", "AllreduceCoalesced", (1,)),
    "reduce": Verb("reduce_", "reduce", "Reduce", (1,)),
    "broadcast": Verb("broadcast_", "broadcast", "Broadcast", (1,)),
    "allgather": Verb("allgather_", "all_gather", "Allgather", (2, 1)),
    "allgather_coalesced": Verb("allgather_coalesced_", "all_gather", "Allgather", (2, 1)),
    "all_gather_single": Verb("_allgather_base_", "all_gather", "Allgather", (0, 0)),
    "all_gather_single_coalesced": Verb(
        "allgather_into_tensor_coalesced_", "all_gather", "Allgather", (1, 1)
    ),
    "reduce_scatter": Verb("reduce_scatter_", "reduce_scatter", "ReduceScatter", (1, 2)),
    "reduce_scatter_single": Verb(
        "_reduce_scatter_base_", "reduce_scatter", "ReduceScatter", (0, 0)
    ),
    "reduce_scatter_single_coalesced": Verb(
        "reduce_scatter_tensor_coalesced_", "reduce_scatter", "ReduceScatter", (1, 1)
    ),
    "alltoall": Verb("alltoall_", "all_to_all", "AllToAll", (1, 1)),
    "all_to_all_single": Verb("alltoall_base_", "all_to_all", "AllToAll", (0, 0), (list, list)),
    "gather": Verb("gather_", "gather", "Gather", (2, 1)),
    "scatter": Verb("scatter_", "scatter", "Scatter", (1, 2)),
    "barrier": Verb("barrier", "barrier", "Barrier", ()),
    "send": Verb("send", "send", None, (1,), (int, int)),
    "recv": Verb("recv_", "recv", None, (1,), (int, int)),
    "recv_anysource": Verb("recv_any_source_", "recvAnySource", None, (1,), (int,)),
}

_NAME_OF = {f"c10d::{verb.operator}": name for name, verb in VERBS.items()}
_OTHERS = ("output_split_sizes", "input_split_sizes", "dst", "src", "tag")

count_modes = torch._C._len_torch_dispatch_stack
is_profiling = torch._C._autograd._profiler_enabled


def dispatch(backend: Backend, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a method of a plain ``ProcessGroup``, and have ``backend`` do the work."""
    users = [torch._C._pop_torch_dispatch_stack(None) for _ in range(count_modes())]
    ours = _LowestMode(backend)
    for mode in (ours, *reversed(users)):
        torch._C._push_on_torch_dispatch_stack(mode)
    try:
        result = method(*args, **kwargs)
    finally:
        for _ in (ours, *users):
            torch._C._pop_torch_dispatch_stack(None)
        for mode in reversed(users):
            torch._C._push_on_torch_dispatch_stack(mode)
    return ours.work or result


class _LowestMode:
    """It is no ``TorchDispatchMode``, whose first use imports torch's compiler."""

    supports_higher_order_operators = False

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # torch's own reference to a `Work` does not keep its Python half alive.
        self.work: Work | None = None

    def __torch_dispatch__(
        self, func: Any, types: tuple[type, ...], args: Any = (), kwargs: Any = None
    ) -> Any:
        schema = func._schema
        if (name := _NAME_OF.get(schema.name)) is None:
            return func(*args, **kwargs or {})
        if types:
            return NotImplemented  # The subclass unwraps itself, and calls again.
        verb = VERBS[name]
        named = dict(zip((each.name for each in schema.arguments), args, strict=False))
        tensors = args[: len(verb.depths)]
        others = [named[each] for each in _OTHERS if each in named]
        event = torch.profiler.record_function(f"ferry:{verb.event}").__enter__()
        try:
            work = getattr(self._backend, name)(_options.from_arguments(named), *tensors, *others)
        except BaseException:
            event.__exit__(None, None, None)
            raise
        work.end_profiler_event(lambda: event.__exit__(None, None, None))
        self.work = work
        return work.boxed() if len(schema.returns) == 1 else (args[0], work.boxed())
