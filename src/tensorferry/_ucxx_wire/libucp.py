"""The part of libucp's stable ABI that ucxx's protocol needs. UCX reads only the fields of a
structure that its mask names."""

import ctypes
import socket
import struct
from ctypes import (
    CFUNCTYPE,
    Structure,
    c_char_p,
    c_int,
    c_int8,
    c_size_t,
    c_ssize_t,
    c_uint,
    c_uint64,
    c_void_p,
)
from typing import Any

from tensorferry import _errors, _native, _ucx

OK = 0
IN_PROGRESS = 1
CANCELED = -16
CONNECTION_RESET = -25

_ERRORS: dict[int, type[_errors.FerryError]] = {
    -4: _errors.OutOfMemoryError,
    -5: _errors.InvalidArgumentError,
    -6: _errors.UnavailableError,  # Unreachable
    -9: _errors.OutOfRangeError,  # Message truncated
    -14: _errors.UnavailableError,  # No such device
    -15: _errors.UnavailableError,  # Busy
    -22: _errors.UnavailableError,  # Unsupported
    # The protocol has no goodbye, so these two may also mean that the peer has died.
    CANCELED: _errors.PeerClosedError,
    CONNECTION_RESET: _errors.PeerClosedError,
}

# UCX passes further arguments, which differ with the operation.
OnComplete = CFUNCTYPE(None, c_size_t, c_int8)
OnError = CFUNCTYPE(None, c_void_p, c_size_t, c_int8)
OnConnection = CFUNCTYPE(None, c_void_p, c_void_p)
OnActiveMessage = CFUNCTYPE(c_int8, c_void_p, c_void_p, c_size_t, c_size_t, c_size_t, c_size_t)

_ROOM_FOR_LATER_FIELDS = ("later", c_uint64 * 32)


class ContextParams(Structure):
    _fields_ = (("mask", c_uint64), ("features", c_uint64), _ROOM_FOR_LATER_FIELDS)
    FEATURES = 0b1110011  # Tags, RMA, wake-up, streams and active messages.


class WorkerParams(Structure):
    _fields_ = (("mask", c_uint64), ("thread_mode", c_int), _ROOM_FOR_LATER_FIELDS)
    SERIALIZED = 1


class SocketAddress(Structure):
    _fields_ = (("bytes", c_char_p), ("length", c_uint))

    @classmethod
    def of(cls, ip: str, port: int) -> "SocketAddress":
        if ":" in ip:
            family, rest = (
                socket.AF_INET6,
                bytes(4) + socket.inet_pton(socket.AF_INET6, ip) + bytes(4),
            )
        else:
            family, rest = socket.AF_INET, socket.inet_aton(ip) + bytes(8)
        packed = struct.pack("=H", family) + port.to_bytes(2, "big") + rest
        return cls(packed, len(packed))


class ListenerParams(Structure):
    _fields_ = (
        ("mask", c_uint64),
        ("address", SocketAddress),
        ("unused", c_void_p * 2),
        ("on_connection", OnConnection),
        _ROOM_FOR_LATER_FIELDS,
    )
    MASK = 0b101


class ListenerAttributes(Structure):
    _fields_ = (
        ("mask", c_uint64),
        ("family", ctypes.c_uint16),
        ("port", ctypes.c_uint16),
        _ROOM_FOR_LATER_FIELDS,
    )


class EndpointParams(Structure):
    _fields_ = (
        ("mask", c_uint64),
        ("worker_address", c_char_p),
        ("error_mode", c_int),
        ("on_error", OnError),
        ("unused", c_void_p * 2),
        ("flags", c_uint),
        ("address", SocketAddress),
        ("request", c_void_p),
        _ROOM_FOR_LATER_FIELDS,
    )
    TO_WORKER, HANDLES_ERRORS, TO_LISTENER, FROM_REQUEST = 0b1, 0b110, 0b110000, 0b1000000
    REPORT_LOST_PEER = CLIENT_SERVER = 1


class HandlerParams(Structure):
    _fields_ = (
        ("mask", c_uint64),
        ("id", c_uint),
        ("flags", c_uint),
        ("on_message", OnActiveMessage),
        _ROOM_FOR_LATER_FIELDS,
    )
    MASK = 0b101


class ActiveMessageInfo(Structure):
    _fields_ = (("attributes", c_uint64), ("endpoint", c_size_t))
    HAS_ENDPOINT, RENDEZVOUS = 1, 1 << 17


class RequestParams(Structure):
    _fields_ = (
        ("mask", c_uint),
        ("flags", c_uint),
        ("unused", c_void_p),
        ("on_complete", OnComplete),
        _ROOM_FOR_LATER_FIELDS,
    )
    # The memory type is named, and left at the host's 0, which spares UCX from looking it up.
    PLAIN, HAS_FLAGS, ALWAYS_REQUEST = 1 << 1 | 1 << 6, 1 << 4, 1 << 16
    # Each operation that we give a flag has its own meaning for the first.
    FORCE_CLOSE = WAIT_FOR_ALL = NAME_THE_SENDER = 1


class Received(Structure):
    _fields_ = (("tag", c_uint64), ("nbytes", c_size_t))


# A call that starts work returns 0, a request, or a negative status.
_STARTED, _STATUS, _P = c_ssize_t, c_int8, c_void_p
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "ucp_get_version": (None, _P, _P, _P),
    "ucp_config_read": (_STATUS, _P, _P, _P),
    "ucp_config_modify": (_STATUS, _P, c_char_p, c_char_p),
    "ucp_config_release": (None, _P),
    "ucp_init_version": (_STATUS, c_uint, c_uint, _P, _P, _P),
    "ucp_context_print_info": (None, _P, _P),
    "ucp_cleanup": (None, _P),
    "ucp_worker_create": (_STATUS, _P, _P, _P),
    "ucp_worker_destroy": (None, _P),
    "ucp_worker_get_address": (_STATUS, _P, _P, _P),
    "ucp_worker_release_address": (None, _P, _P),
    "ucp_worker_get_efd": (_STATUS, _P, _P),
    "ucp_worker_arm": (_STATUS, _P),
    "ucp_worker_signal": (_STATUS, _P),
    "ucp_worker_progress": (c_uint, _P),
    "ucp_worker_set_am_recv_handler": (_STATUS, _P, _P),
    "ucp_listener_create": (_STATUS, _P, _P, _P),
    "ucp_listener_query": (_STATUS, _P, _P),
    "ucp_listener_destroy": (None, _P),
    "ucp_ep_create": (_STATUS, _P, _P, _P),
    "ucp_ep_flush_nbx": (_STARTED, _P, _P),
    "ucp_ep_close_nbx": (_STARTED, _P, _P),
    "ucp_stream_send_nbx": (_STARTED, _P, _P, c_size_t, _P),
    "ucp_stream_recv_nbx": (_STARTED, _P, _P, c_size_t, _P, _P),
    "ucp_tag_send_nbx": (_STARTED, _P, _P, c_size_t, c_uint64, _P),
    "ucp_tag_probe_nb": (_P, _P, c_uint64, c_uint64, c_int, _P),
    "ucp_tag_msg_recv_nbx": (_STARTED, _P, _P, c_size_t, _P, _P),
    "ucp_am_send_nbx": (_STARTED, _P, c_uint, _P, c_size_t, _P, c_size_t, _P),
    "ucp_am_recv_data_nbx": (_STARTED, _P, _P, _P, c_size_t, _P),
    "ucp_request_free": (None, _P),
    "ucs_status_string": (c_char_p, _STATUS),
    "fmemopen": (_P, _P, c_size_t, c_char_p),
    "fclose": (c_int, _P),
}


class Library:
    """Has each of those functions as an attribute, without its ``ucp_``."""

    def __init__(self) -> None:
        _ucx.load(wheel_first=True)
        self.hold = _native.UcxHold()
        major, minor, release = c_uint(), c_uint(), c_uint()
        self.get_version(*map(ctypes.byref, (major, minor, release)))
        self.version = major.value, minor.value, release.value
        if self.version < (1, 19):
            raise _errors.UnavailableError(
                "ucxx's protocol needs UCX 1.19 or later, "
                f"and this process has {major.value}.{minor.value}: "
                "`pip install libucx-cu12`, or name another in TENSORFERRY_UCX_LIBRARY"
            )

    def __getattr__(self, name: str) -> Any:
        symbol = name if name in _FUNCTIONS else f"ucp_{name}"
        function = CFUNCTYPE(*_FUNCTIONS[symbol])(self.hold.find(symbol))
        setattr(self, name, function)
        return function

    def error(self, action: str, status: int) -> _errors.FerryError:
        kind = _ERRORS.get(status, _errors.PeerLostError)
        return kind(f"{action} failed: {self.ucs_status_string(status).decode()}")

    def make(self, action: str, function: Any, *arguments: Any) -> int:
        """Call a function whose last argument takes the handle that it makes."""
        made = c_size_t()
        if status := function(*arguments, ctypes.byref(made)):
            raise self.error(action, status)
        return made.value
