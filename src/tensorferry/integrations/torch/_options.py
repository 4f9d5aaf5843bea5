"""The options of a call, from torch's option objects or from its dispatcher's arguments."""

from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

OPERATIONS = {op.value: name.lower() for name, op in dist.ReduceOp.RedOpType.__members__.items()}


class Options(NamedTuple):
    op: str = "sum"
    root: int = 0
    root_tensor: int = 0
    timeout: float | None = None  # None means the group's.
    is_async: bool = True


def from_object(opts: Any) -> Options:
    """Each of torch's option classes has only the fields that its verb needs."""
    op = getattr(opts, "reduceOp", None)
    return Options(
        "sum" if op is None else OPERATIONS[op.op.value],
        getattr(opts, "rootRank", 0),
        getattr(opts, "rootTensor", 0),
        seconds_of(opts.timeout),
        getattr(opts, "asyncOp", True),
    )


def from_arguments(named: dict[str, Any]) -> Options:
    op = named.get("reduce_op")
    return Options(
        "sum" if op is None else OPERATIONS[op.op()],
        named.get("root_rank", 0),
        named.get("root_tensor", 0),
        seconds_of(timedelta(milliseconds=named.get("timeout", 0))),
        named.get("async_op", True),
    )


def seconds_of(timeout: timedelta) -> float | None:
    """torch marks an unset timeout with -1 ms, and in some places with 0."""
    seconds = timeout.total_seconds()
    return seconds if seconds > 0 else None
