"""How ranks find each other through torch's store."""

import os
import socket
from typing import Any

from tensorferry._engine.address import Address

_LOOPBACK = "127.0.0.1"
_LOOKUP_SECONDS = 30.0


class StoreDirectory:
    def __init__(self, store: Any) -> None:
        self._store = store

    def publish(self, rank: int, entry: str) -> None:
        self._store.set(f"ferry/{rank}", entry)

    def lookup(self, rank: int) -> str | None:
        key = f"ferry/{rank}"
        return self._store.get(key).decode() if self._store.check([key]) else None

    def is_dead(self, rank: int) -> bool:
        return False


def listening_host(store: Any) -> str:
    """This host's address on the route to the store, which every rank can reach."""
    if chosen := os.environ.get("TENSORFERRY_HOST"):
        return Address.parse(chosen, default_port=0).host
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if not hasattr(store, "host"):
        return _LOOPBACK
    ip = Address(store.host, store.port).resolve(_LOOKUP_SECONDS)[0]
    with socket.socket(
        socket.AF_INET6 if ":" in ip else socket.AF_INET, socket.SOCK_DGRAM
    ) as probe:
        probe.connect((ip, store.port))  # It chooses a route, and sends nothing.
        return str(probe.getsockname()[0])
