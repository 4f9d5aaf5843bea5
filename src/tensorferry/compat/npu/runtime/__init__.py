"""``npu.runtime``: loads applications and runs them on NumPy arrays."""

from typing import TYPE_CHECKING

from tensorferry.compat.npu.runtime import kernelinstance, pyxrt
from tensorferry.compat.npu.runtime.aie_host_utils import print_dolphin
from tensorferry.compat.npu.runtime.apprunner import AppRunner, PynqBuffer
from tensorferry.compat.npu.runtime.sequence import Sequence

__all__ = [
    "AppRunner",
    "PynqBuffer",
    "Sequence",
    "bo",
    "device",
    "hw_context",
    "kernel",
    "kernelinstance",
    "print_dolphin",
    "pyxrt",
    "xclBOSyncDirection",
    "xclbin",
]

if TYPE_CHECKING:
    from tensorferry.apps._xrt import bo, device, hw_context, kernel, xclbin, xclBOSyncDirection
else:
    # Importing must not look for an NPU, so pyxrt's names are fetched on first use.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(pyxrt, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
