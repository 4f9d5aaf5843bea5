"""The .seq file: the instructions that each call sends."""

import os
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tensorferry.apps._errors import AppFileError
from tensorferry.apps._formats.files import StrPath, read_text
from tensorferry.apps._formats.operations import Operation, RTPOp, operation_at, parse_word

_DECIMAL = re.compile(r"[0-9]{1,10}")


def parse_operations(words: list[int], locate: Callable[[int], str]) -> list[Operation]:
    """The operations after the header. ``locate`` says where a word is, for error messages."""
    position = words[0]
    if not 1 <= position <= len(words):
        raise AppFileError(
            f"{locate(0)}: the header claims {position} words and there are {len(words)} in all, "
            "so this is cut off or is not a sequence"
        )
    operations = []
    while position < len(words):
        try:
            operations.append(operation_at(words, position))
        except AppFileError as error:
            raise AppFileError(f"{locate(position)}: {error}") from None
        position += operations[-1].words
    return operations


def _read_words(name: str, lines: list[str]) -> dict[int, int]:
    """The words of a file, by line number."""
    words = {}
    for number, line in enumerate(lines, start=1):
        digits, _, comment = (part.strip() for part in line.partition("#"))
        # Annotated files give their header in decimal, and only the comment tells.
        if comment.upper() == "RTP" and _DECIMAL.fullmatch(digits):
            digits = hex(int(digits))
        try:
            if digits:
                words[number] = parse_word(digits)
        except AppFileError as error:
            raise AppFileError(f"{name}, line {number}: {error}") from None
    if not words:
        raise AppFileError(f"{name}: the sequence is empty")
    return words


def _ends_inside_a_word(lines: list[str]) -> bool:
    """Whether an unterminated last line is narrower than the fixed-width words above it."""
    earlier = [word for line in lines[:-1] if (word := line.partition("#")[0].strip())]
    widths = {len(word) for word in earlier[-2:]}
    last = lines[-1].strip()
    return len(widths) == 1 and min(widths) >= 8 and 0 < len(last) < min(widths)


class Sequence:
    """An instruction sequence, with its run-time parameters open to change.

    ``operations`` lists what follows the header, and ``config_words`` its words as they were read.
    ``mlir_rtps[col, row][rtpidx]`` is the write of one parameter. That table is left empty
    unless ``first_parse`` says that the file still holds placeholders instead of values.
    """

    def __init__(self, binseq_file: StrPath, first_parse: bool = True) -> None:
        self._in_file = name = os.fspath(binseq_file)
        lines = read_text(name).split("\n")
        self._str_contents = [line.strip() for line in lines if line.strip()]
        if _ends_inside_a_word(lines):
            raise AppFileError(f"{name}, line {len(lines)}: cut off in the middle of a word")
        by_line = _read_words(name, lines)
        line_numbers, words = list(by_line), list(by_line.values())

        self.operations = parse_operations(words, lambda at: f"{name}, line {line_numbers[at]}")
        self.num_rtp_words = words[0]
        self.config_words = words[self.num_rtp_words :]
        header = words[1 : self.num_rtp_words]
        self.rtp = [half for word in header for half in (word & 0xFFFF, word >> 16)]
        self.mlir_rtps: dict[tuple[int, int], dict[int, RTPOp]] = {}
        for operation in self.operations:
            if first_parse and isinstance(operation, RTPOp):
                row, col = operation.coords
                self.mlir_rtps.setdefault((col, row), {})[operation.rtpidx] = operation

    @property
    def rtp_words(self) -> list[int]:
        """The header: its length, then ``rtp`` packed two halves to a word."""
        halves = np.array(self.rtp, dtype="<u2")
        return [len(halves) // 2 + 1, *halves.view("<u4").tolist()]

    @property
    def bin(self) -> list[int]:
        """Every word, with the parameters' present values."""
        return self.rtp_words + [word for operation in self.operations for word in operation.bin]

    @property
    def buffer(self) -> NDArray[np.uint32]:
        """``bin`` as a new array."""
        return np.array(self.bin, dtype=np.uint32)

    def txt(self, filename: StrPath, annotated: bool = False) -> None:
        """Write the words to a file that reads back the same, with descriptions if asked."""
        if annotated:
            lines = [f"{word} # RTP" for word in self.rtp_words]
            for operation in self.operations:
                first, *rest = (f"{word:#010x}" for word in operation.bin)
                lines += [f"{first} # OP {operation.str}", *rest]
        else:
            lines = [f"{word:#010x}" for word in self.bin]
        Path(filename).write_text("".join(f"{line}\n" for line in lines), encoding="ascii")
