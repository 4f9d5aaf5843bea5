"""The region that a share's ticket names. Rank 0 has it, and decides there what is published."""

from typing import Any

from tensorferry import _native
from tensorferry._engine import description
from tensorferry._engine.closing import Closing
from tensorferry._engine.engine import CoreEngine
from tensorferry._engine.region import Region
from tensorferry._engine.ticket import Ticket
from tensorferry._errors import InvalidArgumentError
from tensorferry._plan.describing import merge
from tensorferry._plan.manifest import Manifest
from tensorferry._weights.catalog import Catalog, Note, Version, decode_notes, digest_of
from tensorferry._weights.urls import Url


class Head(Closing):
    """A publication has two steps, each of which gets a contribution from every rank."""

    def __init__(
        self, engine: CoreEngine, name: str | None, keep: int, live: bool, extras: dict[str, Any]
    ) -> None:
        self._engine = engine
        self._name = name
        self._extras = extras
        self._catalog = Catalog([], live, 0 if live else keep - 1)
        self._region = engine._register([], False, self._catalog.encode(**extras))
        self._published: int | None = None
        self._ranks: dict[int, Manifest] = {}
        self._manifests: dict[str, Region] = {}

    def prepare(self, contributions: list[Any]) -> Any:
        """Decide the version's number and, if a rank's layout is new, which parts each stores."""
        numbers, manifests, values = zip(*contributions, strict=True)
        self._number = self._checked_number(numbers)
        stored = self._merge(manifests) if any(manifests) else None
        self._values = [values[rank][position] for rank, position in self._value_sources]
        held = [version.number for version in self._catalog.versions]
        return {"number": self._number, "held": held, "stored": stored}

    def publish(self, contributions: list[Any]) -> Any:
        """List the version that every rank has now stored, and decide which others stay."""
        tickets, leasable = zip(*contributions, strict=True)
        manifest, ranks = self._manifests[self._digest].ticket, list(map(Ticket.parse, tickets))
        version = Version(self._number, manifest, self._digest, ranks, list(leasable), self._values)
        # First, so that Ctrl-C here cannot lead to two versions with one number.
        is_first, self._published = self._published is None, self._number
        staying = self._catalog.staying(note.fetching for note in self.notes())
        self._post(self._catalog._replace(versions=[*staying, version]))
        if is_first and self._name is not None:
            self._engine._allow_look_ups()
            self._region._native.give_name(self._name)
        url = None if self._name is None else str(Url(self._engine._address, self._name))
        held = [version.number for version in self._catalog.versions]
        return {"held": held, "ticket": str(self._region.ticket), "url": url}

    def withdraw(self) -> None:
        self._post(self._catalog._replace(versions=[]))

    def notes(self) -> list[Note]:
        return decode_notes(_native.decode_notes(self._region._native.notes()))

    def close(self) -> None:
        for region in [self._region, *self._manifests.values()]:
            region.close()

    def _checked_number(self, numbers: tuple[int | None, ...]) -> int:
        following = 0 if self._published is None else self._published + 1
        first, *others = (following if number is None else number for number in numbers)
        for rank, number in enumerate(others, 1):
            if number != first:
                raise InvalidArgumentError(
                    f"rank 0 publishes version {first}, and rank {rank} version {number}"
                )
        if first < following:
            raise InvalidArgumentError(
                f"version {first} cannot follow version {self._published}: numbers must rise"
            )
        return first

    def _merge(self, changed: tuple[Any, ...]) -> list[Any]:
        """Return the distinct lists of parts to store, and for each rank the index of its own."""
        for rank, manifest in enumerate(changed):
            if manifest:
                self._ranks[rank] = Manifest.from_json(manifest) if rank else manifest
        manifest, stored, self._value_sources = merge([self._ranks[n] for n in range(len(changed))])
        encoded = description.encode(**manifest.to_json())
        self._digest = digest_of(encoded)
        if self._digest not in self._manifests:
            self._manifests[self._digest] = self._engine._register([], False, encoded)
        distinct: dict[tuple[int, ...], int] = {}
        indices = [distinct.setdefault(tuple(parts), len(distinct)) for parts in stored]
        return [list(distinct), indices]

    def _post(self, catalog: Catalog) -> None:
        self._region._native.post(catalog.encode(**self._extras))
        self._catalog = catalog
        used = {self._digest, *(version.digest for version in catalog.versions)}
        for digest in set(self._manifests) - used:
            self._manifests.pop(digest).close()
