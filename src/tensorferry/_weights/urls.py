"""``ferry://host:port/name``, which finds a share with no ticket."""

import urllib.parse
from typing import NamedTuple, Self

from tensorferry._engine.address import Address
from tensorferry._engine.engine import CoreEngine
from tensorferry._engine.ticket import Ticket, as_ticket
from tensorferry._errors import InvalidArgumentError, StaleTicketError, UnavailableError

_SCHEME = "ferry://"
_MAX_NAME = 255


def checked_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a share's name is text, not {type(name).__name__}")
    if not (0 < len(name) <= _MAX_NAME and name.isprintable()):
        raise InvalidArgumentError(
            f"a share's name has 1 to {_MAX_NAME} printable characters, unlike {name[:300]!r}"
        )
    return name


class Url(NamedTuple):
    host_and_port: Address
    name: str

    @classmethod
    def parse(cls, text: str) -> Self:
        address, _, name = text.removeprefix(_SCHEME).partition("/")
        if not name:
            raise InvalidArgumentError(f"{text!r} names no share, as ferry://host:port/name does")
        return cls(Address.parse(address), checked_name(urllib.parse.unquote(name)))

    @property
    def address(self) -> str:
        return str(self.host_and_port)

    def resolve(self, engine: CoreEngine, timeout: float) -> Ticket:
        missing = f"{self.address} has no share named {self.name!r}"
        try:
            found = engine._peers.look_up(self.host_and_port, name=self.name, timeout=timeout)
        except UnavailableError as error:
            raise StaleTicketError(f"{missing}: {error}") from None
        if found is None:
            raise StaleTicketError(missing)
        return found.ticket

    def __str__(self) -> str:
        return f"{_SCHEME}{self.address}/{urllib.parse.quote(self.name)}"


def ticket_or_url(target: Ticket | str) -> Ticket | Url:
    if isinstance(target, str) and (text := target.strip().removeprefix("\ufeff")).startswith(
        _SCHEME
    ):
        return Url.parse(text)
    return as_ticket(target)
