"""Turns a user's tag into the `MatchKey` that the native `TagMatcher` compares."""

import functools
import hashlib
import operator
from collections.abc import Hashable
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

from tensorferry import _native

Tag: TypeAlias = Hashable
MatchKey: TypeAlias = tuple[int, int]


class Probed(NamedTuple):
    """A message that has arrived."""

    tag: int
    nbytes: int
    claim: Any = None
    """Set if the probe removed the message, and then only the prober knows what it is."""


class Space(IntEnum):
    """Equal numbers in different spaces do not match."""

    NUMBER = 0
    HASHED = 1
    UNTAGGED = 2
    ACTIVE = _native.ACTIVE
    POOLED = _native.POOLED


def key_of(tag: Tag) -> MatchKey:
    if type(tag) is int and 0 <= tag < 1 << 64:
        return 0, tag
    if isinstance(tag, str | bytes | tuple):
        return Space.HASHED, _digest(_plain(tag))
    number = _number(tag)
    return (Space.NUMBER, number) if 0 <= number < 1 << 64 else (Space.HASHED, _digest(number))


def _number(tag: object) -> int:
    try:
        return operator.index(tag)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(
            f"a tag is an integer, text, bytes or a tuple of those, not {type(tag).__name__}"
        ) from None


def _plain(tag: object) -> Hashable:
    """Without subclasses, whose repr would differ from that of an equal tag."""
    if isinstance(tag, str):
        return str.__str__(tag)
    if isinstance(tag, tuple):
        return tuple(map(_plain, tag))
    return bytes(tag) if isinstance(tag, bytes) else _number(tag)


@functools.lru_cache(maxsize=1024)
def _digest(tag: Hashable) -> int:
    # Not hash(), which gives text another value in each process.
    return int.from_bytes(hashlib.blake2b(ascii(tag).encode(), digest_size=8).digest())


def forced(tag: Any) -> int:
    """The number of a tag that ucxx's ``force_tag`` leaves as it is."""
    number = operator.index(tag)
    if not 0 <= number < 1 << 64:
        raise OverflowError(f"a forced tag has 64 bits and no sign, which {number} does not")
    return number
