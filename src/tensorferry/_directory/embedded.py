"""A directory in this process's memory, for clusters that have no etcd."""

import contextlib
import json
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tensorferry._api import Engine
from tensorferry._directory.client import MAX_REPLY_BYTES, Directory
from tensorferry._engine.address import Address
from tensorferry._engine.closing import Closing
from tensorferry._engine.description import MALFORMED
from tensorferry._errors import (
    AccessDeniedError,
    ClosedError,
    FerryError,
    TransferTimeoutError,
    UnavailableError,
)
from tensorferry._messaging.blocking import BlockingChannel
from tensorferry._messaging.manager import new_listener_secret

T = TypeVar("T")

_REQUEST_SECONDS = 10.0
_MAX_ENTRIES = 1 << 14
_MAX_REQUEST_BYTES = 4 << 10


class _Table:
    """Takes etcd's requests and gives its replies. Keys and values stay in their encoded form."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._leases: dict[int, tuple[int, float]] = {}  # A lease's seconds and expiry time.
        self._entries: dict[str, tuple[str, int]] = {}  # A key's value and lease.
        self._verbs: dict[str, Callable[[Any], dict[str, Any]]] = {
            "kv/range": self._get,
            "kv/put": self._put,
            "lease/grant": self._grant,
            "lease/keepalive": self._renew,
            "lease/revoke": self._revoke,
        }

    def answer(self, verb: str, request: Any) -> dict[str, Any]:
        with self._lock:
            return self._verbs[verb](request)

    def _is_live(self, lease: int) -> bool:
        return lease in self._leases and time.monotonic() < self._leases[lease][1]

    def _make_room_in(self, table: dict[Any, Any], lease_of: Callable[[Any], int]) -> None:
        """Drop expired entries only when the table is full, so that a request costs no search."""
        if len(table) >= _MAX_ENTRIES:
            for key in [key for key in table if not self._is_live(lease_of(key))]:
                del table[key]
        if len(table) >= _MAX_ENTRIES:
            raise ValueError(f"the directory is full at {_MAX_ENTRIES} entries")

    def _get(self, request: Any) -> dict[str, Any]:
        value, lease = self._entries.get(request["key"], ("", 0))
        return {"kvs": [{"key": request["key"], "value": value}]} if self._is_live(lease) else {}

    def _put(self, request: Any) -> dict[str, Any]:
        if not self._is_live(lease := int(request["lease"])):
            raise ValueError("requested lease not found")
        if (key := str(request["key"])) not in self._entries:
            self._make_room_in(self._entries, lambda key: self._entries[key][1])
        self._entries[key] = str(request["value"]), lease
        return {}

    def _grant(self, request: Any) -> dict[str, Any]:
        self._make_room_in(self._leases, lambda lease: lease)
        lease, seconds = 1 + secrets.randbits(62), int(request["TTL"])
        self._leases[lease] = seconds, time.monotonic() + seconds
        return {"ID": str(lease), "TTL": str(seconds)}

    def _renew(self, request: Any) -> dict[str, Any]:
        if not self._is_live(lease := int(request["ID"])):
            return {"result": {}}
        seconds = self._leases[lease][0]
        self._leases[lease] = seconds, time.monotonic() + seconds
        return {"result": {"TTL": str(seconds)}}

    def _revoke(self, request: Any) -> dict[str, Any]:
        self._leases.pop(int(request["ID"]), None)
        return {}


@dataclass(frozen=True, slots=True)
class EmbeddedClient(Directory):
    address: Address
    secret: bytes = field(repr=False)
    timeout: float = 3.0

    def _call(self, verb: str, read: Callable[[Any], T], **fields: object) -> T:
        try:
            reply = json.loads(self._ask(json.dumps([verb, fields]).encode()))
            if "error" not in reply:
                return read(reply)
            cause = reply["error"]
        except AccessDeniedError:
            raise
        except (FerryError, *MALFORMED) as error:
            cause = str(error)
        raise UnavailableError(f"the directory does not answer ({self.address}: {cause})")

    def _ask(self, request: bytes) -> bytearray:
        with Engine(transports=["tcp"], timeout=self.timeout) as engine:
            channel = engine._connect_with_secret(str(self.address), self.secret)
            channel.send(request)
            reply = bytearray(MAX_REPLY_BYTES)
            return reply[: channel.recv(reply)]


class EmbeddedDirectory(Closing):
    """Answers one request on each channel. Only ``client`` and its copies can connect."""

    def __init__(self, address: Address) -> None:
        secret = new_listener_secret()
        self._table = _Table()
        self._engine = Engine(transports=["tcp"], timeout=_REQUEST_SECONDS)
        try:
            self._listener = self._engine._listen_with_secret(str(address), secret)
        except BaseException:
            self._engine.abort()
            raise
        self.address = Address(address.host, self._listener.port)
        self.client = EmbeddedClient(self.address, secret)
        threading.Thread(target=self._accept, name="ferry-directory", daemon=True).start()

    def close(self) -> None:
        self._engine.abort()

    def _accept(self) -> None:
        while not self._listener.closed:
            with contextlib.suppress(TransferTimeoutError, ClosedError):
                channel = self._listener.accept()
                threading.Thread(target=self._answer, args=(channel,), daemon=True).start()

    def _answer(self, channel: BlockingChannel) -> None:
        request = bytearray(_MAX_REQUEST_BYTES)
        with contextlib.suppress(FerryError), channel:  # A client that has left is no news.
            try:
                nbytes = channel.recv(request, timeout=_REQUEST_SECONDS)
                verb, fields = json.loads(request[:nbytes])
                reply = self._table.answer(verb, fields)
            except MALFORMED as error:
                reply = {"error": repr(error)}
            channel.send(json.dumps(reply).encode())
