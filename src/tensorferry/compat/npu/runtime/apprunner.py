"""``npu.runtime.apprunner``: applications and their buffers."""

from tensorferry.apps import AppRunner, IPUAppAlreadyLoaded, PynqBuffer

__all__ = ["AppRunner", "IPUAppAlreadyLoaded", "PynqBuffer"]
