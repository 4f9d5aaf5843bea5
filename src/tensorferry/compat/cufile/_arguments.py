"""C's integer types, and the cells that arguments point at. A bad address raises."""

import operator
import struct
from typing import Any

from tensorferry import _native
from tensorferry.compat.cufile._errors import invalid

UINT = struct.Struct("I")
INT64 = struct.Struct("q")
SIZE = struct.Struct("Q")

_MAX_STRING_BYTES = 4096


def _ranged(value: int, low: int, high: int, name: str) -> int:
    number = operator.index(value)
    if not low <= number < high:
        raise OverflowError(f"{number} does not fit {name}")
    return number


def signed(value: int) -> int:
    return _ranged(value, -(1 << 63), 1 << 63, "a signed 64-bit integer")


def size_t(value: int) -> int:
    return _ranged(value, 0, 1 << 64, "size_t")


def unsigned_int(value: int) -> int:
    return _ranged(value, 0, 1 << 32, "unsigned int")


def address_of(structs: Any) -> int:
    """Where the original takes an array of structs by its address, we also take the array."""
    return signed(getattr(structs, "ptr", structs))


def read_bytes(address: int, nbytes: int, name: str) -> bytes:
    contents = _native.peek(address, nbytes) if signed(address) > 0 else b""
    if len(contents) < nbytes:
        raise invalid(f"{name} is null, or points at memory that cannot be read")
    return contents


def write_bytes(address: int, contents: bytes, name: str) -> None:
    if signed(address) <= 0 or _native.poke(address, contents) < len(contents):
        raise invalid(f"{name} is null, or points at memory that cannot be written")


def read_cell(address: int, kind: struct.Struct, name: str) -> int:
    return int(kind.unpack(read_bytes(address, kind.size, name))[0])


def read_string(address: int, name: str) -> str:
    text = bytearray()
    # By the byte, since the memory may end right after the string.
    while (byte := read_bytes(address + len(text), 1, name)) != b"\0":
        text += byte
        if len(text) > _MAX_STRING_BYTES:
            raise invalid(f"{name} is longer than {_MAX_STRING_BYTES} bytes")
    return text.decode(errors="replace")
