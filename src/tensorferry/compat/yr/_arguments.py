"""The original's argument rules: a wrong type raises, and a wrong value gives ``kInvalid``."""

import array
import functools
import operator
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry import InvalidArgumentError
from tensorferry._engine.address import Address

Numbers = NDArray[np.uint64]

_DEVICE = re.compile(r"cpu|(?:npu|cuda):([0-9]+)")


def text(name: str, value: object) -> str:
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="replace")
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, not {type(value).__name__}")
    return value


def number(name: str, value: Any) -> int:
    try:
        if 0 <= (whole := operator.index(value)) < 1 << 64:
            return whole
    except TypeError:
        pass
    raise TypeError(f"{name} must be an unsigned 64-bit integer, not {value!r}")


def numbers(name: str, values: Any) -> Numbers:
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "iu":
        if not (values < 0).any():
            return values.astype(np.uint64)
    elif not isinstance(values, str | bytes | bytearray | dict):
        try:
            return np.frombuffer(array.array("Q", iter(values)), np.uint64)
        except (TypeError, OverflowError):
            pass
    raise TypeError(f"{name} must be a list of unsigned 64-bit integers")


@functools.lru_cache(maxsize=1024)
def target(hostname: str) -> Address:
    address = Address.parse(hostname)
    if address.port == 0:
        raise InvalidArgumentError(f"the target {hostname!r} has port 0")
    return address


def check_device(name: str) -> None:
    match = _DEVICE.fullmatch(name)
    digits = ((match and match[1]) or "").lstrip("0")
    if not match or len(digits) > 10 or int(digits or 0) >= 1 << 31:
        raise InvalidArgumentError(f"device_name must be npu:N, cuda:N or cpu, not {name!r}")


def check_batch(**columns: Numbers) -> None:
    sizes = {name: len(column) for name, column in columns.items()}
    if len(set(sizes.values())) > 1:
        raise InvalidArgumentError(f"the lists differ in length: {sizes}")
    if 0 in sizes.values():
        raise InvalidArgumentError(f"{next(iter(sizes))} is empty")


def check_positive(**columns: Numbers) -> None:
    for name, column in columns.items():
        if not column.all():
            raise InvalidArgumentError(f"entry {column.argmin()} of {name} is 0")
