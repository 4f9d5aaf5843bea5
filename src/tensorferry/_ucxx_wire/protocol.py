"""What ucxx 0.52 puts into UCX's messages. Nothing here does I/O."""

import functools
import hashlib
import struct
from collections.abc import Hashable, Sequence
from typing import Any

from tensorferry._errors import InvalidArgumentError, PeerLostError, UnavailableError
from tensorferry._messaging.tags import forced

# The tag on which its sender receives, and a checksum of that.
GREETING = struct.Struct("=QQ")
# Comes before the bytes of an obj.
LENGTH = struct.Struct("=Q")
_FRAMES = 100
# Whether another header follows, a count of frames, which of them are CUDA's, and their sizes.
HEADER = struct.Struct(f"=?Q{4 * _FRAMES}x{_FRAMES}Q")
MAX_FRAMES = 1 << 20
# Says: host memory, for no callback, and with no header of the user's.
ACTIVE_HEADER = bytes(14)
ACTIVE_ID = 0


@functools.lru_cache(maxsize=1024)
def _digest(*numbers: int) -> int:
    return int.from_bytes(
        hashlib.sha1(repr(numbers).encode(), usedforsecurity=False).digest()[:8], "big"
    )


def expect(nbytes: int, expected: int) -> None:
    if nbytes != expected:
        raise PeerLostError(
            f"a part of {expected} bytes was due and {nbytes} came: "
            "the two ends must use the same kind of send and receive"
        )


def _unpack(layout: struct.Struct, part: bytes) -> tuple[Any, ...]:
    expect(len(part), layout.size)
    return layout.unpack(part)


def check_worker_address(address: bytes) -> None:
    # An address starts with its format number. UCX trusts the rest, and aborts on a bad number.
    if len(address) < 4 or address[0] & 0xF > 1:
        raise InvalidArgumentError("this is not the address of a UCX worker")


def greeting(own_tag: int) -> bytes:
    return GREETING.pack(own_tag, _digest(own_tag))


def tag_in(greeting: bytes) -> int:
    tag, checksum = _unpack(GREETING, greeting)
    if checksum != _digest(tag):
        raise PeerLostError("the peer uses UCX, but its greeting is not that of ucxx")
    return int(tag)


def wire_tag(receivers_tag: int | None, tag: Hashable, force_tag: bool) -> int:
    if force_tag and tag is not None:
        return forced(tag)
    if receivers_tag is None:
        raise UnavailableError(
            "an endpoint made from a worker address needs a tag and force_tag=True"
        )
    return receivers_tag if tag is None else _digest(receivers_tag, hash(tag))


def length_in(head: bytes) -> int:
    return int(_unpack(LENGTH, head)[0])


def headers(sizes: Sequence[int]) -> list[bytes]:
    """Pack the headers for frames of these sizes. All headers are sent before the first frame."""
    packed = []
    for start in range(0, len(sizes), _FRAMES):
        part = sizes[start : start + _FRAMES]
        more = start + _FRAMES < len(sizes)
        packed.append(HEADER.pack(more, len(part), *part, *[0] * (_FRAMES - len(part))))
    return packed


def read_header(header: bytes, sizes: list[int]) -> bool:
    """Add the sizes of its frames to those of the headers before, and say if another follows."""
    more, count, *listed = _unpack(HEADER, header)
    if count > _FRAMES or (more and count < _FRAMES):
        raise PeerLostError(f"the peer sent a header of {count} frames, which ucxx never does")
    sizes += listed[:count]
    if len(sizes) > MAX_FRAMES:
        raise PeerLostError(f"the peer announced over {MAX_FRAMES} frames")
    return bool(more)
