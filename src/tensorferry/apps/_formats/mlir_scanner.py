"""The lexical side of reading MLIR: patterns, types and the names in scope."""

import re
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple, TypeVar

from tensorferry.apps._errors import AppFileError
from tensorferry.apps._formats.graph import IntegerType, MemoryType, Tile

_T = TypeVar("_T")
_DEEPEST_NESTING = 32
# Far above any tile's memory, so that only a damaged size meets it.
_LARGEST_MEMORY = 64 << 20
_COMMENT_OR_STRING = re.compile(r'("[^"\n]*")|//[^\n]*')
_SPACE = re.compile(r"\s*")
# In a pattern, a space stands for any white space, and each of these words for one group.
_PLACEHOLDERS = {
    "VALUE": r"(%[\w$.]+)",
    "SYMBOL": r"@([\w$.]+)",
    "NUMBER": r"(-?(?:0x[0-9a-f]{1,16}|\d{1,20}))",
    "MEMREF": r"(memref<[^<>]*>)",
    "SCALAR": r"(\w+)",
    "LIST": r"([^()\[\]{}]*)",
}
_DESCRIPTIONS = {IntegerType: "an integer", MemoryType: "a memref", Tile: "a tile"}


class Subview(NamedTuple):
    length: int
    element: MemoryType


Kind = IntegerType | MemoryType | Subview | Tile


@cache
def _compile(pattern: str) -> re.Pattern[str]:
    pattern = pattern.replace(" ", r"\s*")
    for word, expansion in _PLACEHOLDERS.items():
        pattern = pattern.replace(word, expansion)
    return re.compile(pattern, re.IGNORECASE | re.ASCII)


def number(text: str) -> int:
    return int(text, 16 if "x" in text.lower() else 10)


def items(text: str) -> list[str]:
    """The entries of a comma-separated list."""
    return [item.strip() for item in text.split(",")] if text.strip() else []


class Scanner:
    def __init__(self, path: str, text: str) -> None:
        self._path = path
        self._text = _COMMENT_OR_STRING.sub(lambda match: match[1] or "", text)
        self._position = 0
        self._statement_start = 0
        self._statement_name = "module"
        self._kinds: ChainMap[str, Kind] = ChainMap()

    def error(self, cause: str) -> AppFileError:
        line = self._text.count("\n", 0, self._statement_start) + 1
        return AppFileError(f"{self._path}, line {line}: {cause}")

    def _skip_space(self) -> None:
        space = _SPACE.match(self._text, self._position)
        self._position = space.end() if space else self._position

    def accept(self, pattern: str) -> tuple[str, ...] | None:
        """The pattern's groups if it comes next, in which case it is consumed."""
        self._skip_space()
        match = _compile(pattern).match(self._text, self._position)
        if match is None:
            return None
        self._position = match.end()
        return match.groups("")

    def expect(self, pattern: str) -> tuple[str, ...]:
        groups = self.accept(pattern)
        if groups is None:
            found = self._text[self._position :].partition("\n")[0][:60]
            cause = f"unexpected {found!r}" if found else "the file is cut off"
            raise self.error(f"cannot read this {self._statement_name}: {cause}")
        return groups

    def statements(self) -> Iterator[tuple[str, str]]:
        """Open a block, and yield the result and lower-case name of each statement in it."""
        self.expect(r"\{")
        with self._scope():
            while self.accept(r"\}") is None:
                self._statement_start, self._statement_name = self._position, "statement"
                result, self._statement_name = self.expect(r"(?:VALUE = )?([a-z][\w.]*)")
                yield result, self._statement_name.lower()

    @contextmanager
    def _scope(self) -> Iterator[None]:
        if len(self._kinds.maps) > _DEEPEST_NESTING:
            raise self.error("blocks are nested too deeply")
        self._kinds = self._kinds.new_child()
        try:
            yield
        finally:
            self._kinds = self._kinds.parents

    def unknown_operation(self) -> AppFileError:
        if self._position == len(self._text):
            return self.error("the file is cut off")
        return self.error(f"unknown graph operation {self._statement_name}")

    def attributes(self) -> dict[str, str]:
        """An optional ``{name = value, ...}``, without quotes, sigils or types."""
        (text,) = self.accept(r"\{([^{}]*)\}") or ("",)
        return dict(re.findall(r'\b(\w+)\s*=\s*["@]?([-\w$.]+)', text))

    def define(self, name: str, kind: Kind) -> str:
        # Statements keep their values in one table a core, so a name must never hide another.
        if name in self._kinds:
            raise self.error(f"{name} is defined twice")
        if name:
            self._kinds[name] = kind
        return name

    def forget(self, name: str) -> None:
        del self._kinds[name]

    def kind_of(self, name: str) -> Kind:
        if name not in self._kinds:
            raise self.error(f"{name} is not defined")
        return self._kinds[name]

    def lookup(self, name: str, expected: type[_T]) -> _T:
        kind = self.kind_of(name)
        if not isinstance(kind, expected):
            raise self.error(f"{name} is not {_DESCRIPTIONS.get(expected, 'a subview')}")
        return kind

    def integer_type(self, text: str) -> IntegerType:
        if text == "index":
            return IntegerType(64, signed=True)
        match = re.fullmatch(r"([us]?)i(8|16|32|64)", text)
        if match is None:
            raise self.error(f"unsupported type {text}")
        return IntegerType(int(match[2]), signed=match[1] != "u")

    def memory_type(self, text: str) -> MemoryType:
        match = re.fullmatch(r"memref<((?:\d{1,10}x){0,32})(\w+)>", "".join(text.split()))
        if match is None:
            raise self.error(f"unsupported type {text}")
        shape = tuple(int(size) for size in match[1].split("x")[:-1])
        if floating := re.fullmatch(r"b?f(16|32|64)", match[2]):
            return MemoryType(shape, int(floating[1]) // 8, None)
        integer = self.integer_type(match[2])
        return MemoryType(shape, integer.bits // 8, integer)

    def tile_memory_type(self, text: str) -> MemoryType:
        """The type of memory that the device must allocate."""
        memory = self.memory_type(text)
        if not 0 < memory.nbytes <= _LARGEST_MEMORY:
            raise self.error(f"a tile cannot hold {text}")
        return memory

    def constant(self, result: str) -> int:
        """The rest of an ``arith.constant``."""
        digits, type_name = self.expect("NUMBER : SCALAR")
        integer = self.integer_type(type_name)
        self.define(result, integer)
        return integer.wrap(number(digits))
