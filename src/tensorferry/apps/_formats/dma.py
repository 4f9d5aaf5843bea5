"""The three operations that drive an interface tile's DMA, as fields and as words."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from tensorferry.apps._errors import AppFileError
from tensorferry.apps._formats.operations import (
    DEFINE_DESCRIPTOR,
    WAIT_FOR_TOKEN,
    WRITE_WORD,
    Coord,
    createOpBin,
)

_QUEUE_ADDRESSES = {
    (False, 0): 0x1D204,
    (False, 1): 0x1D20C,
    (True, 0): 0x1D214,
    (True, 1): 0x1D21C,
}
_QUEUES = {address: queue for queue, address in _QUEUE_ADDRESSES.items()}
_BURST_BIT = 1 << 31
_VALID_BIT = 1 << 25


class _Field(NamedTuple):
    word: int
    shift: int
    width: int
    # Steps and counts are stored less one.
    bias: int = 0


_DESCRIPTOR_FIELDS = {
    "column": _Field(0, 16, 8),
    "argument": _Field(0, 4, 4),
    "number": _Field(0, 0, 4),
    "length": _Field(2, 0, 32),
    "offset": _Field(3, 0, 32),
    "wrap0": _Field(5, 20, 10),
    "step0": _Field(5, 0, 20, 1),
    "wrap1": _Field(6, 20, 10),
    "step1": _Field(6, 0, 20, 1),
    "step2": _Field(7, 0, 20, 1),
    "first_iteration": _Field(8, 26, 6),
    "iterations": _Field(8, 20, 6, 1),
    "iteration_step": _Field(8, 0, 20, 1),
}
_UNMODELLED_FEATURES = {
    "packet headers": _Field(4, 30, 1),
    "chaining": _Field(9, 26, 1),
    "locks": _Field(9, 12, 1),
}


def _extract(words: list[int], field: _Field) -> int:
    return (words[field.word] >> field.shift & (1 << field.width) - 1) + field.bias


class Channel(NamedTuple):
    """One direction of one DMA engine."""

    column: int
    to_array: bool
    number: int

    def __str__(self) -> str:
        direction = "input" if self.to_array else "output"
        return f"{direction} channel {self.number} of column {self.column}"


@dataclass(frozen=True)
class Descriptor:
    """Which words of which host buffer a transfer moves. Only ``offset`` counts bytes."""

    column: int
    argument: int
    number: int
    length: int
    offset: int = 0
    wrap0: int = 0
    step0: int = 1
    wrap1: int = 0
    step1: int = 1
    step2: int = 1
    first_iteration: int = 0
    iterations: int = 1
    iteration_step: int = 1

    @classmethod
    def decode(cls, words: list[int]) -> Self:
        fields = {name: _extract(words, field) for name, field in _DESCRIPTOR_FIELDS.items()}
        name = f"descriptor {fields['number']}"
        for feature, field in _UNMODELLED_FEATURES.items():
            if _extract(words, field):
                raise AppFileError(f"{name} uses {feature}, which the CPU device does not model")
        if not words[9] & _VALID_BIT:
            raise AppFileError(f"{name} is not marked valid")
        if fields["offset"] % 4:
            raise AppFileError(f"{name} has the offset {fields['offset']}, not a multiple of 4")
        return cls(**fields)

    def encode(self) -> list[int]:
        words = [0] * 10
        words[0] = createOpBin(DEFINE_DESCRIPTOR, Coord(1, 0), 0)
        words[6] = _BURST_BIT
        words[9] = _VALID_BIT
        for name, field in _DESCRIPTOR_FIELDS.items():
            stored = getattr(self, name) - field.bias
            if not 0 <= stored < 1 << field.width:
                raise AppFileError(f"a descriptor cannot hold {name} = {stored + field.bias}")
            words[field.word] |= stored << field.shift
        return words


@dataclass(frozen=True)
class Task:
    """The start of a descriptor on a channel."""

    channel: Channel
    descriptor: int
    runs: int
    sends_token: bool

    @classmethod
    def decode(cls, words: list[int]) -> Self:
        first, address, value = words
        column, row = first >> 16 & 0xFF, first >> 8 & 0xFF
        if row != 0 or address not in _QUEUES:
            raise AppFileError(
                f"the CPU device does not model register {address:#x} of tile ({column}, {row})"
            )
        channel = Channel(column, *_QUEUES[address])
        return cls(channel, value & 0xF, (value >> 16 & 0xFF) + 1, bool(value >> 31))

    def encode(self) -> list[int]:
        if not 1 <= self.runs <= 256:
            raise AppFileError(f"a transfer runs 1 to 256 times, not {self.runs}")
        return [
            createOpBin(WRITE_WORD, Coord(0, self.channel.column), 0),
            _QUEUE_ADDRESSES[self.channel.to_array, self.channel.number],
            self.sends_token << 31 | (self.runs - 1) << 16 | self.descriptor,
        ]


def decode_wait(words: list[int]) -> list[Channel]:
    """The channels from each of which a wait takes one token."""
    first, second = words
    column, row = first >> 16 & 0xFF, first >> 8 & 0xFF
    columns, rows = second >> 16 & 0xFF, second >> 8 & 0xFF
    if (row, rows) != (0, 1) or not columns:
        raise AppFileError(
            f"a wait covers {columns} columns and {rows} rows from row {row}, "
            "but only interface tiles send tokens"
        )
    return [Channel(column + i, bool(first & 1), second >> 24) for i in range(columns)]


def encode_wait(channel: Channel) -> list[int]:
    first = createOpBin(WAIT_FOR_TOKEN, Coord(0, channel.column), int(channel.to_array))
    return [first, channel.number << 24 | 1 << 16 | 1 << 8]
