"""Opening and closing the driver, and its properties and parameters."""

import builtins
import operator
import os
import struct
from enum import IntEnum
from typing import Any, TypeVar

from tensorferry.compat.cufile import _streams
from tensorferry.compat.cufile._arguments import read_string, size_t, write_bytes
from tensorferry.compat.cufile._enums import BoolConfigParameter as Switch
from tensorferry.compat.cufile._enums import DriverControlFlags, FeatureFlags, OpError
from tensorferry.compat.cufile._enums import SizeTConfigParameter as Size
from tensorferry.compat.cufile._enums import StringConfigParameter as Text
from tensorferry.compat.cufile._errors import failure, invalid
from tensorferry.compat.cufile._state import driver

Parameter = TypeVar("Parameter", bound=IntEnum)

# The last version of cuFile that has no function which we lack.
_VERSION = 1140
_PROPERTIES = struct.Struct("IIQQ8I")
_FEATURES = sum(1 << bit for bit in FeatureFlags if bit is not FeatureFlags.P2P_SUPPORTED)


def get_version() -> int:
    return _VERSION


def driver_open() -> None:
    """Opens are counted, and each needs its ``driver_close``."""
    with driver.lock:
        driver.opens += 1


def driver_close() -> None:
    """The last close waits for the streams, cancels the batches and forgets all else."""
    if driver.opens == 1:
        _streams.synchronize_all()
    with driver.lock:
        if driver.opens == 0:
            raise failure(OpError.DRIVER_NOT_INITIALIZED, "it is not open")
        driver.opens -= 1
        if driver.opens == 0:
            driver.release()


def use_count() -> int:
    return driver.opens


def driver_get_properties(props: int) -> None:
    """Fill the ``CUfileDrvProps_t`` at this address."""
    value = driver.settings.value
    control = (
        bool(value(Switch.PROPERTIES_USE_POLL_MODE)) << DriverControlFlags.USE_POLL_MODE
        | value(Switch.PROPERTIES_ALLOW_COMPAT_MODE) << DriverControlFlags.ALLOW_COMPAT_MODE
    )
    wide = value(Size.POLLTHRESHOLD_SIZE_KB), value(Size.PROPERTIES_MAX_DIRECT_IO_SIZE_KB)
    narrow = (
        value(Size.PROPERTIES_MAX_DEVICE_CACHE_SIZE_KB),
        value(Size.PROPERTIES_PER_BUFFER_CACHE_SIZE_KB),
        value(Size.PROPERTIES_MAX_DEVICE_PINNED_MEM_SIZE_KB),
        driver.settings.batch_capacity,
        value(Size.PROPERTIES_BATCH_IO_TIMEOUT_MS),
    )
    fitted = (min(each, (1 << 32) - 1) for each in narrow)
    write_bytes(props, _PROPERTIES.pack(0, 0, *wide, 0, control, _FEATURES, *fitted), "props")


def driver_set_poll_mode(poll: bool, poll_threshold_size: int) -> None:
    driver.settings.set(Size.POLLTHRESHOLD_SIZE_KB, _whole_pages(poll_threshold_size))
    driver.settings.set(Switch.PROPERTIES_USE_POLL_MODE, bool(poll))


def driver_set_max_direct_io_size(max_direct_io_size: int) -> None:
    """In KB. As in the original, it is ignored while the driver is open."""
    size = _whole_pages(max_direct_io_size)
    if not driver.opens:
        driver.settings.set(Size.PROPERTIES_MAX_DIRECT_IO_SIZE_KB, size)


def driver_set_max_cache_size(max_cache_size: int) -> None:
    driver.settings.set(Size.PROPERTIES_MAX_DEVICE_CACHE_SIZE_KB, size_t(max_cache_size))


def driver_set_max_pinned_mem_size(max_pinned_size: int) -> None:
    driver.settings.set(Size.PROPERTIES_MAX_DEVICE_PINNED_MEM_SIZE_KB, size_t(max_pinned_size))


def get_parameter_size_t(param: int) -> int:
    return int(_get(_known(Size, param)) or 0)


def get_parameter_bool(param: int) -> bool:
    return bool(_get(_known(Switch, param)))


def get_parameter_string(param: int, len: int) -> str:
    """``len`` is the room for it in bytes, with its terminating zero."""
    text: str = _get(_known(Text, param)) or ""
    if builtins.len(text.encode()) >= operator.index(len):
        raise invalid(f"the value does not fit in {len} bytes")
    return text


def set_parameter_size_t(param: int, value: int) -> None:
    _stage(_known(Size, param), size_t(value))


def set_parameter_bool(param: int, value: bool) -> None:
    _stage(_known(Switch, param), bool(value))


def set_parameter_string(param: int, desc_str: int) -> None:
    """``desc_str`` is the address of a C string."""
    driver.settings.set(_known(Text, param), read_string(desc_str, "desc_str"))


def _whole_pages(kilobytes: int) -> int:
    size = size_t(kilobytes)
    if size == 0 or size % 4:
        raise invalid(f"the size must be a positive multiple of 4 KB, not {size}")
    return size


def _known(kind: type[Parameter], number: int) -> Parameter:
    try:
        return kind(operator.index(number))
    except ValueError:
        raise invalid(f"{number} is no {kind.__name__}") from None


def _get(parameter: IntEnum) -> Any:
    settings = driver.settings
    value = settings.value(parameter) if driver.opens else settings.chosen(parameter)
    if value is None and parameter is Text.ENV_LOGFILE_PATH:
        value = os.environ.get("CUFILE_LOGFILE_PATH")
        if value is None:
            raise invalid(f"neither {parameter.name} nor CUFILE_LOGFILE_PATH has been set")
    return value


def _stage(parameter: IntEnum, value: int) -> None:
    with driver.lock:
        if driver.opens:
            raise failure(OpError.DRIVER_ALREADY_OPEN, f"set {parameter.name} before it opens")
        driver.settings.set(parameter, value)
