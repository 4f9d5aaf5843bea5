"""The same memory as a CPU tensor and as an npu one."""

from typing import Any

import torch

from tensorferry._buffers import emulated

_CPU = torch.device("cpu")
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def host_storage(storage: Any) -> Any:
    """Return a CPU storage over the same memory, so ``storage`` must outlive the result."""
    # One for all views of a storage, so that the CPU's kernels still notice when they overlap.
    if not hasattr(storage, "_host"):
        storage._host = torch._C._construct_storage_from_data_pointer(
            storage.data_ptr(), _CPU, storage.nbytes()
        )
    return storage._host


def on_host(tensor: Any) -> Any:
    """Return a CPU alias of ``tensor``, which must outlive it. An empty result can grow."""
    if tensor.numel() == 0:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_CPU)
    alias = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    alias.set_(host_storage(tensor.untyped_storage()), *layout_of(tensor))
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def on_npu(tensor: Any, index: int) -> Any:
    """Return an NPU alias of ``tensor`` that keeps its memory alive."""
    if tensor.layout is not torch.strided or tensor.is_quantized:
        raise NotImplementedError("the emulated NPU has no sparse or quantized tensors")
    whole = torch.empty(0, dtype=tensor.dtype, device=_CPU).set_(tensor.untyped_storage())
    labelled = emulated.labelled(whole, f"npu:{index}")
    return point_at(labelled, labelled.untyped_storage(), *layout_of(tensor))


def layout_of(tensor: Any) -> tuple[int, Any, Any]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def point_at(tensor: Any, storage: Any, offset: int, shape: Any, strides: Any) -> Any:
    setter = torch.ops.aten.set_.source_Storage_storage_offset
    return setter.redispatch(CPU_KERNEL, tensor, storage, offset, shape, strides)
