"""``npu.runtime.kernelinstance``: a kernel and its run-time parameters."""

from tensorferry.apps._parameters import KernelInstance

__all__ = ["KernelInstance"]
