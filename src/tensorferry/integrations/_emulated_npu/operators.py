"""Runs every operator of an npu tensor with the CPU's kernel, on the same memory."""

import functools
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from tensorferry.integrations._emulated_npu import memory, selection

aten = torch.ops.aten

# Registrations last for as long as their library.
_libraries: list[Any] = []

# These operators take CPU tensors, such as indices or lengths, beside those of a device.
_MIXING = ("aten::index", "aten::_index_put_impl", "aten::_ctc_loss", "aten::_pack_padded")

# On any device but the CPU they call fused kernels, which the CPU lacks.
_RECURRENT = [aten.lstm.input, aten.lstm.data, aten.gru.input, aten.gru.data]
_RECURRENT += [aten.lstm_cell.default, aten.gru_cell.default]


def register() -> None:
    everything, chosen = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([everything, chosen])
    everything.fallback(_run, "PrivateUse1")
    kernels: dict[Any, Any] = {
        aten._copy_from.default: _copy,
        aten._to_copy.default: _convert,
        aten.resize_.default: _resize,
        aten.set_.default: _clear,
    }
    # torch has kernels of its own for these, which expect the device to bring a library.
    for name in ("convolution", "convolution_backward"):
        overload = getattr(aten, name).default
        kernels[overload] = functools.partial(_run, overload)
    for overload, kernel in kernels.items():
        chosen.impl(overload, kernel, "PrivateUse1")
    # Resolving these lazy bits takes a copy, so the copy must see them unresolved.
    for key in ("Conjugate", "Negative"):
        chosen.impl(aten._copy_from.default, torch.library.fallthrough_kernel, key)
    for overload in _RECURRENT:
        for key in ("PrivateUse1", "AutogradPrivateUse1"):
            chosen.impl(overload, functools.partial(_run_on_copies, overload), key)


class _Call:
    """Takes one call's arguments to the CPU, and its results back."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._index: int | None = None
        self._aliases: dict[int, tuple[Any, Any]] = {}  # By the id of the npu tensor.

    def to_host(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.to_host(each) for each in value]
        if isinstance(value, torch.device) and value.type == "npu":
            self._index = selection.index_of(value)
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor):
            return value
        if value.device.type != "npu":
            if value.dim() > 0 and not self._name.startswith(_MIXING):
                raise self._mixed("npu", value.device)
            return value
        if self._index not in (None, value.device.index):
            raise self._mixed(f"npu:{self._index}", value.device)
        self._index = value.device.index
        if id(value) not in self._aliases:
            self._aliases[id(value)] = (value, memory.on_host(value))
        return self._aliases[id(value)][1]

    def follow_resized(self) -> None:
        """An ``out=`` argument takes the shape of the result."""
        for tensor, alias in self._aliases.values():
            if tensor.numel() == 0 and alias.shape != tensor.shape:
                storage = memory.on_npu(alias, tensor.device.index).untyped_storage()
            elif (alias.shape, alias.stride()) != (tensor.shape, tensor.stride()):
                storage = tensor.untyped_storage()
            else:
                continue
            memory.point_at(tensor, storage, *memory.layout_of(alias))

    def to_npu(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(self.to_npu(each) for each in value)
        if not isinstance(value, torch.Tensor):
            return value
        for tensor, alias in self._aliases.values():
            if value is alias:
                return tensor
        if value.layout is torch.strided and not value.untyped_storage().resizable():
            value = value.clone()  # It is a view of an argument, whose memory is only borrowed.
        return memory.on_npu(value, selection.index_of(self._index))

    def _mixed(self, one: object, other: object) -> RuntimeError:
        return RuntimeError(
            "Expected all tensors to be on the same device, "
            f"but {self._name} found at least two devices, {one} and {other}"
        )


def _run(overload: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = overload.name()
    if overload.is_view or name.startswith(("aten::set_.", "aten::is_set_to")):
        return overload.redispatch(memory.CPU_KERNEL, *args, **kwargs)  # They touch no memory.
    call = _Call(name)
    host_args = call.to_host(args)
    host_kwargs = {key: call.to_host(value) for key, value in kwargs.items()}
    try:
        result = overload(*host_args, **host_kwargs)
    except NotImplementedError as error:
        error.add_note(f"The emulated NPU runs {name} with the CPU's kernel.")
        raise
    call.follow_resized()
    return call.to_npu(result)


def _run_on_copies(overload: Any, /, *args: Any) -> Any:
    """Slower than ``_run``, but autograd can follow it."""
    result = overload(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args))
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(args[0].device), result)


def _convert(tensor: Any, *, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    """torch's own would ask for pinned memory when ``non_blocking``."""
    device = device or tensor.device
    if device.type != "npu":
        return aten._to_copy(memory.on_host(tensor), device=device, **options)
    index = selection.index_of(device)
    return memory.on_npu(aten._to_copy(memory.on_host(tensor), **options), index)


def _copy(source: Any, target: Any, non_blocking: bool = False) -> Any:
    host_source, host_target = (
        memory.on_host(tensor) if tensor.device.type == "npu" else tensor
        for tensor in (source, target)
    )
    host_target.copy_(host_source)
    return target


def _resize(tensor: Any, shape: Any, *, memory_format: Any = None) -> Any:
    if tuple(shape) == tensor.shape and memory_format is None:
        return tensor
    like = torch.empty(shape, dtype=tensor.dtype, device="meta", memory_format=memory_format)
    storage, offset = tensor.untyped_storage(), tensor.storage_offset()
    needed = (offset + like.numel()) * tensor.element_size()
    if needed > storage.nbytes():
        # Never in place: a region may be serving the old memory.
        old, storage = storage, torch.UntypedStorage(needed, device=tensor.device)
        memory.host_storage(storage)[: old.nbytes()].copy_(memory.host_storage(old))
    return memory.point_at(tensor, storage, offset, like.shape, like.stride())


def _clear(tensor: Any) -> Any:
    return memory.point_at(tensor, torch.UntypedStorage(0, device=tensor.device), 0, (0,), (1,))
