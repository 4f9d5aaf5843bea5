"""What ucxx 0.52 puts into UCX's messages. Nothing here does I/O."""

import functools
import hashlib
import struct
from collections.abc import Hashable, Sequence

from tensorferry._errors import PeerLostError, UnavailableError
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


def greeting(own_tag: int) -> bytes:
    return GREETING.pack(own_tag, _digest(own_tag))


def tag_in(greeting: bytes) -> int:
    tag, checksum = GREETING.unpack(greeting)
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


def headers(sizes: Sequence[int]) -> list[bytes]:
    """They all come before the first frame."""
    packed = []
    for start in range(0, len(sizes), _FRAMES):
        part = sizes[start : start + _FRAMES]
        more = start + _FRAMES < len(sizes)
        packed.append(HEADER.pack(more, len(part), *part, *[0] * (_FRAMES - len(part))))
    return packed


def sizes_in(header: bytes) -> tuple[list[int], bool]:
    """The sizes of its frames, and whether another header follows."""
    more, count, *sizes = HEADER.unpack(header)
    if count > _FRAMES or (more and count < _FRAMES):
        raise PeerLostError(f"the peer sent a header of {count} frames, which ucxx never does")
    return sizes[:count], more
