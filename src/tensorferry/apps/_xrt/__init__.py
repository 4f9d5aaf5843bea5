"""The classes of pyxrt, over the CPU device."""

from tensorferry.apps._xrt.binary import (
    uuid,
    xclbin,
    xclbinip_vector,
    xclbinkernel_vector,
    xclbinmem_vector,
)
from tensorferry.apps._xrt.buffers import bo
from tensorferry.apps._xrt.devices import device, hw_context
from tensorferry.apps._xrt.enums import ert_cmd_state, xclBOSyncDirection, xrt_info_device
from tensorferry.apps._xrt.runs import kernel, run

__all__ = [
    "bo",
    "device",
    "ert_cmd_state",
    "hw_context",
    "kernel",
    "run",
    "uuid",
    "xclBOSyncDirection",
    "xclbin",
    "xclbinip_vector",
    "xclbinkernel_vector",
    "xclbinmem_vector",
    "xrt_info_device",
]
