"""Riallto's ``npu`` package, of which only ``npu.runtime`` is provided."""
