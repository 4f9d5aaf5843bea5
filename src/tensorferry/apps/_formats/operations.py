"""The words and operations of an instruction sequence."""

import builtins
import operator
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorferry._errors import InvalidArgumentError
from tensorferry.apps._errors import AppFileError

WRITE_WORD = 2
WAIT_FOR_TOKEN = 3
DEFINE_DESCRIPTOR = 6
WORD_MASK = 0xFFFFFFFF

_LAST_OPCODE = 13
_WORDS_BY_OPCODE = {
    0: 1, 1: 9, 2: 3, 3: 2, 4: 11, 5: 10, 6: 10, 7: 11, 8: 11, 10: 2, 11: 9, 12: 9, 13: 3,
}  # fmt: skip
_HEXADECIMAL = re.compile(r"(?:0[xX])?[0-9a-fA-F]+")


class Coord(NamedTuple):
    """The place of a tile in the array."""

    row: int
    col: int


def isIT(coord: Coord) -> bool:
    """Whether this is an interface tile."""
    return coord.row == 0


def isMT(coord: Coord) -> bool:
    """Whether this is a memory tile."""
    return coord.row == 1


def isCT(coord: Coord) -> bool:
    """Whether this is a compute tile."""
    return coord.row >= 2


def parse_word(s: str) -> int:
    """Read one 32-bit word. It is hexadecimal with or without ``0x``, so ``10`` is sixteen."""
    digits = s.strip()
    if not _HEXADECIMAL.fullmatch(digits):
        raise AppFileError(f"{digits[:40]!r} is not a hexadecimal word")
    word = int(digits, 16)
    if word > WORD_MASK:
        raise AppFileError(f"{digits[:40]!r} does not fit in 32 bits")
    return word


def to_word(value: int, what: str) -> int:
    """A signed or unsigned integer as the word that carries it."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {value!r}") from None
    if not -(1 << 31) <= number <= WORD_MASK:
        raise InvalidArgumentError(f"{what} is {number}, which does not fit in 32 bits")
    return number & WORD_MASK


def createOpBin(opcode: int, coords: Coord, bdId: int) -> int:
    """Pack the first word of an operation."""
    row, col = coords
    fields = {"opcode": opcode, "col": col, "row": row, "bdId": bdId}
    for name, value in fields.items():
        if not 0 <= value <= 0xFF:
            raise InvalidArgumentError(f"{name} is {value}, which does not fit in 8 bits")
    return int.from_bytes(bytes(fields.values()), "big")


def _opcode(word: int) -> int:
    opcode = int(word) >> 24 & 0xFF
    if opcode > _LAST_OPCODE:
        raise AppFileError(f"unknown opcode {opcode} in the word {word:#010x}")
    return opcode


def ParseOpCodeString(word: int) -> str:
    """The name of the opcode in an operation's first word."""
    opcode = _opcode(word)
    return "SetRTP" if opcode == WRITE_WORD else f"Op{opcode}"


def ParseTileCoords(word: int) -> Coord:
    """The tile that an operation's first word names."""
    return Coord(row=int(word) >> 8 & 0xFF, col=int(word) >> 16 & 0xFF)


def ParseBDId(word: int) -> int:
    """The low byte of an operation's first word."""
    return int(word) & 0xFF


@dataclass
class Operation:
    """One operation of a sequence. ``config`` holds all of its ``words`` words."""

    opcode: int = 0
    words: int = 1
    bdId: int = 0
    coords: Coord = Coord(0, 0)  # noqa: RUF009 (immutable)
    config: list[int] = field(default_factory=list)

    @property
    def bin(self) -> list[int]:
        """The operation's words."""
        return self.config

    @property
    def str(self) -> builtins.str:
        """A one-line description."""
        row, col = self.coords
        return f"{type(self).__name__} row={row} col={col} bdId={self.bdId}"


@dataclass
class RTPOp(Operation):
    """The write of a run-time parameter. ``rtpidx`` is the value that the file held."""

    opcode: int = WRITE_WORD
    words: int = 3
    addr: int = 0
    value: int = 0
    rtpidx: int = 0

    @property
    def bin(self) -> list[int]:
        """The operation's words. A negative value travels as two's complement."""
        row, col = self.coords
        what = f"the run-time parameter at {self.addr:#x} of tile ({col}, {row})"
        return [
            createOpBin(self.opcode, self.coords, self.bdId),
            self.addr,
            to_word(self.value, what),
        ]

    @property
    def str(self) -> builtins.str:
        """A one-line description."""
        return f"{super().str} addr={self.addr:#x} value={self.value}"


def operation_at(words: list[int], start: int) -> Operation:
    """The operation whose first word is ``words[start]``."""
    if start >= len(words):
        raise AppFileError("there are no words left to read an operation from")
    first = words[start]
    opcode = _opcode(first)
    length = _WORDS_BY_OPCODE.get(opcode)
    if length is None:
        raise AppFileError(f"opcode {opcode} in the word {first:#010x} has no known length")
    config = [int(word) for word in words[start : start + length]]
    if len(config) < length:
        raise AppFileError(f"cut off: opcode {opcode} has {len(config)} of its {length} words")
    coords, low_byte = ParseTileCoords(first), ParseBDId(first)
    if opcode == WRITE_WORD and isCT(coords):
        _, address, value = config
        return RTPOp(bdId=low_byte, coords=coords, addr=address, value=value, rtpidx=value)
    return Operation(opcode, length, low_byte, coords, config)


def OperationFactory(words: list[int]) -> tuple[Operation, list[int]]:
    """The first operation in ``words``, and the words after it."""
    operation = operation_at(words, 0)
    return operation, words[operation.words :]
