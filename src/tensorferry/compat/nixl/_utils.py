"""``nixl._utils``, with which NIXL's examples allocate and compare raw memory."""

import ctypes

from tensorferry._buffers import at_address, copy

_allocated: dict[int, ctypes.Array[ctypes.c_char]] = {}


def malloc_passthru(size: int) -> int:
    memory = ctypes.create_string_buffer(max(size, 1))
    _allocated[ctypes.addressof(memory)] = memory
    return ctypes.addressof(memory)


def free_passthru(address: int) -> None:
    del _allocated[address]


def ba_buf(address: int, size: int) -> None:
    copy(at_address(address, size), b"\xba" * size)


def verify_transfer(first: int, second: int, size: int) -> None:
    contents = bytearray(size), bytearray(size)
    for target, address in zip(contents, (first, second), strict=True):
        copy(target, at_address(address, size))
    if contents[0] != contents[1]:
        raise AssertionError(f"the {size} bytes at {first:#x} and at {second:#x} differ")
