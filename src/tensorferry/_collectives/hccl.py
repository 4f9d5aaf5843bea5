"""Huawei's libhccl, and the calls of libascendcl that it needs beside it."""

import contextlib
import ctypes
import functools
import time
from collections.abc import Callable, Iterator
from ctypes import byref, c_int, c_uint32, c_uint64, c_void_p
from typing import Any

from tensorferry._errors import UnavailableError

ROOT_INFO_BYTES = 4108

OPERATIONS = {"sum": 0, "product": 1, "max": 2, "min": 3}
# The element types that every reducing call of libhccl takes.
REDUCIBLE = {"int8": 0, "int32": 2, "float16": 3, "float32": 4, "bfloat16": 11}
BYTES = 7

_RESULTS = {
    1: "a wrong parameter",
    2: "a null pointer",
    3: "a memory error",
    5: "not supported",
    9: "a timeout",
    19: "a network error",
    21: "an error at another rank",
    24: "out of memory",
}
_MAX_POLL_SECONDS = 0.002

_address, _count, _kind, _rank = c_void_p, c_uint64, c_int, c_uint32
_REDUCING = [_address, _address, _count, _kind, _kind]
# The arguments before the communicator and the stream.
_QUEUED: dict[str, list[Any]] = {
    "HcclAllReduce": _REDUCING,
    "HcclReduce": [*_REDUCING, _rank],
    "HcclReduceScatter": _REDUCING,
    "HcclBroadcast": [_address, _count, _kind, _rank],
    "HcclAllGather": [_address, _address, _count, _kind],
    "HcclSend": [_address, _count, _kind, _rank],
    "HcclRecv": [_address, _count, _kind, _rank],
}


def can_reduce(op: str, dtype: str) -> bool:
    return op in OPERATIONS and dtype in REDUCIBLE and (op, dtype) != ("product", "bfloat16")


@functools.cache
def _library(soname: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(soname)
    except OSError as error:
        raise UnavailableError(
            f"{soname} cannot be loaded ({error}): install CANN and source its set_env.sh"
        ) from None


def _call(name: str, *arguments: object) -> None:
    soname = "libhccl.so" if name.startswith("Hccl") else "libascendcl.so"
    function = getattr(_library(soname), name, None)
    if function is None:
        raise UnavailableError(f"{soname} has no {name}: upgrade CANN")
    _check(soname, name, function(*arguments))


def _check(soname: str, name: str, result: int) -> None:
    if result != 0:
        meaning = f" ({_RESULTS[result]})" if result in _RESULTS else ""
        raise UnavailableError(
            f"{name} of {soname} returned {result}{meaning}: "
            "check that each rank has an NPU of its own, and see CANN's log"
        )


@contextlib.contextmanager
def _on_device(index: int) -> Iterator[None]:
    before = c_void_p()
    had_one = _library("libascendcl.so").aclrtGetCurrentContext(byref(before)) == 0
    _call("aclrtSetDevice", index)
    try:
        yield
    finally:
        if had_one:
            _call("aclrtSetCurrentContext", before)


def new_root_info(device: int) -> bytearray:
    info = ctypes.create_string_buffer(ROOT_INFO_BYTES)
    with _on_device(device):
        _call("HcclGetRootInfo", info)
    return bytearray(info.raw)


class Communicator:
    """Making one returns once all its ranks do the same."""

    def __init__(self, size: int, root_info: bytearray, rank: int, device: int) -> None:
        self._device = device
        self._handle, self._stream = c_void_p(), c_void_p()
        info = ctypes.create_string_buffer(bytes(root_info), ROOT_INFO_BYTES)
        with _on_device(device):
            _call("HcclCommInitRootInfo", _rank(size), info, _rank(rank), byref(self._handle))
            _call("aclrtCreateStream", byref(self._stream))

    def run(
        self, name: str, arguments: list[int], memory: object, check: Callable[[], None]
    ) -> None:
        """Return once the call has run on the device. ``check`` may raise to end the wait."""
        typed = [kind(value) for kind, value in zip(_QUEUED[name], arguments, strict=True)]
        event = c_void_p()
        with _on_device(self._device):
            _call("aclrtCreateEvent", byref(event))
            # Queued work cannot be called back, so after a failure its memory must never be reused.
            _in_use[self] = memory
            _call(name, *typed, self._handle, self._stream)
            _call("aclrtRecordEvent", event, self._stream)
            self._wait(name, event, check)
            del _in_use[self]
            _call("aclrtDestroyEvent", event)

    def close(self) -> None:
        if self in _in_use:
            return  # Destroying it would wait for work that may never end.
        with _on_device(self._device):
            _call("HcclCommDestroy", self._handle)
            _call("aclrtDestroyStream", self._stream)

    def _wait(self, name: str, event: c_void_p, check: Callable[[], None]) -> None:
        started, happened, failure = time.monotonic(), c_int(), c_int()
        while True:
            _call("aclrtQueryEventStatus", event, byref(happened))
            _call("HcclGetCommAsyncError", self._handle, byref(failure))
            _check("libhccl.so", name, failure.value)
            if happened.value:
                return
            check()
            time.sleep(min((time.monotonic() - started) / 16, _MAX_POLL_SECONDS))


_in_use: dict[Communicator, object] = {}
