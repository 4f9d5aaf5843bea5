"""``npu.runtime.pyxrt``: the classes of XRT's Python binding."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensorferry.apps._xrt import *  # noqa: F403
else:
    from tensorferry.apps.pyxrt import __all__, __dir__, __getattr__  # noqa: F401
