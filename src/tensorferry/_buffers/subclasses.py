"""Refusing arrays and tensors whose meaning is more than their bytes."""

import sys
from typing import Any

import numpy as np

from tensorferry._errors import InvalidArgumentError

# Attributes that say where the memory comes from, and nothing about the values.
_OWNERSHIP: dict[type, tuple[str, ...]] = {np.memmap: ("_mmap", "filename", "offset", "mode")}
# NCHW, NHWC, ND and NCDHW, which torch_npu calls base formats, and that of an empty tensor.
_PLAIN_NPU_FORMATS = (0, 1, 2, 30, -1)


def ignore_attributes(kind: type, *names: str) -> None:
    """Let this subclass and its own subclasses pass in spite of these attributes."""
    _OWNERSHIP[kind] = names


def require_plain_array(array: Any) -> None:
    if isinstance(array, np.ndarray) and type(array) not in (np.ndarray, np.memmap):
        # Importing numpy.ma takes a while, and whoever has a masked array has done so.
        if (masked := sys.modules.get("numpy.ma")) and isinstance(array, masked.MaskedArray):
            raise InvalidArgumentError(
                "a masked array cannot be moved: pass its .data and its .mask, or .filled()"
            )
        _refuse_state(array, "np.asarray(...)")


def require_plain_tensor(torch: Any, tensor: Any) -> None:
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise InvalidArgumentError("a sparse, quantized or nested tensor cannot be moved")
    kind = type(tensor)
    if kind is torch.Tensor or kind is torch.nn.Parameter:
        return
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise InvalidArgumentError(
            f"a {kind.__name__} gives its memory a meaning of its own: "
            "pass the plain tensors that it is made of"
        )
    _refuse_state(tensor, ".as_subclass(torch.Tensor)")


def has_private_npu_format(tensor: Any) -> bool:
    """Whether torch_npu has tiled the tensor's memory in a way that its strides do not show."""
    torch_npu = sys.modules.get("torch_npu") if tensor.device.type == "npu" else None
    get_format = getattr(torch_npu, "get_npu_format", None)
    return get_format is not None and int(get_format(tensor)) not in _PLAIN_NPU_FORMATS


def _refuse_state(array: Any, remedy: str) -> None:
    slots = [name for kind in type(array).__mro__ for name in vars(kind).get("__slots__", ())]
    ignored = [name for kind in type(array).__mro__ for name in _OWNERSHIP.get(kind, ())]
    for name in (*getattr(array, "__dict__", ()), *slots):
        if name in ignored:
            continue
        value = getattr(array, name, None)
        # Flags and hooks, which frameworks set on their parameters, are no part of the values.
        if value is None or isinstance(value, bool) or callable(value) or name.startswith("__"):
            continue
        raise InvalidArgumentError(
            f"a {type(array).__name__} has state beside its elements, such as a mask or a scale, "
            f"that would be left behind ({name!r}): move that too, and pass {remedy}"
        )
