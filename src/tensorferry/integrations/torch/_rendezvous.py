"""How ranks find each other through torch's store."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any

from tensorferry._engine.address import Address, address_towards, network_id
from tensorferry._errors import InvalidArgumentError, TransferTimeoutError

_LOOPBACK = "127.0.0.1"
_LOOKUP_SECONDS = 30.0
_PARTING_SECONDS = 5.0
_MIN_POLL_SECONDS = 0.002
_MAX_POLL_SECONDS = 0.1


class StoreDirectory:
    def __init__(self, store: Any, prefix: str = "ferry") -> None:
        self._store = store
        self._prefix = prefix

    def publish(self, rank: int, entry: str) -> None:
        self._store.set(f"{self._prefix}/{rank}", entry)

    def lookup(self, rank: int) -> str | None:
        key = f"{self._prefix}/{rank}"
        return self._store.get(key).decode() if self._store.check([key]) else None

    def is_dead(self, rank: int) -> bool:
        return False


def listening_host(store: Any, rank: int, size: int, timeout: float) -> str:
    """An address of this host that every rank can reach. All ranks must call it."""
    chosen = os.environ.get("TENSORFERRY_HOST")
    host = Address.parse(chosen, default_port=0).host if chosen else _address_towards_store(store)
    ip, network = _resolved(host), network_id()
    places, choices = (StoreDirectory(store, f"ferry/{name}") for name in ("place", "choice"))
    places.publish(rank, f"{size} {ip} {network}")
    afar = [other for other, where in _gather(places, size, timeout).values() if where != network]
    if _is_loopback(ip) and not chosen:
        # The store's name may mean loopback on its own host, as a host's name does on Debian.
        host = ip = next(_addresses_towards(afar), ip)
    choices.publish(rank, f"{size} {ip}")
    if not afar:
        return host
    for peer, (other,) in _gather(choices, size, timeout).items():
        if _is_loopback(other):
            # The store may end with this process, and a later group may use it again.
            with contextlib.suppress(RuntimeError):
                _wait_until_all_refuse(store, size)
                places.publish(rank, "")
                choices.publish(rank, "")
            raise InvalidArgumentError(
                f"the ranks are on several hosts, but rank {peer} would listen on {other}, which "
                "only its own host can reach: on each host, set TENSORFERRY_HOST to an address "
                "of it that the others can reach"
            )
    return host


def _polls(seconds: float) -> Iterator[None]:
    """The store's own waits do not yield to Ctrl-C."""
    deadline, pause = time.monotonic() + seconds, _MIN_POLL_SECONDS
    yield
    while time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 1.5, _MAX_POLL_SECONDS)
        yield


def _gather(directory: StoreDirectory, size: int, timeout: float) -> dict[int, list[str]]:
    """The fields of each rank's entry, after the size that it takes the group to have."""
    entries: dict[int, list[str]] = {}
    for _ in _polls(timeout):
        while entry := directory.lookup(len(entries)):
            their_size, *fields = entry.split()
            if int(their_size) != size:
                # The missing ranks may not exist. The mesh reports a true disagreement.
                return entries
            entries[len(entries)] = fields
            if len(entries) == size:
                return entries
    raise TransferTimeoutError(
        f"rank {len(entries)} did not join the group in {timeout:g} s: it has not reached this one"
    )


def _wait_until_all_refuse(store: Any, size: int) -> None:
    store.add("ferry/refusals", 1)
    for _ in _polls(_PARTING_SECONDS):
        if store.add("ferry/refusals", 0) % size == 0:
            return


def _resolved(host: str) -> str:
    return Address(host, 0).resolve(_LOOKUP_SECONDS)[0]


def _is_loopback(ip: str) -> bool:
    return Address(ip, 0).is_loopback


def _address_towards_store(store: Any) -> str:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return address_towards(_resolved(store.host)) if hasattr(store, "host") else _LOOPBACK


def _addresses_towards(ips: list[str]) -> Iterator[str]:
    """This host's address on each route that leaves it."""
    for ip in ips:
        with contextlib.suppress(OSError):
            if not _is_loopback(own := address_towards(ip)):
                yield own
