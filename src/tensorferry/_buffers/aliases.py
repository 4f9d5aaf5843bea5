"""Tracing an alias, such as ``np.from_dlpack(tensor)``, back to what owns its memory.

An alias keeps its tensor alive, but not the tensor's memory, which a resize or ``share_memory_()``
frees. torch has no API that leads back. So each kind of alias is made once from a known object, and
its pointers are followed only if they led to that object then.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensorferry import _native

_WORD = ctypes.sizeof(ctypes.c_void_p)
# Where DLManagedTensor and DLManagedTensorVersioned have their context, which the deleter follows.
_CONTEXT_AT = {False: 6, True: 1}
# The context of `at::from_blob` is the address and a std::function, which has two words of captures
# and then two function pointers.
_CAPTURE_AT, _INVOKER_AT = 1, 4

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_capsule_of = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(
    ("PyCapsule_New", ctypes.pythonapi)
)


# Takes the address of a borrowing storage's capture, and returns the lender.
_Follow = Callable[[int], Any]


class _Known(NamedTuple):
    # For each deleter of torch's DLPack exports, how to get from the context to the TensorImpl.
    exports: dict[int, Callable[[int], int]]
    # For the deleter and invoker of each kind of borrowing storage, how to get from its capture to
    # the lender.
    imports: dict[tuple[int, int], _Follow]
    import_deleters: set[int]


def tensor_behind(torch: Any, owner: object) -> Any:
    """The tensor whose memory ``owner`` stands for, or None. It takes a ``memory_owner``."""
    if isinstance(owner, torch.Tensor):
        return owner
    if type(owner).__name__ != "PyCapsule":
        return None
    name = _capsule_name(owner) or b""
    if name.removeprefix(b"numpy_") not in (b"dltensor", b"dltensor_versioned"):
        return None
    return _exported(torch, name.endswith(b"versioned"), _capsule_pointer(owner, name))


def tensor_exported_by(torch: Any, source: Any) -> Any:
    """The tensor that a wrapper hands out through DLPack, or None."""
    try:
        capsule = source.__dlpack__()
    except Exception:  # The object may export only once, or only with a version.
        return None
    return tensor_behind(torch, capsule)


def lender_of(torch: Any, hold: _native.StorageHold) -> Any:
    """The tensor from which ``from_numpy`` or ``from_dlpack`` has borrowed this memory, or None."""
    known = _known(torch)
    deleter, context = hold.origin
    if deleter not in known.import_deleters or not context:
        return None
    follow = known.imports.get((deleter, _word(context, _INVOKER_AT)))
    return follow(context + _CAPTURE_AT * _WORD) if follow else None


def _word(address: int, index: int = 0) -> int:
    return ctypes.c_size_t.from_address(address + index * _WORD).value


def _exported(torch: Any, versioned: bool, managed: int) -> Any:
    place = _CONTEXT_AT[versioned]
    follow = _known(torch).exports.get(_word(managed, place + 1))
    if follow is None:
        return None
    return torch._C._wrap_tensor_impl(_capsule_of(follow(_word(managed, place)), None, None))


def _behind_array(torch: Any, capture: int) -> Any:
    return tensor_behind(torch, _native.memory_owner(ctypes.py_object.from_address(capture).value))


def _behind_import(torch: Any, versioned: bool, capture: int) -> Any:
    return _exported(torch, versioned, _word(capture))


def _probe(address: int, index: int = 0) -> int:
    """Like ``_word``, but 0 where nothing is mapped."""
    return int.from_bytes(_native.peek(address + index * _WORD, _WORD), "little")


@functools.cache
def _known(torch: Any) -> _Known:
    known = _Known({}, {}, set())

    def learn_import(alias: Any, captured: int, follow: _Follow) -> None:
        deleter, context = _native.StorageHold(alias.untyped_storage(), True).origin
        if (_probe(context), _probe(context, _CAPTURE_AT)) == (alias.data_ptr(), captured):
            known.imports[deleter, _probe(context, _INVOKER_AT)] = follow
            known.import_deleters.add(deleter)

    # The caller may be inside a mode, such as that of fake tensors, that changes what is made.
    with torch.inference_mode(False), torch._C._DisableTorchDispatch():
        array = np.zeros(8, np.uint8)
        learn_import(torch.from_numpy(array), id(array), functools.partial(_behind_array, torch))
        for deleter, invoker in known.imports:
            _native.learn_numpy_import(deleter, invoker, _INVOKER_AT, _CAPTURE_AT)
        tensor = torch.zeros(8, dtype=torch.uint8, device="cpu")
        storage = tensor.untyped_storage()._cdata
        for versioned, place in _CONTEXT_AT.items():
            with contextlib.suppress(TypeError):  # An older torch has no versioned export.
                capsule = tensor.__dlpack__(**{"max_version": (1, 0)} if versioned else {})
                managed = _capsule_pointer(capsule, _capsule_name(capsule))
                context = _word(managed, place)
                # The context is the TensorImpl or starts with it. Its third word is its storage.
                if _probe(context, 2) == storage:
                    known.exports[_word(managed, place + 1)] = int
                elif _probe(_probe(context), 2) == storage:
                    known.exports[_word(managed, place + 1)] = _word
                follow = functools.partial(_behind_import, torch, versioned)
                learn_import(torch.from_dlpack(capsule), managed, follow)
    return known
