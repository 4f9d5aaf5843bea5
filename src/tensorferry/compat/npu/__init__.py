"""Riallto's ``npu`` package, of which only ``npu.runtime`` is provided."""

from tensorferry.compat.npu import runtime

__all__ = ["runtime"]
