"""Which device a bare "npu" means: each thread's current one."""

import functools
import operator
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._device import _device_constructors

from tensorferry._buffers import emulated
from tensorferry._errors import UnavailableError

_thread = threading.local()


def current_device() -> int:
    return getattr(_thread, "index", 0)


def set_device(device: Any) -> None:
    _thread.index = index_of(device)
    if _thread.index != 0:
        _teach_conversions()


def index_of(device: Any) -> int:
    """Return the index of a device: a number, a name, a ``torch.device``, or None for current."""
    if isinstance(device, str | torch.device):
        if (parsed := torch.device(device)).type != "npu":
            raise ValueError(f"expected an npu device, not {device}")
        device = parsed.index
    index = current_device() if device is None else operator.index(device)
    if not 0 <= index < emulated.device_count():
        raise UnavailableError(
            f"there is no npu:{index}, since only {emulated.device_count()} are emulated: "
            "raise the number after --emulate-npu"
        )
    return index


@functools.cache
def _teach_conversions() -> None:
    """Patch the conversions that ask torch's C++ for the current device, always the first there."""
    _device_constructors()  # It caches them for `set_default_device`, which needs the originals.
    torch.Tensor.to = _with_index(torch.Tensor.to)
    for name in ("tensor", "as_tensor", "asarray"):
        setattr(torch, name, _with_index(getattr(torch, name)))


def _with_index(convert: Callable[..., Any]) -> Callable[..., Any]:
    def complete(value: Any) -> Any:
        bare = isinstance(value, str | torch.device) and str(value) == "npu"
        return torch.device("npu", current_device()) if bare else value

    @functools.wraps(convert)
    def call(*args: Any, **kwargs: Any) -> Any:
        return convert(*map(complete, args), **{key: complete(kwargs[key]) for key in kwargs})

    return call
