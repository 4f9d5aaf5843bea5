"""What an agent has registered, and the metadata in which it tells its peers."""

import dataclasses
import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import tensorferry as ferry
from tensorferry._engine.ranges import ADDRESS_LIMIT, RangeTable
from tensorferry.compat.nixl._descriptors import nixl_mem_t, rows_of
from tensorferry.compat.nixl._errors import (
    nixlInvalidParamError,
    nixlMismatchError,
    nixlNotFoundError,
)

_FORMAT = "tensorferry-nixl-1"


class Key(NamedTuple):
    kind: nixl_mem_t
    start: int
    nbytes: int
    device: int  # Of a file, its descriptor.

    @property
    def end(self) -> int:
        # NIXL takes a file that is registered with no length to have no end.
        unbounded = self.kind is nixl_mem_t.FILE_SEG and self.nbytes == 0
        return 2 * ADDRESS_LIMIT - 1 if unbounded else self.start + self.nbytes


def keys_of(descs: Any) -> list[Key]:
    return [Key(descs.getType(), *row) for row in descs._rows.tolist()]


class Coverage:
    """Which descriptors lie inside one registration."""

    def __init__(self, keys: Iterable[Key]) -> None:
        groups: dict[tuple[nixl_mem_t, int], list[Key]] = {}
        for key in keys:
            groups.setdefault((key.kind, key.device), []).append(key)
        self._tables = {place: RangeTable(group) for place, group in groups.items()}

    def require(self, kind: nixl_mem_t, rows: NDArray[np.int64], agent: str) -> None:
        devices = rows[:, 2]
        for device in set(devices.tolist()):
            own = rows[devices == device]
            table = self._tables.get((kind, device)) or RangeTable[Key]()
            if (indices := table.find(own[:, 0], own[:, 1])).min() < 0:
                start, nbytes, _ = own[indices.argmin()].tolist()
                raise nixlNotFoundError(
                    f"{nbytes} bytes at {start:#x} of {kind.name} {device} are not inside one "
                    f"known registration of the agent {agent!r}"
                )


class Entry(NamedTuple):
    ticket: ferry.Ticket
    serial: int  # Counts the agent's registrations.


@dataclasses.dataclass
class Metadata:
    name: str
    ticket: ferry.Ticket
    entries: dict[Key, Entry]
    # Up to this serial, a registration that is in neither `entries` nor `unlisted` has ended.
    as_of: int
    unlisted: list[int]  # The serials that a partial list leaves out.

    def encode(self) -> bytes:
        rows = [[*key, str(ticket), serial] for key, (ticket, serial) in self.entries.items()]
        fields = [_FORMAT, self.name, str(self.ticket), self.as_of, self.unlisted, rows]
        return json.dumps(fields).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Metadata":
        try:
            form, name, ticket, as_of, unlisted, rows = json.loads(data)
            if form != _FORMAT or not isinstance(name, str):
                raise ValueError(f"its format is not {_FORMAT}")
            entries = {
                Key(nixl_mem_t(kind), *rows_of([place], 3)[0].tolist()): Entry(
                    ferry.Ticket.parse(text), int(serial)
                )
                for kind, *place, text, serial in rows
            }
            return cls(name, ferry.Ticket.parse(ticket), entries, int(as_of), [*map(int, unlisted)])
        except (
            ValueError,
            TypeError,
            OverflowError,
            RecursionError,
            nixlInvalidParamError,
        ) as error:
            raise nixlMismatchError(
                f"this is not the metadata of an agent on the same drop-in: {error}"
            ) from None


class Peer:
    """An agent whose metadata has been added."""

    def __init__(self, engine: ferry.Engine, name: str, ticket: ferry.Ticket) -> None:
        self.name, self.ticket = name, ticket
        self.space = engine.attach(ticket)
        self.coverage = Coverage([])
        self._entries: dict[Key, Entry] = {}
        self._as_of = 0
        self._live: set[int] = set()  # The serials up to `_as_of` that had not ended by then.

    def merge(self, metadata: Metadata) -> None:
        """Metadata may come in any order, and a registration that has ended must not come back."""
        if metadata.as_of > self._as_of:
            self._as_of = metadata.as_of
            self._live = {*metadata.unlisted, *(each.serial for each in metadata.entries.values())}
        entries = {
            key: entry
            for key, entry in [*self._entries.items(), *metadata.entries.items()]
            if entry.serial in self._live
        }
        self.space.set_regions(
            (key.start, key.nbytes, each.ticket) for key, each in entries.items()
        )
        self._entries, self.coverage = entries, Coverage(entries)
