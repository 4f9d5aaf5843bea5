"""Replaces the parts of torch that expect a device written in C++.

Such a device has an allocator, and tells C++ how many there are and which is current. This one
does neither, so these would crash, fail an assertion or land on the first device.
"""

import functools
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions

from tensorferry.integrations._emulated_npu import device, memory, selection


def apply() -> None:
    storage, tensor, accelerator = torch.UntypedStorage, torch.Tensor, torch.accelerator
    storage.__new__ = staticmethod(_new_storage)
    storage.new = lambda self: storage(0, device=self.device)
    storage.resize_ = _only_off_the_npu(storage.resize_)
    storage.pin_memory = tensor.pin_memory = _pin
    tensor.record_stream = lambda self, stream: None
    tensor.new = _on_its_own_device(tensor.new)
    tensor.new_tensor = _on_its_own_device(tensor.new_tensor)
    ForkingPickler.register(storage, _reduce_for_another_process)
    torch.autograd._engine_run_backward = _in_this_thread(torch.autograd._engine_run_backward)
    accelerator.synchronize = device.synchronize
    accelerator.empty_cache = device.empty_cache
    accelerator.current_device_index = selection.current_device
    accelerator.set_device_index = selection.set_device


def _new_storage(cls: type, *args: Any, **kwargs: Any) -> Any:
    where = kwargs.get("device")
    if where is None or torch.device(where).type != "npu":
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    host = torch._C.StorageBase.__new__(cls, *args, **{**kwargs, "device": "cpu"})
    whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(host)
    return memory.on_npu(whole, selection.index_of(where)).untyped_storage()


def _only_off_the_npu(resize: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(resize)
    def call(storage: Any, nbytes: int) -> Any:
        if storage.device.type == "npu":
            raise RuntimeError("a storage of the emulated NPU cannot be resized: resize its tensor")
        return resize(storage, nbytes)

    return call


def _pin(value: Any, device: Any = None) -> Any:
    """The device reads any host memory, so a copy is as good as pinned."""
    if value.device.type != "cpu":
        raise RuntimeError(f"only CPU memory can be pinned, and this is on {value.device}")
    return value.clone()


def _on_its_own_device(make: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make)
    def call(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if tensor.is_npu and kwargs.get("device") is None:
            args = args if args or kwargs else (0,)  # A bare `new()` would ignore the device.
            kwargs["device"] = tensor.device
        return make(tensor, *args, **kwargs)

    return call


def _in_this_thread(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    """Autograd has a thread for the first device only."""

    @functools.wraps(run_backward)
    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return run_backward(*args, **kwargs)

    return call


def _reduce_for_another_process(storage: Any) -> Any:
    """A copy, since torch shares only memory that it knows how to map."""
    if storage.device.type != "npu":
        return reductions.reduce_storage(storage)
    contents = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).cpu().numpy()
    return _restore, (contents, str(storage.device))


def _restore(contents: Any, where: str) -> Any:
    return torch.from_numpy(contents).to(where).untyped_storage()
