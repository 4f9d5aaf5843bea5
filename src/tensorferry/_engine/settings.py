"""An engine's arguments, with their defaults from the environment."""

import os
import socket
from collections.abc import Iterable

from tensorferry import _native
from tensorferry._engine.address import MAX_ADDRESSES, Address
from tensorferry._engine.transports import TRANSPORTS
from tensorferry._errors import InvalidArgumentError

_AUTOMATIC = [each.name for each in TRANSPORTS.values() if each.automatic]


def choose_transports(names: Iterable[str] | None) -> tuple[str, ...]:
    """Return them fastest first."""
    origin = "transports"
    if names is None:
        origin = "TENSORFERRY_TRANSPORTS"
        names = os.environ.get(origin, "").strip() or _AUTOMATIC
    if isinstance(names, str):
        names = names.lower().replace(",", " ").split()
    wanted = list(names)
    known = ", ".join(TRANSPORTS)
    for name in wanted:
        if name not in TRANSPORTS:
            raise InvalidArgumentError(f"{origin} names {name!r}, but the transports are {known}")
    if not wanted:
        raise InvalidArgumentError(f"{origin} is empty: name one or more of {known}")
    return tuple(name for name in TRANSPORTS if name in wanted)


def choose_addresses(advertise: str | Iterable[str] | None, bound: Address) -> list[Address]:
    """Those that tickets name. A port of 0 stands for the engine's own."""
    if advertise is None:
        return [Address(socket.gethostname() if bound.is_wildcard else bound.host, 0)]
    is_list = isinstance(advertise, Iterable) and not isinstance(advertise, str | bytes)
    texts = list(advertise) if is_list else [advertise]
    addresses = list(dict.fromkeys(Address.parse(text, default_port=0) for text in texts))  # type: ignore[arg-type]
    if not 1 <= len(addresses) <= MAX_ADDRESSES:
        raise InvalidArgumentError(
            f"advertise takes 1 to {MAX_ADDRESSES} addresses, not {len(addresses)}"
        )
    for address in addresses:
        if address.is_wildcard:
            raise InvalidArgumentError(f"no peer can reach the advertised address {address.host!r}")
    if len(addresses) > 1 and not bound.is_wildcard and not any(each.port for each in addresses):
        raise InvalidArgumentError(
            f"an engine at {bound.host} cannot be reached at several addresses: "
            "listen on '0.0.0.0:0' or '[::]:0'"
        )
    return addresses


def choose_security(name: str | None) -> _native.Security:
    origin = "security"
    if name is None:
        origin = "TENSORFERRY_SECURITY"
        name = os.environ.get(origin, "").strip().lower() or "encrypt"
    if not isinstance(name, str):
        raise TypeError(f"security is text such as 'encrypt', not {type(name).__name__}")
    if name not in _native.Security.__members__:
        raise InvalidArgumentError(
            f"{origin} is {name!r}, but must be 'encrypt', 'authenticate' or 'none'"
        )
    return _native.Security[name]


def choose_key(key: str | bytes | None) -> bytes | None:
    """The key that the user has given, if any."""
    if key is None:
        key = os.environb.get(b"TENSORFERRY_KEY")
        if key == b"":
            raise InvalidArgumentError("TENSORFERRY_KEY is empty: unset it to use the key file")
        return key
    if not isinstance(key, str | bytes | bytearray):
        raise TypeError(f"a key is text or bytes, not {type(key).__name__}")
    if not key:
        raise InvalidArgumentError("the key is empty: pass None to use the key file")
    return key.encode(errors="surrogateescape") if isinstance(key, str) else bytes(key)


def checked_timeout(timeout: float | None, default: float) -> float:
    if timeout is None:
        return default
    if not timeout >= 0:
        raise InvalidArgumentError(f"a timeout is a number of seconds, 0 or more, not {timeout}")
    return float(timeout)
