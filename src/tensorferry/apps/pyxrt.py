"""The classes of XRT's Python binding: the vendor's where there is an NPU, else the CPU device's.

The choice is made when one of them is first used.
"""

from typing import TYPE_CHECKING

from tensorferry.apps import _backend, _xrt

if TYPE_CHECKING:
    from tensorferry.apps._xrt import *  # noqa: F403
else:
    __all__ = _xrt.__all__

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_backend.pyxrt(), name)

    def __dir__() -> list[str]:
        return __all__
