"""The name of a region and the right to use it, in one small value."""

import base64
import binascii
import operator
import re
import struct
import zlib
from collections.abc import Iterable
from typing import Any, Self

from tensorferry._engine.address import MAX_ADDRESSES, Address
from tensorferry._errors import InvalidArgumentError, InvalidTicketError

_VERSION = 1
_FIELDS = struct.Struct("<16sQ16s")
_CHECKSUM = struct.Struct("<I")
_FORM = re.compile(r"ferry(\d{1,4})-(.*)", re.ASCII | re.DOTALL)


class Ticket:
    """Opens one region from any process on any host. Whoever holds it can read that region.

    It is hashable and picklable, ``str`` gives text for ``parse``, and ``repr`` hides the secret.
    """

    __slots__ = ("_address", "_others", "_owner", "_region", "_secret")

    _address: Address
    _others: tuple[Address, ...]  # Further paths to the owner.
    _owner: bytes
    _region: int
    _secret: bytes

    def __init__(self) -> None:
        raise TypeError("a ticket comes from region.ticket or Ticket.parse(text)")

    @classmethod
    def _make(
        cls,
        address: Address,
        owner: bytes,
        region: int,
        secret: bytes,
        others: Iterable[Address] = (),
    ) -> Self:
        ticket = object.__new__(cls)
        ticket._address, ticket._others, ticket._owner = address, tuple(others), owner
        ticket._region, ticket._secret = region, secret
        return ticket

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read what ``str(ticket)`` gave. White space around it is ignored."""
        if not isinstance(text, str):
            raise TypeError(f"a ticket is a Ticket or its text, not {type(text).__name__}")
        match = _FORM.fullmatch(text.strip().removeprefix("\ufeff"))
        if not match:
            raise InvalidTicketError(f"this is not a ticket, which starts with 'ferry{_VERSION}-'")
        if int(match[1]) != _VERSION:
            raise InvalidTicketError(
                f"the ticket has version {match[1]}, and this tensorferry reads version {_VERSION}"
            )
        try:
            packed = base64.urlsafe_b64decode(match[2] + "==")[: -_CHECKSUM.size]
            address, *others = map(Address.parse, packed[_FIELDS.size :].decode("ascii").split(","))
            owner, region, secret = _FIELDS.unpack_from(packed)
            ticket = cls._make(address, owner, region, secret, others[: MAX_ADDRESSES - 1])
            # Compares the checksum, and whatever the decoder passed over.
            intact = str(ticket) == match[0]
        except (binascii.Error, struct.error, InvalidArgumentError, ValueError):
            intact = False
        if not intact:
            raise InvalidTicketError("the ticket is damaged or cut short: copy all of it again")
        return ticket

    @property
    def address(self) -> str:
        """The owner's ``host:port``, or the first if it has several."""
        return str(self._address)

    @property
    def _credential(self) -> bytes:
        """The region's id and secret, as a handshake takes them."""
        return self._region.to_bytes(8, "little") + self._secret

    def __str__(self) -> str:
        addresses = ",".join(map(str, (self._address, *self._others)))
        packed = _FIELDS.pack(self._owner, self._region, self._secret) + addresses.encode()
        encoded = base64.urlsafe_b64encode(packed + _CHECKSUM.pack(zlib.crc32(packed)))
        return f"ferry{_VERSION}-{encoded.decode().rstrip('=')}"

    def __repr__(self) -> str:
        return f"<Ticket for region {self._region} at {self.address}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ticket) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash((self._owner, self._region))

    def __reduce__(self) -> tuple[Any, ...]:
        # Not `Ticket.parse` itself: cloudpickle, which Ray uses, would copy its code and globals.
        return operator.methodcaller("parse", str(self)), (Ticket,)


# Pickles name the class by its module, so that has to be the one that never moves.
Ticket.__module__ = "tensorferry"


def as_ticket(ticket: Ticket | str) -> Ticket:
    return ticket if isinstance(ticket, Ticket) else Ticket.parse(ticket)
