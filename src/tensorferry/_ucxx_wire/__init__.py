"""The protocol of ucxx 0.52, over the real libucp, for talking to processes that still run it."""

from tensorferry._ucxx_wire.node import Node

__all__ = ["Node"]
