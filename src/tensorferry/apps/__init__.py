"""Runs Riallto's NPU applications, on an NPU or on the CPU."""

from tensorferry.apps._buffer import PynqBuffer
from tensorferry.apps._cpu.registry import register_kernel
from tensorferry.apps._errors import (
    AppFileError,
    AppRunError,
    AppTimeoutError,
    IPUAppAlreadyLoaded,
)
from tensorferry.apps._formats.sequence import Sequence
from tensorferry.apps._runner import AppRunner
from tensorferry.apps._writer import write_application

__all__ = [
    "AppFileError",
    "AppRunError",
    "AppRunner",
    "AppTimeoutError",
    "IPUAppAlreadyLoaded",
    "PynqBuffer",
    "Sequence",
    "register_kernel",
    "write_application",
]
