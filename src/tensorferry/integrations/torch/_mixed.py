"""The other backends of a group such as "cpu:ferry,cuda:nccl".

torch stops making backends at the first that is written in Python, and tells that one nothing of
the rest. So this module reads them from the frame of torch's function, and makes them itself.
"""

import sys
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from tensorferry._errors import InvalidArgumentError, UnavailableError


def locals_of_torch() -> dict[str, Any]:
    """The variables of the call in which torch is making this group, if it is."""
    frame = _frame_of("_new_process_group_helper")
    return dict(frame.f_locals) if frame else {}


def make_backend(name: str, device: str, timeout: timedelta, making: dict[str, Any]) -> Any:
    """Takes what ``locals_of_torch`` gave."""
    if torch.device(device) in making["pg"]._device_types:
        return making["pg"]._get_backend(torch.device(device))  # It came before ours.
    store = dist.PrefixStore(f"{device}/", making["prefix_store"])
    place = (store, making["group_rank"], making["group_size"])
    if name == dist.Backend.GLOO:
        backend = dist.ProcessGroupGloo(*place, timeout=timeout)
    elif name == dist.Backend.NCCL:
        if not dist.is_nccl_available():
            raise UnavailableError(f'this build of torch has no NCCL for "{device}:nccl"')
        options = making["backend_options"] or dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        options.global_ranks_in_group = making["global_ranks_in_group"]
        options.group_name = making["group_name"]
        backend = dist.ProcessGroupNCCL(*place, options)
    else:
        raise InvalidArgumentError(f'name "{device}:{name}" before "ferry" among the backends')
    backend._set_sequence_number_for_group()
    return backend


class Batches:
    """Groups the sends and receives of ``batch_isend_irecv``, or NCCL's would wait for each other.

    torch does that itself only if the group's class is exactly its own.
    """

    def __init__(self) -> None:
        self._left = 0

    def call(self, group: Any, device: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        """The last operation of a batch returns the work of all, and the others return None."""
        frame = _frame_of("batch_isend_irecv")
        if frame is None:
            return getattr(group, name)(*args, **kwargs)
        if self._left == 0:
            group._start_coalescing(device)
            self._left = len(frame.f_locals["p2p_op_list"])
        try:
            getattr(group, name)(*args, **kwargs)
        except BaseException:
            self._left = 0
            group._end_coalescing(device)
            raise
        self._left -= 1
        return None if self._left else group._end_coalescing(device)


def _frame_of(function: str) -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    module = vars(dist.distributed_c10d)
    while frame and not (frame.f_globals is module and frame.f_code.co_name == function):
        frame = frame.f_back
    return frame
