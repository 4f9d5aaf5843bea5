"""Chooses between the vendor's pyxrt with an NPU, and the CPU device."""

import importlib
import logging
import os
import re
from functools import cache
from types import ModuleType

from tensorferry._errors import InvalidArgumentError, UnavailableError
from tensorferry.apps import _xrt
from tensorferry.apps._xrt.devices import DESCRIPTION

_VARIABLE = "TENSORFERRY_APP_DEVICE"
# XRT also drives FPGA cards, which cannot run these applications.
_NPU_NAME = re.compile(r"npu|ipu|ryzen|phoenix", re.IGNORECASE)


def _vendor_pyxrt() -> ModuleType:
    try:
        module = importlib.import_module("pyxrt")
    except (ImportError, OSError) as error:
        raise UnavailableError(f"pyxrt cannot be imported ({error})") from error
    try:
        name = module.device(0).get_info(module.xrt_info_device.name)
    except Exception as error:
        raise UnavailableError(f"pyxrt cannot open a device ({error})") from error
    if not _NPU_NAME.search(name):
        raise UnavailableError(f"pyxrt's device {name!r} is not an NPU")
    return module


@cache
def pyxrt() -> ModuleType:
    """The module whose classes this process uses. It is chosen once, as they do not mix."""
    choice = os.environ.get(_VARIABLE) or "auto"
    if choice not in ("auto", "cpu", "npu"):
        raise InvalidArgumentError(f"{_VARIABLE} must be auto, cpu or npu, not {choice!r}")
    if choice == "cpu":
        return _xrt
    try:
        return _vendor_pyxrt()
    except UnavailableError as reason:
        if choice == "npu":
            raise UnavailableError(f"{_VARIABLE} asks for the NPU, but {reason}") from reason
        logging.getLogger("tensorferry.apps").warning("Using the %s: %s", DESCRIPTION, reason)
        return _xrt
