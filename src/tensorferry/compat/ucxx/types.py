"""Tags as objects."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Tag:
    value: int

    def __index__(self) -> int:
        return self.value


@dataclass(frozen=True, slots=True)
class TagMask:
    value: int


TagMaskFull = TagMask(2**64 - 1)
