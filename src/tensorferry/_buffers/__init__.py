"""Where the bytes of arrays, tensors and other buffers are, and how to make new ones."""

from tensorferry._buffers.raw import Buffer
from tensorferry._buffers.spec import Spec
from tensorferry._buffers.view import View, is_buffer, on_stream, view_of

__all__ = ["Buffer", "Spec", "View", "is_buffer", "on_stream", "view_of"]
