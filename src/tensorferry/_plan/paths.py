"""Places in a tree, and the choice among them that ``names`` makes."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias, TypeVar

from tensorferry._errors import InvalidArgumentError

T = TypeVar("T")
Path: TypeAlias = tuple[str | int, ...]

MAX_DEPTH = 100


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def _prefixes(name: str) -> Iterator[str]:
    return itertools.accumulate(name.split("."), "{}.{}".format)


class Selection:
    """Each name picks the entry with that dotted path, and all below it. None picks everything."""

    def __init__(self, names: Iterable[str] | None) -> None:
        self.names = (
            None if names is None else frozenset([names] if isinstance(names, str) else names)
        )
        for name in self.names or ():
            if not isinstance(name, str):
                raise TypeError(f"a name is text, not {type(name).__name__}")
        self._above = {prefix for name in self.names or () for prefix in _prefixes(name)}

    def picks(self, path: Path) -> bool:
        return self.names is None or not self.names.isdisjoint(_prefixes(dotted(path)))

    def reaches(self, path: Path) -> bool:
        """Whether it picks this entry, or something below it."""
        return not path or self.picks(path) or dotted(path) in self._above

    def among(self, nodes: Mapping[Path, T], source: str) -> Mapping[Path, T]:
        if self.names is None:
            return nodes
        picked = {path: node for path, node in nodes.items() if self.picks(path)}
        if missing := self.names.difference(*(_prefixes(dotted(path)) for path in picked)):
            raise InvalidArgumentError(f"{source} has nothing named {sorted(missing)}")
        return picked
