"""Where the bytes of arrays, tensors and other buffers are, and how to make new ones."""

from tensorferry._buffers.device_array import DeviceArray
from tensorferry._buffers.raw import Buffer, at_address
from tensorferry._buffers.spec import Spec
from tensorferry._buffers.view import View, is_buffer, mark_stream, on_stream, view_of
from tensorferry._native import copy

__all__ = [
    "Buffer",
    "DeviceArray",
    "Spec",
    "View",
    "at_address",
    "copy",
    "is_buffer",
    "mark_stream",
    "on_stream",
    "view_of",
]
