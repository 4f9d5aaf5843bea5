"""What a share posts of its versions, and what its readers note of themselves."""

import contextlib
import hashlib
import json
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from tensorferry._engine import description
from tensorferry._engine.ticket import Ticket
from tensorferry._errors import FerryError, InvalidArgumentError, InvalidTicketError


def digest_of(manifest: bytes) -> str:
    return hashlib.sha256(manifest).hexdigest()[:32]


class Version(NamedTuple):
    number: int
    manifest: Ticket  # Of an empty region whose description is the manifest.
    digest: str
    ranks: list[Ticket]  # Of the regions that have each rank's bytes.
    leasable: list[bool]
    values: list[Any]

    def to_json(self) -> list[Any]:
        ranks = list(map(str, self.ranks))
        return [self.number, str(self.manifest), self.digest, ranks, self.leasable, self.values]

    @classmethod
    def from_json(cls, fields: Any, head: Ticket) -> Self:
        number, manifest, digest, ranks, leasable, values = fields
        if type(number) is not int or type(digest) is not str or len(ranks) != len(leasable):
            raise ValueError("a version's number, digest or ranks are impossible")
        tickets = [ticket_beside(head, text) for text in ranks]
        return cls(number, ticket_beside(head, manifest), digest, tickets, list(leasable), values)


def ticket_beside(head: Ticket, text: str) -> Ticket:
    """The address that led to the share's engine is known to work, unlike the one that it gives."""
    try:
        ticket = Ticket.parse(text)
    except InvalidTicketError as error:
        raise ValueError(str(error)) from None
    if ticket._owner != head._owner:
        return ticket
    return Ticket._make(head._address, ticket._owner, ticket._region, ticket._secret, head._others)


class Catalog(NamedTuple):
    versions: list[Version]  # Oldest first.
    live: bool = False  # The versions are no snapshots.
    room: int = 0  # How many versions stay beside the newest.

    def encode(self, **extras: Any) -> bytes:
        versions = [version.to_json() for version in self.versions]
        return description.encode(versions=versions, live=self.live, room=self.room, **extras)

    @classmethod
    def decode(cls, encoded: bytes, head: Ticket) -> Self:
        with description.decoding(encoded, head.address) as fields:
            if "versions" not in fields:
                raise InvalidArgumentError("this is the ticket of a region: use engine.open")
            versions = [Version.from_json(each, head) for each in fields["versions"]]
            return cls(versions, bool(fields["live"]), max(operator.index(fields["room"]), 0))

    def oldest_from(self, number: int) -> Version | None:
        return next((version for version in self.versions if version.number >= number), None)

    def staying(self, holds: Iterable[int | None]) -> list[Version]:
        """What outlasts the next publication: the oldest that are held, and then the newest."""
        wanted = (self.oldest_from(number) for number in set(holds) if number is not None)
        held = {version.number for version in wanted if version}
        idle = [each.number for each in reversed(self.versions) if each.number not in held]
        kept = [*sorted(held), *idle][: self.room]
        return [version for version in self.versions if version.number in kept]

    def has_room_for(self, number: int, notes: Iterable["Note"]) -> bool:
        """False if other readers' holds would crowd out a hold on ``number``."""
        version = self.oldest_from(number)
        staying = self.staying([number, *(note.fetching for note in notes)])
        return not self.room or version is None or version in staying

    def find(self, number: int) -> Version | None:
        return next((version for version in self.versions if version.number == number), None)


class Offer(NamedTuple):
    """A subscriber's staging buffer, from which others may read a version."""

    version: int
    ticket: str
    digest: str  # Of the table of runs that follows the bytes.
    runs: int
    host: str


class Note(NamedTuple):
    peer: str
    version: int | None = None
    # While the note is younger than `hold_seconds`, the share tries to keep its oldest version
    # from this number on. That names a version even if the number's own is gone on arrival.
    fetching: int | None = None
    hold_seconds: float = 0
    offer: Offer | None = None

    def encode(self) -> bytes:
        return json.dumps(self).encode()


def decode_notes(notes: Iterable[tuple[bytes, float]]) -> list[Note]:
    """One reader's nonsense must not fail the trainer or another reader, so that is left out."""
    decoded = []
    for text, age in notes:
        with contextlib.suppress(FerryError, *description.MALFORMED):
            note = Note(*json.loads(text))
            offer = None if note.offer is None else Offer(*note.offer)
            numbers = {type(note.version), type(note.fetching)} <= {int, type(None)}
            offers = offer is None or tuple(map(type, offer)) == (int, str, str, int, str)
            if type(note.peer) is str and numbers and offers:
                fetching = note.fetching if age < note.hold_seconds else None
                decoded.append(note._replace(fetching=fetching, offer=offer))
    return decoded
